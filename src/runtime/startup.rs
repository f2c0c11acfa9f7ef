//! Start-up. All ranks take each step together, and agree on how it went before the next.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::connect::{self, Network};
use super::openmp;
use super::peers::{self, PeerInfo};
use super::placement::Placement;
use super::report::timeline::TimelineFile;
use crate::config::{Config, Idle, Settings, Transport};
use crate::error::{Error, Result};
use crate::log::report;
use crate::memory::{HeapLimits, HostBudget, HostMemory};
use crate::metrics::ProgramSpans;
use crate::platform::blocking_pool::{BlockingPool, MAX_HELPERS};
use crate::platform::bootstrap::Bootstrap;
use crate::platform::{clock, simulation};
use crate::protocol::hosts::Hosts;
use crate::protocol::shape::Shape;
use crate::sys::cgroup::{MemoryCgroup, Paging};
use crate::sys::limits::{has_strict_overcommit, huge_page_bytes};
use crate::sys::mapping::Mapping;
use crate::sys::{stack, topology};
use crate::transport::{self, Fabric, HostLayout, LocalRank};
use crate::units::Size;
use crate::worker::Rank;

/// A rank that is connected to all the others, and has started no threads but its pollers.
pub(super) struct Connected {
    pub rank: Arc<Rank>,
    pub placement: Placement,
    pub timeline: Option<TimelineFile>,
    /// The stack size of each thread that runs the program's code.
    pub stack_bytes: usize,
    pub helpers: Arc<BlockingPool>,
}

/// Takes a rank through start-up, until it has a path to every other. Collective.
pub(super) fn connect(
    bootstrap: &dyn Bootstrap,
    networks: Vec<Network>,
    config: &Config,
) -> Result<Connected> {
    peers::check_builds(bootstrap)?;
    let mut settings = bootstrap.agree(Settings::load(config, bootstrap.rank() == 0))?;
    let peers = peers::gather(bootstrap, &settings)?;
    settings.summary = peers[0].summary;
    let path = settings.timeline.as_deref().filter(|_| bootstrap.rank() == 0);
    let timeline = bootstrap.agree(path.map(TimelineFile::create).transpose())?;

    let hosts = Arc::new(Hosts::new(&Vec::from_iter(peers.iter().map(|peer| peer.host))));
    let on_host = transport::neighbours(&hosts, bootstrap.rank());
    let placement =
        place(bootstrap, &peers, &on_host, &settings, settings.pin && !config.is_standalone());
    if exceeds_cpu_quota(&peers, &on_host, bootstrap.rank(), settings.workers)
        && !Settings::is_given(config, "spin_time")
    {
        report!(info, "the workers outnumber their CPU quota, so they sleep without spinning");
        settings.spin_time = Duration::ZERO;
    }

    // A forced network also carries the lanes between the ranks of a host.
    let sharing = match settings.transport {
        Transport::Auto => find_sharing(bootstrap, &peers, &on_host).into(),
        Transport::Shm => hosts.clone(),
        Transport::Verbs | Transport::Mpi => Hosts::new(&Vec::from_iter(0..peers.len())).into(),
    };
    let neighbours = transport::neighbours(&sharing, bootstrap.rank());
    let shape = Shape { ranks: bootstrap.ranks(), workers: settings.workers };
    let memory_layout = HostLayout::new(shape, &sharing, bootstrap.rank(), &settings);
    // The heaps of all simulated ranks lie in one address space.
    let mapped_ranks = if simulation::is_active() { bootstrap.ranks() } else { neighbours.len() };
    let all_limits = bootstrap.all_gather(HeapLimits::new(settings.memory_limit, mapped_ranks));
    let limits: Vec<_> = neighbours.iter().map(|&rank| all_limits[rank]).collect();
    let lane_bytes = memory_layout.bytes();
    let sizes = [
        lane_bytes.next_multiple_of(huge_page_bytes()),
        limits.iter().map(|rank| rank.address_space()).sum(),
    ];
    let [lanes, buffers] = bootstrap.map_shared(&neighbours, sizes)?;

    let mut nodes: Vec<_> = placement.by_thread_index().map(|binding| binding.zone).collect();
    nodes.sort_unstable();
    nodes.dedup();
    let zones = placement
        .by_thread_index()
        .map(|binding| nodes.partition_point(|&node| node < binding.zone))
        .collect();
    let memory = HostMemory::new(
        buffers,
        &limits,
        neighbours.partition_point(|&rank| rank < bootstrap.rank()),
        &nodes,
    );
    let (segment, routing) = memory_layout.place(lanes.clone());
    let local = LocalRank::new(shape, bootstrap.rank(), segment, sharing, memory, zones, routing);
    for (index, binding) in placement.by_thread_index().enumerate() {
        binding.zone.inspect(|&zone| local.place_inbox(index, zone));
    }
    if !simulation::is_active() {
        let budget = HostBudget::find(on_host.len(), settings.memory_limit);
        budget.into_iter().for_each(|budget| local.memory.keep_within(budget));
        commit_lanes(bootstrap, &lanes, lane_bytes, bootstrap.rank() == neighbours[0])?;
    }

    let mux = connect::open(bootstrap, networks, &peers, &local, &settings, &placement)?;
    let job = bootstrap.nonce();
    // The ranks leave that collective together, as nearly as they can without a common clock.
    let start = peers[0].timeline.then(clock::now);
    if timeline.is_some() && ProgramSpans::are_hidden() {
        report!(
            warn,
            "the timeline will lack the program's own spans: add rankwire::timeline_layer() to its subscriber"
        );
    }
    let stack_bytes = choose_stack(bootstrap, &settings);
    let helpers = BlockingPool::new(placement.helpers.clone(), stack_bytes);
    let fabric = Fabric::new(local, mux);
    let rank = Rank::new(fabric, settings, hosts, job, start, bootstrap.aborter());
    Ok(Connected { rank, placement, timeline, stack_bytes, helpers })
}

