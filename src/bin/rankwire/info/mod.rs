//! `rankwire info`. The field names here are those of `--json`, and stay for good.

mod text;
mod warnings;

use std::collections::HashSet;
use std::io::Write;
use std::time::{Duration, Instant};

use rankwire::internals::{self, Size, SystemInfo, Thread};
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, Destination, Source};
use rankwire::mpi::{self, Threading};
use rankwire::{Config, Runtime};
use serde::{Deserialize, Serialize};
use warnings::Warnings;

use crate::Outcome;

const CALLS_PER_PATH: usize = 11;
/// The most ranks in a job in which each calls all others.
const MAX_FULL_RANKS: usize = 64;
const CALL_LIMIT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    ranks: Vec<Rank>,
    problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize)]
struct Rank {
    rank: usize,
    #[serde(flatten)]
    system: SystemInfo,
    /// These three are empty if the job cannot start.
    threads: Vec<Thread>,
    port_in_use: Option<String>,
    paths: Vec<Path>,
    routed: bool,
}

#[derive(Serialize, Deserialize)]
struct Path {
    to: usize,
    transport: String,
    round_trip_ns: u64,
}

/// The message has the cause and the cure.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Problem {
    /// It keeps jobs from starting.
    fatal: bool,
    message: String,
}

pub fn run(options: &Options) -> Outcome {
    let warnings = Warnings::collect()?;
    let (universe, _) =
        mpi::initialize_with_threading(Threading::Multiple).ok_or("MPI was already initialised")?;
    let world = universe.world();
    let config = Config::new();
    let system = internals::system_info(&config, true);
    // An empty job's timeline must not replace that of a real one.
    let is_timed = std::env::var_os("RANKWIRE_TIMELINE").is_some_and(|path| !path.is_empty());
    let config = if is_timed { config.timeline("/dev/null") } else { config };

    let (threads, port_in_use, paths, routed) = Default::default();
    let mut rank =
        Rank { rank: world.rank() as usize, system, threads, port_in_use, paths, routed };
    let failure = try_paths(&world, config, &mut rank).err();
    let mut problems: Vec<_> = failure
        .map(|error| Problem { fatal: true, message: error.to_string() })
        .into_iter()
        .collect();
    let notices = warnings.take().into_iter().chain(doubts(&rank.system));
    problems.extend(notices.map(|message| Problem { fatal: false, message }));

    let Some(report) = gather(&world, rank, problems)? else { return Ok(()) };
    let printed =
        if options.json { serde_json::to_string(&report)? + "\n" } else { text::write(&report) };
    // A reader that has left, as `head` does, has had what it wanted.
    let _ = std::io::stdout().write_all(printed.as_bytes());
    match report.problems.iter().any(|problem| problem.fatal) {
        true => Err("a job cannot start here".into()),
        false => Ok(()),
    }
}

/// How far ahead of a rank those lie that it calls: all in a small job, and the powers of two in a
/// large one. Every rank is still called, from near and from far.
fn steps(ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks).filter(move |step| ranks <= MAX_FULL_RANKS || step.count_ones() <= 1)
}

/// Starts a real job, and calls the ranks that `steps` chooses.
fn try_paths(world: &SimpleCommunicator, config: Config, rank: &mut Rank) -> rankwire::Result<()> {
    let mut runtime = Runtime::with_communicator(world, config)?;
    let startup = internals::startup_info(&runtime);
    let mut paths = runtime.run(|w| {
        let mut paths = Vec::new();
        for step in steps(w.ranks()).filter(|_| w.index() == 0) {
            let to = (w.rank() + step) % w.ranks();
            let mut times = Vec::new();
            for _ in 0..CALLS_PER_PATH {
                let start = Instant::now();
                let answer = w.call(to * w.workers(), |w, ()| w.rank(), ());
                assert_eq!(answer.timeout(CALL_LIMIT).wait()?, to, "another rank answered");
                times.push(start.elapsed().as_nanos() as u64);
            }
            times.sort_unstable();
            let transport = startup.transports[to].clone();
            paths.push(Path { to, transport, round_trip_ns: times[CALLS_PER_PATH / 2] });
        }
        paths.sort_by_key(|path| path.to);
        Ok(paths)
    })?;
    (rank.threads, rank.port_in_use, rank.paths) =
        (startup.threads, startup.port, paths.swap_remove(0));
    rank.routed = startup.is_routed;
    runtime.finish()
}

/// What may trouble a larger job than this one.
fn doubts(SystemInfo { host, ports, device_faults, limits, .. }: &SystemInfo) -> Vec<String> {
    let mut doubts: Vec<_> = device_faults.iter().map(|fault| format!("{host}: {fault}")).collect();
    if !ports.is_empty() && !ports.iter().any(|port| port.active) {
        doubts.push(format!(
            "{host}: every RDMA port is down, so other hosts are reached over MPI. Check the cable, \
             and the subnet manager or the interface."
        ));
    }
    if let Some(limit) = limits.locked_memory_bytes.filter(|_| !ports.is_empty()) {
        doubts.push(format!(
            "{host}: the locked-memory limit of {} bounds all buffers, and slows large calls. Raise it \
             (ulimit -l unlimited, in the environment that mpirun gives the ranks).",
            Size(limit as usize)
        ));
    }
    doubts
}

/// Over MPI, which works even if the runtime does not. Rank 0 gets the report.
fn gather(
    world: &SimpleCommunicator,
    rank: Rank,
    problems: Vec<Problem>,
) -> Outcome<Option<Report>> {
    if world.rank() != 0 {
        world.process_at_rank(0).send(&serde_json::to_vec(&(rank, problems))?[..]);
        return Ok(None);
    }
    let mut report = Report { version: env!("CARGO_PKG_VERSION"), ranks: vec![rank], problems };
    let mut seen = HashSet::<_>::from_iter(report.problems.iter().cloned());
    for other in 1..world.size() {
        let (rank, problems): (Rank, Vec<Problem>) =
            serde_json::from_slice(&world.process_at_rank(other).receive_vec().0)?;
        report.ranks.push(rank);
        report.problems.extend(problems.into_iter().filter(|problem| seen.insert(problem.clone())));
    }
    Ok(Some(report))
}
