//! PageRank that survives a kill: `mpirun -n 4 target/release/examples/pagerank --checkpoint FOLDER`

mod common;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, value_parser};
use common::{Agreed, Outcome, Progress, check, mix, random_for, say, sum};
use rankwire::checkpoint::{self, Checkpoint};
use rankwire::containers::{Array, Layout};
use rankwire::{ErrorKind, Worker};
use serde::{Deserialize, Serialize};

/// Ranks the pages of a generated web.
///
/// Run it as `mpirun -n RANKS pagerank --checkpoint FOLDER`. If the job is killed, run it again, on any
/// number of ranks: it goes on from its last checkpoint, and gives the same answer.
#[derive(Parser)]
#[command(name = "pagerank")]
struct Options {
    #[command(flatten)]
    web: Web,

    /// The number of iterations
    #[arg(long, default_value_t = 30)]
    steps: u32,

    /// A folder that all hosts share, to save to and resume from
    #[arg(long, value_name = "FOLDER")]
    checkpoint: Option<PathBuf>,

    /// The iterations between two checkpoints
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    every: u32,

    /// Kill the last rank after so many iterations, to try resuming
    #[arg(long, value_name = "STEPS")]
    kill_after: Option<u32>,
}

/// The graph. A checkpoint keeps only these numbers, since the links follow from them.
#[derive(Clone, Copy, Debug, PartialEq, clap::Args, Serialize, Deserialize)]
struct Web {
    /// The number of pages
    #[arg(long, default_value_t = 1 << 20, value_parser = value_parser!(u32).range(1..))]
    pages: u32,

    /// Chooses the links
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Web {
    /// A page's 1 to 16 links. Most lead to the lower pages.
    fn links(self, page: usize) -> impl ExactSizeIterator<Item = usize> {
        let mut random = random_for(self.seed, page as u64);
        (0..random.usize(1..17)).map(move |_| {
            let bound = random.usize(1..=self.pages as usize);
            random.usize(..bound)
        })
    }
}

/// The sum of all scores. They are whole numbers, so that the order of adding them changes no bit.
const TOTAL: u64 = 1 << 56;
/// The percentage of a page's score that follows its links. The rest is shared by all pages.
const DAMPING: u64 = 85;

/// Moves the scores along the links once, and returns how many links this worker has followed.
fn iterate(w: &Worker, web: Web, scores: Array<u64>, incoming: Array<u64>) -> Outcome<u64> {
    let (mut followed, mut kept) = (0, 0);
    scores.for_each_local(w, |page, score| {
        let links = web.links(page);
        let count = links.len() as u64;
        let share = *score / 100 * DAMPING / count;
        links.for_each(|to| incoming.update(w, to, |_, _, sum, share: u64| *sum += share, share));
        (followed, kept) = (followed + count, kept + *score - share * count);
    })?;
    w.barrier()?;
    let (kept, pages) = (sum(w, kept)?, u64::from(web.pages));
    let arrived =
        incoming.with_local(w, |sums| Vec::from_iter(sums.iter_mut().map(std::mem::take)));
    scores.with_local(w, |own| {
        for ((score, arrived), page) in own.iter_mut().zip(arrived).zip(scores.local_indices(w)) {
            *score = arrived + even_share(kept, pages, page);
        }
    });
    Ok(followed)
}

/// A page's share of `amount`, such that none is lost to rounding.
fn even_share(amount: u64, pages: u64, page: usize) -> u64 {
    amount / pages + u64::from((page as u64) < amount % pages)
}

/// Loads the scores from `folder`, and returns the number of iterations behind them, if it has any.
fn resume(
    w: &Worker,
    folder: &Path,
    options: &Options,
    scores: Array<u64>,
) -> Outcome<Option<u32>> {
    let Some(saved) = Checkpoint::open(w, folder).map_err(agreed)? else { return Ok(None) };
    let own = saved.value::<(Web, u32)>("progress", 0).map_err(|error| error.to_string());
    let (web, steps) = common::agree(w, own)?;
    if web != options.web || steps > options.steps {
        let Web { pages, seed } = web;
        let message = format!(
            "{} has {steps} steps for --pages {pages} --seed {seed}. Give those options and at least as \
             many --steps, or name another folder.",
            folder.display()
        );
        return Err(Agreed(message).into());
    }
    saved.fill_array(w, "scores", scores).map_err(agreed)?;
    Ok(Some(steps))
}

/// All workers get a checkpoint's error, so it is said once.
fn agreed(error: rankwire::Error) -> rankwire::BoxError {
    if error.kind() == ErrorKind::Checkpoint {
        Agreed(error.to_string()).into()
    } else {
        error.into()
    }
}

fn rank_pages(w: &Worker, options: &Options) -> Outcome {
    let (web, pages) = (options.web, options.web.pages as usize);
    let scores =
        Array::new(w, pages, Layout::Cyclic, |page| even_share(TOTAL, pages as u64, page))?;
    let incoming = Array::new(w, pages, Layout::Cyclic, |_| 0)?;
    let folder = options.checkpoint.as_deref();
    let resumed = folder.map(|folder| resume(w, folder, options, scores)).transpose()?.flatten();
    if let Some(steps) = resumed.filter(|_| w.id() == 0) {
        eprintln!("pagerank: resuming after step {steps}");
    }

    let (start, mut followed) = (Instant::now(), 0);
    let mut progress = Progress::new(w, "iterating", options.steps.into());
    for step in (resumed.unwrap_or(0)..options.steps).map(|done| done + 1) {
        followed += iterate(w, web, scores, incoming)?;
        // No worker sends for the next step before all have taken this one's sums.
        w.barrier()?;
        if let Some(folder) = folder.filter(|_| step % options.every == 0) {
            let saved = checkpoint::save(w, folder, |saver| {
                saver.array("scores", scores)?;
                if w.id() == 0 {
                    saver.value("progress", &(web, step))?;
                }
                Ok(())
            });
            saved.map_err(agreed)?;
        }
        if options.kill_after == Some(step) && w.rank() == w.ranks() - 1 {
            rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            )?;
        }
        progress.set(step.into());
    }
    drop(progress);
    let rate = sum(w, followed)? as f64 / start.elapsed().as_secs_f64() / 1e6;

    let total = scores.reduce(w, |_, &score| score, |a, b| a + b)?;
    check(w, total == Some(TOTAL), "the scores add up to 1")?;
    for (page, score) in scores.top_k(w, 5, u64::cmp)? {
        say(w, format_args!("page {page} has the score {:.9}", score as f64 / TOTAL as f64))?;
    }
    let digest =
        scores.reduce(w, |page, &score| mix(mix(page as u64) ^ score), u64::wrapping_add)?;
    say(w, format_args!("the digest of all scores is {:016x}", digest.unwrap_or(0)))?;
    say(w, format_args!("{rate:.1} M links/s on {} workers", w.size()))
}

fn main() -> ExitCode {
    let options = Options::parse();
    common::run("pagerank", |w| rank_pages(w, &options))
}
