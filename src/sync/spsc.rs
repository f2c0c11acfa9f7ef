//! A ring of packets with one writer and one reader.
//!
//! A packet starts on a cache line, with a header word that the reader polls, so a small packet
//! costs one line. Only the writer writes the packets' memory: a header is told from older bytes
//! by its sequence number, and the writer clears the rare older word that would pass for one.
//! A small packet may take the [shuttle](super::fastbox) instead, and keeps its place in the order.
//!
//! ```text
//! header = sequence:32 length:20 valid:1 skip:1 unused:2 flags:8
//! ```
#![allow(unsafe_code)]

use std::ops::Range;

use super::fastbox::{Berth, Loader, Unloader};
use super::primitives::{AtomicU32, AtomicU64, Ordering, fence};

pub(crate) const LINE: usize = 64;
pub(crate) const HEADER: usize = 8;

const VALID: u64 = 1 << 11;
/// The packet is padding up to the end of the ring.
const SKIP: u64 = 1 << 10;
const LENGTH_SHIFT: u32 = 12;
const MAX_PACKET_BYTES: usize = 64 << 10;

/// Where both counters begin: just below the wrap, so that every busy lane crosses it.
const FIRST_SEQUENCE: u32 = u32::MAX - 1;
const FIRST_POSITION: u32 = 0u32.wrapping_sub(2 * LINE as u32);

/// The memory of a ring, zero at first.
///
/// # Safety
/// A ring's memory is used by one [`Writer`] and one [`Reader`], ever, and by nothing else.
pub(crate) unsafe trait RingMemory {
    /// A multiple of `LINE`, and at least four of them.
    fn capacity(&self) -> usize;
    /// The first word of the line at `offset`.
    fn header(&self, offset: usize) -> &AtomicU64;
    /// The reader's position, as far as it has told.
    fn consumed(&self) -> &AtomicU32;
    /// Non-zero while the reader polls this ring of its own accord.
    fn watched(&self) -> &AtomicU32;
    /// The shuttle, which the ring in the other direction shares, as this end's thread sees it.
    fn berth(&self) -> Berth<'_>;
    /// # Safety
    /// No other thread uses the range.
    unsafe fn write(&self, offset: usize, bytes: &[u8]);
    /// # Safety
    /// No other thread writes the range until `f` returns.
    unsafe fn read<R>(&self, offset: usize, len: usize, f: impl FnOnce(&[u8]) -> R) -> R;
}

#[derive(Clone, Copy)]
struct Cursor {
    offset: usize,
    sequence: u32,
    /// Bytes passed, wrapping.
    position: u32,
}

impl Cursor {
    const START: Self = Self { offset: 0, sequence: FIRST_SEQUENCE, position: FIRST_POSITION };

    #[inline]
    fn expects(&self, header: u64) -> bool {
        (header >> 32) as u32 == self.sequence && header & VALID != 0
    }

    #[inline]
    fn advance(&mut self, bytes: usize, capacity: usize) {
        self.offset = if self.offset + bytes == capacity { 0 } else { self.offset + bytes };
        self.sequence = self.sequence.wrapping_add(1);
        self.position = self.position.wrapping_add(bytes as u32);
    }
}

#[inline]
fn footprint(len: usize) -> usize {
    (HEADER + len).next_multiple_of(LINE)
}

pub(crate) struct Writer<M> {
    memory: M,
    cursor: Cursor,
    /// The last value read from `memory.consumed()`.
    consumed: u32,
    /// The first word of the line after the cursor's. It is read after each packet, because a cache
    /// miss just before the next small one would delay that.
    ahead: u64,
    shuttle: Loader,
}

/// What became of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pushed {
    /// The ring is full.
    No,
    /// The reader will find it.
    Watched,
    /// The reader must be told to look.
    Unwatched,
}

