//! The memory that the threads of one host share: an inbox for each.
//!
//! ```text
//! inbox   = control, padding to a page; then a ring from each sender
//! control = doorbell; pending bits, received turns and fast boxes, one of each for every thread
//! ring    = consumed, polled (a pair of lines each, against the prefetcher); then the packets
//! ```
//!
//! Two threads share the fast box in the earlier one's inbox. A page takes memory only once it is
//! touched, so a lane that is never used costs nothing.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::protocol::credit::MAX_DEFAULT_LANE_BYTES;
use crate::sync::doorbell::Doorbell;
use crate::sync::fastbox;
use crate::sync::primitives::{AtomicU32, AtomicU64, Ordering};
use crate::sync::spsc::{LINE, Reader, RingMemory, Writer};
use crate::sys::adaptive_copy::AdaptiveCopy;
use crate::sys::mapping::Mapping;

const LINE_PAIR: usize = 2 * LINE;
const RING_PREFIX: usize = 2 * LINE_PAIR;
/// The offset of the word that tells which of a ring's ends are open. It lies beside `polled`.
const OPEN_ENDS: usize = LINE_PAIR + 4;

/// The sizes and offsets of a segment's parts. They are the same on every rank that shares it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentLayout {
    threads: usize,
    ring_bytes: usize,
    /// The offset in an inbox of the fast boxes' received turns.
    turns: usize,
    /// The offset in an inbox of the fast boxes' lines.
    fastboxes: usize,
    control_bytes: usize,
    inbox_bytes: usize,
}

impl SegmentLayout {
    /// The default size of a ring on a host with so many callers. The rings into one thread share
    /// 4 MiB, or 1 MiB in a routed job, within limits.
    pub fn default_ring_bytes(callers: usize, is_routed: bool) -> usize {
        let bytes = if is_routed { 1 << 20 } else { 4 << 20 };
        (bytes / callers).clamp(8 << 10, MAX_DEFAULT_LANE_BYTES)
    }

    pub fn new(threads: usize, ring_bytes: usize) -> Self {
        let (page, ring_bytes) = (rustix::param::page_size(), ring_bytes / LINE_PAIR * LINE_PAIR);
        let turns = (LINE_PAIR + 8 * threads.div_ceil(64)).next_multiple_of(LINE_PAIR);
        let fastboxes = (turns + 4 * threads).next_multiple_of(LINE_PAIR);
        let control_bytes = (fastboxes + LINE_PAIR * threads).next_multiple_of(page);
        let inbox_bytes =
            (control_bytes + threads * (RING_PREFIX + ring_bytes)).next_multiple_of(page);
        Self { threads, ring_bytes, turns, fastboxes, control_bytes, inbox_bytes }
    }

    pub fn bytes(self) -> usize {
        self.threads.saturating_mul(self.inbox_bytes)
    }
}

/// What the lanes of a host keep in shared memory. It is a [`Segment`], except in loom's models.
pub(crate) trait LaneMemory: Send + Sync {
    type Ring: RingMemory + Send;

    fn threads(&self) -> usize;

    fn doorbell(&self, local_id: usize) -> Doorbell<'_>;

    /// A thread's pending bitmap. Bit `s` is set when the idle ring from the thread `s` gets a packet.
    fn pending(&self, local_id: usize) -> &[AtomicU64];

    /// Opens the sending end of a ring. Each end may be opened once.
    fn writer(self: &Arc<Self>, from: usize, to: usize) -> Writer<Self::Ring>;

    /// Opens the receiving end of a ring. Each end may be opened once.
    fn reader(self: &Arc<Self>, from: usize, to: usize) -> Reader<Self::Ring>;
}

/// A host's inboxes. A thread is named here by its *local id*: its position among the threads that
/// share the segment.
pub(crate) struct Segment {
    memory: Arc<Mapping>,
    layout: SegmentLayout,
}

impl Segment {
    /// Makes a segment in `memory`, which must be fresh, or else shared only with other segments of
    /// this layout.
    pub fn new(memory: impl Into<Arc<Mapping>>, layout: SegmentLayout) -> Arc<Self> {
        Arc::new(Self { memory: memory.into(), layout })
    }

