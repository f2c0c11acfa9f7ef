//! `rankwire bench`.

mod bulk;
mod calls;
mod gpu;
mod multicast;
mod one_sided;
mod queue;
mod tables;
mod waiting;
mod window;

use std::time::Instant;

use clap::ValueEnum;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives};
use rankwire::mpi::{self, Threading};
use rankwire::{BoxError, Config, Runtime, Worker};

type Outcome<T = ()> = Result<T, BoxError>;

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: all]
    workloads: Vec<Workload>,

    /// How often each side of a comparison runs, in alternation
    #[arg(long, default_value_t = 31, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// Call add-one on a u64 and wait for the reply, beside an MPI ping-pong
    Roundtrip,
    /// Send one-way calls with a u64 that the target sums, beside windows of 64 MPI messages
    Rate,
    /// Increment random cells of a cyclic table, beside MPI's message rate
    Histogram,
    /// Fetch random cells of a cyclic table, beside MPI's message rate
    Gather,
    /// Send 1 MiB payloads that the target sums, as views and as buffers, beside MPI messages
    Bandwidth,
    /// Put 8 bytes and 1 MiB and wait for each, beside MPI_Put and a flush
    Put,
    /// Get 8 bytes and 1 MiB and wait for each, beside MPI_Get and a flush
    Get,
    /// Fetch and add, beside MPI_Fetch_and_op and a flush
    Atomic,
    /// Allocate and free a 4 KiB buffer, beside the system's allocator
    Allocate,
    /// Send 64 MiB to all ranks with each schedule, beside MPI_Bcast
    Multicast,
    /// Pass messages between two processes through a queue, beside a Unix socket pair
    Queue,
    /// Take buffers from a GPU pool and move them between ranks, beside bare CUDA calls
    Gpu,
    /// The CPU time that a rank uses while it waits
    Idle,
    /// How soon a call runs when its sender goes off to compute
    Linger,
}

pub fn run(options: &Options) -> Outcome {
    // The lowest level that works, since a higher one slows MPI's side of each comparison.
    let (universe, _) =
        mpi::initialize_with_threading(threading_needed()).ok_or("MPI was already initialised")?;
    if universe.world().size() < 2 {
        return Err("a benchmark needs two ranks: run it as `mpirun -n 2 rankwire bench`".into());
    }
    let workloads =
        if options.workloads.is_empty() { Workload::value_variants() } else { &options.workloads };
    let mut runtime = Runtime::with_communicator(&universe.world(), Config::new().workers(1))?;
    runtime.run(|w| {
        let bench = Bench { w, world: SimpleCommunicator::world(), rounds: options.rounds };
        for workload in workloads {
            match workload {
                Workload::Roundtrip => calls::roundtrip(&bench)?,
                Workload::Rate => calls::rate(&bench)?,
                Workload::Histogram => tables::histogram(&bench)?,
                Workload::Gather => tables::gather(&bench)?,
                Workload::Bandwidth => bulk::bandwidth(&bench)?,
                Workload::Put => one_sided::put(&bench)?,
                Workload::Get => one_sided::get(&bench)?,
                Workload::Atomic => one_sided::atomic(&bench)?,
                Workload::Allocate => bulk::allocate(&bench)?,
                Workload::Multicast => multicast::multicast(&bench)?,
                Workload::Queue => queue::queue(&bench)?,
                Workload::Gpu => gpu::gpu(&bench, !options.workloads.is_empty())?,
                Workload::Idle => waiting::idle(&bench)?,
                Workload::Linger => waiting::linger(&bench)?,
            }
        }
        let peak = w.all_reduce(peak_resident_kib()?, u64::max)?;
        bench.print(
            "memory",
            format_args!("{:.1} MiB resident at most, in the largest rank", peak as f64 / 1024.0),
        );
        Ok(())
    })?;
    Ok(runtime.finish()?)
}

