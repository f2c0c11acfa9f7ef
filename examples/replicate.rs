//! Sends a file from rank 0 to all ranks, and compares checksums:
//! `mpirun -n 4 target/release/examples/replicate FILE`

#[path = "common/source.rs"]
mod source;
#[path = "common/terminal.rs"]
mod terminal;

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::process::ExitCode;
use std::time::Instant;

use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use rankwire::{BoxError, Config, Group, GroupConfig, Worker};
use source::Source;

const USAGE: &str = "\
Usage: mpirun -n RANKS replicate FILE

Only rank 0's host needs the file, and - is standard input.";
/// The file goes in messages of this size, so it may be larger than memory. An empty one ends it.
const MESSAGE_BYTES: usize = 32 << 20;
/// Messages that are queued while a rank reads or hashes another.
const AHEAD: usize = 2;

#[derive(Default)]
struct Digest {
    bytes: u64,
    hasher: DefaultHasher,
}

impl Digest {
    fn add(&mut self, piece: &[u8]) {
        self.bytes += piece.len() as u64;
        self.hasher.write(piece);
    }
}

fn send(w: &Worker, group: &Group<u8>, source: &Source) -> Result<Digest, BoxError> {
    let mut file = source.open()?;
    let terminal = terminal::watched().unwrap_or_else(ProgressDrawTarget::hidden);
    let bar = ProgressBar::with_draw_target(source.size(), terminal);
    bar.set_style(ProgressStyle::with_template(match source.size() {
        Some(_) => "{bar:40} {bytes}/{total_bytes} {bytes_per_sec}",
        None => "{bytes} {bytes_per_sec}",
    })?);

    let (mut digest, mut queued) = (Digest::default(), VecDeque::new());
    loop {
        let mut message = w.buffer_unfilled(MESSAGE_BYTES)?;
        let len = io::copy(&mut (&mut file).take(MESSAGE_BYTES as u64), &mut &mut message[..])
            .map_err(|error| source.unreadable(&error))?;
        message.truncate(len as usize);
        digest.add(&message);
        queued.push_back(group.send(w, message));
        while queued.len() > if len == 0 { 0 } else { AHEAD } {
            bar.inc(queued.pop_front().expect("it is not empty").wait()?.len() as u64);
        }
        if len == 0 {
            bar.finish_and_clear();
            return Ok(digest);
        }
    }
}

fn receive(w: &Worker, group: &Group<u8>) -> Result<Digest, BoxError> {
    let mut digest = Digest::default();
    let mut message = group.receive(w).wait()?;
    while !message.is_empty() {
        let next = group.receive(w);
        digest.add(&message);
        message = next.wait()?;
    }
    Ok(digest)
}

fn replicate(w: &Worker, source: &Source) -> Result<(), BoxError> {
    let group = w.group(GroupConfig::new(0..w.ranks()))?;
    let start = Instant::now();
    let digest = if w.rank() == 0 { send(w, &group, source)? } else { receive(w, &group)? };
    if let Some(all) = w.gather(0, (digest.bytes, digest.hasher.finish()))? {
        if let Some(rank) = all.iter().position(|&other| other != all[0]) {
            return Err(format!(
                "rank {rank} has the length and checksum {:?}, not {:?}",
                all[rank], all[0]
            )
            .into());
        }
        let (bytes, checksum) = all[0];
        println!(
            "all {} ranks have {}, with the checksum {checksum:016x}, after {:.2?}",
            w.ranks(),
            HumanBytes(bytes),
            start.elapsed()
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [path] = &arguments[..] else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    if path == "--help" {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    let source = Source::from(path.clone());
    match rankwire::run(Config::new().workers(1), |w| replicate(w, &source)) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("replicate: {error}");
            ExitCode::FAILURE
        }
    }
}
