//! Start-up. All ranks take each step together, and agree on how it went before the next.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::openmp;
use super::placement::Placement;
use super::timeline::Destination;
use super::world::World;
use crate::config::{Config, Idle, Settings, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::memory::{HostMemory, Limits};
use crate::platform::blocking_pool::{BlockingPool, MAX_HELPERS};
use crate::protocol::shape::Shape;
use crate::sys::mapping::{HUGE_PAGE, Mapping, memory_file};
use crate::sys::process::host_name;
use crate::sys::{sched, stack, topology};
use crate::transport::shm::{Layout, Segment};
use crate::transport::{self, Fabric, LocalRank};
use crate::units::Size;
use crate::worker::{Rank, build_identity};

/// What each rank tells the others first.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    pub host_name: String,
    /// The lowest rank on its host.
    pub host: usize,
    cpus: Vec<usize>,
    settings: Vec<String>,
    /// Of these three, rank 0's count. The nonce names the job.
    nonce: u64,
    summary: bool,
    timeline: bool,
}

/// A rank that is connected to all the others, and has none of its own threads yet.
pub(super) struct Connected {
    pub rank: Arc<Rank>,
    pub placement: Placement,
    pub timeline: Option<Destination>,
    /// The stack of each thread that runs the program's code.
    pub stack_bytes: usize,
    pub helpers: Arc<BlockingPool>,
}

pub(super) fn connect(world: &World, config: &Config) -> Result<Connected> {
    // First, and in a form that cannot change: two builds may not even agree on later messages.
    let builds = world.all_gather(build_identity());
    if let Some(other) = builds.iter().position(|&build| build != builds[0]) {
        return Err(Error::startup(format!(
            "rank {other} runs a different build of the program than rank 0. Give all hosts the same executable."
        )));
    }
    let mut settings = world.agree(Settings::load(config, world.rank == 0))?;
    let everyone = world.all_gather(Introduction {
        host_name: host_name(),
        host: world.first_on_host(),
        cpus: sched::allowed_cpus().unwrap_or_default(),
        settings: settings.shared(),
        nonce: RandomState::new().hash_one(std::process::id()),
        summary: settings.summary,
        timeline: settings.timeline.is_some(),
    });
    compare_settings(&everyone)?;
    settings.summary = everyone[0].summary;
    let path = settings.timeline.as_deref().filter(|_| world.rank == 0);
    let timeline = world.agree(path.map(Destination::create).transpose())?;

    let hosts: Vec<_> = everyone.iter().map(|rank| rank.host).collect();
    let on_host = transport::neighbours(&hosts, world.rank);
    let local_rank =
        on_host.iter().position(|&rank| rank == world.rank).expect("a rank is on its own host");
    let placement =
        place(world, &everyone, &on_host, &settings, settings.pin && !config.is_standalone());

    let hosts = match settings.transport {
        Transport::Auto | Transport::Shm => hosts,
        Transport::Verbs | Transport::Mpi => (0..world.ranks).collect(),
    };
    let neighbours = transport::neighbours(&hosts, world.rank);
    let shape = Shape { ranks: world.ranks, workers: settings.workers };
    let layout = Layout::new(neighbours.len() * shape.threads_per_rank(), settings.lane_bytes);
    let all_limits = world.all_gather(Limits::new(settings.memory_limit, neighbours.len()));
    let limits: Vec<_> = neighbours.iter().map(|&rank| all_limits[rank]).collect();
    let sizes = [
        layout.bytes().next_multiple_of(HUGE_PAGE),
        limits.iter().map(|rank| rank.address_space()).sum(),
    ];
    let [lanes, buffers] = map_shared(world, &neighbours, sizes, everyone[0].nonce)?;

    let mut nodes: Vec<_> = placement.callable().map(|spot| spot.zone).collect();
    nodes.sort_unstable();
    nodes.dedup();
    let zones =
        placement.callable().map(|spot| nodes.partition_point(|&node| node < spot.zone)).collect();
    let memory = HostMemory::new(
        buffers,
        &limits,
        neighbours.partition_point(|&rank| rank < world.rank),
        &nodes,
    );
    let local =
        LocalRank::new(shape, world.rank, Segment::new(lanes, layout), hosts, memory, zones);
    for (index, spot) in placement.callable().enumerate() {
        spot.zone.inspect(|&zone| local.place_inbox(index, zone));
    }

    #[cfg(feature = "mpi")]
    let networks = super::paths::open(world, &everyone, &local, &settings, &placement)?;
    #[cfg(not(feature = "mpi"))]
    let networks = None;
    let job = world.all_gather(RandomState::new().hash_one(SystemTime::now()))[0];
    // The ranks leave that collective together, as nearly as they can without a common clock.
    let start = everyone[0].timeline.then(Instant::now);
    let stack_bytes = choose_stack(world, &settings);
    let helpers = BlockingPool::new(placement.helpers.clone(), stack_bytes);
    let fabric = Fabric::new(local, networks);
    let rank = Rank::new(fabric, settings, local_rank, job, start, world.aborter());
    Ok(Connected { rank, placement, timeline, stack_bytes, helpers })
}

