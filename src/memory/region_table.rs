//! Exposed blocks: the table that the ranks of a host check every access against, and the accesses.
//!
//! While a block is exposed no Rust reference to it exists. All access is by copy or by atomic.
//!
//! Rust's memory model forbids races between atomics of different widths, so only atomics as wide as
//! the exposed items are let through. It also forbids a copy that races with an atomic or another
//! copy, which safe code can cause and no check can prevent, since devices copy too. Such a copy is
//! hidden from the compiler (see `copy_racing`), and on the hardware it only mixes bytes.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::block::Block;
use super::host::HostMemory;
use super::layout::TABLE_OFFSET;
use super::registration::{Registered, RemoteKey};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::parking;
use crate::sync::access_count::AccessCount;
use crate::sync::primitives;
use crate::sys::copy::copy_racing;
use crate::sys::sync::lock;

const MAX_REGIONS: usize = 1 << 16;
const ENTRY_BYTES: usize = 64;

/// The name of a region among those of its rank. Safe code can make up any value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RegionId {
    slot: u16,
    generation: u32,
}

/// The address, key and length with which another host's device reaches a region.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RemoteRange {
    pub address: u64,
    pub key: RemoteKey,
    pub len: usize,
}

/// The regions that one rank has exposed.
pub(crate) struct RegionTable {
    memory: Arc<HostMemory>,
    /// The open regions. This lock is never held while memory is registered or deregistered, which
    /// can take seconds.
    table: Mutex<Regions>,
    /// The regions that a drop has closed, and that are still to be retired. Every barrier checks
    /// this queue, so it has no lock.
    abandoned: SegQueue<RegionId>,
}

struct Regions {
    regions: Slab<ExposedRegion>,
    generations: Generations,
}

/// The source of a rank's generations: a counter, scrambled with the job's number so that a handle
/// of another job matches no region.
struct Generations {
    counter: u32,
    mask: u32,
}

impl Generations {
    /// Starts the counter just below its wrap, so that every job crosses that.
    fn new(job: u64) -> Self {
        Self { counter: u32::MAX - 2, mask: (job >> 32) as u32 ^ job as u32 }
    }

    /// Returns the next generation. It is never zero, which stands for a closed region.
    fn next(&mut self) -> u32 {
        loop {
            self.counter = self.counter.wrapping_add(1);
            if self.counter != self.mask {
                return self.counter ^ self.mask;
            }
        }
    }
}

struct ExposedRegion {
    /// The registration for remote writes, made at the first grant. It is declared first, so that
    /// it ends before the block is freed.
    registered: Option<Registered>,
    /// The region's memory. It is shared only with the device, while that sends from it.
    block: Option<Arc<Block>>,
    generation: u32,
    /// The ranks that were given the region's remote range.
    grantees: Vec<usize>,
}

impl RegionTable {
    /// Makes an empty table. `job` is the job's random number.
    pub fn new(memory: &Arc<HostMemory>, job: u64) -> Arc<Self> {
        Arc::new(Self {
            memory: memory.clone(),
            table: Mutex::new(Regions { regions: Slab::new(), generations: Generations::new(job) }),
            abandoned: SegQueue::new(),
        })
    }

    /// Opens a region over a block that holds items of `item_bytes` each.
    pub fn expose(&self, block: Option<Block>, item_bytes: usize) -> Result<RegionId> {
        assert!(block.as_ref().is_none_or(|block| block.belongs_to(&self.memory)));
        let table = &mut *lock(&self.table);
        if table.regions.len() == MAX_REGIONS {
            return Err(Error::new(
                ErrorKind::Memory,
                format!("a rank can expose {MAX_REGIONS} regions at once: release some"),
            ));
        }
        let generation = table.generations.next();
        let range = block.as_ref().map_or(0..0, Block::range);
        let slot = table.regions.insert(ExposedRegion {
            registered: None,
            block: block.map(Arc::new),
            generation,
            grantees: Vec::new(),
        });
        let id = RegionId { slot: slot as u16, generation };
        let [access_count, offset, len, width] = self.own_entry(id);
        // Relaxed: opening the access count publishes these stores.
        offset.store(range.start as u64, Ordering::Relaxed);
        len.store(range.len() as u64, Ordering::Relaxed);
        width.store(item_bytes as u64, Ordering::Relaxed);
        AccessCount(access_count).open(generation);
        Ok(id)
    }

