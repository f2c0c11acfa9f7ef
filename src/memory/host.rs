//! The mapping that holds the buffers of all the ranks that share memory.
//!
//! ```text
//! mapping = for each rank: header, heap for buffers, heap for transit
//! header  = head of the list of blocks that other ranks have freed; table of exposed regions
//! ```
//!
//! It is address space only: a page takes memory once it is touched.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use bytemuck::{Pod, Zeroable};

use super::cache::Caches;
use super::discards::{Discards, Epoch};
use super::heap::{Heap, Purpose};
use super::limits::{Limits, Source};
use super::zone::{GRANULE, Trim};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::mapping::{Mapping, locked_memory_limit};
use crate::units::Size;

pub(super) const HEADER_BYTES: usize = 3 * GRANULE;
/// Where the table of exposed regions starts in a header.
pub(super) const TABLE_OFFSET: usize = GRANULE;
/// An idle trim leaves a heap alone that has no more free bytes than this.
const MAX_SLACK: usize = 2 * GRANULE;

/// What registers memory with an RDMA device.
pub(crate) trait Registrar: Send + Sync {
    /// Other hosts may read the range. They may write it only if it is `exposed`.
    fn register_range(
        &self,
        memory: &Arc<Mapping>,
        range: &Range<usize>,
        exposed: bool,
    ) -> io::Result<Registered>;
}

/// A registration, which lasts as long as any clone.
#[derive(Clone)]
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
pub(crate) struct Registered {
    pub local_key: u32,
    pub remote_key: RemoteKey,
    pub _owner: Arc<dyn Send + Sync>,
}

/// What a peer needs, besides an address, to reach registered memory. Only the transport that
/// registered the memory gives its bits a meaning.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable, serde::Serialize, serde::Deserialize)]
#[repr(transparent)]
pub(crate) struct RemoteKey(u64);

#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
impl RemoteKey {
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub fn to_bits(self) -> u64 {
        self.0
    }
}

/// The locked-memory limit, in words.
pub(crate) fn locked_memory() -> String {
    locked_memory_limit().map_or("unlimited".to_owned(), |bytes| Size(bytes).to_string())
}

/// Where a block lies, and who takes it back.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Place {
    pub offset: usize,
    pub size: usize,
    pub epoch: Epoch,
    /// The position of the rank that allocated it, among those that share the mapping.
    pub owner: u16,
    pub purpose: u8,
    pub zone: u8,
}

/// What a block holds while it waits for its owner.
#[derive(Clone, Copy)]
#[repr(C)]
struct Returned {
    next: u64,
    place: Place,
}

/// Turns ranges of the mapping into usable memory.
pub(super) struct Backing {
    pub mapping: Arc<Mapping>,
    registrar: OnceLock<Box<dyn Registrar>>,
}

impl Backing {
    pub fn commit(&self, range: &Range<usize>, node: Option<usize>) -> Result<Option<Registered>> {
        node.inspect(|&node| self.mapping.prefer_zone(range.start, range.len(), node));
        self.mapping.prefer_huge_pages(range.start, range.len());
        self.registrar.get().map(|_| self.register(range, false)).transpose()
    }

    pub fn register(&self, range: &Range<usize>, exposed: bool) -> Result<Registered> {
        let registrar = self.registrar.get().expect("only a rank with a device asks");
        registrar.register_range(&self.mapping, range, exposed).map_err(|error| {
            let message = format!(
                "cannot register {} with the RDMA device ({error}): the locked-memory limit is {}. Raise it \
                 (ulimit -l unlimited, in the environment that mpirun gives the ranks), or set RANKWIRE_TRANSPORT=mpi.",
                Size(range.len()),
                locked_memory(),
            );
            Error::new(ErrorKind::Memory, message)
        })
    }
}

/// One rank's view of the mapping.
pub(crate) struct HostMemory {
    pub(super) backing: Backing,
    /// Where each rank's part starts.
    starts: Vec<usize>,
    pub(super) own: u16,
    /// By `Purpose`.
    pub(super) heaps: [Heap; 2],
    /// Shared by threads that hold memory on its way into a zone, which no other can find meanwhile.
    /// An allocation takes it whole before it gives up. One that finds free space never waits for it.
    unsettled: RwLock<()>,
    pub(super) caches: Caches,
    pub(super) discards: Discards,
}

impl HostMemory {
    /// `mapping` is fresh, and shared only with ranks that pass the same `limits`, one for each.
    /// `nodes` has the NUMA node of each of this rank's zones.
    pub fn new(
        mapping: Mapping,
        limits: &[Limits],
        own: usize,
        nodes: &[Option<usize>],
    ) -> Arc<Self> {
        let starts: Vec<_> = limits
            .iter()
            .scan(0, |next, rank| Some(std::mem::replace(next, *next + rank.address_space())))
            .collect();
        let Limits { buffers, transit } = limits[own];
        let first = starts[own] + HEADER_BYTES;
        let second = first + 2 * buffers.bytes;
        let heaps = [
            Heap::new(Purpose::Buffers, first..second, buffers, nodes),
            Heap::new(Purpose::Bounce, second..second + transit.bytes, transit, nodes),
        ];
        Arc::new(Self {
            backing: Backing { mapping: Arc::new(mapping), registrar: OnceLock::new() },
            starts,
            own: own.try_into().expect("a host has fewer than 65,536 ranks"),
            heaps,
            unsettled: RwLock::default(),
            caches: Caches::default(),
            discards: Discards::default(),
        })
    }

