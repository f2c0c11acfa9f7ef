//! The trait that sets a network up, and the table of which ranks it joins.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::demux::Demux;
use super::driver::Driver;
use crate::config::Settings;
use crate::error::Result;
use crate::memory::PacketBufferPool;
use crate::platform::bootstrap::Bootstrap;

/// The start-up of one kind of network: finding a port, exchanging addresses, and connecting.
///
/// `probe` and `connect` are collective. In them, every rank must make the same bootstrap calls in
/// the same order, whether or not it has a port or any peers.
pub(crate) trait Provider {
    /// Looks for a port on this rank. If the ports that were found do not work, all ranks return the
    /// same error.
    fn probe(&mut self, setup: &Setup<'_>) -> Result<Probed>;

    /// Checks that this rank may use the network.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Connects this rank to the ranks `peers`, and starts the pollers. Returns `None` if there are
    /// no peers. If any rank fails, all return the same error, and another network can take over.
    fn connect(
        self: Box<Self>,
        setup: &Setup<'_>,
        peers: &[usize],
    ) -> Result<Option<Box<dyn Driver>>>;
}

/// The name of the subnet of a rank's port. Two ranks reach each other if they have the same name.
pub(crate) type Probed = Result<String, NoPort>;

/// Why a rank has no port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NoPort {
    pub why: String,
    /// Whether the host has hardware that the next network is likely to leave unused.
    pub loses_speed: bool,
}

/// What start-up gives a provider.
pub(crate) struct Setup<'a> {
    pub bootstrap: &'a dyn Bootstrap,
    pub settings: &'a Settings,
    pub demux: Arc<Demux>,
    /// For each rank, the lowest rank on its host, whether or not they share memory.
    pub hosts: Vec<usize>,
    /// The NUMA zone of this rank's first worker.
    pub zone: Option<usize>,
    /// The packet pool of each of the rank's threads, by index. The threads of a zone share one.
    pub thread_pools: Vec<Arc<PacketBufferPool>>,
    /// The pollers that a driver may start. There is at least one.
    pub pollers: Vec<PollerSetup<'a>>,
    /// Whether the rank has a CPU for each poller, besides one for each worker.
    pub pollers_have_own_cpus: bool,
    /// Whether another network takes over the ranks that this one does not join.
    pub has_fallback: bool,
}

impl Setup<'_> {
    /// This rank's position among the ranks of its host.
    #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
    pub fn position(&self) -> usize {
        let me = self.bootstrap.rank();
        self.hosts[..me].iter().filter(|&&host| host == self.hosts[me]).count()
    }
}

/// Where one poller runs, and where its buffers come from.
pub(crate) struct PollerSetup<'a> {
    /// The poller's CPUs. Empty if it is not pinned.
    pub cpus: &'a [usize],
    pub pool: Arc<PacketBufferPool>,
}

/// Which pairs of ranks one network joins: for each rank, the result of [`Provider::probe`].
pub(crate) struct Reachability(Vec<Probed>);

impl Reachability {
    /// Gathers the result of every rank's probe. Collective.
    pub fn gather(bootstrap: &dyn Bootstrap, probed: Probed) -> Self {
        Self(bootstrap.all_gather(probed))
    }

    /// Whether the ranks `a` and `b` reach each other.
    pub fn joins(&self, a: usize, b: usize) -> bool {
        self.0[a].is_ok() && self.0[a] == self.0[b]
    }

    /// Says why the network does not join all ranks, or returns `None` if it does.
    pub fn explain_gap(&self, rank_name: impl Fn(usize) -> String) -> Option<NoPort> {
        let apart = (0..self.0.len()).find(|&rank| !self.joins(0, rank))?;
        let unused = self.0.iter().position(|it| it.as_ref().is_err_and(|it| it.loses_speed));
        let rank = unused.unwrap_or(apart);
        let why = match (&self.0[0], &self.0[rank]) {
            (_, Err(NoPort { why, .. })) => format!("{}: {why}", rank_name(rank)),
            (first, Ok(other)) => format!(
                "{} is on {}, but {} on {other}",
                rank_name(0),
                first.as_deref().unwrap_or("no fabric"),
                rank_name(rank)
            ),
        };
        Some(NoPort { why, loses_speed: unused.is_some() || self.0.iter().any(Result::is_ok) })
    }
}
