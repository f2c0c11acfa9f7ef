//! The trait that sets a network up, and the table of which ranks it joins.

use std::sync::Arc;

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
    /// Looks for a port on this rank. Returns the name of its subnet, or why there is no port. Two
    /// ranks reach each other if they return the same name.
    fn probe(&mut self, setup: &Setup<'_>) -> Result<String, String>;

    /// Checks that this rank may use the network. It is called before any network connects, on the
    /// ranks that have peers on this one.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Connects this rank to the ranks `peers`, and starts the pollers. Returns `None` if there are
    /// no peers. If any rank fails, all return the same error.
    fn connect(
        self: Box<Self>,
        setup: &Setup<'_>,
        peers: &[usize],
    ) -> Result<Option<Box<dyn Driver>>>;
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
}

/// Where one poller runs, and where its buffers come from.
pub(crate) struct PollerSetup<'a> {
    /// The poller's CPUs. Empty if it is not pinned.
    pub cpus: &'a [usize],
    pub pool: Arc<PacketBufferPool>,
}

/// Which pairs of ranks one network joins: for each rank, the result of [`Provider::probe`].
pub(crate) struct Reachability(Vec<Result<String, String>>);

impl Reachability {
    /// Gathers the result of every rank's probe. Collective.
    pub fn gather(bootstrap: &dyn Bootstrap, probed: Result<String, String>) -> Self {
        Self(bootstrap.all_gather(probed))
    }

    /// Whether the ranks `a` and `b` reach each other.
    pub fn joins(&self, a: usize, b: usize) -> bool {
        self.0[a].is_ok() && self.0[a] == self.0[b]
    }

    /// Whether any rank of the job has a port.
    pub fn has_any_port(&self) -> bool {
        self.0.iter().any(Result::is_ok)
    }

    /// Says why the network does not join all ranks, or returns `None` if it does.
    pub fn explain_gap(&self, rank_name: impl Fn(usize) -> String) -> Option<String> {
        let apart = (0..self.0.len()).find(|&rank| !self.joins(0, rank))?;
        Some(match (&self.0[0], &self.0[apart]) {
            (_, Err(why)) => format!("{}: {why}", rank_name(apart)),
            (first, Ok(other)) => format!(
                "{} is on {}, but {} on {other}",
                rank_name(0),
                first.as_deref().unwrap_or("no fabric"),
                rank_name(apart)
            ),
        })
    }
}
