//! The table of exposed blocks, which the ranks of a host check every access against.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::access::{Access, RegionId};
use super::block::Block;
use super::host::HostMemory;
use super::registration::{Registered, RemoteKey};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::{clock, parking};
use crate::sync::access_count::AccessCount;
use crate::sync::primitives;
use crate::sys::sync::lock;

const MAX_REGIONS: usize = 1 << 16;
/// The pause between two looks at a region that is in use.
const PAUSE: Duration = Duration::from_micros(50);
/// How long shutdown waits for the accesses under way. One that a transport has leaked never ends.
const DROP_LIMIT: Duration = Duration::from_secs(2);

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
        self.memory.own_access(id)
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
            parking::sleep(PAUSE);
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
        ids.iter().for_each(|&id| drop(self.close(id)));
        let start = clock::now();
        for id in ids {
            while self.is_in_use(id) && clock::since(start) < DROP_LIMIT {
                parking::sleep(PAUSE);
            }
            if self.is_in_use(id) {
                std::mem::forget(lock(&self.table).regions.remove(id.slot.into()));
            } else {
                self.retire(id);
            }
        }
    }
}

impl Regions {
    fn find(&mut self, id: RegionId) -> Option<&mut ExposedRegion> {
        self.regions.get_mut(id.slot.into()).filter(|region| region.generation == id.generation)
    }
}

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