    /// Begins an access to a region of this rank. Returns `None` if the region is not open.
    pub fn access(&self, id: RegionId) -> Option<Access<'_>> {
        self.memory.access(self.memory.own as usize, id)
    }

    /// Lets `rank`'s device reach an open region. Returns `None` if that rank already has the
    /// remote range, or the region cannot be reached.
    pub fn grant(&self, id: RegionId, rank: usize) -> Option<RemoteRange> {
        // This access keeps the region in the table while the table is unlocked.
        let _open = self.access(id)?;
        let mut table = lock(&self.table);
        let region = table.find(id).filter(|region| !region.grantees.contains(&rank))?;
        let block = region.block.as_ref()?;
        let (address, range) = (block.start().addr().get() as u64, block.range());
        region.grantees.push(rank);
        let known = region.registered.as_ref().map(|registered| registered.remote_key);
        drop(table);
        let key = known.or_else(|| {
            let registered = self.memory.backing.register(&range, true).ok()?;
            Some(lock(&self.table).find(id)?.registered.get_or_insert(registered).remote_key)
        })?;
        Some(RemoteRange { address, key, len: range.len() })
    }

    /// Returns an open region's block, for the device to send from. No reference to its bytes may
    /// be made.
    pub fn share(&self, id: RegionId) -> Option<Arc<Block>> {
        lock(&self.table).find(id)?.block.clone()
    }

    /// Closes a region, so that every later access from this host and every later grant fails.
    /// Returns the ranks that have its remote range.
    pub fn close(&self, id: RegionId) -> Vec<usize> {
        let table = &mut *lock(&self.table);
        let Some(region) = table.find(id) else { return Vec::new() };
        AccessCount(&self.own_entry(id)[0]).close();
        region.grantees.clone()
    }

    /// Closes a region, and queues it for `take_abandoned`.
    pub fn abandon(&self, id: RegionId) {
        self.close(id);
        self.abandoned.push(id);
    }

    pub fn take_abandoned(&self) -> impl Iterator<Item = RegionId> {
        std::iter::from_fn(|| self.abandoned.pop())
    }

    /// Returns true if a closed region has a copy under way on this host, which `retire` would wait
    /// for.
    pub fn is_in_use(&self, id: RegionId) -> bool {
        !AccessCount(&self.own_entry(id)[0]).is_empty()
    }

    /// Closes a region, waits for the copies under way on this host, and returns its block. A
    /// device that still used its remote range would get an error.
    pub fn retire(&self, id: RegionId) -> Option<Block> {
        lock(&self.table).find(id)?;
        self.close(id);
        while self.is_in_use(id) {
            parking::sleep(Duration::from_micros(50));
        }
        let mut table = lock(&self.table);
        table.find(id)?;
        let region = table.regions.remove(id.slot.into());
        drop(table);
        drop(region.registered);
        region.block.and_then(Arc::into_inner)
    }

    fn own_entry(&self, id: RegionId) -> &[primitives::AtomicU64; 4] {
        self.memory.entry(self.memory.own as usize, id)
    }
}

impl Drop for RegionTable {
    fn drop(&mut self) {
        let id = |(slot, region): (usize, &ExposedRegion)| RegionId {
            slot: slot as u16,
            generation: region.generation,
        };
        let ids: Vec<_> = lock(&self.table).regions.iter().map(id).collect();
        ids.into_iter().for_each(|id| drop(self.retire(id)));
    }
}

impl Regions {
    fn find(&mut self, id: RegionId) -> Option<&mut ExposedRegion> {
        self.regions.get_mut(id.slot.into()).filter(|region| region.generation == id.generation)
    }
}

impl HostMemory {
    /// Returns a region's entry in a rank's header: its access count, offset, length and item size.
    #[inline]
    fn entry(&self, rank: usize, id: RegionId) -> &[primitives::AtomicU64; 4] {
        self.header_words(rank, TABLE_OFFSET + usize::from(id.slot) * ENTRY_BYTES)
    }