impl<M: RingMemory> Writer<M> {
    /// Of two threads, at most one `goes_first` with their shuttle.
    pub fn new(memory: M, goes_first: bool) -> Self {
        // Relaxed: published with the first packet, before which the reader does not write it.
        memory.consumed().store(FIRST_POSITION, Ordering::Relaxed);
        let shuttle = Loader::new(goes_first);
        Self { memory, cursor: Cursor::START, consumed: FIRST_POSITION, ahead: 0, shuttle }
    }

    /// With its padding, a packet takes under half the ring, and the reader holds back less than
    /// a quarter, so one always fits once all earlier ones are read.
    pub fn max_packet_bytes(&self) -> usize {
        (self.memory.capacity() / 4 / LINE * LINE).min(MAX_PACKET_BYTES) - HEADER
    }

    /// The line that the next packet will take, if it is small.
    #[inline]
    pub fn next_line(&self) -> *const u8 {
        let berth = self.memory.berth();
        let in_ring = || self.memory.header(self.cursor.offset);
        let word = if self.shuttle.has_turn(berth) { &berth.line[0] } else { in_ring() };
        std::ptr::from_ref(word).cast()
    }

    /// The free lines that the bytes `part` of the next packet will take, if that has `len` bytes.
    /// The first line is left out, since the reader polls it.
    #[inline]
    pub fn lines_of(&mut self, part: Range<usize>, len: usize) -> impl Iterator<Item = *const u8> {
        let padding = self.padding_before(footprint(len));
        let start = if padding > 0 { 0 } else { self.cursor.offset };
        let part = footprint(part.start)..footprint(part.end.min(len));
        let is_free = self.make_room(padding + part.end);
        let first = std::ptr::from_ref(self.memory.header(start)).cast::<u8>();
        (part.start..if is_free { part.end } else { 0 })
            .step_by(LINE)
            .map(move |at| first.wrapping_add(at))
    }

    /// Sends a packet by the shuttle, if it is small and the shuttle is here.
    #[inline(always)]
    pub fn push_by_shuttle(&mut self, flags: u8, bytes: &[u8]) -> Option<Pushed> {
        let place = self.cursor.sequence;
        self.shuttle.load(self.memory.berth(), place, flags, bytes).then(|| self.after_push())
    }

    /// Sends a packet of `len` bytes, of which only the first are given. The rest are arbitrary.
    #[inline(never)]
    pub fn push(&mut self, flags: u8, bytes: &[u8], len: usize) -> Pushed {
        assert!(bytes.len() <= len && len <= self.max_packet_bytes());
        let size = footprint(len);
        let padding = self.padding_before(size);
        if !self.make_room(padding + size) {
            return Pushed::No;
        }
        if padding > 0 {
            self.publish(SKIP, padding);
        }
        // SAFETY: the range is free, and the reader looks at nothing past the unpublished header.
        unsafe { self.memory.write(self.cursor.offset + HEADER, bytes) };
        self.publish((len as u64) << LENGTH_SHIFT | u64::from(flags), size);

        let pushed = self.after_push();
        let mut after = self.cursor;
        after.advance(LINE, self.memory.capacity());
        // Relaxed: only we write it.
        self.ahead = self.memory.header(after.offset).load(Ordering::Relaxed);
        pushed
    }

    #[inline]
    fn after_push(&self) -> Pushed {
        // Pairs with the fence in `unwatch`: the reader sees the packet, or we see it leave.
        fence(Ordering::SeqCst);
        let is_watched = self.memory.watched().load(Ordering::Relaxed) != 0;
        if is_watched { Pushed::Watched } else { Pushed::Unwatched }
    }

    #[inline]
    fn padding_before(&self, size: usize) -> usize {
        let to_end = self.memory.capacity() - self.cursor.offset;
        if size > to_end { to_end } else { 0 }
    }

    /// Asks the reader only if what it last told is not enough.
    #[inline]
    fn make_room(&mut self, bytes: usize) -> bool {
        self.has_room(bytes) || {
            // Acquire: the reader is done with the bytes that it gave back.
            self.consumed = self.memory.consumed().load(Ordering::Acquire);
            self.has_room(bytes)
        }
    }

