//! Asynchronous gradient descent, with the model on the ranks' service threads:
//! `mpirun -n 4 target/release/examples/parameter_server`

mod common;

use std::ops::Range;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use clap::{Parser, value_parser};
use common::{Outcome, Progress, check, random_for, say};
use fastrand::Rng;
use rankwire::{Reply, State, View, Worker};

/// Fits a linear model to generated samples, and checks that it found the weights behind them.
///
/// Run it as `mpirun -n RANKS parameter_server`. Each rank's service thread keeps a part of the model,
/// and answers pulls and pushes while the workers compute. No worker waits for another.
#[derive(Parser)]
#[command(name = "parameter_server")]
struct Options {
    /// The number of weights
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(1..))]
    weights: u32,

    /// The samples for each gradient
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    batch: u32,

    /// The gradients that each worker pushes
    #[arg(long, default_value_t = 1000)]
    steps: u32,

    /// Chooses the true weights and the samples
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// One rank's part of the model.
struct Shard {
    weights: Vec<f32>,
    pushes: u64,
}

#[derive(Clone, Copy)]
struct Server {
    shards: State<Arc<Mutex<Shard>>>,
    len: usize,
}

impl Server {
    fn new(w: &Worker, len: usize) -> Outcome<Self> {
        let weights = || vec![0.0; part(w, len, w.rank()).len()];
        Ok(Self {
            shards: w.rank_state(|| Mutex::new(Shard { weights: weights(), pushes: 0 }))?,
            len,
        })
    }

    /// Asks for the weights, which come while this worker computes.
    fn pull(self, w: &Worker) -> Vec<Reply<Vec<f32>>> {
        let pull = |rank| {
            self.shards.call(w, w.service_of(rank), |_, shard, ()| lock(shard).weights.clone(), ())
        };
        let replies = (0..w.ranks()).map(pull).collect();
        w.flush();
        replies
    }

    fn push(self, w: &Worker, change: &[f32]) {
        let apply = |_: &Worker, shard: &mut Arc<Mutex<Shard>>, ((), change): ((), &[f32])| {
            let mut shard = lock(shard);
            shard.weights.iter_mut().zip(change).for_each(|(weight, change)| *weight += change);
            shard.pushes += 1;
        };
        for rank in 0..w.ranks() {
            let change = &change[part(w, self.len, rank)];
            self.shards.send(w, w.service_of(rank), apply, View((), change));
        }
    }
}

fn part(w: &Worker, len: usize, rank: usize) -> Range<usize> {
    len * rank / w.ranks()..len * (rank + 1) / w.ranks()
}

fn lock(shard: &Mutex<Shard>) -> MutexGuard<'_, Shard> {
    shard.lock().expect("no holder panics")
}

fn receive(parts: Vec<Reply<Vec<f32>>>) -> Outcome<Vec<f32>> {
    Ok(parts.into_iter().map(Reply::wait).collect::<Result<Vec<_>, _>>()?.concat())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `rate` times the direction in which the squared error on a batch of new samples falls.
fn step(weights: &[f32], truth: &[f32], batch: u32, rate: f32, random: &mut Rng) -> Vec<f32> {
    let (mut change, mut features) = (vec![0.0; weights.len()], vec![0.0; weights.len()]);
    for _ in 0..batch {
        features.fill_with(|| f32::from(random.bool()) * 2.0 - 1.0);
        let (label, prediction) = (dot(truth, &features), dot(weights, &features));
        let scale = rate * (label - prediction) / batch as f32;
        change.iter_mut().zip(&features).for_each(|(change, feature)| *change += scale * feature);
    }
    change
}

fn train(w: &Worker, options: &Options) -> Outcome {
    let &Options { batch, steps, seed, .. } = options;
    let len = options.weights as usize;
    let truth: Vec<_> = (0..len).map(|nth| random_for(seed, nth as u64).f32() - 0.5).collect();
    let mut random = random_for(!seed, w.id() as u64);
    // Small batches make a gradient noisy, and other workers' pushes make it stale.
    let rate = (0.5 * batch as f32 / (batch as f32 + len as f32)).min(0.2 / w.size() as f32);

    let server = Server::new(w, len)?;
    let mut progress = Progress::new(w, "training", steps.into());
    let start = Instant::now();
    let mut pulled = server.pull(w);
    for done in 0..steps {
        let weights = receive(pulled)?;
        pulled = server.pull(w);
        server.push(w, &step(&weights, &truth, batch, rate, &mut random));
        progress.set(done.into());
    }
    w.barrier()?;
    let seconds = start.elapsed().as_secs_f64();
    drop(progress);

    let pushes = u64::from(steps) * w.size() as u64;
    let applied = server.shards.with(w, |shard| lock(shard).pushes);
    check(w, applied == pushes, "every push was applied once")?;
    let misses: Vec<_> = receive(server.pull(w))?.iter().zip(&truth).map(|(a, b)| a - b).collect();
    let error = (dot(&misses, &misses) / dot(&truth, &truth)).sqrt();
    say(
        w,
        format_args!("{pushes} pushes leave {len} weights with a relative error of {error:.1e}"),
    )?;
    check(w, error < 0.01, "the error is below 1%: give it more --steps")?;
    say(w, format_args!("checked; {:.3e} pushes/s for {seconds:.3} s", pushes as f64 / seconds))
}

fn main() -> ExitCode {
    let options = Options::parse();
    common::run("parameter_server", |w| train(w, &options))
}