/// The MPI transport needs `Multiple`, and only a job on one host is sure not to choose it.
fn threading_needed() -> Threading {
    let variable = |name| std::env::var(name).ok().map(|value| value.trim().to_lowercase());
    let on_one_host =
        [("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("PMI_SIZE", "MPI_LOCALNRANKS")]
            .into_iter()
            .any(|(all, local)| variable(all).is_some() && variable(all) == variable(local));
    match variable("RANKWIRE_TRANSPORT").as_deref() {
        Some("shm" | "verbs") => Threading::Single,
        Some("mpi") => Threading::Multiple,
        _ if on_one_host => Threading::Single,
        _ => Threading::Multiple,
    }
}

fn peak_resident_kib() -> Outcome<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .ok_or("no VmHWM in /proc/self/status")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

struct Bench<'a> {
    w: &'a Worker,
    world: SimpleCommunicator,
    rounds: u32,
}

/// How a comparison is shown.
enum Figure {
    Nanoseconds,
    MillionsPerSecond,
    /// Of operations that each move so many bytes.
    GigabytesPerSecond(usize),
}

impl Bench<'_> {
    const SECONDS_PER_ROUND: f64 = 0.02;

    /// The worker that calls.
    fn is_first(&self) -> bool {
        self.w.id() == 0
    }

    /// The id, and the rank, of the worker that is called.
    fn last(&self) -> usize {
        self.w.size() - 1
    }

    fn is_last(&self) -> bool {
        self.w.id() == self.last()
    }

    fn print(&self, name: &str, text: std::fmt::Arguments<'_>) {
        if self.is_first() {
            println!("{name:<20} {text}");
        }
    }

    /// Times the two sides in turn, and prints their medians and the median of their ratios. Each
    /// side does as many operations as it is told, on all ranks together.
    fn compare(
        &self,
        name: &str,
        figure: Figure,
        ours: impl Fn(u64) -> Outcome,
        (peer, theirs): (&str, impl Fn(u64) -> Outcome),
    ) -> Outcome {
        let (our_count, their_count) = (self.calibrate(&ours)?, self.calibrate(&theirs)?);
        let show = |seconds: f64, count: u64| match figure {
            Figure::Nanoseconds => 1e9 * seconds / count as f64,
            Figure::MillionsPerSecond => count as f64 / seconds / 1e6,
            Figure::GigabytesPerSecond(bytes) => count as f64 * bytes as f64 / seconds / 1e9,
        };
        let round = |_| {
            Ok((
                show(self.time(&ours, our_count)?, our_count),
                show(self.time(&theirs, their_count)?, their_count),
            ))
        };
        let rounds = (0..self.rounds).map(round).collect::<Outcome<Vec<_>>>()?;
        let ours = median(rounds.iter().map(|round| round.0).collect());
        let theirs = median(rounds.iter().map(|round| round.1).collect());
        let ratio = median(rounds.iter().map(|round| round.0 / round.1).collect());
        let unit = match figure {
            Figure::Nanoseconds => "ns",
            Figure::MillionsPerSecond => "M/s",
            Figure::GigabytesPerSecond(_) => "GB/s",
        };
        self.print(
            name,
            format_args!(
                "rankwire {ours:>9.2} {unit:<4}  {peer:<6} {theirs:>9.2} {unit:<4}  ratio {ratio:.2}"
            ),
        );
        Ok(())
    }

    /// Warms a side up, and finds how many operations fill a round.
    fn calibrate(&self, side: &impl Fn(u64) -> Outcome) -> Outcome<u64> {
        side(1)?;
        let mut count = 1;
        while self.time(side, count)?.min(self.time(side, count)?) < Self::SECONDS_PER_ROUND / 1.5 {
            count *= 2;
        }
        Ok(count)
    }

    /// Seconds, as the first worker measured them.
    fn time(&self, side: &impl Fn(u64) -> Outcome, count: u64) -> Outcome<f64> {
        self.world.barrier();
        let start = Instant::now();
        side(count)?;
        Ok(self.w.broadcast(0, Some(start.elapsed().as_secs_f64()))?)
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn check(what: &str, got: u64, expected: u64) -> Outcome {
    if got == expected { Ok(()) } else { Err(format!("{what} gave {got}, not {expected}").into()) }
}
