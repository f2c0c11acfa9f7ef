//! Counts the k-mers of DNA: `mpirun -n 4 target/release/examples/kmers [FILE...]`

#[path = "../common/mod.rs"]
mod common;
mod input;
mod window;

use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, value_parser};
use common::source::Source;
use common::{Outcome, check, say};
use rankwire::Worker;
use rankwire::containers::Counter;
use window::{Window, spell};

/// Counts every run of K bases, and prints the most frequent ones.
///
/// Run it as `mpirun -n RANKS kmers [FILE...]`. Letter case does not matter, U counts as T, and no
/// k-mer spans an N, another ambiguous base or a gap.
#[derive(Parser)]
#[command(name = "kmers")]
struct Options {
    /// FASTA or FASTQ files, plain or gzip, which every host has, or - for standard input
    /// [default: generated reads]
    #[arg(conflicts_with_all = ["reads", "seed"])]
    files: Vec<Source>,

    /// The bases in a k-mer, up to 32
    #[arg(short, default_value_t = 21, value_parser = value_parser!(u8).range(1..=32))]
    k: u8,

    /// Count a k-mer and its reverse complement as one
    #[arg(long)]
    canonical: bool,

    /// How many of the most frequent k-mers to print
    #[arg(long, default_value_t = 10)]
    top: usize,

    /// How many reads of 150 bases to generate, from a genome that they cover ten times
    #[arg(long, default_value_t = 200_000, value_parser = value_parser!(u64).range(..1 << 48))]
    reads: u64,

    /// Chooses the generated reads
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> ExitCode {
    let options = Options::parse();
    common::run("kmers", |w| count(w, &options))
}

fn count(w: &Worker, options: &Options) -> Outcome {
    let (k, counts) = (usize::from(options.k), Counter::new(w)?);
    let start = Instant::now();
    let mut window = Window::new(w, counts, k, options.canonical);
    if options.files.is_empty() {
        input::generate(w, options.reads, options.seed, &mut window);
    }
    for file in &options.files {
        input::read(w, file, &mut window)?;
    }
    let sent = window.finish();
    let distinct = counts.len(w)?;
    let seconds = start.elapsed().as_secs_f64();

    let add = |a: (u64, u64), b: (u64, u64)| (a.0 + b.0, a.1.wrapping_add(b.1));
    let sent = w.all_reduce(sent, add)?;
    let kept = counts.reduce(w, |kmer, &count| (count, kmer.wrapping_mul(count)), add)?;
    check(
        w,
        kept.unwrap_or_default() == sent,
        "the table holds exactly the k-mers that were read",
    )?;

    say(w, format_args!("{} {k}-mers, {distinct} distinct", sent.0))?;
    for (kmer, count) in counts.most_common(w, options.top)? {
        say(w, format_args!("{}\t{count}", spell(kmer, k)))?;
    }
    say(w, format_args!("checked; {:.3e} k-mers/s for {seconds:.3} s", sent.0 as f64 / seconds))
}