fn choose_stack(world: &World, settings: &Settings) -> usize {
    let Some(bytes) = settings.stack_bytes else {
        return stack::default_bytes(settings.workers + MAX_HELPERS);
    };
    if let Some(own) = stack::of_this_thread().filter(|&own| own < bytes && world.rank == 0) {
        report!(
            warn,
            "RANKWIRE_STACK_BYTES is {}, but worker 0 runs on the calling thread, whose stack is {}. \
             Raise ulimit -s, or start the runtime on a thread with a larger stack.",
            Size(bytes),
            Size(own),
        );
    }
    bytes
}

fn compare_settings(everyone: &[Introduction]) -> Result<()> {
    for (rank, other) in everyone.iter().enumerate() {
        if let Some((first, theirs)) =
            everyone[0].settings.iter().zip(&other.settings).find(|(a, b)| a != b)
        {
            let message = format!(
                "rank 0 has {first}, but rank {rank} on {} has {theirs}. All ranks must agree on it: \
                 Open MPI passes a variable to other hosts only with mpirun -x NAME.",
                other.host_name,
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
    }
    Ok(())
}

/// Collective. Decides where this rank's threads run.
fn place(
    world: &World,
    everyone: &[Introduction],
    on_host: &[usize],
    settings: &Settings,
    pin: bool,
) -> Placement {
    let allowed = &everyone[world.rank].cpus;
    let overlaps = |rank: &&usize| everyone[**rank].cpus.iter().any(|cpu| allowed.contains(cpu));
    let sharing: Vec<_> = on_host.iter().filter(overlaps).copied().collect();
    let (workers, services) = (settings.workers, settings.service_threads);
    openmp::warn_of_binding(world, sharing.len() * workers, allowed);
    // Ranks whose sets overlap without being equal have no fair shares.
    if !pin || sharing.is_empty() || sharing.iter().any(|&rank| everyone[rank].cpus != *allowed) {
        return Placement::unpinned(workers, services, sharing.len(), allowed.len());
    }
    if workers > allowed.len()
        && everyone.iter().position(|rank| workers > rank.cpus.len()) == Some(world.rank)
    {
        report!(
            warn,
            "rank {} has {workers} workers but may use only the CPUs {allowed:?}. If the host has more, \
             run mpirun with --bind-to none, or with --map-by slot:PE={workers}.",
            world.rank,
        );
    }
    let turn =
        sharing.iter().position(|&rank| rank == world.rank).expect("its CPUs overlap themselves");
    let mut placement =
        Placement::pinned(workers, services, &topology::describe(allowed), turn, sharing.len());
    if settings.idle == Idle::Spin {
        placement.reserve_service_cpus();
    }
    report!(debug, "rank {}: {placement:?}", world.rank);
    placement
}

/// Collective. Maps the memory that `neighbours` share, in two parts: for lanes and for buffers.
#[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
fn map_shared(
    world: &World,
    neighbours: &[usize],
    sizes: [usize; 2],
    nonce: u64,
) -> Result<[Mapping; 2]> {
    let bytes = sizes[0] + sizes[1];
    #[cfg(feature = "mpi")]
    let file = share_file(world, neighbours, bytes, nonce)?;
    #[cfg(not(feature = "mpi"))]
    let file: Option<std::os::fd::OwnedFd> = None;
    let map = |offset, len| match &file {
        Some(file) => Mapping::shared(file, offset, len),
        // Under strict overcommit private memory is charged in full, and a file's only as used.
        None => Mapping::private(len).or_else(|_| Mapping::shared(memory_file(len)?, 0, len)),
    };
    let mapped = map(0, sizes[0]).and_then(|lanes| Ok([lanes, map(sizes[0], sizes[1])?]));
    world.agree(mapped.map_err(|error| {
        Error::startup(format!(
            "cannot map {} of address space for lanes and buffers: {error}. Raise ulimit -v, or lower \
             RANKWIRE_LANE_BYTES and RANKWIRE_MEMORY_LIMIT.",
            Size(bytes),
        ))
    }))
}

/// Collective. The first of `neighbours` makes a file in memory, and hands it to the others.
#[cfg(feature = "mpi")]
fn share_file(
    world: &World,
    neighbours: &[usize],
    bytes: usize,
    nonce: u64,
) -> Result<Option<std::os::fd::OwnedFd>> {
    use std::io;
    use std::os::fd::AsFd;

    use crate::sys::fd_passing::{Giver, Taker};

    let first = neighbours[0];
    let (gives, takes) = (world.rank == first && neighbours.len() > 1, world.rank != first);
    let name = format!("rankwire-{nonce:016x}-{first}");
    let explain = |error: io::Error| {
        if error.kind() == io::ErrorKind::FileTooLarge {
            return Error::startup(format!("cannot map the host's shared memory: {error}."));
        }
        Error::startup(format!(
            "cannot share memory with the other ranks on its host: {error}. They must have one user and \
             one network namespace, and be fewer than net.core.somaxconn; otherwise set RANKWIRE_TRANSPORT to verbs or mpi."
        ))
    };
    let offer = gives.then(|| Ok((Giver::listen(&name)?, memory_file(bytes)?)));
    let offer = world.agree(offer.transpose().map_err(explain))?;
    let taker = world.agree(takes.then(|| Taker::connect(&name)).transpose().map_err(explain))?;
    let given = offer.map(|(giver, file)| giver.give(file.as_fd()).map(|()| file));
    let given = world.agree(given.transpose().map_err(explain))?;
    Ok(world.agree(taker.map(Taker::take).transpose().map_err(explain))?.or(given))
}
