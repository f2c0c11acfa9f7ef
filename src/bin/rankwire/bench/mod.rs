//! `rankwire bench`.

mod bulk;
mod calls;
mod client;
mod collectives;
mod echo;
mod gpu;
mod harness;
mod measurement;
mod merge;
mod messages;
mod mpi_side;
mod multicast;
mod one_sided;
mod output;
mod patterns;
mod plot;
mod queue;
mod ranks;
mod scale;
mod sweep;
mod tables;
mod waiting;
mod wide;
mod window;

use std::io::Write;
use std::path::PathBuf;

use clap::ValueEnum;
use harness::{Bench, Figure, check};
use measurement::Measurement;
use output::{Output, WriteLine};
use ranks::Ranks;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::Communicator;
use rankwire::mpi::{self, Threading};
use rankwire::{Config, Runtime};

use crate::Outcome;

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: all]. RANKWIRE_WORKERS applies to those that say "all workers";
    /// the others run with one worker in each rank
    workloads: Vec<Workload>,

    /// How often each side of a comparison runs, in alternation
    #[arg(long, default_value_t = 31, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// Leave out the sizes of `collectives` above so many bytes
    #[arg(long, value_name = "BYTES", default_value_t = 64 << 20, value_parser = clap::value_parser!(u64).range(8..))]
    max_bytes: u64,

    /// Print one JSON object for each measurement, with the hardware and settings, instead of a table
    #[arg(long)]
    json: bool,

    /// Also draw the results, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,

    /// Run only MPI's side, at MPI_THREAD_SINGLE, for as many other ranks on the same hosts and
    /// cores: `mpirun -n 2 rankwire bench : -n 2 rankwire bench --peer-only`
    #[arg(long, exclusive = true)]
    peer_only: bool,

    /// Measure nothing, but print one table from files of --json, without mpirun. Each file holds
    /// the jobs of one setting, and gives it its name
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["workloads", "rounds", "max_bytes", "json"])]
    merge: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// Call add-one on a u64 and wait for the reply, beside an MPI ping-pong
    Roundtrip,
    /// Send one-way calls with a u64 that the target sums, beside windows of 64 MPI messages
    Rate,
    /// The same, to two handlers in turn, so that no two calls share a header
    Alternation,
    /// All workers increment random cells of a cyclic table, beside MPI's message rate
    Histogram,
    /// All workers fetch random cells of a cyclic table, beside MPI's message rate
    Gather,
    /// All workers pass an empty barrier, beside MPI_Barrier
    Barrier,
    /// All workers send small calls to the first, beside MPI messages
    ManyToOne,
    /// All workers send small calls to all others, beside MPI messages
    AllToAll,
    /// All workers call random others in short steps, beside MPI_Alltoallv if each rank has one worker
    Wide,
    /// Round trips and streams with payloads from 8 bytes to 2 MiB, beside MPI messages
    Sweep,
    /// Send 1 MiB payloads that the target sums, as views and as buffers, beside MPI messages
    Bandwidth,
    /// Call with a 4 MiB buffer that the target returns, beside an MPI ping-pong
    Echo,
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
    /// Each collective on slices, with parts of 8 bytes to 64 MiB, beside MPI's
    Collectives,
    /// Pass messages between two processes through a queue, beside a Unix socket pair
    Queue,
    /// Take buffers from a GPU pool and move them between ranks, beside bare CUDA calls
    Gpu,
    /// The CPU time that a rank uses while it waits
    Idle,
    /// How soon a call runs when its sender goes off to compute
    Linger,
    /// Memory and the cost of an idle poll with 64 workers in one process, beside 2
    Scale,
    /// Round trips and one-way calls through a Client, beside a worker's own
    Client,
}

