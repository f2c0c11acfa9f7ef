//! Tells this process's MPI about pages that other ranks have discarded.
//!
//! A rank that discards a chunk takes its pages from every process on the host, but only its own
//! libc sees the call. Another rank's MPI may have cached a registration of a buffer that lay
//! there, and would use the dead pages for the next buffer at that address. So each block carries
//! its chunk's discard epoch, and a rank that receives a block of a new epoch first announces the
//! discard to its own libc.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use foldhash::fast::FixedState;

use super::layout::{DiscardEpoch, GRANULE, Location, granules_touching};
use crate::sys::mapping::Mapping;

/// The discard epoch of the last block that this rank received in each granule of other ranks'
/// heaps, by the granule's number.
#[derive(Default)]
pub(super) struct Discards(RwLock<HashMap<usize, DiscardEpoch, FixedState>>);

impl Discards {
    /// Announces the discards that happened at `location` since this rank last saw it. Call this
    /// before using a block of another rank.
    #[inline]
    pub fn announce(&self, mapping: &Mapping, location: &Location) {
        if location.epoch != 0 {
            self.announce_if_new(mapping, location);
        }
    }

    fn announce_if_new(&self, mapping: &Mapping, location: &Location) {
        let granules = granules_touching(&(location.offset..location.offset + location.size));
        let seen = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if granules.clone().all(|granule| seen.get(&granule) == Some(&location.epoch)) {
            return;
        }
        drop(seen);
        // The lock keeps other threads from using a block of the new epoch before it is announced.
        let mut seen = self.0.write().unwrap_or_else(PoisonError::into_inner);
        for granule in granules {
            if seen.insert(granule, location.epoch) != Some(location.epoch) {
                mapping.announce_discard(granule * GRANULE, GRANULE);
            }
        }
    }
}
