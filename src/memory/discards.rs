//! Tells this process's MPI about pages that other ranks have discarded.
//!
//! A rank that discards a chunk takes its pages from every process on the host, but only its own
//! libc sees the call. Another rank's MPI may have cached a registration of a buffer that lay there,
//! and would use the dead pages for the next buffer at that address. So each block bears its chunk's
//! epoch, and a rank that gets a block of a new epoch first announces the discard to its own libc.

use std::sync::{PoisonError, RwLock};

use foldhash::HashMap;

use super::host::Place;
use super::zone::{GRANULE, granules_touching};
use crate::sys::mapping::Mapping;

/// How often a heap had discarded pages when it made a chunk. After a wrap it goes on from 1.
pub(super) type Epoch = u32;

/// The epoch of the last block that this rank got in each granule of other ranks', by its number.
#[derive(Default)]
pub(super) struct Discards(RwLock<HashMap<usize, Epoch>>);

impl Discards {
    /// Call it before another rank's block is used here.
    #[inline]
    pub fn announce(&self, mapping: &Mapping, place: &Place) {
        if place.epoch != 0 {
            self.announce_if_new(mapping, place);
        }
    }

    fn announce_if_new(&self, mapping: &Mapping, place: &Place) {
        let granules = granules_touching(&(place.offset..place.offset + place.size));
        let seen = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if granules.clone().all(|granule| seen.get(&granule) == Some(&place.epoch)) {
            return;
        }
        drop(seen);
        // The lock keeps other threads from using a block of the new epoch before it is announced.
        let mut seen = self.0.write().unwrap_or_else(PoisonError::into_inner);
        for granule in granules {
            if seen.insert(granule, place.epoch) != Some(place.epoch) {
                mapping.announce_discard(granule * GRANULE, GRANULE);
            }
        }
    }
}
