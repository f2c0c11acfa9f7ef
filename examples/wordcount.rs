//! Counts the words of some files: `mpirun -n 3 target/release/examples/wordcount FILE...`

#[path = "common/source.rs"]
mod source;
#[path = "common/text.rs"]
#[allow(dead_code, reason = "the larger examples use the rest")]
mod text;
#[path = "common/zlib.rs"]
mod zlib;

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufWriter, Write};
use std::ops::Range;
use std::process::ExitCode;

use rankwire::{BoxError, Config, View, Worker};
use source::Source;
use text::BYTE_ORDER_MARK;

const USAGE: &str = "\
Usage: mpirun -n RANKS wordcount FILE...

Prints a line of count, tab and word for each word, most frequent first. A word is a run of bytes
between spaces, tabs, line ends, vertical tabs and form feeds. The files are plain or gzip, and
every host must have them. - is standard input.";

/// Workers take turns at pieces of this size, so one large file keeps them all busy.
const PIECE_BYTES: u64 = 1 << 20;

type Counts = HashMap<Vec<u8>, u64>;

fn main() -> ExitCode {
    if std::env::args_os().skip(1).any(|argument| argument == "--help" || argument == "-h") {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    let files: Vec<_> = std::env::args_os().skip(1).map(Source::from).collect();
    if files.is_empty() {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    }
    match rankwire::run(Config::new(), |w| count(w, &files)) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("wordcount: {error}");
            ExitCode::FAILURE
        }
    }
}

fn count(w: &Worker, files: &[Source]) -> Result<(), BoxError> {
    let pieces = (w.id() == 0).then(|| files.iter().map(count_pieces).collect()).transpose()?;
    let pieces: Vec<Option<u64>> = w.broadcast(0, pieces)?;

    let counts = w.state(Counts::new())?;
    let add = |word: &[u8]| {
        // The same on every rank, as a `HashMap`'s own hasher is not.
        let owner =
            BuildHasherDefault::<DefaultHasher>::default().hash_one(word) as usize % w.size();
        counts.send(
            w,
            owner,
            |_, counts, ((), word): ((), &[u8])| match counts.get_mut(word) {
                Some(count) => *count += 1,
                None => drop(counts.insert(word.to_vec(), 1)),
            },
            View((), word),
        );
    };
    let mut turns = (0..w.size()).cycle();
    for (file, pieces) in files.iter().zip(pieces) {
        // Only worker 0 is sure to have a pipe or standard input.
        let readers: Vec<_> = pieces.map_or(vec![0], |n| (&mut turns).take(n as usize).collect());
        for nth in (0..readers.len()).filter(|&nth| readers[nth] == w.id()) {
            let start = nth as u64 * PIECE_BYTES;
            let end = if nth + 1 == readers.len() { u64::MAX } else { start + PIECE_BYTES };
            let input = match start {
                0 => text::open(file)?.bytes,
                _ => text::open_at(file, start - 1)?,
            };
            read_words(input, start..end, add).map_err(|error| file.unreadable(&error))?;
        }
    }

    if let Some(parts) = w.gather(0, counts.into_inner(w)?)? {
        match print(parts.into_iter().flatten().collect()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            printed => printed?,
        }
    }
    Ok(())
}

/// A gzip file is one piece. `None` for a pipe, which cannot be opened twice.
fn count_pieces(file: &Source) -> Result<Option<u64>, String> {
    let text = file.size().map(|_| text::open(file)).transpose()?;
    Ok(text.map(|text| text.size.map_or(1, |size| size.div_ceil(PIECE_BYTES))))
}

/// Passes on the words that begin at the offsets `start..end`. `input` is at the byte before them,
/// if there is one.
fn read_words(
    mut input: impl BufRead,
    Range { start, end }: Range<u64>,
    mut add: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut offset = start.saturating_sub(1);
    if start == 0 && input.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        input.consume(BYTE_ORDER_MARK.len());
        offset = BYTE_ORDER_MARK.len() as u64;
    }

    // A word that includes the byte before `start` belongs to the piece before.
    let mut is_ours = start == 0;
    let mut word = Vec::new();
    loop {
        let bytes = input.fill_buf()?;
        let space = bytes.iter().position(|byte| b" \t\n\x0b\x0c\r".contains(byte));
        let (length, at_end) = (space.unwrap_or(bytes.len()), bytes.is_empty());
        if is_ours {
            word.extend_from_slice(&bytes[..length]);
        }
        let used = length + usize::from(space.is_some());
        input.consume(used);
        offset += used as u64;
        if space.is_some() || at_end {
            if !word.is_empty() {
                add(&word);
                word.clear();
            }
            is_ours = true;
        }
        if at_end || offset >= end && word.is_empty() {
            return Ok(());
        }
    }
}

fn print(mut counts: Vec<(Vec<u8>, u64)>) -> io::Result<()> {
    counts.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    let mut out = BufWriter::new(io::stdout().lock());
    for (word, count) in counts {
        write!(out, "{count}\t")?;
        out.write_all(&word)?;
        out.write_all(b"\n")?;
    }
    out.flush()
}