    /// From now on chunks are registered. It must come before the first allocation.
    #[cfg(any(test, feature = "verbs", feature = "verbs-dlopen"))]
    pub fn register_with(&self, registrar: impl Registrar + 'static) {
        assert!(self.backing.registrar.set(Box::new(registrar)).is_ok(), "a rank has one device");
    }

    pub fn reserved(&self, purpose: Purpose) -> usize {
        self.heaps[purpose as usize].reserved()
    }

    /// Whether the heap has another limit than the default.
    pub fn is_limited(&self, purpose: Purpose) -> bool {
        self.heaps[purpose as usize].limit.source != Source::HostMemory
    }

    pub(super) fn allocate(&self, purpose: Purpose, zone: u8, size: usize) -> Result<Place> {
        let heap = &self.heaps[purpose as usize];
        let allocate = || heap.allocate(&self.backing, zone.into(), size);
        let grow = || {
            let _shared = self.unsettled.read().unwrap_or_else(PoisonError::into_inner);
            self.free_returned();
            allocate()
        };
        self.collect_returns();
        let (offset, epoch) = heap.take(zone.into(), size).map_or_else(grow, Ok).or_else(|_| {
            let _alone = self.unsettled.write().unwrap_or_else(PoisonError::into_inner);
            self.free_returned();
            allocate().or_else(|_| {
                // Free memory of the wrong size, zone or heap counts against the limit or locked memory.
                self.caches.empty_all();
                self.heaps.iter().for_each(|heap| heap.trim(&self.backing, Trim::All));
                allocate()
            })
        })?;
        Ok(Place { offset, size, epoch, owner: self.own, purpose: purpose as u8, zone })
    }

    /// Gives back the memory that has been free since the last call. Any thread may call it.
    pub fn trim_idle(&self) {
        // An allocation that has the lock is at its limit, and trims more than this would.
        let Ok(_shared) = self.unsettled.try_read() else { return };
        self.free_returned();
        for purpose in [Purpose::Buffers, Purpose::Bounce] {
            let heap = &self.heaps[purpose as usize];
            if heap.reserved() > heap.in_use() + MAX_SLACK {
                if purpose == Purpose::Buffers {
                    // A few cached blocks can hold many chunks.
                    self.caches.empty_all();
                }
                heap.trim(&self.backing, Trim::Idle);
            }
        }
    }

    /// `N` words of a rank's header.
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

    /// # Safety
    /// The caller owns the block at `place`, and gives it up.
    pub(super) unsafe fn free(&self, place: Place) {
        if place.owner == self.own {
            let heap = &self.heaps[usize::from(place.purpose)];
            return heap.free(
                &self.backing,
                place.zone.into(),
                place.offset..place.offset + place.size,
            );
        }
        // The owner only ever takes the whole list, so a head that has changed and changed back is
        // as good as new.
        let [head] = self.header_words(place.owner as usize, 0);
        let node = self.backing.mapping.at(place.offset, size_of::<Returned>()).cast::<Returned>();
        // Release: the owner sees the node, and all use of the block comes before its reuse.
        // Relaxed on failure: the old head is only copied.
        let pushed = head.try_update(Ordering::Release, Ordering::Relaxed, |next| {
            // SAFETY: the block is ours until the update succeeds, and is aligned and long enough.
            unsafe { node.write(Returned { next, place }) };
            Some(place.offset as u64)
        });
        debug_assert!(pushed.is_ok());
    }

    /// Takes back the blocks that other ranks have freed, unless an allocation is about to.
    #[inline]
    pub fn collect_returns(&self) {
        let [head] = self.header_words(self.own as usize, 0);
        // Relaxed: a hint.
        if head.load(Ordering::Relaxed) != 0
            && let Ok(_shared) = self.unsettled.try_read()
        {
            self.free_returned();
        }
    }

    fn free_returned(&self) {
        let [head] = self.header_words(self.own as usize, 0);
        // Acquire: pairs with `free`. No block lies at offset 0.
        let mut next = head.swap(0, Ordering::Acquire);
        while next != 0 {
            // SAFETY: `free` wrote the node and gave its block up, and the swap made the list ours.
            unsafe {
                let node = self
                    .backing
                    .mapping
                    .at(next as usize, size_of::<Returned>())
                    .cast::<Returned>()
                    .read();
                self.free(node.place);
                next = node.next;
            }
        }
    }
}
