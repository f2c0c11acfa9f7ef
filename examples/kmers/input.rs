//! Sequences, from FASTA and FASTQ files or from a generator. Each worker gets a share of them.

use std::ops::Range;

use rankwire::Worker;

use crate::common::lines::{Lines, quote};
use crate::common::source::Source;
use crate::common::{Agreed, Outcome, Progress, agree, mix, random_for, share};
use crate::window::{Window, is_sequence};

const READ_LEN: u64 = 150;
const COVERAGE: u64 = 10;

/// Reads from a random genome that they cover ten times, with one base in a thousand unknown.
pub fn generate(w: &Worker, reads: u64, seed: u64, window: &mut Window<'_>) {
    let genome_len = (reads * READ_LEN / COVERAGE).max(READ_LEN);
    let numbers = share(w, 0..reads);
    let mut progress = Progress::new(w, "counting", numbers.end - numbers.start);
    for (done, number) in (0..).zip(numbers) {
        let mut random = random_for(seed, number);
        let start = random.u64(..=genome_len - READ_LEN);
        let base = |at: u64| b"ACGT"[(mix(mix(seed) ^ (at / 32)) >> (at % 32 * 2)) as usize % 4];
        let mut read: [u8; READ_LEN as usize] = std::array::from_fn(|nth| base(start + nth as u64));
        if let Some(unknown) = read.get_mut(random.usize(..1000)) {
            *unknown = b'N';
        }
        window.clear();
        window.feed(&read);
        progress.set(done);
    }
}

pub fn read(w: &Worker, source: &Source, window: &mut Window<'_>) -> Outcome {
    let (is_fastq, lines, offsets) = Lines::split(w, source, detect_fastq)?;
    let Some(mut lines) = lines else { return agree(w, Ok(())) };
    if w.id() == 0 && lines.current().is_none() {
        eprintln!("kmers: warning: {source} has no sequences");
    }
    if is_fastq && lines.can_seek() {
        find_first_record(w, &mut lines, &offsets)?;
    }
    let mut progress = Progress::new(w, "counting", Lines::length(&offsets));
    let advanced = |lines: &Lines| progress.set(lines.offset() - offsets.start);
    window.clear();
    let read = match is_fastq {
        true => read_fastq(&mut lines, offsets.end, Some(window), advanced),
        false => read_fasta(&mut lines, offsets.end, window, advanced),
    };
    agree(w, read.map_err(|error| lines.cause_of(error)))
}

fn detect_fastq(lines: &mut Lines) -> Result<bool, String> {
    loop {
        match lines.current() {
            Some([] | [b';' | b'#', ..]) => lines.advance()?,
            None | Some([b'>', ..]) => return Ok(false),
            Some([b'@', ..]) => return Ok(true),
            Some(line) => {
                let line = quote(line);
                return Err(
                    lines.error(format!("FASTA starts with > and FASTQ with @, not {line}"))
                );
            }
        }
    }
}

/// Counts the k-mers that start in the lines before `end`, so even one sequence is shared out.
fn read_fasta(
    lines: &mut Lines,
    end: u64,
    window: &mut Window<'_>,
    mut advanced: impl FnMut(&Lines),
) -> Result<(), String> {
    let mut overlap = window.k() - 1;
    while let Some(line) = lines.current() {
        let is_own = lines.offset() < end;
        match line.first() {
            _ if !is_own && overlap == 0 => break,
            Some(b'>') if is_own => window.clear(),
            Some(b'>') => break,
            Some(b';' | b'#') => {}
            _ if is_own => window.feed(check_sequence(lines, line)?),
            _ => {
                let bases =
                    check_sequence(lines, line)?.iter().filter(|b| !b.is_ascii_whitespace());
                let bases: Vec<_> = bases.take(overlap).copied().collect();
                overlap -= bases.len();
                window.feed(&bases);
            }
        }
        advanced(lines);
        lines.advance()?;
    }
    Ok(())
}

