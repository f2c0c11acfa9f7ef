//! A rank's heaps in the host's mapping, and the lists on which ranks return each other's blocks.

#![allow(unsafe_code)]

use std::sync::{Arc, PoisonError, RwLock};

use super::backing::Backing;
use super::discards::Discards;
use super::heap::{Heap, Purpose};
use super::host_budget::HostBudget;
use super::layout::{GRANULE, HEADER_BYTES, Location};
use super::limits::{HeapLimits, LimitSource};
use super::reclaim::Reclaimers;
use super::registration::Registrar;
use super::zone::Trim;
use crate::error::Result;
use crate::platform::simulation;
use crate::sync::primitives::{AtomicU64, Ordering};
use crate::sys::mapping::Mapping;

/// An idle trim skips a heap that has no more free bytes than this.
const MAX_SLACK: usize = 2 * GRANULE;

/// A node of a remote-free list. It is written over the first bytes of the freed block.
#[derive(Clone, Copy)]
#[repr(C)]
struct RemoteFree {
    next: u64,
    location: Location,
}

/// One rank's view of the host's mapping, with the heaps of that rank.
pub(crate) struct HostMemory {
    pub(super) backing: Backing,
    /// The offset of each rank's part of the mapping.
    starts: Vec<usize>,
    /// This rank's position among those that share the mapping.
    pub(super) own: u16,
    /// The rank's heaps, indexed by `Purpose`.
    pub(super) heaps: [Heap; 2],
    /// Held for reading by each thread that has memory on its way into a zone, where no other can
    /// find it yet. An allocation takes it for writing before it fails. One that finds free space
    /// never waits for it.
    growth_lock: RwLock<()>,
    pub(super) reclaimers: Reclaimers,
    pub(super) discards: Discards,
}

impl HostMemory {
    /// Makes the view of the rank at position `own`. `mapping` is fresh, and shared only with ranks
    /// that pass the same `limits`, one for each. `nodes` has the NUMA node of each of this rank's
    /// zones.
    pub fn new(
        mapping: impl Into<Arc<Mapping>>,
        limits: &[HeapLimits],
        own: usize,
        nodes: &[Option<usize>],
    ) -> Arc<Self> {
        let starts: Vec<_> = limits
            .iter()
            .scan(0, |next, rank| Some(std::mem::replace(next, *next + rank.address_space())))
            .collect();
        let HeapLimits { buffers, bounce } = limits[own];
        let first = starts[own] + HEADER_BYTES;
        let second = first + 2 * buffers.bytes;
        let heaps = [
            Heap::new(Purpose::Buffers, first..second, buffers, nodes),
            Heap::new(Purpose::Bounce, second..second + bounce.bytes, bounce, nodes),
        ];
        Arc::new(Self {
            backing: Backing::new(mapping.into()),
            starts,
            own: own.try_into().expect("a host has fewer than 65,536 ranks"),
            heaps,
            growth_lock: RwLock::default(),
            reclaimers: Reclaimers::default(),
            discards: Discards::default(),
        })
    }

    /// Makes the heaps register each chunk with `registrar`. Call this before the first allocation.
    pub fn register_with(&self, registrar: impl Registrar + 'static) {
        self.backing.set_registrar(Box::new(registrar));
    }

    /// Returns true if the heaps register their chunks, which the locked-memory limit then bounds.
    #[cfg(feature = "cuda")]
    pub fn is_registered(&self) -> bool {
        self.backing.has_registrar()
    }

    /// Makes the heaps grow only as far as `budget` allows. Call this before the first allocation.
    pub fn keep_within(&self, budget: HostBudget) {
        self.backing.budget.get_or_init(|| budget);
    }

    pub fn reserved(&self, purpose: Purpose) -> usize {
        self.heaps[purpose as usize].reserved()
    }

    /// Returns true if the heap's limit is not the default. A simulation heeds only the setting, so
    /// that it replays on any machine.
    pub fn is_limited(&self, purpose: Purpose) -> bool {
        match self.heaps[purpose as usize].limit.source {
            LimitSource::HostMemory => false,
            LimitSource::Setting => true,
            LimitSource::AddressSpace | LimitSource::FileSize => !simulation::is_active(),
        }
    }