    /// Begins an access to a region of the rank at this position. Returns `None` if the region is
    /// not open.
    #[inline]
    pub fn access(&self, rank: usize, id: RegionId) -> Option<Access<'_>> {
        let [access_count, offset, len, width] = self.entry(rank, id);
        let access_count = AccessCount(access_count);
        access_count.enter(id.generation).then(|| {
            // Relaxed: entering the access count orders these loads.
            let [offset, len, item_bytes] =
                [offset, len, width].map(|word| word.load(Ordering::Relaxed) as usize);
            Access { access_count, start: self.backing.mapping.at(offset, len), len, item_bytes }
        })
    }
}

/// An access to a region, which keeps the region from being retired. Its methods return `None`, and
/// touch nothing, for a range that is not wholly inside.
pub(crate) struct Access<'a> {
    access_count: AccessCount<'a>,
    start: NonNull<u8>,
    len: usize,
    item_bytes: usize,
}

impl Access<'_> {
    /// Returns the address of a part of the region, for a device that copies to or from it.
    #[cfg(feature = "cuda")]
    pub fn address_of(&self, part: Range<usize>) -> Option<NonNull<u8>> {
        self.at(part).and_then(NonNull::new)
    }

    #[inline]
    fn at(&self, range: Range<usize>) -> Option<*mut u8> {
        // SAFETY: inside the region, as just checked.
        (range.start <= range.end && range.end <= self.len)
            .then(|| unsafe { self.start.add(range.start).as_ptr() })
    }

    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Option<()> {
        let from = self.at(offset..offset.checked_add(into.len())?)?;
        // SAFETY: both are valid, and `into` is a reference, so it lies in no exposed region.
        unsafe { copy_racing(into.as_mut_ptr(), from, into.len()) };
        Some(())
    }

    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Option<()> {
        let into = self.at(offset..offset.checked_add(from.len())?)?;
        // SAFETY: as for `read`.
        unsafe { copy_racing(into, from.as_ptr(), from.len()) };
        Some(())
    }

    /// Copies a range to the same offsets of another region, for another thread to read.
    pub fn copy_to(&self, range: Range<usize>, target: &Access<'_>) -> Option<()> {
        let (from, into) = (self.at(range.clone())?, target.at(range.clone())?);
        // SAFETY: both are valid, and two regions that start apart do not overlap.
        (from != into).then(|| unsafe {
            let streamed = (&raw const STREAM).read_volatile()(into, from, range.len());
            copy_racing(into.add(streamed), from.add(streamed), range.len() - streamed);
        })
    }

    /// Returns the item at `offset`, if the region's items have the size of a `T`.
    #[inline]
    fn item<T>(&self, offset: usize) -> Option<*mut T> {
        let item = self.at(offset..offset.checked_add(size_of::<T>())?)?.cast::<T>();
        (self.item_bytes == size_of::<T>() && item.is_aligned()).then_some(item)
    }

    #[inline]
    pub fn word64(&self, offset: usize) -> Option<&AtomicU64> {
        // SAFETY: valid while `self` lives, and aligned. No plain reference to it exists, and all
        // atomics on the region have this width.
        self.item(offset).map(|word| unsafe { AtomicU64::from_ptr(word) })
    }

    #[inline]
    pub fn word32(&self, offset: usize) -> Option<&AtomicU32> {
        // SAFETY: as for `word64`.
        self.item(offset).map(|word| unsafe { AtomicU32::from_ptr(word) })
    }
}

impl Drop for Access<'_> {
    #[inline]
    fn drop(&mut self) {
        self.access_count.leave();
    }
}

/// The streaming copy, hidden from the compiler for the same reason as in `copy_racing`.
static STREAM: unsafe fn(*mut u8, *const u8, usize) -> usize = crate::sys::copy::stream_if_large;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generations_cross_the_wrap_in_every_job_and_are_never_zero() {
        for job in [0, 1, u32::MAX.into(), u64::MAX - 1, 0x1234_5678_9abc_def0] {
            let mut source = Generations::new(job);
            let generations: std::collections::BTreeSet<_> =
                (0..8).map(|_| source.next()).collect();
            assert!(source.counter < 8 && generations.len() == 8 && !generations.contains(&0));
        }
    }
}
