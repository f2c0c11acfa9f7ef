//! Choosing a network for each pair of ranks that share no memory, and connecting it.
//!
//! Every rank takes the same collective steps here. They depend only on the list of networks, on
//! settings that all ranks share, and on gathered values.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::peers::PeerInfo;
use super::placement::{Binding, Placement};
use crate::config::{Settings, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::memory::PacketBufferPool;
use crate::platform::bootstrap::Bootstrap;
use crate::protocol::credit::Window;
use crate::transport::LocalRank;
use crate::transport::net::{
    Demux, Driver, Mux, NoPort, PollerSetup, Provider, Reachability, Setup,
};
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
            names_port: Settings::names_port,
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
    if !needs_network(bootstrap, peers, local, settings)? {
        return Ok(None);
    }
    let mut setup = prepare(bootstrap, peers, local, settings, placement, networks.len());
    let mut unreached: Vec<_> =
        (0..local.shape.ranks).filter(|&rank| local.position_of(rank).is_none()).collect();
    // After an error, dropping the drivers stops them.
    let (mut connected, mut paths) = (Vec::new(), String::new());
    let mut networks = networks.into_iter().peekable();
    while let Some(network) = networks.next() {
        let name = network.name;
        let joined = if [Transport::Auto, network.transport].contains(&settings.transport) {
            let fallback = networks.peek().map(|next| Fallback::to(next, &setup));
            setup.has_fallback = matches!(fallback, Some(Fallback::Allowed(_)));
            join(&setup, network, fallback, &unreached)?
        } else {
            None
        };
        let ranks = joined.as_ref().map_or(&[][..], |(_, ranks)| ranks);
        paths += &format!("{ranks:?} over {name}, ");
        unreached.retain(|rank| ranks.binary_search(rank).is_err());
        connected.extend(joined);
    }
    let me = setup.demux.rank_name(local.rank);
    report!(info, "{me} reaches ranks {paths}and the rest through shared memory");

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
    local: &LocalRank,
    settings: &Settings,
) -> Result<bool> {
    let elsewhere = (0..peers.len()).find(|&rank| local.hosts.of_rank(rank) != 0);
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
    let window = Window::new(settings.lane_bytes, local.shape.callers());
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
        has_fallback: false,
    }
}

/// What becomes of the ranks that a network does not join. Each case has the next network's name.
enum Fallback {
    Allowed(&'static str),
    /// The settings allow only the first network.
    Forbidden(&'static str),
    /// Some rank cannot use the next network, for this reason.
    Impossible(&'static str, Error),
}

impl Fallback {
    /// Collective.
    fn to(next: &Network, setup: &Setup<'_>) -> Self {
        if setup.settings.transport != Transport::Auto {
            return Self::Forbidden(next.name);
        }
        match setup.bootstrap.agree(next.provider.iter().try_for_each(|it| it.check())) {
            Ok(()) => Self::Allowed(next.name),
            Err(error) => Self::Impossible(next.name, error),
        }
    }
}

/// A driver, and the ranks that it leads to, in order.
type Joined = Option<(Box<dyn Driver>, Vec<usize>)>;

/// Connects this rank to those of `unreached` that `network` joins. If the network does not work, it
/// leaves all to the `fallback`, and rank 0 says why. Collective.
fn join(
    setup: &Setup<'_>,
    Network { name, names_port, mut provider, .. }: Network,
    fallback: Option<Fallback>,
    unreached: &[usize],
) -> Result<Joined> {
    let (bootstrap, me) = (setup.bootstrap, setup.bootstrap.rank());
    let give_up = |error: Error| match &fallback {
        _ if error.kind() != ErrorKind::Startup => Err(error),
        Some(Fallback::Allowed(next)) => {
            if me == 0 {
                report!(warn, "the job falls back from {name} to {next}: {error}");
            }
            Ok(None)
        }
        Some(Fallback::Impossible(next, why)) => {
            Err(Error::startup(format!("{error} The job cannot fall back to {next}: {why}")))
        }
        Some(Fallback::Forbidden(_)) | None => Err(error),
    };

    let probed = match provider.as_mut().map(|provider| provider.probe(setup)) {
        Some(Ok(probed)) => probed,
        Some(Err(error)) => return give_up(error),
        None => {
            let why = format!("rankwire was built without the feature `{name}`");
            Err(NoPort { why, loses_speed: false })
        }
    };
    let probed = bootstrap.agree(match probed {
        Err(NoPort { why, .. }) if names_port(setup.settings) => Err(Error::startup(why)),
        probed => Ok(probed),
    })?;
    let reachability = Reachability::gather(bootstrap, probed);
    let gap = reachability.explain_gap(|rank| setup.demux.rank_name(rank));
    if let (Some(NoPort { why, .. }), Some(Fallback::Forbidden(next))) = (&gap, &fallback) {
        return Err(Error::startup(format!(
            "RANKWIRE_TRANSPORT={name}, but {why}. Use auto to fall back to {next}."
        )));
    }

    let ranks = Vec::from_iter(unreached.iter().copied().filter(|&it| reachability.joins(me, it)));
    let mut in_use = provider.iter().filter(|_| !ranks.is_empty());
    bootstrap.agree(in_use.try_for_each(|provider| provider.check()))?;
    let driver = match provider.map_or(Ok(None), |provider| provider.connect(setup, &ranks)) {
        Ok(driver) => driver,
        Err(error) => return give_up(error),
    };
    if let (0, Some(gap), Some(Fallback::Allowed(next) | Fallback::Impossible(next, _))) =
        (me, gap, &fallback)
    {
        match gap.loses_speed {
            true => {
                report!(warn, "some pairs of ranks fall back from {name} to {next}: {}", gap.why)
            }
            // A cluster with no such port at all is no surprise to its user.
            false => report!(info, "the hosts fall back from {name} to {next}: {}", gap.why),
        }
    }
    Ok(driver.map(|driver| (driver, ranks)))
}