    pub(super) fn allocate(&self, purpose: Purpose, zone: u8, size: usize) -> Result<Location> {
        let heap = &self.heaps[purpose as usize];
        let allocate = || heap.allocate(&self.backing, zone.into(), size);
        let grow = || {
            let _shared = self.growth_lock.read().unwrap_or_else(PoisonError::into_inner);
            self.drain_remote_frees();
            allocate()
        };
        self.collect_remote_frees();
        let (offset, epoch) = heap.take(zone.into(), size).map_or_else(grow, Ok).or_else(|_| {
            let _exclusive = self.growth_lock.write().unwrap_or_else(PoisonError::into_inner);
            self.drain_remote_frees();
            allocate().or_else(|_| {
                // Free memory of the wrong size, zone or heap counts against the limit or locked
                // memory.
                self.reclaimers.run_all();
                self.heaps.iter().for_each(|heap| heap.trim(&self.backing, Trim::All));
                allocate()
            })
        })?;
        Ok(Location { offset, size, epoch, owner: self.own, purpose: purpose as u8, zone })
    }

    /// Gives the system the memory that has been free since the last call. Any thread may call
    /// this.
    pub fn trim_idle(&self) {
        self.backing.neighbours.trim_idle();
        // An allocation that has the lock is at its limit, and trims more than this would.
        let Ok(_shared) = self.growth_lock.try_read() else { return };
        self.drain_remote_frees();
        for purpose in [Purpose::Buffers, Purpose::Bounce] {
            let heap = &self.heaps[purpose as usize];
            if heap.reserved() > heap.in_use() + MAX_SLACK {
                if purpose == Purpose::Buffers {
                    // A few cached blocks can hold many chunks.
                    self.reclaimers.run_all();
                }
                heap.trim(&self.backing, Trim::Idle);
            }
        }
    }

    /// Deregisters what is kept of other ranks' heaps beyond its bound, which transfers may exceed
    /// while they last.
    #[cfg(any(test, feature = "verbs", feature = "verbs-dlopen"))]
    pub fn trim_registrations(&self) {
        self.backing.neighbours.shrink_to(self.backing.neighbour_budget());
    }

    /// Returns `N` words of a rank's header.
    #[inline]
    pub(super) fn header_words<const N: usize>(
        &self,
        rank: usize,
        offset: usize,
    ) -> &[AtomicU64; N] {
        assert!(offset.is_multiple_of(8) && offset + 8 * N <= HEADER_BYTES);
        // SAFETY: mapped as long as `self`, aligned, and a header is only ever used as atomics.
        unsafe { self.backing.mapping.at(self.starts[rank] + offset, 8 * N).cast().as_ref() }
    }

    /// Returns a block to its heap, which may be another rank's.
    ///
    /// # Safety
    /// The caller owns the block at `location`, and gives it up.
    pub(super) unsafe fn free(&self, location: Location) {
        if location.owner == self.own {
            let heap = &self.heaps[usize::from(location.purpose)];
            return heap.free(
                &self.backing,
                location.zone.into(),
                location.offset..location.offset + location.size,
            );
        }
        // Push the block on its owner's remote-free list. The owner only ever takes the whole list,
        // so a head that has changed and changed back (ABA) does no harm.
        let [head] = self.header_words(location.owner as usize, 0);
        let node =
            self.backing.mapping.at(location.offset, size_of::<RemoteFree>()).cast::<RemoteFree>();
        // Release: the owner sees the node, and all use of the block comes before its reuse.
        // Relaxed on failure: the old head is only copied.
        let pushed = head.try_update(Ordering::Release, Ordering::Relaxed, |next| {
            // SAFETY: the block is ours until the update succeeds, and is aligned and long enough.
            unsafe { node.write(RemoteFree { next, location }) };
            Some(location.offset as u64)
        });
        debug_assert!(pushed.is_ok());
    }

    /// Takes back the blocks that other ranks have freed, unless an allocation is about to do so.
    #[inline]
    pub fn collect_remote_frees(&self) {
        let [head] = self.header_words(self.own as usize, 0);
        // Relaxed: this load is only a hint, and the swap that follows orders the accesses.
        if head.load(Ordering::Relaxed) != 0 {
            self.try_drain_remote_frees();
        }
    }

    /// The rare half of `collect_remote_frees`, out of line to keep barriers and allocations short.
    #[inline(never)]
    fn try_drain_remote_frees(&self) {
        if let Ok(_shared) = self.growth_lock.try_read() {
            self.drain_remote_frees();
        }
    }

    fn drain_remote_frees(&self) {
        let [head] = self.header_words(self.own as usize, 0);
        // Acquire: pairs with `free`. No block lies at offset 0.
        let mut next = head.swap(0, Ordering::Acquire);
        while next != 0 {
            // SAFETY: `free` wrote the node and gave its block up, and the swap made the list ours.
            unsafe {
                let node = self
                    .backing
                    .mapping
                    .at(next as usize, size_of::<RemoteFree>())
                    .cast::<RemoteFree>()
                    .read();
                self.free(node.location);
                next = node.next;
            }
        }
    }
}
