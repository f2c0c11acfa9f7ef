//! A rank's allocators, one for each zone. They grow by registered chunks, up to a common limit.
//!
//! A zone that must grow first gives back its empty chunks, which have just proved too small. Each is
//! thus replaced by a larger one, so a workload that repeats soon has chunks that serve it for good.

use std::ops::Range;
use std::sync::Mutex;

use super::discards::Epoch;
use super::host::{Backing, Registered};
use super::limits::Limit;
use super::ranges::Ranges;
use super::zone::{Chunk, GRANULE, Trim, Zone};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::sync::lock;
use crate::units::Size;

/// A zone doubles with each new chunk, but by no more than this unless one block needs it.
const MAX_GROWTH: usize = 64 << 20;

/// Each has a heap of its own, so that the runtime's use never counts against the program's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Buffers,
    /// Large arguments and replies on their way.
    Bounce,
}

/// It deals in offsets of the host's mapping. None of its locks is held while a chunk is made or
/// ended, which can take seconds, since the network's threads free blocks too.
pub(super) struct Heap {
    purpose: Purpose,
    pub limit: Limit,
    bounds: Range<usize>,
    space: Mutex<Space>,
    /// The NUMA node of each zone, where it is known.
    nodes: Vec<Option<usize>>,
    zones: Vec<Mutex<Zone>>,
}

/// The address space that no chunk has.
struct Space {
    free: Ranges,
    reserved: usize,
    epoch: Epoch,
}

impl Heap {
    pub fn new(
        purpose: Purpose,
        bounds: Range<usize>,
        limit: Limit,
        nodes: &[Option<usize>],
    ) -> Self {
        let mut free = Ranges::default();
        free.give(bounds.clone(), &bounds);
        let space = Mutex::new(Space { free, reserved: 0, epoch: 0 });
        let zones = nodes.iter().map(|_| Mutex::default()).collect();
        Self { purpose, limit, bounds, space, nodes: nodes.to_vec(), zones }
    }

    /// Allocates from the chunks that it has. Returns the block's offset and epoch.
    pub fn take(&self, zone: usize, size: usize) -> Option<(usize, Epoch)> {
        lock(&self.zones[zone]).take(size)
    }

    /// As `take`, and grows if it must.
    pub fn allocate(&self, backing: &Backing, zone: usize, size: usize) -> Result<(usize, Epoch)> {
        let (doubled, too_small) = {
            let zone = &mut *lock(&self.zones[zone]);
            if let Some(taken) = zone.take(size) {
                return Ok(taken);
            }
            (zone.reserved().min(MAX_GROWTH), zone.trim(Trim::EmptyChunks))
        };
        self.end(backing, too_small);
        let node = self.nodes[zone];
        let needed = size.checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX);
        let chunk = match (doubled > needed).then(|| self.new_chunk(backing, node, doubled)) {
            Some(Ok(Some(chunk))) => chunk,
            _ => self.new_chunk(backing, node, needed)?.ok_or_else(|| self.exhausted(size))?,
        };
        let zone = &mut *lock(&self.zones[zone]);
        zone.add(chunk);
        Ok(zone.take(size).expect("the new chunk is large enough"))
    }

    /// `None` at the limit.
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
        self.end(backing, empty);
    }

    /// Gives free memory back to the system.
    pub fn trim(&self, backing: &Backing, trim: Trim) {
        for zone in &self.zones {
            let unused = lock(zone).trim(trim);
            self.end(backing, unused);
        }
    }

    fn end(&self, backing: &Backing, chunks: impl IntoIterator<Item = Chunk>) {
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
        space.free.give(range, &self.bounds);
    }

    /// The registration of the chunk that a live block lies in.
    pub fn registration(&self, zone: usize, offset: usize) -> Option<Registered> {
        lock(&self.zones[zone]).chunk_at(offset).registered.clone()
    }

    pub fn reserved(&self) -> usize {
        lock(&self.space).reserved
    }

    /// The bytes of its blocks, cached ones too.
    pub fn in_use(&self) -> usize {
        self.zones.iter().map(|zone| lock(zone).in_use()).sum()
    }

    fn exhausted(&self, size: usize) -> Error {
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
