//! The ownership of a range of the host's mapping.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use super::heap::Purpose;
use super::host::HostMemory;
use super::layout::Location;
use crate::error::Result;

/// The memory of a block, in use or in a thread's cache. Only [`Extent::free`] returns it to its
/// heap.
pub(super) struct Extent {
    start: NonNull<u8>,
    pub location: Location,
    pub memory: Arc<HostMemory>,
}

// SAFETY: an extent is the only handle to its bytes, like a `Box<[u8]>`.
unsafe impl Send for Extent {}
// SAFETY: as above.
unsafe impl Sync for Extent {}

impl Extent {
    /// Takes `size` bytes from a heap.
    #[inline]
    pub fn allocate(
        memory: &Arc<HostMemory>,
        purpose: Purpose,
        zone: u8,
        size: usize,
    ) -> Result<Self> {
        let location = memory.allocate(purpose, zone, size)?;
        // SAFETY: the location was just allocated.
        Ok(unsafe { Self::from_location(memory, location) })
    }

    /// Takes the ownership of a block's memory.
    ///
    /// # Safety
    /// `location` is that of an allocated block of this mapping, which has no other owner.
    pub unsafe fn from_location(memory: &Arc<HostMemory>, location: Location) -> Self {
        Self {
            start: memory.backing.mapping.at(location.offset, location.size),
            location,
            memory: memory.clone(),
        }
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn free(self) {
        // SAFETY: an extent is the only owner of its location, and this consumes it.
        unsafe { self.memory.free(self.location) }
    }
}
