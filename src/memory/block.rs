//! Blocks of the host's mapping: owning them, and passing them to other ranks.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::extent::Extent;
use super::heap::Purpose;
use super::host::HostMemory;
use super::layout::Location;
use super::registration::Registered;
use super::thread_cache;
use crate::error::Result;

/// A piece of a rank's heap, which has one owner in the whole host. It returns to that heap when it
/// is dropped, on any thread of any rank there.
pub(crate) struct Block {
    /// The block's memory. `drop` and `into_descriptor` take it.
    extent: ManuallyDrop<Extent>,
    len: usize,
}

/// The descriptor of a block that is on its way to another rank of the host.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct BlockDescriptor {
    location: Location,
    len: usize,
}

impl Block {
    /// Makes a block of the first `len` bytes of an extent, which must have that many.
    #[inline]
    pub(super) fn new(extent: Extent, len: usize) -> Self {
        debug_assert!(len <= extent.location.size);
        Self { extent: ManuallyDrop::new(extent), len }
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Returns the length, without making a reference to bytes that a device may be writing.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the bytes that the block takes in its heap. Truncation does not change them.
    pub fn size(&self) -> usize {
        self.extent.location.size
    }

    /// Returns true if this rank allocated the block.
    pub fn is_own(&self) -> bool {
        self.extent.location.owner == self.extent.memory.own
    }

    pub fn start(&self) -> NonNull<u8> {
        self.extent.start()
    }

    pub fn purpose(&self) -> Purpose {
        [Purpose::Buffers, Purpose::Bounce][usize::from(self.extent.location.purpose)]
    }

    /// Returns true if the block is in the mapping of `memory`, and not in another runtime's.
    pub fn belongs_to(&self, memory: &Arc<HostMemory>) -> bool {
        Arc::ptr_eq(&self.extent.memory, memory)
    }

    /// Returns the block's offsets in the host's mapping.
    pub(super) fn range(&self) -> Range<usize> {
        self.extent.location.offset..self.extent.location.offset + self.len
    }

    /// Returns a registration that covers a part of the block, for this rank's device. Only a block
    /// of another rank may need a new one.
    pub fn registration(&self, part: &Range<usize>) -> Result<Registered> {
        let Extent { location, memory, .. } = &*self.extent;
        let part = location.offset + part.start..location.offset + part.end;
        if !self.is_own() {
            return memory.backing.register_neighbours(part, location.epoch);
        }
        let heap = &memory.heaps[usize::from(location.purpose)];
        let of_chunk = heap.registration(location.zone.into(), location.offset);
        of_chunk.map_or_else(|| memory.backing.register(&part, false), Ok)
    }

    /// Turns the block into its descriptor. Nobody owns the bytes until that is redeemed.
    pub fn into_descriptor(self) -> BlockDescriptor {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, so the extent is taken once.
        let extent = unsafe { ManuallyDrop::take(&mut this.extent) };
        BlockDescriptor { location: extent.location, len: this.len }
    }

    /// Takes the ownership of the block that a descriptor names.
    ///
    /// # Safety
    /// The descriptor comes from a block of this mapping, is turned back into a block once, and reached this thread by a
    /// path that orders the last owner's accesses before ours.
    pub unsafe fn from_descriptor(memory: &Arc<HostMemory>, descriptor: BlockDescriptor) -> Self {
        if descriptor.location.owner != memory.own {
            memory.discards.announce(&memory.backing.mapping, &descriptor.location);
        }
        // SAFETY: the caller vouches for the descriptor.
        Self::new(unsafe { Extent::from_location(memory, descriptor.location) }, descriptor.len)
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised, and belong to this block alone.
        unsafe { std::slice::from_raw_parts(self.extent.start().as_ptr(), self.len) }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.extent.start().as_ptr(), self.len) }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the extent is not used again.
        thread_cache::keep_or_free(unsafe { ManuallyDrop::take(&mut self.extent) });
    }
}