    /// Asks for a thread's inbox to lie in that NUMA zone.
    pub fn place_inbox(&self, local_id: usize, zone: usize) {
        self.memory.prefer_zone(local_id * self.layout.inbox_bytes, self.layout.inbox_bytes, zone);
    }

    #[inline]
    pub fn doorbell(&self, local_id: usize) -> Doorbell<'_> {
        let word = self.memory.at(local_id * self.layout.inbox_bytes, 4);
        // SAFETY: mapped as long as `self`, aligned, and only ever used as this atomic.
        Doorbell(unsafe { word.cast().as_ref() })
    }

    fn open_end(self: &Arc<Self>, from: usize, to: usize, end: End) -> SharedRing {
        let SegmentLayout { threads, ring_bytes, turns, fastboxes, control_bytes, inbox_bytes } =
            self.layout;
        assert!(from < threads && to < threads);
        let offset = to * inbox_bytes + control_bytes + from * (RING_PREFIX + ring_bytes);
        let start = self.memory.at(offset, RING_PREFIX + ring_bytes);
        let (ours, theirs) = if end == End::Writer { (from, to) } else { (to, from) };
        let fastbox = from.min(to) * inbox_bytes + fastboxes + LINE_PAIR * from.max(to);
        let ring = SharedRing {
            start,
            capacity: ring_bytes,
            fastbox: self.memory.at(fastbox, LINE).cast(),
            received: self.memory.at(ours * inbox_bytes + turns + 4 * theirs, 4).cast(),
            bulk_copy: Cell::new(AdaptiveCopy::NEW),
            _segment: self.clone(),
        };
        // Relaxed: only the bit matters.
        assert!(
            ring.word(OPEN_ENDS).fetch_or(end as u32, Ordering::Relaxed) & end as u32 == 0,
            "a ring's end was taken twice"
        );
        ring
    }
}

impl LaneMemory for Segment {
    type Ring = SharedRing;

    fn threads(&self) -> usize {
        self.layout.threads
    }

    #[inline]
    fn doorbell(&self, local_id: usize) -> Doorbell<'_> {
        Segment::doorbell(self, local_id)
    }

    #[inline]
    fn pending(&self, local_id: usize) -> &[AtomicU64] {
        let words = self.layout.threads.div_ceil(64);
        let start = self.memory.at(local_id * self.layout.inbox_bytes + LINE_PAIR, 8 * words);
        // SAFETY: as for `doorbell`.
        unsafe { std::slice::from_raw_parts(start.cast().as_ptr(), words) }
    }

    fn writer(self: &Arc<Self>, from: usize, to: usize) -> Writer<SharedRing> {
        Writer::new(self.open_end(from, to, End::Writer), from < to)
    }

    fn reader(self: &Arc<Self>, from: usize, to: usize) -> Reader<SharedRing> {
        Reader::new(self.open_end(from, to, End::Reader), to < from)
    }
}

/// One end of a ring. Its value is its bit in the word at `OPEN_ENDS`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Writer = 1,
    Reader = 2,
}

/// The memory of one ring of a segment, as the thread at one end sees it.
pub(crate) struct SharedRing {
    start: NonNull<u8>,
    capacity: usize,
    fastbox: NonNull<[AtomicU64; LINE / 8]>,
    received: NonNull<AtomicU32>,
    bulk_copy: Cell<AdaptiveCopy>,
    _segment: Arc<Segment>,
}

// SAFETY: the pointers are into a mapping that the ring keeps alive, and that any thread may use.
unsafe impl Send for SharedRing {}

impl SharedRing {
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the callers' offsets are aligned, lie in the prefix, and are used only as atomics.
        unsafe { self.start.add(offset).cast().as_ref() }
    }

    #[inline]
    fn packet_bytes(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.capacity, "a packet runs past its ring");
        // SAFETY: in bounds, as just checked.
        unsafe { self.start.add(RING_PREFIX + offset).as_ptr() }
    }
}

// SAFETY: `Segment::open_end` gives out each end once, and rings do not overlap.
unsafe impl RingMemory for SharedRing {
    #[inline]
    fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    fn header(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: in bounds, and aligned since `offset` starts a line. The ring's protocol orders
        // this word's use as a header against its use as payload.
        unsafe { self.packet_bytes(offset, 8).cast::<AtomicU64>().as_ref_unchecked() }
    }

    #[inline]
    fn consumed(&self) -> &AtomicU32 {
        self.word(0)
    }

