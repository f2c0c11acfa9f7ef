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

/// It deals in offsets of the host's mapping. None of its locks is held while a chunk is made or
/// ended, which can take seconds, since the network's threads free blocks too.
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

    /// From the chunks that it has.
    pub fn take(&self, zone: usize, size: usize) -> Option<usize> {
        lock(&self.zones[zone]).take(size)
    }

    pub fn allocate(&self, backing: &Backing, zone: usize, size: usize) -> Result<usize> {
        let (node, doubled) = {
            let zone = &mut *lock(&self.zones[zone]);
            if let Some(offset) = zone.take(size) {
                return Ok(offset);
            }
            (
                zone.node,
                zone.chunks
                    .values()
                    .map(|chunk| chunk.range.len())
                    .sum::<usize>()
                    .min(LARGEST_GROWTH),
            )
        };
        let needed = size.checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX);
        let chunk = match (doubled > needed).then(|| self.new_chunk(backing, node, doubled)) {
            Some(Ok(Some(chunk))) => chunk,
            _ => self.new_chunk(backing, node, needed)?.ok_or_else(|| self.exhausted(size))?,
        };
        let zone = &mut *lock(&self.zones[zone]);
        zone.free.give(chunk.range.clone(), &chunk.range);
        zone.chunks.insert(chunk.range.start, chunk);
        Ok(zone.take(size).expect("the new chunk is large enough"))
    }

    /// `None` at the limit.
    fn new_chunk(
        &self,
        backing: &Backing,
        node: Option<usize>,
        len: usize,
    ) -> Result<Option<Chunk>> {
        let range = {
            let space = &mut *lock(&self.space);
            let start =
                (len <= self.limit - space.reserved).then(|| space.free.take(len)).flatten();
            let Some(start) = start else { return Ok(None) };
            space.reserved += len;
            start..start + len
        };
        let registered =
            backing.commit(&range, node).inspect_err(|_| self.unreserve(backing, range.clone()))?;
        Ok(Some(Chunk { range, registered }))
    }

    pub fn free(&self, backing: &Backing, zone: usize, block: Range<usize>) {
        let mut zone = lock(&self.zones[zone]);
        zone.in_use -= block.len();
        let bounds = zone.chunk_at(block.start).range.clone();
        let unused = (zone.free.give(block, &bounds).len() > LARGEST_KEPT)
            .then(|| zone.remove_if_free(bounds))
            .flatten();
        drop(zone);
        unused.into_iter().for_each(|chunk| self.end(backing, chunk));
    }

    /// Gives all free chunks back to the system.
    pub fn trim(&self, backing: &Backing) {
        for zone in &self.zones {
            let mut zone = lock(zone);
            let ranges: Vec<_> = zone.chunks.values().map(|chunk| chunk.range.clone()).collect();
            let unused: Vec<_> =
                ranges.into_iter().filter_map(|range| zone.remove_if_free(range)).collect();
            drop(zone);
            unused.into_iter().for_each(|chunk| self.end(backing, chunk));
        }
    }

    fn end(&self, backing: &Backing, Chunk { range, registered }: Chunk) {
        drop(registered);
        self.unreserve(backing, range);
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
    fn take(&mut self, size: usize) -> Option<usize> {
        self.free.take(size).inspect(|_| self.in_use += size)
    }

    fn remove_if_free(&mut self, range: Range<usize>) -> Option<Chunk> {
        self.free.remove(range.clone()).then(|| self.chunks.remove(&range.start))?
    }

    fn chunk_at(&self, offset: usize) -> &Chunk {
        self.chunks.range(..=offset).next_back().expect("a block lies in a chunk").1
    }
}
