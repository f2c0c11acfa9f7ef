//! Choosing a network for each pair of ranks that share no memory, and connecting it.
//!
//! Every rank takes the same collective steps here. They depend only on the list of networks, on
//! settings that all ranks share, and on gathered values.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::peers::PeerInfo;
use super::placement::{Binding, Placement};
use crate::config::{Settings, Transport};
use crate::error::{Error, Result};
use crate::log::report;
use crate::memory::PacketBufferPool;
use crate::platform::bootstrap::Bootstrap;
use crate::protocol::credit::Window;
use crate::transport::LocalRank;
use crate::transport::net::{Demux, Mux, PollerSetup, Provider, Reachability, Setup};
use crate::transport::simulated::{SimulatedNetwork, SimulatedProvider};

/// A network that a job may use.
///
/// A job has a list of them, best first. The last must join all ranks.
pub(super) struct Network {
    /// The network's name in messages.
    name: &'static str,
    /// The value of `RANKWIRE_TRANSPORT` that allows only this network.
    transport: Transport,
    /// Whether the settings ask for a certain port of it, so that a silent fallback would be wrong.
    names_port: fn(&Settings) -> bool,
    /// The provider, or `None` if the build lacks the feature of the same name as the network.
    provider: Option<Box<dyn Provider>>,
}

/// The networks of a job that MPI started.
#[cfg(feature = "mpi")]
pub(super) fn networks(comm: Arc<crate::sys::mpi::Comm>) -> Vec<Network> {
    vec![
        Network {
            name: "verbs",
            transport: Transport::Verbs,
            names_port: |Settings { device, port, gid, .. }| {
                device.is_some() || port.is_some() || gid.is_some()
            },
            #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
            provider: Some(Box::new(crate::transport::verbs::VerbsProvider::default())),
            #[cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]
            provider: None,
        },
        Network {
            name: "MPI",
            transport: Transport::Mpi,
            names_port: |_| false,
            provider: Some(Box::new(crate::transport::mpi::MpiProvider::new(comm))),
        },
    ]
}

/// The one network of a simulation. It stands in for whichever `transport` asks for.
pub(super) fn simulated_networks(
    network: Arc<SimulatedNetwork>,
    transport: Transport,
) -> Vec<Network> {
    let provider = Some(Box::new(SimulatedProvider(network)) as _);
    vec![Network { name: "the simulated network", transport, names_port: |_| false, provider }]
}

/// Connects this rank to those that it shares no memory with, each over the first of `networks` that
/// joins them. Returns `None` if shared memory reaches every rank. Collective.
pub(super) fn open(
    bootstrap: &dyn Bootstrap,
    networks: Vec<Network>,
    peers: &[PeerInfo],
    local: &Arc<LocalRank>,
    settings: &Settings,
    placement: &Placement,
) -> Result<Option<Mux>> {
    if !needs_network(bootstrap, peers, settings)? {
        return Ok(None);
    }
    let setup = prepare(bootstrap, peers, local, settings, placement, networks.len());
    let chosen = choose(&setup, networks)?;
    let mut in_use = chosen.iter().filter(|(_, ranks)| !ranks.is_empty());
    bootstrap.agree(in_use.try_for_each(|(provider, _)| provider.check()))?;

    // After an error, dropping the drivers stops them.
    let mut connected = Vec::new();
    for (provider, ranks) in chosen {
        connected.extend(provider.connect(&setup, &ranks)?.map(|driver| (driver, ranks)));
    }
    let mut devices = connected.iter().filter_map(|(driver, _)| driver.rdma());
    let is_limited = devices.any(|device| device.is_memlock_limited());
    let max_bytes = connected.iter().map(|(driver, _)| driver.max_packet_bytes()).min();
    let all = bootstrap.all_gather((is_limited, max_bytes));
    let memlock_unlimited = !all.iter().any(|&(is_limited, _)| is_limited);
    let max_bytes = all.iter().filter_map(|&(_, bytes)| bytes).min().expect("a network is in use");
    Ok(Some(Mux::new(setup.demux, connected, memlock_unlimited, max_bytes)))
}

/// Whether some ranks of the job share no memory. It is an error if the settings forbid that.
fn needs_network(
    bootstrap: &dyn Bootstrap,
    peers: &[PeerInfo],
    settings: &Settings,
) -> Result<bool> {
    let elsewhere = peers.iter().position(|peer| peer.host != peers[0].host);
    match (settings.transport, elsewhere) {
        _ if peers.len() == 1 => Ok(false),
        (Transport::Auto | Transport::Shm, None) => {
            if bootstrap.rank() == 0 {
                report!(info, "all {} ranks are on one host, and use shared memory", peers.len());
            }
            Ok(false)
        }
        (Transport::Shm, Some(other)) => Err(Error::startup(format!(
            "RANKWIRE_TRANSPORT=shm, but rank 0 on {} and rank {other} on {} are on different hosts. Use auto.",
            peers[0].host_name, peers[other].host_name,
        ))),
        _ => Ok(true),
    }
}

