//! Allocating blocks: from the thread's cache if it has one that fits, or else from a heap.

use std::sync::Arc;

use super::block::Block;
use super::extent::Extent;
use super::heap::Purpose;
use super::host::HostMemory;
use super::size_class::size_for;
use super::thread_cache;
use crate::error::Result;
use crate::sys::copy::copy_for_another_reader;

/// A thread's handle to the heaps of its rank, in one NUMA zone.
#[derive(Clone)]
pub(crate) struct Allocator {
    pub memory: Arc<HostMemory>,
    zone: u8,
}

impl Allocator {
    pub fn new(memory: &Arc<HostMemory>, zone: usize) -> Self {
        // A rank that spans more than 256 zones treats all the later ones as one.
        Self { memory: memory.clone(), zone: zone.try_into().unwrap_or(u8::MAX) }
    }

    /// Allocates `len` bytes, which must be more than 0. They keep whatever they held before.
    #[inline]
    pub fn allocate(&self, purpose: Purpose, len: usize) -> Result<Block> {
        let cached = (purpose == Purpose::Buffers)
            .then(|| thread_cache::take(&self.memory, &self.zone, len))
            .flatten();
        let extent = match cached {
            Some(extent) => extent,
            None => self.allocate_from_heap(purpose, size_for(len))?,
        };
        Ok(Block::new(extent, len))
    }

    /// Allocates a block that holds a copy of `bytes`.
    pub fn copy_of(&self, purpose: Purpose, bytes: &[u8]) -> Result<Block> {
        let mut block = self.allocate(purpose, bytes.len())?;
        block.copy_from_slice(bytes);
        Ok(block)
    }

    /// Allocates a bounce block with a copy of `bytes`, which another core will read in place.
    pub fn copy_for_another_core(&self, bytes: &[u8]) -> Result<Block> {
        let mut block = self.allocate(Purpose::Bounce, bytes.len())?;
        copy_for_another_reader(&mut block, bytes);
        Ok(block)
    }

    #[inline(never)]
    fn allocate_from_heap(&self, purpose: Purpose, size: usize) -> Result<Extent> {
        Extent::allocate(&self.memory, purpose, self.zone, size)
    }

    /// Runs `f` with a cache of this allocator's blocks on the calling thread.
    pub fn with_cache<R>(&self, f: impl FnOnce() -> R) -> R {
        thread_cache::with(&self.memory, self.zone, f)
    }
}
