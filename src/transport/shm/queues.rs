//! The memory that a host shares for routing.
//!
//! ```text
//! memory   = control of each thread, then of each rank; refusals of each stripe; queues, likewise
//! control  = the words of a queue; a pair of lines further on, the owner's other words
//! refusals = a count for each host; a bit for each thread of the job
//! ```
//!
//! A thread's queue has its bundles, and a rank's has the records for its gateways. As in a segment, a
//! page takes memory only once it is touched.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use crate::protocol::routing::limits::{Limits, MAX_MESSAGE_BYTES};
use crate::protocol::routing::record::Header;
use crate::protocol::routing::topology::Topology;
use crate::sync::doorbell::Doorbell;
use crate::sync::mpsc::{self, QueueMemory, Reader};
use crate::sync::primitives::{AtomicU32, AtomicU64, Ordering};
use crate::sys::mapping::Mapping;

const CONTROL_BYTES: usize = 256;
/// The offsets of the words in a control area, behind the queue's three.
const HAS_READER: usize = 24;
const IN_FLIGHT: usize = 128;
const HOLDS: usize = 136;
const DOORBELL: usize = 144;
/// The most records of credit that one channel can have under way: it returns half a window or more
/// at a time, and asks once.
const CREDITS_PER_CHANNEL: usize = 4;

/// The sizes and offsets of the parts. They are the same on every rank of a host.
#[derive(Clone, Copy)]
pub(crate) struct QueueLayout {
    slots: usize,
    ranks: usize,
    /// The offset of the first stripe's refusals, and the bytes of each stripe's.
    refusals: usize,
    refusal_bytes: usize,
    /// The offset of the bits in a stripe's refusals.
    bits: usize,
    queues: usize,
    /// The bytes of one side of a thread's queue, and of a rank's.
    thread_bytes: usize,
    rank_bytes: usize,
}

impl QueueLayout {
    pub fn new(topology: &Topology, host: u16, lane_bytes: Option<usize>) -> Self {
        let (page, stripes) = (rustix::param::page_size(), topology.stripes());
        let limits = Limits::new(lane_bytes, stripes.len(), MAX_MESSAGE_BYTES);
        let (slots, ranks) = (topology.slots(host), topology.hosts.ranks_of(host.into()).len());
        let own_stripes = topology.stripes_of(host);
        let refusals = (slots + ranks) * CONTROL_BYTES;
        let bits = (4 * topology.hosts.count()).next_multiple_of(8);
        let refusal_bytes = (bits + 8 * topology.places.len().div_ceil(64)).next_multiple_of(128);
        // A rank hears from the threads of its own stripes: of its first, its last and those between.
        let senders = slots.min(topology.shape.workers + 1 + 2 * slots.div_ceil(own_stripes.len()));
        // It also passes on their credit, and takes that of the channels that start here.
        let channels = senders * stripes.len() + own_stripes.len() * topology.places.len();
        let rank_bytes =
            senders * limits.in_flight + channels * CREDITS_PER_CHANNEL * Header::BYTES;
        Self {
            slots,
            ranks,
            refusals,
            refusal_bytes,
            bits,
            queues: (refusals + own_stripes.len() * refusal_bytes).next_multiple_of(page),
            thread_bytes: limits.queue(stripes.len()).next_multiple_of(page),
            rank_bytes: rank_bytes.next_multiple_of(page),
        }
    }

    pub fn bytes(self) -> usize {
        self.queues + 2 * (self.slots * self.thread_bytes + self.ranks * self.rank_bytes)
    }
}

/// Who reads a queue.
#[derive(Clone, Copy)]
pub(crate) enum QueueOwner {
    /// The thread with this slot.
    Thread(u16),
    /// The gateways of the rank at this position on the host.
    Rank(usize),
}

/// A host's queues, and the words that its threads and gateways tell each other.
pub(crate) struct HostQueues {
    memory: Arc<Mapping>,
    start: usize,
    layout: QueueLayout,
}

impl HostQueues {
    /// Lays the queues out in `memory`, from the page at `start` on. That part must be fresh, or else
    /// shared only with others of this layout.
    pub fn new(memory: Arc<Mapping>, start: usize, layout: QueueLayout) -> Self {
        Self { memory, start, layout }
    }

    #[inline]
    fn control(&self, owner: QueueOwner) -> usize {
        let QueueLayout { slots, ranks, .. } = self.layout;
        CONTROL_BYTES
            * match owner {
                QueueOwner::Thread(slot) if usize::from(slot) < slots => slot.into(),
                QueueOwner::Rank(position) if position < ranks => slots + position,
                _ => panic!("the host has no such queue"),
            }
    }

    /// The atomic `T` at `offset`, which is aligned for it, and lies before the queues.
    #[inline]
    fn word<T: Sync>(&self, offset: usize) -> &T {
        assert!(offset < self.layout.queues);
        // SAFETY: mapped as long as `self`, and each offset is only ever used as one type of atomic.
        unsafe { self.memory.at(self.start + offset, size_of::<T>()).cast().as_ref() }
    }

    /// The offset of a queue's sides, and the bytes of each.
    #[inline]
    fn sides(&self, owner: QueueOwner) -> (usize, usize) {
        let QueueLayout { slots, queues, thread_bytes, rank_bytes, .. } = self.layout;
        let (before, capacity) = match owner {
            QueueOwner::Thread(slot) => (usize::from(slot) * thread_bytes, thread_bytes),
            QueueOwner::Rank(nth) => (slots * thread_bytes + nth * rank_bytes, rank_bytes),
        };
        (self.start + queues + 2 * before, capacity)
    }

