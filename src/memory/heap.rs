//! A rank's heap. It has a zone for each NUMA node, and the zones grow by registered chunks up to a
//! common limit.
//!
//! A zone that must grow first releases its empty chunks, which have just proved too small. Each is
//! thus replaced by a larger one, so a workload that repeats soon needs no new chunk.

use std::ops::Range;
use std::sync::Mutex;

use super::backing::Backing;
use super::free_list::FreeList;
use super::layout::{DiscardEpoch, GRANULE};
use super::limits::HeapLimit;
use super::registration::Registered;
use super::zone::{Chunk, Trim, Zone};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::sync::lock;
use crate::units::Size;

/// A zone doubles with each new chunk, but by no more than this unless one block needs it.
const MAX_GROWTH: usize = 64 << 20;

/// What a block is for. Each purpose has its own heap, so that the runtime's use never counts
/// against the program's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The program's buffers.
    Buffers,
    /// The runtime's bounce buffers, which hold large arguments and replies in flight.
    Bounce,
}

/// An allocator of offsets in the host's mapping. It holds no lock while it commits or releases a
/// chunk, since that can take seconds and pollers free blocks too.
pub(super) struct Heap {
    purpose: Purpose,
    pub limit: HeapLimit,
    bounds: Range<usize>,
    space: Mutex<AddressSpace>,
    /// The NUMA node of each zone, where it is known.
    nodes: Vec<Option<usize>>,
    zones: Vec<Mutex<Zone>>,
}

/// The part of a heap's address space that belongs to no chunk.
struct AddressSpace {
    free: FreeList,
    reserved: usize,
    epoch: DiscardEpoch,
}

impl Heap {
    pub fn new(
        purpose: Purpose,
        bounds: Range<usize>,
        limit: HeapLimit,
        nodes: &[Option<usize>],
    ) -> Self {
        let mut free = FreeList::default();
        free.release(bounds.clone(), &bounds);
        let space = Mutex::new(AddressSpace { free, reserved: 0, epoch: 0 });
        let zones = nodes.iter().map(|_| Mutex::default()).collect();
        Self { purpose, limit, bounds, space, nodes: nodes.to_vec(), zones }
    }

    /// Allocates from the zone's existing chunks. Returns the block's offset and discard epoch.
    pub fn take(&self, zone: usize, size: usize) -> Option<(usize, DiscardEpoch)> {
        lock(&self.zones[zone]).take(size)
    }

    /// Allocates as `take` does, and adds a chunk if there is no room.
    pub fn allocate(
        &self,
        backing: &Backing,
        zone: usize,
        size: usize,
    ) -> Result<(usize, DiscardEpoch)> {
        let (doubled, too_small) = {
            let zone = &mut *lock(&self.zones[zone]);
            if let Some(taken) = zone.take(size) {
                return Ok(taken);
            }
            (zone.reserved().min(MAX_GROWTH), zone.trim(Trim::EmptyChunks))
        };
        self.release_chunks(backing, too_small);
        let node = self.nodes[zone];
        let needed = size.checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX);
        let chunk = match (doubled > needed).then(|| self.new_chunk(backing, node, doubled)) {
            Some(Ok(Some(chunk))) => chunk,
            _ => self.new_chunk(backing, node, needed)?.ok_or_else(|| self.out_of_memory(size))?,
        };
        let zone = &mut *lock(&self.zones[zone]);
        zone.add(chunk);
        Ok(zone.take(size).expect("the new chunk is large enough"))
    }

    /// Reserves and commits a chunk. Returns `None` if that would exceed the limit.
    fn new_chunk(
        &self,
        backing: &Backing,
        node: Option<usize>,
        len: usize,
    ) -> Result<Option<Chunk>> {
        let (range, epoch) = {
            let space = &mut *lock(&self.space);
            let start =
                (len <= self.limit.bytes - space.reserved).then(|| space.free.take(len)).flatten();
            let Some(start) = start else { return Ok(None) };
            space.reserved += len;
            (start..start + len, space.epoch)
        };
        let registered =
            backing.commit(&range, node).inspect_err(|_| self.unreserve(backing, range.clone()))?;
        Ok(Some(Chunk { range, epoch, registered }))
    }

    pub fn free(&self, backing: &Backing, zone: usize, block: Range<usize>) {
        let empty = lock(&self.zones[zone]).free(block);
        self.release_chunks(backing, empty);
    }

    /// Gives free memory back to the system.
    pub fn trim(&self, backing: &Backing, trim: Trim) {
        for zone in &self.zones {
            let unused = lock(zone).trim(trim);
            self.release_chunks(backing, unused);
        }
    }

    /// Deregisters chunks, and gives their pages back to the system.
    fn release_chunks(&self, backing: &Backing, chunks: impl IntoIterator<Item = Chunk>) {
        for Chunk { range, registered, .. } in chunks {
            drop(registered);
            self.unreserve(backing, range);
        }
    }

    fn unreserve(&self, backing: &Backing, range: Range<usize>) {
        #[expect(unsafe_code)]
        // SAFETY: no block lies in the range, and no chunk can until it is given back below.
        unsafe {
            backing.mapping.discard(range.start, range.len());
        }
        let space = &mut *lock(&self.space);
        space.reserved -= range.len();
        space.epoch = space.epoch.wrapping_add(1).max(1);
        space.free.release(range, &self.bounds);
    }

    /// Returns the registration of the chunk that the live block at `offset` lies in.
    pub fn registration(&self, zone: usize, offset: usize) -> Option<Registered> {
        lock(&self.zones[zone]).chunk_at(offset).registered.clone()
    }

    /// Returns the bytes of all the heap's chunks.
    pub fn reserved(&self) -> usize {
        lock(&self.space).reserved
    }

    /// Returns the bytes of all the heap's blocks, including cached ones.
    pub fn in_use(&self) -> usize {
        self.zones.iter().map(|zone| lock(zone).in_use()).sum()
    }

    fn out_of_memory(&self, size: usize) -> Error {
        let (what, less) = match self.purpose {
            Purpose::Buffers => ("a buffer", "Drop some buffers"),
            Purpose::Bounce => ("a payload", "Send it in smaller pieces"),
        };
        let more = match (self.limit.source.name(), self.purpose) {
            (Some(name), _) => format!(", or raise {name}"),
            (None, Purpose::Buffers) => ", or raise RANKWIRE_MEMORY_LIMIT".to_owned(),
            (None, Purpose::Bounce) => String::new(),
        };
        let message = format!(
            "cannot allocate {what} of {}: the rank has {} in use and {} reserved, and its limit is {}. {less}{more}.",
            Size(size),
            Size(self.in_use()),
            Size(self.reserved()),
            Size(self.limit.bytes),
        );
        Error::new(ErrorKind::Memory, message)
    }
}
