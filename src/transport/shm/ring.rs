//! A ring of packets with one writer and one reader.
//!
//! A packet starts on a cache line, with a header word that the reader polls, so a small packet
//! costs one line. Only the writer writes the packets' memory: a header is told from older bytes
//! by its sequence number, and the writer clears the rare older word that would pass for one.
//!
//! ```text
//! header = sequence:32 length:20 valid:1 skip:1 unused:2 flags:8
//! ```
#![allow(unsafe_code)]

use crate::sys::sync::{AtomicU32, AtomicU64, Ordering, fence};

pub(crate) const LINE: usize = 64;
pub(crate) const HEADER: usize = 8;

const VALID: u64 = 1 << 11;
/// The packet is padding up to the end of the ring.
const SKIP: u64 = 1 << 10;
const LENGTH_SHIFT: u32 = 12;
const MOST_PACKET_BYTES: usize = 64 << 10;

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
    pub fn new(memory: M) -> Self {
        // Relaxed: published with the first packet, before which the reader does not write it.
        memory.consumed().store(FIRST_POSITION, Ordering::Relaxed);
        Self { memory, cursor: Cursor::START, consumed: FIRST_POSITION, ahead: 0 }
    }

    /// With its padding, a packet takes under half the ring, and the reader holds back less than
    /// a quarter, so one always fits once all earlier ones are read.
    pub fn largest_packet(&self) -> usize {
        (self.memory.capacity() / 4 / LINE * LINE).min(MOST_PACKET_BYTES) - HEADER
    }

    /// The line on which the next packet will start.
    #[inline]
    pub fn next_line(&self) -> *const u8 {
        std::ptr::from_ref(self.memory.header(self.cursor.offset)).cast()
    }

    /// Sends a packet of `len` bytes, of which only the first are given. The rest are arbitrary.
    #[inline]
    pub fn push(&mut self, flags: u8, bytes: &[u8], len: usize) -> Pushed {
        assert!(bytes.len() <= len && len <= self.largest_packet());
        let size = footprint(len);
        let to_end = self.memory.capacity() - self.cursor.offset;
        let padding = if size > to_end { to_end } else { 0 };
        if !self.has_room(padding + size) {
            // Acquire: the reader is done with the bytes that it gave back.
            self.consumed = self.memory.consumed().load(Ordering::Acquire);
            if !self.has_room(padding + size) {
                return Pushed::No;
            }
        }
        if padding > 0 {
            self.publish(SKIP, padding);
        }
        // SAFETY: the range is free, and the reader looks at nothing past the unpublished header.
        unsafe { self.memory.write(self.cursor.offset + HEADER, bytes) };
        self.publish((len as u64) << LENGTH_SHIFT | u64::from(flags), size);

        // Pairs with the fence in `unwatch`: the reader sees the packet, or we see it leave.
        fence(Ordering::SeqCst);
        let is_watched = self.memory.watched().load(Ordering::Relaxed) != 0;
        let mut after = self.cursor;
        after.advance(LINE, self.memory.capacity());
        // Relaxed: only we write it.
        self.ahead = self.memory.header(after.offset).load(Ordering::Relaxed);
        if is_watched { Pushed::Watched } else { Pushed::Unwatched }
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
}

impl<M: RingMemory> Reader<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, cursor: Cursor::START, told: FIRST_POSITION }
    }

    #[inline]
    fn next_header(&mut self) -> Option<u64> {
        loop {
            // Acquire: pairs with `publish`.
            let header = self.memory.header(self.cursor.offset).load(Ordering::Acquire);
            if !self.cursor.expects(header) {
                return None;
            }
            if header & SKIP == 0 {
                return Some(header);
            }
            let capacity = self.memory.capacity();
            self.cursor.advance(capacity - self.cursor.offset, capacity);
        }
    }

    /// Offers the next packet's flags and bytes to `take`. If it declines, the packet stays.
    #[inline]
    pub fn pop(&mut self, take: impl FnOnce(u8, &[u8]) -> bool) -> bool {
        let Some(header) = self.next_header() else { return false };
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
        // Relaxed: ordered by the fence, which pairs with the one in `push`.
        self.memory.watched().store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let empty = self.next_header().is_none();
        if !empty {
            self.watch();
        }
        empty
    }
}
