//! The bookkeeping of one heap in one NUMA zone: its chunks, and the free space in them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::free_list::FreeList;
use super::layout::{DiscardEpoch, GRANULE, granules_touching};
use super::registration::Registered;

/// A chunk beyond this size goes back to the system as soon as it is free.
const MAX_KEPT_CHUNK: usize = 256 << 20;

/// A committed range of the host's mapping, from which blocks are allocated.
pub(super) struct Chunk {
    pub range: Range<usize>,
    pub epoch: DiscardEpoch,
    /// The chunk's registration. A device pins all its pages, so a registered chunk can only be
    /// released whole.
    pub registered: Option<Registered>,
}

/// Which of its free memory a zone gives up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trim {
    /// The chunks that hold no block.
    EmptyChunks,
    /// The granules that have held no block since the last trim of this kind.
    Idle,
    /// The granules that hold no block.
    All,
}

#[derive(Default)]
pub(super) struct Zone {
    /// The zone's chunks, by their start.
    chunks: BTreeMap<usize, Chunk>,
    /// The free space. No range in it crosses the end of a chunk.
    free: FreeList,
    /// The numbers of the granules that have become free since the last `Trim::Idle`.
    recently_freed: BTreeSet<usize>,
    in_use: usize,
}

impl Zone {
    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// Returns the bytes of all the zone's chunks.
    pub fn reserved(&self) -> usize {
        self.chunks.values().map(|chunk| chunk.range.len()).sum()
    }

    pub fn add(&mut self, chunk: Chunk) {
        self.free.release(chunk.range.clone(), &chunk.range);
        self.recently_freed.extend(granules_touching(&chunk.range));
        self.chunks.insert(chunk.range.start, chunk);
    }

    /// Allocates a block. Returns its offset, and the discard epoch of its chunk.
    pub fn take(&mut self, size: usize) -> Option<(usize, DiscardEpoch)> {
        let offset = self.free.take(size)?;
        self.in_use += size;
        Some((offset, self.chunk_at(offset).epoch))
    }

    /// Frees a block. Returns its chunk if that is now empty, and too large to keep.
    pub fn free(&mut self, block: Range<usize>) -> Option<Chunk> {
        self.in_use -= block.len();
        let chunk = self.chunk_at(block.start).range.clone();
        let merged = self.free.release(block.clone(), &chunk);
        if merged.len() >= GRANULE {
            self.recently_freed.extend(granules_touching(&block));
        }
        (merged == chunk && chunk.len() > MAX_KEPT_CHUNK).then(|| self.split_off(chunk))
    }

    /// Takes free memory out of the zone, for the caller to release.
    pub fn trim(&mut self, trim: Trim) -> Vec<Chunk> {
        let recent = match trim {
            Trim::Idle => std::mem::take(&mut self.recently_freed),
            Trim::EmptyChunks | Trim::All => BTreeSet::new(),
        };
        let mut parts = Vec::new();
        for free in self.free.at_least(GRANULE) {
            let chunk = self.chunk_at(free.start);
            let may_split = trim != Trim::EmptyChunks && chunk.registered.is_none();
            let (mut start, end) = (free.start.div_ceil(GRANULE), free.end / GRANULE);
            for &stop in recent.range(start..end).chain([&end]) {
                let part = start * GRANULE..stop * GRANULE;
                if part == chunk.range || may_split && !part.is_empty() {
                    parts.push(part);
                }
                start = stop + 1;
            }
        }
        parts.into_iter().map(|part| self.split_off(part)).collect()
    }

    pub fn chunk_at(&self, offset: usize) -> &Chunk {
        self.chunks.range(..=offset).next_back().expect("a block lies in a chunk").1
    }

    /// Removes free granules from one chunk. What is left on each side becomes a chunk of its own.
    fn split_off(&mut self, part: Range<usize>) -> Chunk {
        self.free.remove_part(&part);
        let start = self.chunk_at(part.start).range.start;
        let chunk = self.chunks.remove(&start).expect("it was just found");
        for range in [start..part.start, part.end..chunk.range.end] {
            if !range.is_empty() {
                assert!(chunk.registered.is_none(), "a registered chunk is never split");
                self.chunks.insert(range.start, Chunk { range, registered: None, ..chunk });
            }
        }
        Chunk { range: part, ..chunk }
    }
}
