//! A rank's allocators, one for each zone. They grow by registered chunks, up to a common limit.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use super::host::{Backing, Registered};
use super::ranges::Ranges;
use crate::config::Size;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::sync::lock;

/// Chunks are multiples of it, and a zone's first chunk is one.
pub(super) const GRANULE: usize = crate::sys::mapping::HUGE_PAGE;
/// A zone doubles with each new chunk, but by no more than this unless one block needs it.
const LARGEST_GROWTH: usize = 64 << 20;
/// A chunk beyond this size goes back to the system as soon as it is free.
const LARGEST_KEPT: usize = 256 << 20;

/// Each has a heap of its own, so that the runtime's use never counts against the program's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Buffers,
    /// Large arguments and replies on their way.
    Transit,
}

/// It deals in offsets of the host's mapping. A zone's lock is taken before `space`'s.
pub(super) struct Heap {
    purpose: Purpose,
    limit: usize,
    bounds: Range<usize>,
    space: Mutex<Space>,
    zones: Vec<Mutex<Zone>>,
}

struct Space {
    free: Ranges,
    reserved: usize,
}

#[derive(Default)]
struct Zone {
    node: Option<usize>,
    /// By start.
    chunks: BTreeMap<usize, Chunk>,
    free: Ranges,
    in_use: usize,
}

struct Chunk {
    range: Range<usize>,
    registered: Option<Registered>,
}

impl Heap {
    /// `nodes` has the NUMA node of each zone, where it is known.
    pub fn new(
        purpose: Purpose,
        bounds: Range<usize>,
        limit: usize,
        nodes: &[Option<usize>],
    ) -> Self {
        let mut free = Ranges::default();
        free.give(bounds.clone(), &bounds);
        let zones =
            nodes.iter().map(|&node| Mutex::new(Zone { node, ..Zone::default() })).collect();
        Self { purpose, limit, bounds, space: Mutex::new(Space { free, reserved: 0 }), zones }
    }

    pub fn allocate(&self, backing: &Backing, zone: usize, size: usize) -> Result<usize> {
        if let Ok(Some(offset)) = self.try_allocate(backing, zone, size) {
            return Ok(offset);
        }
        // Free chunks of the wrong size or zone count against the limit, and against locked memory.
        for zone in &self.zones {
            let zone = &mut *lock(zone);
            let ranges: Vec<_> = zone.chunks.values().map(|chunk| chunk.range.clone()).collect();
            ranges.into_iter().for_each(|range| self.release_if_free(backing, zone, range));
        }
        self.try_allocate(backing, zone, size)?.ok_or_else(|| self.exhausted(size))
    }

    /// `None` at the limit.
    fn try_allocate(&self, backing: &Backing, zone: usize, size: usize) -> Result<Option<usize>> {
        let zone = &mut *lock(&self.zones[zone]);
        let mut offset = zone.free.take(size);
        if offset.is_none() && size <= self.limit {
            let needed = size.next_multiple_of(GRANULE);
            let doubled = zone
                .chunks
                .values()
                .map(|chunk| chunk.range.len())
                .sum::<usize>()
                .min(LARGEST_GROWTH);
            if !(doubled > needed && self.grow(backing, zone, doubled).unwrap_or(false)) {
                self.grow(backing, zone, needed)?;
            }
            offset = zone.free.take(size);
        }
        zone.in_use += offset.map_or(0, |_| size);
        Ok(offset)
    }

    fn grow(&self, backing: &Backing, zone: &mut Zone, len: usize) -> Result<bool> {
        let range = {
            let space = &mut *lock(&self.space);
            let start =
                (space.reserved + len <= self.limit).then(|| space.free.take(len)).flatten();
            let Some(start) = start else { return Ok(false) };
            space.reserved += len;
            start..start + len
        };
        let registered = backing
            .commit(&range, zone.node)
            .inspect_err(|_| self.unreserve(backing, range.clone()))?;
        zone.free.give(range.clone(), &range);
        zone.chunks.insert(range.start, Chunk { range, registered });
        Ok(true)
    }

    pub fn free(&self, backing: &Backing, zone: usize, block: Range<usize>) {
        let zone = &mut *lock(&self.zones[zone]);
        zone.in_use -= block.len();
        let chunk = zone.chunk_at(block.start).range.clone();
        if zone.free.give(block, &chunk).len() > LARGEST_KEPT {
            self.release_if_free(backing, zone, chunk);
        }
    }

    fn release_if_free(&self, backing: &Backing, zone: &mut Zone, chunk: Range<usize>) {
        if zone.free.remove(chunk.clone()) {
            zone.chunks.remove(&chunk.start);
            self.unreserve(backing, chunk);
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
        space.free.give(range, &self.bounds);
    }

    /// The registration of the chunk that a live block lies in.
    pub fn registration(&self, zone: usize, offset: usize) -> Option<Registered> {
        lock(&self.zones[zone]).chunk_at(offset).registered.clone()
    }

    pub fn reserved(&self) -> usize {
        lock(&self.space).reserved
    }

    fn exhausted(&self, size: usize) -> Error {
        let in_use = self.zones.iter().map(|zone| lock(zone).in_use).sum();
        let (what, cure) = match self.purpose {
            Purpose::Buffers => ("a buffer", "Drop some buffers, or raise RANKWIRE_MEMORY_LIMIT"),
            Purpose::Transit => ("a payload", "Send it in smaller pieces"),
        };
        let message = format!(
            "cannot allocate {what} of {}: the rank has {} in use and {} reserved, and its limit is {}. {cure}.",
            Size(size),
            Size(in_use),
            Size(self.reserved()),
            Size(self.limit),
        );
        Error::new(ErrorKind::Memory, message)
    }
}

impl Zone {
    fn chunk_at(&self, offset: usize) -> &Chunk {
        self.chunks.range(..=offset).next_back().expect("a block lies in a chunk").1
    }
}
