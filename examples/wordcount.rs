//! Counts the words of some files: `mpirun -n 3 target/release/examples/wordcount FILE...`

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rankwire::{BoxError, Config, View, Worker};

const USAGE: &str = "\
Usage: mpirun -n RANKS wordcount FILE...

Prints a line of count, tab and word for each word, most frequent first. A word is a run of bytes
between spaces, tabs, line ends, vertical tabs and form feeds. Every host must have the files.";

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// Workers take turns at pieces of this size, so one large file keeps them all busy.
const PIECE_BYTES: u64 = 1 << 20;

type Counts = HashMap<Vec<u8>, u64>;

fn main() -> ExitCode {
    let files: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    if files.iter().any(|file| file == Path::new("--help") || file == Path::new("-h")) {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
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

fn count(w: &Worker, files: &[PathBuf]) -> Result<(), BoxError> {
    let unreadable =
        |file: &Path, error: io::Error| format!("cannot read {}: {error}", file.display());
    let measure = |file: &PathBuf| size_of_file(file).map_err(|error| unreadable(file, error));
    let sizes = (w.id() == 0).then(|| files.iter().map(measure).collect()).transpose()?;
    let sizes: Vec<Option<u64>> = w.broadcast(0, sizes)?;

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
    for (file, size) in files.iter().zip(sizes) {
        let pieces: Vec<_> = match size {
            Some(size) => (0..size)
                .step_by(PIECE_BYTES as usize)
                .map(|start| (start, start + PIECE_BYTES))
                .zip(&mut turns)
                .collect(),
            // Only worker 0 is sure to have a pipe or standard input.
            None => vec![((0, u64::MAX), 0)],
        };
        for ((start, end), _) in pieces.into_iter().filter(|&(_, reader)| reader == w.id()) {
            read_words(file, start, end, add).map_err(|error| unreadable(file, error))?;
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

/// `None` for what can only be read from start to end: a pipe, or a file of `/proc`.
fn size_of_file(file: &Path) -> io::Result<Option<u64>> {
    let metadata = fs::metadata(file)?;
    Ok(Some(metadata.len()).filter(|&size| metadata.is_file() && size > 0))
}

/// Passes on the words that begin at the offsets `start..end`.
fn read_words(file: &Path, start: u64, end: u64, mut add: impl FnMut(&[u8])) -> io::Result<()> {
    let mut file = File::open(file)?;
    let mut head = Vec::new();
    let mut offset = 0;
    if start == 0 {
        (&mut file).take(BYTE_ORDER_MARK.len() as u64).read_to_end(&mut head)?;
        if head == BYTE_ORDER_MARK {
            offset = head.drain(..).len() as u64;
        }
    } else {
        offset = file.seek(SeekFrom::Start(start - 1))?;
    }

    // A word that includes the byte before `start` belongs to the piece before.
    let mut is_ours = start == 0;
    let mut word = Vec::new();
    let mut input = BufReader::with_capacity(64 << 10, head.chain(file));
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