/// Whether the workers that share this rank's CPU quota would use it up by spinning. The kernel would
/// then stop them all for the rest of each period.
fn exceeds_cpu_quota(peers: &[PeerInfo], on_host: &[usize], me: usize, workers: usize) -> bool {
    let sharers = on_host.iter().filter(|&&rank| peers[rank].cpu_quota == peers[me].cpu_quota);
    peers[me].cpu_quota.is_some_and(|quota| (sharers.count() * workers) as f64 > quota.cpus)
}

/// Groups the ranks that can share memory, and warns if a host has several groups. Collective.
fn find_sharing(bootstrap: &dyn Bootstrap, peers: &[PeerInfo], on_host: &[usize]) -> Hosts {
    let reached = bootstrap.all_gather(bootstrap.first_to_share_with(on_host));
    let mut firsts = BTreeMap::new();
    let first_of = |(rank, reached)| *firsts.entry(reached).or_insert(rank);
    let lowest = Vec::from_iter(reached.into_iter().enumerate().map(first_of));
    let apart = (0..peers.len()).find(|&rank| lowest[rank] != peers[rank].host);
    if let Some(rank) = apart.filter(|_| bootstrap.rank() == 0) {
        report!(
            warn,
            "rank {rank} on {} cannot share memory with rank {} there, so their calls take the network. \
             Give a host's ranks one user and one network namespace, as in one container.",
            peers[rank].host_name,
            peers[rank].host,
        );
    }
    Hosts::new(&lowest)
}

/// Takes the pages of the `lanes` now, if the kernel might otherwise refuse one with SIGBUS. One rank
/// does so for all that share them, once each has placed its part. Collective.
fn commit_lanes(
    bootstrap: &dyn Bootstrap,
    lanes: &Mapping,
    bytes: usize,
    is_first: bool,
) -> Result<()> {
    // Rings that are never used must not take the job past the limit of its control group.
    let fits = || MemoryCgroup::own().is_none_or(|it| bytes < it.room(Paging::Swappable) / 2);
    let must_commit = is_first && has_strict_overcommit() && fits();
    if bootstrap.sum([must_commit.into()]) == [0] {
        return Ok(());
    }
    let committed = if must_commit { lanes.populate(0, bytes) } else { Ok(()) };
    bootstrap.agree(committed.map_err(|error| {
        Error::startup(format!("cannot take {} for the host's lanes: {error}", Size(bytes)))
    }))
}

/// Returns the stack size of the threads that run the program's code. It warns if worker 0 has less.
fn choose_stack(bootstrap: &dyn Bootstrap, settings: &Settings) -> usize {
    let Some(bytes) = settings.stack_bytes else {
        return stack::default_bytes(settings.workers + MAX_HELPERS);
    };
    if let Some(own) = stack::of_this_thread().filter(|&own| own < bytes && bootstrap.rank() == 0) {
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

/// Decides where this rank's threads run. Collective.
fn place(
    bootstrap: &dyn Bootstrap,
    peers: &[PeerInfo],
    on_host: &[usize],
    settings: &Settings,
    pin: bool,
) -> Placement {
    let (workers, pollers) = (settings.workers, settings.service_threads);
    // A simulation must not depend on the machine's CPUs, and has none to spare.
    if simulation::is_active() {
        return Placement::unpinned(workers, pollers, 1, 0);
    }
    let allowed = &peers[bootstrap.rank()].cpus;
    let overlaps = |rank: &&usize| peers[**rank].cpus.iter().any(|cpu| allowed.contains(cpu));
    let sharing: Vec<_> = on_host.iter().filter(overlaps).copied().collect();
    openmp::warn_of_binding(bootstrap, sharing.len() * workers, allowed);
    // Ranks whose sets overlap without being equal have no fair shares.
    if !pin || sharing.is_empty() || sharing.iter().any(|&rank| peers[rank].cpus != *allowed) {
        return Placement::unpinned(workers, pollers, sharing.len(), allowed.len());
    }
    if workers > allowed.len()
        && peers.iter().position(|peer| workers > peer.cpus.len()) == Some(bootstrap.rank())
    {
        report!(
            warn,
            "rank {} has {workers} workers but may use only the CPUs {allowed:?}. If the host has more, \
             run mpirun with --bind-to none, or with --map-by slot:PE={workers}.",
            bootstrap.rank(),
        );
    }
    let turn = sharing
        .iter()
        .position(|&rank| rank == bootstrap.rank())
        .expect("its CPUs overlap themselves");
    let mut placement =
        Placement::pinned(workers, pollers, &topology::describe(allowed), turn, sharing.len());
    if settings.idle == Idle::Spin {
        placement.reserve_poller_cpus();
    }
    report!(debug, "rank {}: {placement:?}", bootstrap.rank());
    placement
}
