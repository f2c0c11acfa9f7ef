//! The memory that the threads of one host share: an inbox for each.
//!
//! ```text
//! inbox = front, padding to a page; then a ring from each sender
//! front = bell; notice bits, unloaded turns and shuttles, one of each for every thread
//! ring  = consumed, watched (a pair of lines each, against the prefetcher); then the packets
//! ```
//!
//! Two threads share the shuttle in the earlier one's inbox. A page takes memory only once it is
//! touched, so a lane that is never used costs nothing.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use crate::protocol::credit::MAX_DEFAULT_LANE_BYTES;
use crate::sync::doorbell::Doorbell;
use crate::sync::fastbox::Berth;
use crate::sync::spsc::{LINE, Reader, RingMemory, Writer};
use crate::sys::mapping::Mapping;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

const PAIR: usize = 2 * LINE;
const RING_PREFIX: usize = 2 * PAIR;
/// A ring's `claimed` bits lie beside `watched`.
const CLAIMS: usize = PAIR + 4;

/// The same on every rank that shares the segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    threads: usize,
    ring_bytes: usize,
    /// Offsets in an inbox.
    turns: usize,
    shuttles: usize,
    front_bytes: usize,
    inbox_bytes: usize,
}

impl Layout {
    /// By default, the rings into one thread share 4 MiB, within limits.
    pub fn new(threads: usize, lane_bytes: Option<usize>) -> Self {
        let page = rustix::param::page_size();
        let ring_bytes = lane_bytes
            .unwrap_or(((4 << 20) / threads).clamp(8 << 10, MAX_DEFAULT_LANE_BYTES))
            / PAIR
            * PAIR;
        let turns = (PAIR + 8 * threads.div_ceil(64)).next_multiple_of(PAIR);
        let shuttles = (turns + 4 * threads).next_multiple_of(PAIR);
        let front_bytes = (shuttles + PAIR * threads).next_multiple_of(page);
        let inbox_bytes =
            (front_bytes + threads * (RING_PREFIX + ring_bytes)).next_multiple_of(page);
        Self { threads, ring_bytes, turns, shuttles, front_bytes, inbox_bytes }
    }

    pub fn bytes(self) -> usize {
        self.threads.saturating_mul(self.inbox_bytes)
    }
}

/// Threads are named here by slot: their position among those that share the segment.
pub(crate) struct Segment {
    memory: Mapping,
    layout: Layout,
}

impl Segment {
    /// `memory` must be fresh, or else shared only with other segments of this layout.
    pub fn new(memory: Mapping, layout: Layout) -> Arc<Self> {
        Arc::new(Self { memory, layout })
    }

    pub fn threads(&self) -> usize {
        self.layout.threads
    }

    pub fn place_inbox(&self, slot: usize, zone: usize) {
        self.memory.prefer_zone(slot * self.layout.inbox_bytes, self.layout.inbox_bytes, zone);
    }

    #[inline]
    pub fn doorbell(&self, slot: usize) -> Doorbell<'_> {
        let word = self.memory.at(slot * self.layout.inbox_bytes, 4);
        // SAFETY: mapped as long as `self`, aligned, and only ever used as this atomic.
        Doorbell(unsafe { word.cast().as_ref() })
    }

    /// Bit `s` is set when the ring from slot `s` has packets that its reader is not watching for.
    #[inline]
    pub fn notices(&self, slot: usize) -> &[AtomicU64] {
        let words = self.layout.threads.div_ceil(64);
        let start = self.memory.at(slot * self.layout.inbox_bytes + PAIR, 8 * words);
        // SAFETY: as for `bell`.
        unsafe { std::slice::from_raw_parts(start.cast().as_ptr(), words) }
    }

    pub fn writer(self: &Arc<Self>, from: usize, to: usize) -> Writer<SharedRing> {
        Writer::new(self.claim(from, to, End::Writer), from < to)
    }

    pub fn reader(self: &Arc<Self>, from: usize, to: usize) -> Reader<SharedRing> {
        Reader::new(self.claim(from, to, End::Reader), to < from)
    }

    fn claim(self: &Arc<Self>, from: usize, to: usize, end: End) -> SharedRing {
        let Layout { threads, ring_bytes, turns, shuttles, front_bytes, inbox_bytes } = self.layout;
        assert!(from < threads && to < threads);
        let offset = to * inbox_bytes + front_bytes + from * (RING_PREFIX + ring_bytes);
        let start = self.memory.at(offset, RING_PREFIX + ring_bytes);
        let (ours, theirs) = if end == End::Writer { (from, to) } else { (to, from) };
        let shuttle = from.min(to) * inbox_bytes + shuttles + PAIR * from.max(to);
        let ring = SharedRing {
            start,
            capacity: ring_bytes,
            shuttle: self.memory.at(shuttle, LINE).cast(),
            unloaded: self.memory.at(ours * inbox_bytes + turns + 4 * theirs, 4).cast(),
            _segment: self.clone(),
        };
        // Relaxed: only the bit matters.
        assert!(
            ring.word(CLAIMS).fetch_or(end as u32, Ordering::Relaxed) & end as u32 == 0,
            "a ring's end was taken twice"
        );
        ring
    }
}

