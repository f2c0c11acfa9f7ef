//! Choosing a network for each pair of ranks that share no memory, opening it, and draining it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mpi::Threading;

use super::placement::{Placement, Spot};
use super::rdma::{self, Adapter};
use super::startup::Introduction;
use super::world::World;
use crate::config::{Settings, Transport};
use crate::error::{Error, Result};
use crate::log::report;
use crate::memory::PacketPool;
use crate::protocol::credit::Window;
use crate::sys::mpi::Comm;
use crate::transport::LocalRank;
use crate::transport::mpi::MpiNetwork;
use crate::transport::network::{Exchange, Networks};

const DRAIN_LIMIT: Duration = Duration::from_secs(10);

/// Collective. `None` if shared memory reaches every rank.
pub(super) fn open(
    world: &World,
    everyone: &[Introduction],
    local: &Arc<LocalRank>,
    settings: &Settings,
    placement: &Placement,
) -> Result<Option<Arc<Networks>>> {
    let name = |rank: usize| format!("rank {rank} on {}", everyone[rank].host_name);
    let elsewhere = everyone.iter().position(|rank| rank.host != everyone[0].host);
    let (Some(comm), 2..) = (&world.comm, world.ranks) else { return Ok(None) };
    match (settings.transport, elsewhere) {
        (Transport::Auto | Transport::Shm, None) => {
            if world.rank == 0 {
                report!(info, "all {} ranks are on one host, and use shared memory", world.ranks);
            }
            return Ok(None);
        }
        (Transport::Shm, Some(other)) => {
            let (first, other) = (name(0), name(other));
            return Err(Error::startup(format!(
                "RANKWIRE_TRANSPORT=shm, but {first} and {other} are on different hosts. Use auto."
            )));
        }
        _ => {}
    }

    let adapter = open_adapter(world, everyone, settings, placement)?;
    // For each rank, the kind of fabric that its port is on, or why it has none.
    let fabrics = world.all_gather(adapter.as_ref().map(Adapter::fabric).map_err(String::clone));
    let share_fabric = |a: usize, b: usize| fabrics[a].is_ok() && fabrics[a] == fabrics[b];
    if let Some(odd) = (0..world.ranks).find(|&rank| !share_fabric(0, rank)) {
        let why = match (&fabrics[0], &fabrics[odd]) {
            (_, Err(why)) => format!("{}: {why}", name(odd)),
            (first, Ok(other)) => format!(
                "{} is on {}, but {} on {other}",
                name(0),
                first.as_deref().unwrap_or("no fabric"),
                name(odd)
            ),
        };
        match settings.transport {
            Transport::Verbs => {
                return Err(Error::startup(format!(
                    "RANKWIRE_TRANSPORT=verbs, but {why}. Use auto to fall back to MPI."
                )));
            }
            // A cluster with no RDMA at all is no surprise to its user.
            Transport::Auto if world.rank == 0 && fabrics.iter().any(Result::is_ok) => {
                report!(warn, "some pairs of ranks fall back from verbs to MPI: {why}");
            }
            Transport::Auto if world.rank == 0 => {
                report!(info, "the hosts fall back from verbs to MPI: {why}")
            }
            _ => {}
        }
    }
    let remote = (0..world.ranks).filter(|&rank| local.position_of(rank).is_none());
    let (over_verbs, over_mpi): (Vec<_>, Vec<_>) =
        remote.partition(|&rank| share_fabric(world.rank, rank));
    report!(
        info,
        "{} reaches ranks {over_verbs:?} over verbs, {over_mpi:?} over MPI, and the rest through shared memory",
        name(world.rank)
    );

    let mut allocators = HashMap::new();
    let mut allocator = |spot: &Spot| {
        allocators.entry(spot.zone).or_insert_with(|| Arc::new(PacketPool::new(spot.zone))).clone()
    };
    let zones = rdma::Zones {
        callable: placement.callable().map(&mut allocator).collect(),
        services: placement.services.iter().map(allocator).collect(),
    };
    let window = Window::new(settings.lane_bytes, local.shape.threads());
    let hosts = everyone.iter().map(|rank| rank.host_name.clone()).collect();
    let exchange = Exchange::new(local.clone(), window, &zones.callable, hosts);
    let is_limited = !over_verbs.is_empty() && crate::sys::mapping::locked_memory_limit().is_some();
    let mut networks =
        Networks::new(exchange.clone(), !world.all_gather(is_limited).contains(&true));

    world.agree(if over_mpi.is_empty() { Ok(()) } else { check_threading(comm.threading()) })?;
    let adapter = adapter.ok().filter(|_| !over_verbs.is_empty());
    if let Some(network) =
        rdma::connect(world, adapter, &exchange, settings, placement, &zones, &over_verbs)?
    {
        networks.add(network, &over_verbs);
    }
    let start = || MpiNetwork::start(comm.clone(), exchange, &placement.services[0].cpus);
    let started = (!over_mpi.is_empty()).then(start).transpose();
    let started =
        started.map(|network| network.map(|network| networks.add(Box::new(network), &over_mpi)));
    world.agree(started).inspect_err(|_| networks.stop())?;
    Ok(Some(Arc::new(networks)))
}

/// Collective. The inner error says why this rank has no port.
fn open_adapter(
    world: &World,
    everyone: &[Introduction],
    settings: &Settings,
    placement: &Placement,
) -> Result<Result<Adapter, String>> {
    if settings.transport == Transport::Mpi {
        return Ok(Err("RANKWIRE_TRANSPORT=mpi".to_owned()));
    }
    let zones = world.all_gather(placement.workers[0].zone);
    let is_nearby = |&rank: &usize| {
        everyone[rank].host == everyone[world.rank].host && zones[rank] == zones[world.rank]
    };
    let adapter =
        Adapter::open(settings, zones[world.rank], (0..world.rank).filter(is_nearby).count());
    // Who names a device, a port or a GID wants that one, and no silent fallback.
    let insists = settings.device.is_some() || settings.port.is_some() || settings.gid.is_some();
    world.agree(match adapter {
        Err(why) if insists => Err(Error::startup(why)),
        adapter => Ok(adapter),
    })
}

fn check_threading(level: Threading) -> Result<()> {
    if level == Threading::Multiple {
        return Ok(());
    }
    Err(Error::startup(format!(
        "the MPI transport needs MPI_THREAD_MULTIPLE, but MPI runs at the level {level:?}. \
         Initialise it with mpi::initialize_with_threading(Threading::Multiple)."
    )))
}

/// Collective, once no thread sends any more. Waits until every message has arrived, so that no
/// queue is destroyed under one.
pub(super) fn drain(comm: &Comm, networks: &Networks) {
    let limit = Instant::now() + DRAIN_LIMIT;
    loop {
        networks.help();
        let [sent, received] = networks.exchange.traffic();
        let [sent, received, late] = comm.sum([sent, received, (Instant::now() > limit).into()]);
        if sent == received {
            return;
        }
        if late > 0 {
            return report!(
                warn,
                "{} messages that only return credit were lost at shutdown",
                sent - received
            );
        }
    }
}