    #[inline]
    fn queue<K>(&self, owner: QueueOwner, keep: K) -> SharedQueue<K> {
        let (words, (offset, capacity)) = (self.word(self.control(owner)), self.sides(owner));
        let sides = self.memory.at(offset, 2 * capacity);
        SharedQueue { words: NonNull::from_ref(words), sides, capacity, _keep: keep }
    }

    /// Appends whole records to a queue. Returns false if the sender has overrun its credit.
    #[inline]
    #[must_use]
    pub fn push(&self, owner: QueueOwner, records: &[u8]) -> bool {
        mpsc::push(&self.queue(owner, self), records)
    }

    /// The bytes in a queue that its reader has not begun with.
    #[inline]
    pub fn unread(&self, owner: QueueOwner) -> usize {
        mpsc::unread(&self.queue(owner, self))
    }

    /// Opens the reading end of a queue. It may be opened once.
    pub fn reader(&self, owner: QueueOwner) -> QueueReader {
        let has_reader: &AtomicU32 = self.word(self.control(owner) + HAS_READER);
        // Relaxed: only the value matters.
        assert!(has_reader.swap(1, Ordering::Relaxed) == 0, "a queue's end was taken twice");
        Reader::new(self.queue(owner, self.memory.clone()))
    }

    /// Asks for a thread's queue to lie in that NUMA zone.
    pub fn place(&self, slot: u16, zone: usize) {
        let (offset, capacity) = self.sides(QueueOwner::Thread(slot));
        self.memory.prefer_zone(offset, 2 * capacity, zone);
    }

    /// The doorbell of the router thread of the rank at `position`.
    #[inline]
    pub fn router_doorbell(&self, position: usize) -> Doorbell<'_> {
        Doorbell(self.word(self.control(QueueOwner::Rank(position)) + DOORBELL))
    }

    /// The cost of the records that a thread has in the queues of ranks.
    #[inline]
    pub fn in_flight(&self, slot: u16) -> &AtomicU64 {
        self.word(self.control(QueueOwner::Thread(slot)) + IN_FLIGHT)
    }

    /// The number of ranks that hold a thread back, since it adds to their parked bundles.
    #[inline]
    pub fn holds(&self, slot: u16) -> &AtomicU32 {
        self.word(self.control(QueueOwner::Thread(slot)) + HOLDS)
    }

    /// The number of threads of `host` that are refused to this host's `nth` stripe.
    #[inline]
    pub fn refusals(&self, nth: usize, host: u16) -> &AtomicU32 {
        let QueueLayout { refusals, refusal_bytes, bits, .. } = self.layout;
        assert!(4 * usize::from(host) < bits);
        self.word(refusals + nth * refusal_bytes + 4 * usize::from(host))
    }

    /// The word and the bit that say whether the thread `id` is refused to this host's `nth` stripe.
    #[inline]
    pub fn refusal_bit(&self, nth: usize, id: usize) -> (&AtomicU64, u64) {
        let QueueLayout { refusals, refusal_bytes, bits, .. } = self.layout;
        assert!(bits + 8 * (id / 64) < refusal_bytes);
        (self.word(refusals + nth * refusal_bytes + bits + 8 * (id / 64)), 1 << (id % 64))
    }
}

pub(crate) type QueueReader = Reader<SharedQueue<Arc<Mapping>>>;

/// The memory of one queue, which a `K` keeps mapped.
pub(crate) struct SharedQueue<K> {
    /// The bytes that are reserved, and those that are committed on each side.
    words: NonNull<[AtomicU64; 3]>,
    sides: NonNull<u8>,
    capacity: usize,
    _keep: K,
}

// SAFETY: the pointers are into a mapping that the queue keeps alive, and that any thread may use.
unsafe impl<K: Send> Send for SharedQueue<K> {}

impl<K> SharedQueue<K> {
    #[inline]
    fn words(&self) -> &[AtomicU64; 3] {
        // SAFETY: it came from a reference into the mapping.
        unsafe { self.words.as_ref() }
    }

    #[inline]
    fn bytes(&self, side: usize, offset: usize, len: usize) -> *mut u8 {
        assert!(side < 2 && offset + len <= self.capacity, "a record runs past its queue");
        // SAFETY: in bounds, as just checked.
        unsafe { self.sides.add(side * self.capacity + offset).as_ptr() }
    }
}

// SAFETY: queues do not overlap, and `HostQueues::reader` gives out each reading end once.
unsafe impl<K> QueueMemory for SharedQueue<K> {
    #[inline]
    fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    fn reserved(&self) -> &AtomicU64 {
        &self.words()[0]
    }

    #[inline]
    fn committed(&self, side: usize) -> &AtomicU64 {
        &self.words()[1 + side]
    }

    #[inline]
    unsafe fn write(&self, side: usize, offset: usize, bytes: &[u8]) {
        let to = self.bytes(side, offset, bytes.len());
        // SAFETY: in bounds, and the caller has the range to itself.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    #[inline]
    unsafe fn read<R>(
        &self,
        side: usize,
        offset: usize,
        len: usize,
        f: impl FnOnce(&[u8]) -> R,
    ) -> R {
        // SAFETY: in bounds, initialised, and not written meanwhile, as the caller promises.
        f(unsafe { std::slice::from_raw_parts(self.bytes(side, offset, len), len) })
    }
}
