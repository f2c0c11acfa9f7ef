//! `rankwire info`. The field names here are those of `--json`, and stay for good.

mod paths;
mod text;
mod warnings;

use std::collections::HashSet;
use std::io::Write;

use paths::Path;
pub use paths::steps;
use rankwire::internals::{self, PortInUse, Size, SystemInfo, Thread};
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, Destination, Source};
use rankwire::mpi::{self, Threading};
use rankwire::{Config, Runtime};
use serde::{Deserialize, Serialize};
pub use warnings::Warnings;

use crate::Outcome;

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    ranks: Vec<Rank>,
    problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize)]
struct Rank {
    rank: usize,
    #[serde(flatten)]
    system: SystemInfo,
    /// These four are empty if the job cannot start.
    threads: Vec<Thread>,
    port_in_use: Option<String>,
    nic: Option<PortInUse>,
    paths: Vec<Path>,
    routed: bool,
}

/// The message has the cause and the cure.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Problem {
    /// It keeps jobs from starting.
    fatal: bool,
    message: String,
}

pub fn run(options: &Options) -> Outcome {
    let warnings = Warnings::collect(|_| ())?;
    let (universe, _) =
        mpi::initialize_with_threading(Threading::Multiple).ok_or("MPI was already initialised")?;
    let Some(report) = survey(&universe.world(), Config::new(), &warnings)? else { return Ok(()) };
    let printed =
        if options.json { serde_json::to_string(&report)? + "\n" } else { text::write(&report) };
    // A reader that has left, as `head` does, has had what it wanted.
    let _ = std::io::stdout().write_all(printed.as_bytes());
    match report.problems.iter().any(|problem| problem.fatal) {
        true => Err("a job cannot start here".into()),
        false => Ok(()),
    }
}

/// Describes and tries every rank. Rank 0 gets the report. Collective.
pub fn survey(
    world: &SimpleCommunicator,
    config: Config,
    warnings: &Warnings,
) -> Outcome<Option<Report>> {
    let system = internals::system_info(&config, true);
    // An empty job's timeline must not replace that of a real one.
    let is_timed = std::env::var_os("RANKWIRE_TIMELINE").is_some_and(|path| !path.is_empty());
    let config = if is_timed { config.timeline("/dev/null") } else { config };

    let (threads, port_in_use, nic, paths, routed) = Default::default();
    let mut rank =
        Rank { rank: world.rank() as usize, system, threads, port_in_use, nic, paths, routed };
    let failure = try_paths(world, config, &mut rank).err();
    let mut problems: Vec<_> = failure
        .map(|error| Problem { fatal: true, message: error.to_string() })
        .into_iter()
        .collect();
    let notices = warnings.take().into_iter().chain(doubts(&rank));
    problems.extend(notices.map(|message| Problem { fatal: false, message }));

    let mut report = gather(world, rank, problems)?;
    if let Some(Report { ranks, problems, .. }) = &mut report {
        problems.extend(idle_ports(ranks).map(|message| Problem { fatal: false, message }));
    }
    Ok(report)
}

/// Starts a real job, and tries its paths.
fn try_paths(world: &SimpleCommunicator, config: Config, rank: &mut Rank) -> rankwire::Result<()> {
    let mut runtime = Runtime::with_communicator(world, config)?;
    let startup = internals::startup_info(&runtime);
    rank.paths = runtime.run(|w| paths::try_all(w, &startup.transports))?.swap_remove(0);
    rank.port_in_use = startup.port.as_ref().map(|port| port.description.clone());
    (rank.threads, rank.nic, rank.routed) = (startup.threads, startup.port, startup.is_routed);
    runtime.finish()
}

/// What may trouble a larger job than this one.
fn doubts(Rank { system, nic, .. }: &Rank) -> Vec<String> {
    let SystemInfo { host, ports, device_faults, unusable_gpus, limits, .. } = system;
    let faults = device_faults.iter().chain(unusable_gpus);
    let mut doubts: Vec<_> = faults.map(|fault| format!("{host}: {fault}")).collect();
    if !ports.is_empty() && !ports.iter().any(|port| port.active) {
        doubts.push(format!(
            "{host}: every RDMA port is down, so other hosts are reached over MPI. Check the cable, \
             and the subnet manager or the interface."
        ));
    }
    // A job that uses a port has warned of it.
    let would_matter = limits.locked_memory_is_scarce && !ports.is_empty() && nic.is_none();
    if let Some(limit) = limits.locked_memory_bytes.filter(|_| would_matter) {
        doubts.push(format!(
            "{host}: the locked-memory limit of {} bounds all buffers, and slows large calls. Raise it \
             (ulimit -l unlimited, in the environment that mpirun gives the ranks).",
            Size(limit as usize)
        ));
    }
    doubts
}

/// Says that the first host has fewer ranks than ports of the speed in use, if it has.
fn idle_ports(ranks: &[Rank]) -> Option<String> {
    let (SystemInfo { host, ports, .. }, nic) = (&ranks[0].system, ranks[0].nic.as_ref()?);
    let on_host = ranks.iter().filter(|rank| rank.system.host == *host).count();
    let alike =
        ports.iter().filter(|it| it.active && it.defect.is_none() && it.megabits == nic.megabits);
    let alike = alike.count();
    (on_host < alike).then(|| {
        format!(
            "{host} has {alike} ports of {}, and its ranks use {on_host}: a rank uses one. If bandwidth \
             matters, start a rank for each port.",
            text::speed(nic.megabits)
        )
    })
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