impl Workload {
    fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().to_owned()
    }

    fn takes_all_workers(self) -> bool {
        use Workload::*;
        matches!(self, Histogram | Gather | Barrier | ManyToOne | AllToAll | Wide)
    }

    fn run(self, bench: &Bench<'_>, options: &Options) -> Outcome {
        match self {
            Self::Roundtrip => {
                calls::roundtrip(bench).and_then(|()| sweep::single_round_trips(bench))
            }
            Self::Rate => calls::rate(bench),
            Self::Alternation => patterns::alternation(bench),
            Self::Histogram => tables::histogram(bench),
            Self::Gather => tables::gather(bench),
            Self::Barrier => patterns::barrier(bench),
            Self::ManyToOne => patterns::many_to_one(bench),
            Self::AllToAll => patterns::all_to_all(bench),
            Self::Wide => wide::wide(bench),
            Self::Sweep => sweep::sweep(bench),
            Self::Bandwidth => bulk::bandwidth(bench),
            Self::Echo => echo::echo(bench),
            Self::Put => one_sided::put(bench),
            Self::Get => one_sided::get(bench),
            Self::Atomic => one_sided::atomic(bench),
            Self::Allocate => bulk::allocate(bench),
            Self::Multicast => multicast::multicast(bench),
            Self::Collectives => collectives::collectives(bench, options.max_bytes as usize),
            Self::Queue => queue::queue(bench),
            Self::Gpu => gpu::gpu(bench, !options.workloads.is_empty()),
            Self::Idle => waiting::idle(bench),
            Self::Linger => waiting::linger(bench),
            Self::Client => client::client(bench),
            Self::Scale => scale::scale(bench),
        }
    }
}

pub fn run(options: &Options) -> Outcome {
    if !options.merge.is_empty() {
        return merge::run(&options.merge, options.plot.as_deref());
    }
    // The lowest level that works, since a higher one slows MPI's side of each comparison.
    let threading = if options.peer_only { Threading::Single } else { threading_needed() };
    let (universe, _) =
        mpi::initialize_with_threading(threading).ok_or("MPI was already initialised")?;
    let ranks = Ranks::divide(&universe.world(), options.peer_only)?;
    if !options.peer_only {
        // A reader that has left, as `head` does, is no reason to abort the job.
        let print = |line: &str| _ = writeln!(std::io::stdout(), "{line}");
        let outcome = run_workloads(options, &ranks, &Config::new(), &print);
        return outcome.and(ranks.dismiss_partner());
    }
    if let Err(error) = ranks.serve_partner() {
        // The other ranks may be waiting for this one, so MPI cannot be finalised.
        eprintln!("rankwire: {error}");
        universe.world().abort(1);
    }
    Ok(())
}

/// Runs the workloads that tell of a network, and writes their lines of `--json`. It leaves out MPI's
/// one-sided calls, which some MPIs lack at the thread level of a check. Collective.
pub fn run_for_check(
    world: &SimpleCommunicator,
    config: &Config,
    rounds: u32,
    write: WriteLine<'_>,
) -> Outcome {
    use Workload::*;
    let workloads = vec![
        Roundtrip,
        Rate,
        Bandwidth,
        Echo,
        Collectives,
        Histogram,
        Gather,
        Barrier,
        ManyToOne,
        AllToAll,
    ];
    let (plot, peer_only, merge) = Default::default();
    let options =
        Options { workloads, rounds, max_bytes: 1 << 20, json: true, plot, peer_only, merge };
    run_workloads(&options, &Ranks::divide(world, false)?, config, write)
}

fn run_workloads(
    options: &Options,
    ranks: &Ranks,
    config: &Config,
    write: WriteLine<'_>,
) -> Outcome {
    let world = &ranks.world;
    if world.size() < 2 {
        return Err("a benchmark needs two ranks: run it as `mpirun -n 2 rankwire bench`".into());
    }
    let was_named = !options.workloads.is_empty();
    let workloads = if was_named { &options.workloads } else { Workload::value_variants() };
    let output = Output::new(options, workloads.len(), world.rank() == 0, write);
    for alike in workloads.chunk_by(|a, b| a.takes_all_workers() == b.takes_all_workers()) {
        let config = config.clone();
        let config = if alike[0].takes_all_workers() { config } else { config.workers(1) };
        let mut runtime = Runtime::with_communicator(world, config.clone())?;
        output.describe_job(&mut runtime, &config, &ranks.peer_thread_level)?;
        runtime.run(|w| {
            let bench =
                Bench { w, world: &ranks.world, ranks, rounds: options.rounds, output: &output };
            for workload in alike {
                if bench.is_first() {
                    output.begin(workload.name())?;
                }
                workload.run(&bench, options)?;
            }
            Ok(())
        })?;
        runtime.finish()?;
    }
    output.finish(world)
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

/// A figure of `/proc/self/status`, such as `VmRSS`.
fn own_mebibytes(field: &str) -> Outcome<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let value = value.ok_or_else(|| format!("no {field} in /proc/self/status"))?;
    Ok(value.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