    #[inline]
    fn has_room(&self, bytes: usize) -> bool {
        self.cursor.position.wrapping_sub(self.consumed) as usize + bytes <= self.memory.capacity()
    }

    #[inline]
    fn publish(&mut self, fields: u64, size: usize) {
        let slot = self.memory.header(self.cursor.offset);
        let header = u64::from(self.cursor.sequence) << 32 | VALID | fields;
        self.cursor.advance(size, self.memory.capacity());
        // If the ring is now full, the next word is a live header, whose sequence is older.
        // Relaxed, both: only we write it, and the store below publishes the clearing.
        let next = self.memory.header(self.cursor.offset);
        let old = if size == LINE { self.ahead } else { next.load(Ordering::Relaxed) };
        if self.cursor.expects(old) {
            next.store(0, Ordering::Relaxed);
        }
        // Release: publishes the packet's bytes.
        slot.store(header, Ordering::Release);
    }
}

pub(crate) struct Reader<M> {
    memory: M,
    cursor: Cursor,
    /// The position last stored in `memory.consumed()`.
    told: u32,
    shuttle: Unloader,
}

/// Where the next packet is.
enum Next {
    Shuttle,
    /// With its header.
    Ring(u64),
}

impl<M: RingMemory> Reader<M> {
    /// `goes_first` is as for this thread's writer in the other direction.
    pub fn new(memory: M, goes_first: bool) -> Self {
        let shuttle = Unloader::new(goes_first);
        Self { memory, cursor: Cursor::START, told: FIRST_POSITION, shuttle }
    }

    #[inline]
    fn next(&mut self) -> Option<Next> {
        loop {
            // Acquire: pairs with `publish`.
            let header = self.memory.header(self.cursor.offset).load(Ordering::Acquire);
            if self.shuttle.has_packet(self.memory.berth(), self.cursor.sequence) {
                return Some(Next::Shuttle);
            }
            if !self.cursor.expects(header) {
                return None;
            }
            if header & SKIP == 0 {
                return Some(Next::Ring(header));
            }
            let capacity = self.memory.capacity();
            self.cursor.advance(capacity - self.cursor.offset, capacity);
        }
    }

    /// Offers the next packet's flags and bytes to `take`. If it declines, the packet stays.
    #[inline]
    pub fn pop(&mut self, take: impl FnOnce(u8, &[u8]) -> bool) -> bool {
        let header = match self.next() {
            None => return false,
            Some(Next::Shuttle) => return self.shuttle.pop(take),
            Some(Next::Ring(header)) => header,
        };
        let len = (header as u32 >> LENGTH_SHIFT) as usize;
        // Passed first, so that a `take` that unwinds never gets the packet again.
        let before = self.cursor;
        self.cursor.advance(footprint(len), self.memory.capacity());
        // SAFETY: the packet is published, and the writer keeps off it until `give_back`.
        let taken = unsafe {
            self.memory.read(before.offset + HEADER, len, |bytes| take(header as u8, bytes))
        };
        if !taken {
            self.cursor = before;
        }
        taken
    }

    /// Returns space a quarter of the ring at a time. If it does, the writer must be woken.
    #[inline]
    pub fn give_back(&mut self) -> bool {
        let due =
            self.cursor.position.wrapping_sub(self.told) as usize >= self.memory.capacity() / 4;
        if due {
            self.told = self.cursor.position;
            // Release: our reads of that space come before the writer's reuse of it.
            self.memory.consumed().store(self.told, Ordering::Release);
        }
        due
    }

    /// Promises to poll until `unwatch` succeeds.
    pub fn watch(&mut self) {
        // Relaxed: a writer that misses it only gives a needless notice.
        self.memory.watched().store(1, Ordering::Relaxed);
    }

    /// Stops watching, unless a packet is there.
    pub fn unwatch(&mut self) -> bool {
        // Relaxed: ordered by the fence, which pairs with the one in `after_push`.
        self.memory.watched().store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let empty = self.next().is_none();
        if !empty {
            self.watch();
        }
        empty
    }
}
