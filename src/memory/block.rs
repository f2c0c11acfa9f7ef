//! Blocks of the host's mapping: allocating them, owning them, and passing them to other ranks.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::cache;
use super::heap::Purpose;
use super::host::{HostMemory, Place, Registered};
use crate::error::Result;
use crate::sys::copy::copy_for_another_reader;

/// Of every block's start and size.
pub(super) const ALIGNMENT: usize = 64;

/// Bytes with one owner in the whole host. Dropped on any thread of any rank there, they go back to
/// their allocator.
pub(crate) struct Block {
    /// Taken by `drop` and `into_ticket`.
    claim: ManuallyDrop<Claim>,
    len: usize,
}

/// A block's memory, in use or in a cache. Only [`Claim::free`] gives it back.
pub(super) struct Claim {
    start: NonNull<u8>,
    pub place: Place,
    pub memory: Arc<HostMemory>,
}

// SAFETY: a claim is the only handle to its bytes, like a `Box<[u8]>`.
unsafe impl Send for Claim {}
// SAFETY: as above.
unsafe impl Sync for Claim {}

/// A block on its way to another rank of the host.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Ticket {
    place: Place,
    len: usize,
}

impl Claim {
    fn new(memory: &Arc<HostMemory>, place: Place) -> Self {
        Self {
            start: memory.backing.mapping.at(place.offset, place.size),
            place,
            memory: memory.clone(),
        }
    }

    pub fn free(self) {
        // SAFETY: a claim is the only owner of its place, and this consumes it.
        unsafe { self.memory.free(self.place) }
    }
}

impl Block {
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The length, without a reference to bytes that a device may be writing.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The memory that it takes, which truncation does not lessen.
    pub fn size(&self) -> usize {
        self.claim.place.size
    }

    /// Whether this rank allocated it.
    pub fn is_own(&self) -> bool {
        self.claim.place.owner == self.claim.memory.own
    }

    pub fn start(&self) -> NonNull<u8> {
        self.claim.start
    }

    pub fn purpose(&self) -> Purpose {
        [Purpose::Buffers, Purpose::Bounce][usize::from(self.claim.place.purpose)]
    }

    /// Whether it is in this job's mapping, and not in another runtime's.
    pub fn lies_in(&self, memory: &Arc<HostMemory>) -> bool {
        Arc::ptr_eq(&self.claim.memory, memory)
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.claim.place.offset..self.claim.place.offset + self.len
    }

    /// Makes a part usable by this rank's device. Only another rank's block costs a registration.
    pub fn registration(&self, part: &Range<usize>) -> Result<Registered> {
        let Claim { place, memory, .. } = &*self.claim;
        let heap = self.is_own().then(|| &memory.heaps[usize::from(place.purpose)]);
        let of_chunk = heap.and_then(|heap| heap.registration(place.zone.into(), place.offset));
        let part = place.offset + part.start..place.offset + part.end;
        of_chunk.map_or_else(|| memory.backing.register(&part, false), Ok)
    }

    /// Gives the block up. Until the ticket is redeemed, nobody owns it.
    pub fn into_ticket(self) -> Ticket {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, so the claim is taken once.
        let claim = unsafe { ManuallyDrop::take(&mut this.claim) };
        Ticket { place: claim.place, len: this.len }
    }

    /// # Safety
    /// The ticket comes from a block of this mapping, is redeemed once, and reached this thread by a
    /// path that orders the last owner's accesses before ours.
    pub unsafe fn redeem(memory: &Arc<HostMemory>, ticket: Ticket) -> Self {
        if ticket.place.owner != memory.own {
            memory.discards.announce(&memory.backing.mapping, &ticket.place);
        }
        Self { claim: ManuallyDrop::new(Claim::new(memory, ticket.place)), len: ticket.len }
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised, and belong to this block alone.
        unsafe { std::slice::from_raw_parts(self.claim.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.claim.start.as_ptr(), self.len) }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the claim is not used again.
        cache::keep_or_free(unsafe { ManuallyDrop::take(&mut self.claim) });
    }
}

/// A thread's handle to its zone's allocators.
#[derive(Clone)]
pub(crate) struct Allocator {
    pub memory: Arc<HostMemory>,
    pub(super) zone: u8,
}

impl Allocator {
    pub fn new(memory: &Arc<HostMemory>, zone: usize) -> Self {
        // The zones of a rank that spans more than 256 share the last allocator.
        Self { memory: memory.clone(), zone: zone.try_into().unwrap_or(u8::MAX) }
    }

    /// `len` bytes, more than none, with whatever they held before.
    #[inline]
    pub fn allocate(&self, purpose: Purpose, len: usize) -> Result<Block> {
        let cached = (purpose == Purpose::Buffers).then(|| cache::take(self, len)).flatten();
        let claim = match cached {
            Some(claim) => claim,
            None => self.claim(purpose, cache::size_for(len))?,
        };
        Ok(Block { claim: ManuallyDrop::new(claim), len })
    }

    pub fn copy_of(&self, purpose: Purpose, bytes: &[u8]) -> Result<Block> {
        let mut block = self.allocate(purpose, bytes.len())?;
        match purpose {
            Purpose::Buffers => block.copy_from_slice(bytes),
            Purpose::Bounce => copy_for_another_reader(&mut block, bytes),
        }
        Ok(block)
    }

    #[inline(never)]
    fn claim(&self, purpose: Purpose, size: usize) -> Result<Claim> {
        Ok(Claim::new(&self.memory, self.memory.allocate(purpose, self.zone, size)?))
    }

    /// Runs `f` with a cache of this allocator's blocks on the calling thread.
    pub fn with_cache<R>(&self, f: impl FnOnce() -> R) -> R {
        cache::with(self, f)
    }
}
