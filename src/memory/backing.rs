//! Committing ranges of the host's mapping, and registering them with an RDMA device.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::host_budget::HostBudget;
use super::layout::{DiscardEpoch, GRANULE, granules_touching};
use super::neighbour_registrations::NeighbourRegistrations;
use super::registration::{Registered, Registrar, locked_memory};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::simulation;
use crate::sys::cgroup::Paging;
use crate::sys::mapping::Mapping;
use crate::units::Size;

/// The most bytes of other ranks' heaps that stay registered while no transfer uses them.
const MAX_NEIGHBOUR_BYTES: usize = 256 << 20;

/// The host's mapping and the rank's device, which together turn a range into usable memory.
pub(super) struct Backing {
    pub mapping: Arc<Mapping>,
    registrar: OnceLock<Box<dyn Registrar>>,
    pub budget: OnceLock<HostBudget>,
    pub neighbours: NeighbourRegistrations,
}

impl Backing {
    pub fn new(mapping: Arc<Mapping>) -> Self {
        let (registrar, budget, neighbours) = Default::default();
        Self { mapping, registrar, budget, neighbours }
    }

    #[cfg(feature = "cuda")]
    pub fn has_registrar(&self) -> bool {
        self.registrar.get().is_some()
    }

    pub fn set_registrar(&self, registrar: Box<dyn Registrar>) {
        assert!(self.registrar.set(registrar).is_ok(), "a rank has one device");
    }

    /// Binds a range to a NUMA node, asks for huge pages, and registers it if the rank has a
    /// device.
    pub fn commit(&self, range: &Range<usize>, node: Option<usize>) -> Result<Option<Registered>> {
        node.inspect(|&node| self.mapping.prefer_zone(range.start, range.len(), node));
        let paging = self.registrar.get().map_or(Paging::Swappable, |_| Paging::Pinned);
        match self.budget.get() {
            Some(budget) => budget.take(&self.mapping, range, paging)?,
            // Most simulated ranks touch a few small pages, and there may be thousands of them.
            None if simulation::is_active() => {}
            None => self.mapping.prefer_huge_pages(range.start, range.len()),
        }
        self.registrar.get().map(|_| self.register(range, false)).transpose()
    }

    /// Returns a registration that covers a part of a live block of another rank. It makes one only
    /// if none is kept.
    pub fn register_neighbours(
        &self,
        part: Range<usize>,
        epoch: DiscardEpoch,
    ) -> Result<Registered> {
        if let Some(registered) = self.neighbours.find(&part, epoch) {
            return Ok(registered);
        }
        // Whole granules serve later blocks too. They lie in the block's chunk, so they have its epoch.
        let (granules, budget) = (granules_touching(&part), self.neighbour_budget());
        let whole = granules.start * GRANULE..granules.end * GRANULE;
        let kept = self.neighbours.shrink_to(budget.saturating_sub(whole.len()));
        let (registered, range) =
            match (kept + whole.len() <= budget).then(|| self.register(&whole, false)) {
                Some(Ok(registered)) => (registered, whole),
                _ => (self.register(&part, false)?, part),
            };
        self.neighbours.add(range, epoch, registered.clone());
        Ok(registered)
    }

    /// The bytes of other ranks' heaps that may stay registered: at most a quarter of the device's limit.
    pub fn neighbour_budget(&self) -> usize {
        let limit = self.registrar.get().and_then(|registrar| registrar.max_bytes());
        limit.map_or(MAX_NEIGHBOUR_BYTES, |limit| MAX_NEIGHBOUR_BYTES.min(limit / 4))
    }

    /// Registers a range. If the device refuses, what is kept of other ranks' heaps makes room.
    pub fn register(&self, range: &Range<usize>, exposed: bool) -> Result<Registered> {
        let registrar = self.registrar.get().expect("only a rank with a device asks");
        let attempt = || registrar.register_range(&self.mapping, range, exposed);
        let retry = |_| {
            self.neighbours.shrink_to(0);
            attempt()
        };
        attempt().or_else(retry).map_err(|error| {
            let message = format!(
                "cannot register {} with the RDMA device ({error}): the locked-memory limit is {}. Raise it \
                 (ulimit -l unlimited, in the environment that mpirun gives the ranks), or set RANKWIRE_TRANSPORT=mpi.",
                Size(range.len()),
                locked_memory(),
            );
            Error::new(ErrorKind::Memory, message)
        })
    }
}