/// Makes what all providers share: a packet pool for each zone, and the demultiplexer.
fn prepare<'a>(
    bootstrap: &'a dyn Bootstrap,
    peers: &[PeerInfo],
    local: &Arc<LocalRank>,
    settings: &'a Settings,
    placement: &'a Placement,
    networks: usize,
) -> Setup<'a> {
    let mut pools = BTreeMap::new();
    let mut pool = |&Binding { zone, .. }: &Binding| {
        pools.entry(zone).or_insert_with(|| Arc::new(PacketBufferPool::new(zone))).clone()
    };
    let thread_pools: Vec<_> = placement.by_thread_index().map(&mut pool).collect();
    let poller = |binding: &'a Binding| PollerSetup { cpus: &binding.cpus, pool: pool(binding) };
    let window = Window::new(settings.lane_bytes, local.shape.threads());
    let name_of = |host| peers[local.hosts.ranks_of(host)[0] as usize].host_name.clone();
    let host_names = (0..local.hosts.count()).map(name_of).collect();
    let max_lenders = networks * placement.pollers.len();
    Setup {
        bootstrap,
        settings,
        demux: Demux::new(local.clone(), window, &thread_pools, max_lenders, host_names),
        hosts: peers.iter().map(|peer| peer.host).collect(),
        zone: placement.workers[0].zone,
        thread_pools,
        pollers: placement.pollers.iter().map(poller).collect(),
        pollers_have_own_cpus: placement.pollers_have_own_cpus,
    }
}

/// A provider that has probed, and the ranks that this rank reaches over its network.
type Choice = (Box<dyn Provider>, Vec<usize>);

/// Probes the networks that the settings allow, and shares the remote ranks among them. Collective.
fn choose(setup: &Setup<'_>, networks: Vec<Network>) -> Result<Vec<Choice>> {
    let (local, transport) = (&setup.demux.local, setup.settings.transport);
    let mut unreached: Vec<_> =
        (0..local.shape.ranks).filter(|&rank| local.position_of(rank).is_none()).collect();
    let (mut chosen, mut paths) = (Vec::new(), String::new());
    let mut networks = networks.into_iter().peekable();
    while let Some(mut network) = networks.next() {
        let is_allowed = transport == Transport::Auto || transport == network.transport;
        let mut ranks = Vec::new();
        if is_allowed {
            let reachability = probe(setup, &mut network)?;
            if let Some(fallback) = networks.peek() {
                check_fallback(setup, &reachability, network.name, fallback.name)?;
            }
            ranks.extend(unreached.extract_if(.., |rank| reachability.joins(local.rank, *rank)));
        }
        paths += &format!("{ranks:?} over {}, ", network.name);
        chosen.extend(network.provider.filter(|_| is_allowed).map(|provider| (provider, ranks)));
    }
    let me = setup.demux.rank_name(local.rank);
    report!(info, "{me} reaches ranks {paths}and the rest through shared memory");
    Ok(chosen)
}

/// Finds out which ranks a network joins. Collective.
fn probe(setup: &Setup<'_>, network: &mut Network) -> Result<Reachability> {
    let probed = match &mut network.provider {
        Some(provider) => provider.probe(setup),
        None => Err(format!("rankwire was built without the feature `{}`", network.name)),
    };
    let probed = setup.bootstrap.agree(match probed {
        Err(why) if (network.names_port)(setup.settings) => Err(Error::startup(why)),
        probed => Ok(probed),
    })?;
    Ok(Reachability::gather(setup.bootstrap, probed))
}

/// Reports it if some ranks must fall back from the network `from` to the network `to`. It is an
/// error if the settings allow only the first.
fn check_fallback(
    setup: &Setup<'_>,
    reachability: &Reachability,
    from: &str,
    to: &str,
) -> Result<()> {
    let Some(why) = reachability.explain_gap(|rank| setup.demux.rank_name(rank)) else {
        return Ok(());
    };
    if setup.settings.transport != Transport::Auto {
        return Err(Error::startup(format!(
            "RANKWIRE_TRANSPORT={from}, but {why}. Use auto to fall back to {to}."
        )));
    }
    match (setup.bootstrap.rank(), reachability.has_any_port()) {
        (0, true) => report!(warn, "some pairs of ranks fall back from {from} to {to}: {why}"),
        // A cluster with no such port at all is no surprise to its user.
        (0, false) => report!(info, "the hosts fall back from {from} to {to}: {why}"),
        _ => {}
    }
    Ok(())
}