    #[inline]
    fn polled(&self) -> &AtomicU32 {
        self.word(LINE_PAIR)
    }

    #[inline]
    fn fastbox(&self) -> fastbox::Slot<'_> {
        // SAFETY: mapped as long as `self`, aligned, and only ever used as these atomics.
        unsafe { fastbox::Slot { line: self.fastbox.as_ref(), received: self.received.as_ref() } }
    }

    #[inline]
    unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: in bounds, and the caller has the range to itself.
        unsafe {
            self.packet_bytes(offset, bytes.len())
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    #[inline]
    unsafe fn write_bulk(&self, offset: usize, bytes: &[u8]) {
        let (mut bulk_copy, len) = (self.bulk_copy.get(), bytes.len());
        // SAFETY: in bounds, initialised, and the caller has the range to itself.
        let into = unsafe { std::slice::from_raw_parts_mut(self.packet_bytes(offset, len), len) };
        bulk_copy.copy(into, bytes);
        self.bulk_copy.set(bulk_copy);
    }

    #[inline]
    unsafe fn read<R>(&self, offset: usize, len: usize, f: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: in bounds, initialised, and not written meanwhile, as the caller promises.
        f(unsafe { std::slice::from_raw_parts(self.packet_bytes(offset, len), len) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::spsc::Pushed;

    /// The payloads are made of would-be headers, for the very packets that later start on their lines.
    #[test]
    fn old_payload_never_passes_for_a_header() {
        let layout = SegmentLayout::new(1, 4096);
        let segment = Segment::new(Mapping::private(layout.bytes()).unwrap(), layout);
        let (mut writer, mut reader) = (segment.writer(0, 0), segment.reader(0, 0));
        let mut random = fastrand::Rng::with_seed(1);
        for count in 0..20_000u64 {
            let max_words = if random.bool() { 7 } else { writer.max_packet_bytes() / 8 };
            let words = random.usize(..=max_words);
            let forged = (0..words).map(|_| (count + random.u64(..32)) << 32 | 1 << 11);
            let packet: Vec<u8> = forged.flat_map(u64::to_le_bytes).collect();
            assert_ne!(
                writer.push(count as u8, &packet, packet.len()),
                Pushed::Full,
                "an empty ring takes any packet"
            );
            assert!(reader.pop(|flags, bytes| flags == count as u8 && bytes == packet));
            assert!(!reader.pop(|_, _| true), "a phantom packet after packet {count}");
            reader.release();
        }
    }

    /// The run is long enough for the turns to wrap. A packet holds its number, cut or repeated to
    /// any length.
    #[test]
    fn two_threads_lanes_keep_their_order_whichever_way_each_packet_takes() {
        let layout = SegmentLayout::new(2, 4096);
        let segment = Segment::new(Mapping::private(layout.bytes()).unwrap(), layout);
        let mut lanes = [(0, 1), (1, 0)]
            .map(|(from, to)| (segment.writer(from, to), segment.reader(from, to), 0u32, 0u32));
        let packet = |number: u32| -> Vec<u8> {
            number.to_le_bytes().into_iter().cycle().take(number as usize % 70).collect()
        };
        let (mut random, mut by_fastbox) = (fastrand::Rng::with_seed(2), 0);
        while by_fastbox < 70_000 {
            let (writer, reader, sent, taken) = &mut lanes[random.usize(..2)];
            if random.u8(..3) == 0 {
                let (flags, bytes) = (*sent as u8, packet(*sent));
                let pushed = writer.push_fastbox(flags, &bytes).inspect(|_| by_fastbox += 1);
                let pushed = pushed.unwrap_or_else(|| writer.push(flags, &bytes, bytes.len()));
                *sent += u32::from(pushed != Pushed::Full);
                continue;
            }
            let (accepts, mut offered) = (random.u8(..8) > 0, None);
            let popped = reader.pop(|flags, bytes| {
                offered = Some((flags, bytes.to_vec()));
                accepts
            });
            assert_eq!(offered, (taken < sent).then(|| (*taken as u8, packet(*taken))));
            assert_eq!(popped, accepts && offered.is_some());
            *taken += u32::from(popped);
            reader.release();
            assert_eq!(reader.try_stop_polling(), taken == sent);
        }
    }
}