/// As a bit of a ring's claims.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Writer = 1,
    Reader = 2,
}

pub(crate) struct SharedRing {
    start: NonNull<u8>,
    capacity: usize,
    shuttle: NonNull<[AtomicU64; LINE / 8]>,
    unloaded: NonNull<AtomicU32>,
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

// SAFETY: `Segment::claim` gives out each end once, and rings do not overlap.
unsafe impl RingMemory for SharedRing {
    #[inline]
    fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    fn header(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: in bounds, and aligned since `offset` starts a line. The ring's protocol orders
        // this word's use as a header against its use as payload.
        unsafe { AtomicU64::from_ptr(self.packet_bytes(offset, 8).cast()) }
    }

    #[inline]
    fn consumed(&self) -> &AtomicU32 {
        self.word(0)
    }

    #[inline]
    fn watched(&self) -> &AtomicU32 {
        self.word(PAIR)
    }

    #[inline]
    fn berth(&self) -> Berth<'_> {
        // SAFETY: mapped as long as `self`, aligned, and only ever used as these atomics.
        unsafe { Berth { line: self.shuttle.as_ref(), unloaded: self.unloaded.as_ref() } }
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
    unsafe fn read<R>(&self, offset: usize, len: usize, f: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: in bounds, initialised, and not written meanwhile, as the caller promises.
        f(unsafe { std::slice::from_raw_parts(self.packet_bytes(offset, len), len) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::spsc::Pushed;

    /// Payloads made of would-be headers, for the very packets that later start on their lines.
    #[test]
    fn old_payload_never_passes_for_a_header() {
        let layout = Layout::new(1, Some(4096));
        let segment = Segment::new(Mapping::private(layout.bytes()).unwrap(), layout);
        let (mut writer, mut reader) = (segment.writer(0, 0), segment.reader(0, 0));
        let mut random = fastrand::Rng::with_seed(1);
        for count in 0..20_000u64 {
            let most = if random.bool() { 7 } else { writer.max_packet_bytes() / 8 };
            let words = random.usize(..=most);
            let forged = (0..words).map(|_| (count + random.u64(..32)) << 32 | 1 << 11);
            let packet: Vec<u8> = forged.flat_map(u64::to_le_bytes).collect();
            assert_ne!(
                writer.push(count as u8, &packet, packet.len()),
                Pushed::No,
                "an empty ring takes any packet"
            );
            assert!(reader.pop(|flags, bytes| flags == count as u8 && bytes == packet));
            assert!(!reader.pop(|_, _| true), "a phantom packet after packet {count}");
            reader.give_back();
        }
    }

    /// Long enough for the turns to wrap. A packet holds its number, cut or repeated to any length.
    #[test]
    fn two_threads_lanes_keep_their_order_whichever_way_each_packet_takes() {
        let layout = Layout::new(2, Some(4096));
        let segment = Segment::new(Mapping::private(layout.bytes()).unwrap(), layout);
        let mut lanes = [(0, 1), (1, 0)]
            .map(|(from, to)| (segment.writer(from, to), segment.reader(from, to), 0u32, 0u32));
        let packet = |number: u32| -> Vec<u8> {
            number.to_le_bytes().into_iter().cycle().take(number as usize % 70).collect()
        };
        let (mut random, mut shuttled) = (fastrand::Rng::with_seed(2), 0);
        while shuttled < 70_000 {
            let (writer, reader, sent, taken) = &mut lanes[random.usize(..2)];
            if random.u8(..3) == 0 {
                let (flags, bytes) = (*sent as u8, packet(*sent));
                let pushed = writer.push_by_shuttle(flags, &bytes).inspect(|_| shuttled += 1);
                let pushed = pushed.unwrap_or_else(|| writer.push(flags, &bytes, bytes.len()));
                *sent += u32::from(pushed != Pushed::No);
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
            reader.give_back();
            assert_eq!(reader.unwatch(), taken == sent);
        }
    }
}