/// Reads the records that start before `end`, and stops at the next one.
fn read_fastq(
    lines: &mut Lines,
    end: u64,
    mut window: Option<&mut Window<'_>>,
    mut advanced: impl FnMut(&Lines),
) -> Result<(), String> {
    while lines.before(end).is_some() {
        read_record(lines, window.as_deref_mut())?;
        advanced(lines);
    }
    Ok(())
}

/// Both the bases and the qualities may be wrapped. A line of qualities may start with `@` or `+`,
/// so only their number tells where they end.
fn read_record(lines: &mut Lines, mut window: Option<&mut Window<'_>>) -> Result<(), String> {
    const CUT_OFF: &str = "the file ends inside a record: is it complete?";
    if let Some(line) = lines.current().filter(|line| !line.starts_with(b"@")) {
        return Err(lines.error(format!("a record starts with @, not {}", quote(line))));
    }
    window.iter_mut().for_each(|window| window.clear());
    let (mut bases, mut qualities) = (0, 0);
    loop {
        lines.advance()?;
        let line = match lines.current().ok_or_else(|| lines.error(CUT_OFF))? {
            [b'+', ..] => break,
            line => check_sequence(lines, line)?,
        };
        bases += line.len();
        window.iter_mut().for_each(|window| window.feed(line));
    }
    while qualities < bases {
        lines.advance()?;
        let line = lines.current().ok_or_else(|| lines.error(CUT_OFF))?;
        if qualities + line.len() > bases {
            return Err(lines.error(match qualities {
                0 => format!("{bases} bases have {} qualities", line.len()),
                _ => format!("{bases} bases have {qualities} qualities before this line"),
            }));
        }
        qualities += line.len();
    }
    lines.advance()?;
    while lines.current() == Some(&[]) {
        lines.advance()?;
    }
    Ok(())
}

/// Collective. No line tells for sure that it starts a FASTQ record. So each worker guesses where its
/// first one is, and reads its share, until each starts where the one before it stopped.
fn find_first_record(w: &Worker, lines: &mut Lines, offsets: &Range<u64>) -> Outcome {
    let mut progress = Progress::new(w, "checking", Lines::length(offsets));
    let mut scan = |lines: &mut Lines, start| {
        lines.seek(start)?;
        read_fastq(lines, offsets.end, None, |lines| progress.set(lines.offset() - offsets.start))?;
        Ok::<_, String>(lines.offset())
    };
    lines.is_guessing = true;
    let guess = if w.id() == 0 { None } else { guess_first_record(lines, offsets.end) };
    lines.is_guessing = false;
    let mut start = guess.unwrap_or(offsets.start);
    let mut stop = scan(lines, start);
    loop {
        let all = w.all_gather((start, stop.clone()))?;
        let meets_next = |pair: &[(u64, _)]| pair[0].1 == Ok(pair[1].0);
        let last_right = all.windows(2).take_while(|pair| meets_next(pair)).count();
        let true_stop = all[last_right].1.clone().map_err(Agreed)?;
        if last_right + 1 == w.size() {
            return agree(w, lines.seek(start));
        }
        if last_right + 1 == w.id() {
            (start, stop) = (true_stop, scan(lines, true_stop));
        }
    }
}

/// The first of a few lines with `@` that starts a valid record.
fn guess_first_record(lines: &mut Lines, end: u64) -> Option<u64> {
    for _ in 0..8 {
        while !lines.before(end)?.starts_with(b"@") {
            lines.advance().ok()?;
        }
        let start = lines.offset();
        if read_record(lines, None).is_ok() {
            return Some(start);
        }
        lines.seek(start + 1).ok()?;
    }
    None
}

fn check_sequence<'a>(lines: &Lines, line: &'a [u8]) -> Result<&'a [u8], String> {
    let Some(at) = line.iter().position(|&byte| !is_sequence(byte)) else { return Ok(line) };
    let hint = if line[at].is_ascii_alphabetic() { ": is this protein?" } else { "" };
    Err(lines.error(format!("'{}' in {} is no base{hint}", line[at].escape_ascii(), quote(line))))
}
