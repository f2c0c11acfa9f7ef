//! A ring of packets with one writer and one reader.
//!
//! A packet starts on a cache line, with a header word that the reader polls, so a small packet
//! costs one line. Only the writer writes the packets' memory: a header is released from older bytes
//! by its sequence number, and the writer clears the rare older word that would pass for one.
//! A small packet may take the [fast box](super::fastbox) instead, and keeps its sequence in the order.
//!
//! A ring is *polled* while its reader promises to look at it, and *idle* otherwise. Each push tells
//! the writer which, so that it can notify the reader of an idle ring.
//!
//! ```text
//! header = sequence:32 length:20 valid:1 skip:1 unused:2 flags:8
//! ```
#![allow(unsafe_code)]

use std::ops::Range;

use super::fastbox;
use super::primitives::{AtomicU32, AtomicU64, Ordering, fence};
use crate::sys::copy::prefetch_for_read;

pub(crate) const LINE: usize = 64;
pub(crate) const HEADER: usize = 8;

const VALID: u64 = 1 << 11;
/// The packet is padding up to the end of the ring.
const SKIP: u64 = 1 << 10;
const LENGTH_SHIFT: u32 = 12;
const MAX_PACKET_BYTES: usize = 64 << 10;

/// The sequence number and the position begin just below their wrap, so that every busy lane
/// crosses it.
const FIRST_SEQUENCE: u32 = u32::MAX - 1;
const FIRST_POSITION: u32 = 0u32.wrapping_sub(2 * LINE as u32);

/// The memory of a ring, zero at first.
///
/// # Safety
/// A ring's memory is used by one [`Writer`] and one [`Reader`], ever, and by nothing else.
pub(crate) unsafe trait RingMemory {
    /// The ring's size in bytes: a whole number of lines, and at least four.
    fn capacity(&self) -> usize;
    /// The first word of the line at `offset`.
    fn header(&self, offset: usize) -> &AtomicU64;
    /// The position up to which the reader has released the ring's space.
    fn consumed(&self) -> &AtomicU32;
    /// A word that is non-zero while the ring is polled.
    fn polled(&self) -> &AtomicU32;
    /// This thread's view of the fast box, which the ring in the other direction shares.
    fn fastbox(&self) -> fastbox::Slot<'_>;
    /// Copies `bytes` into the ring.
    ///
    /// # Safety
    /// No other thread uses the range.
    unsafe fn write(&self, offset: usize, bytes: &[u8]);
    /// As `write`, for bytes that may be many.
    ///
    /// # Safety
    /// As for `write`.
    unsafe fn write_bulk(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.write(offset, bytes) }
    }
    /// Runs `f` on a range of the ring.
    ///
    /// # Safety
    /// No other thread writes the range until `f` returns.
    unsafe fn read<R>(&self, offset: usize, len: usize, f: impl FnOnce(&[u8]) -> R) -> R;
}

/// Where in the ring the next packet starts.
#[derive(Clone, Copy)]
struct Cursor {
    offset: usize,
    sequence: u32,
    /// The wrapping count of all bytes before the cursor.
    position: u32,
}

impl Cursor {
    const START: Self = Self { offset: 0, sequence: FIRST_SEQUENCE, position: FIRST_POSITION };

    /// Returns true if `header` is that of the packet at the cursor.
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

/// The bytes of the ring that a packet of `len` bytes takes.
#[inline]
fn footprint(len: usize) -> usize {
    (HEADER + len).next_multiple_of(LINE)
}

/// The length of a packet that holds `parts`.
#[inline]
pub(crate) fn total_len(parts: &[&[u8]]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// The sending end of a ring.
pub(crate) struct Writer<M> {
    memory: M,
    cursor: Cursor,
    /// The last value read from `memory.consumed()`.
    consumed: u32,
    /// The first word of the line after the cursor's. It is read after each packet, because a cache
    /// miss just before the next small one would delay that.
    next_line_word: u64,
    fastbox: fastbox::Sender,
}

/// The outcome of a push.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pushed {
    /// The ring is full, and the packet was not sent.
    Full,
    /// The packet was sent on a polled ring, so the reader will find it.
    Polled,
    /// The packet was sent on an idle ring, so the reader must be notified.
    Idle,
}

impl<M: RingMemory> Writer<M> {
    /// Makes a writer. Of two threads, at most one `goes_first` with their fast box.
    pub fn new(memory: M, goes_first: bool) -> Self {
        // Relaxed: published with the first packet, before which the reader does not write it.
        memory.consumed().store(FIRST_POSITION, Ordering::Relaxed);
        let fastbox = fastbox::Sender::new(goes_first);
        Self { memory, cursor: Cursor::START, consumed: FIRST_POSITION, next_line_word: 0, fastbox }
    }

    /// The length of the longest packet. With its padding, a packet takes under half the ring, and
    /// the reader holds back less than a quarter, so one always fits once all earlier ones are read.
    pub fn max_packet_bytes(&self) -> usize {
        (self.memory.capacity() / 4 / LINE * LINE).min(MAX_PACKET_BYTES) - HEADER
    }

    /// The line that the next packet will take, if it is small.
    #[inline]
    pub fn next_line(&self) -> *const u8 {
        let slot = self.memory.fastbox();
        let in_ring = || self.memory.header(self.cursor.offset);
        let word = if self.fastbox.has_turn(slot) { &slot.line[0] } else { in_ring() };
        std::ptr::from_ref(word).cast()
    }

    /// The free lines that the bytes `part` of the next packet will take, if that has `len` bytes.
    /// The first line is left out, since the reader polls it.
    #[inline]
    pub fn free_lines(
        &mut self,
        part: Range<usize>,
        len: usize,
    ) -> impl Iterator<Item = *const u8> {
        let padding = self.padding_before(footprint(len));
        let start = if padding > 0 { 0 } else { self.cursor.offset };
        let part = footprint(part.start)..footprint(part.end.min(len));
        let is_free = self.check_room(padding + part.end);
        let first = std::ptr::from_ref(self.memory.header(start)).cast::<u8>();
        (part.start..if is_free { part.end } else { 0 })
            .step_by(LINE)
            .map(move |at| first.wrapping_add(at))
    }

    /// Sends a packet by the fast box, if the packet is small and it is this thread's turn.
    #[inline(always)]
    pub fn push_fastbox(&mut self, flags: u8, bytes: &[u8]) -> Option<Pushed> {
        let sequence = self.cursor.sequence;
        self.fastbox.push(self.memory.fastbox(), sequence, flags, bytes).then(|| self.after_push())
    }

    /// Sends a packet of `len` bytes, of which only the first are given. The rest are arbitrary.
    #[inline(never)]
    pub fn push(&mut self, flags: u8, bytes: &[u8], len: usize) -> Pushed {
        self.push_inline(flags, &[bytes], len, M::write)
    }

    /// Sends one packet that holds `parts`, one after the other.
    pub fn push_parts(&mut self, flags: u8, parts: &[&[u8]]) -> Pushed {
        self.push_inline(flags, parts, total_len(parts), M::write_bulk)
    }

    #[inline(always)]
    fn push_inline(
        &mut self,
        flags: u8,
        parts: &[&[u8]],
        len: usize,
        write: unsafe fn(&M, usize, &[u8]),
    ) -> Pushed {
        assert!(total_len(parts) <= len && len <= self.max_packet_bytes());
        let size = footprint(len);
        let padding = self.padding_before(size);
        if !self.check_room(padding + size) {
            return Pushed::Full;
        }
        if padding > 0 {
            self.publish(SKIP, padding);
        }
        let mut offset = self.cursor.offset + HEADER;
        for part in parts {
            // SAFETY: the range is free, and the reader looks at nothing past the unpublished header.
            unsafe { write(&self.memory, offset, part) };
            offset += part.len();
        }
        self.publish((len as u64) << LENGTH_SHIFT | u64::from(flags), size);

        let pushed = self.after_push();
        let mut after = self.cursor;
        after.advance(LINE, self.memory.capacity());
        // Relaxed: only we write it.
        self.next_line_word = self.memory.header(after.offset).load(Ordering::Relaxed);
        pushed
    }

    #[inline]
    fn after_push(&self) -> Pushed {
        // Pairs with the fence in `try_stop_polling`: the reader sees the packet, or we see the
        // ring idle.
        fence(Ordering::SeqCst);
        let is_polled = self.memory.polled().load(Ordering::Relaxed) != 0;
        if is_polled { Pushed::Polled } else { Pushed::Idle }
    }

    /// The bytes to skip at the end of the ring, so that the next `size` lie in one piece.
    #[inline]
    fn padding_before(&self, size: usize) -> usize {
        let to_end = self.memory.capacity() - self.cursor.offset;
        if size > to_end { to_end } else { 0 }
    }

    /// Returns true if `bytes` are free. It loads the reader's position only if the cached one does
    /// not give enough.
    #[inline]
    fn check_room(&mut self, bytes: usize) -> bool {
        self.has_room(bytes) || {
            // Acquire: the reader is done with the bytes that it released.
            self.consumed = self.memory.consumed().load(Ordering::Acquire);
            self.has_room(bytes)
        }
    }

    #[inline]
    fn has_room(&self, bytes: usize) -> bool {
        self.cursor.position.wrapping_sub(self.consumed) as usize + bytes <= self.memory.capacity()
    }

    /// Writes the header of a packet that takes `size` bytes, and moves the cursor past it.
    #[inline]
    fn publish(&mut self, fields: u64, size: usize) {
        let header_word = self.memory.header(self.cursor.offset);
        let header = u64::from(self.cursor.sequence) << 32 | VALID | fields;
        self.cursor.advance(size, self.memory.capacity());
        // If the ring is now full, the next word is a live header, whose sequence is older.
        // Relaxed, both: only we write it, and the store below publishes the clearing.
        let next = self.memory.header(self.cursor.offset);
        let old = if size == LINE { self.next_line_word } else { next.load(Ordering::Relaxed) };
        if self.cursor.expects(old) {
            next.store(0, Ordering::Relaxed);
        }
        // Release: publishes the packet's bytes.
        header_word.store(header, Ordering::Release);
    }
}

/// The receiving end of a ring.
pub(crate) struct Reader<M> {
    memory: M,
    cursor: Cursor,
    /// The position last stored in `memory.consumed()`.
    released: u32,
    fastbox: fastbox::Receiver,
}

/// Where the next packet is.
enum Next {
    FastBox,
    /// The packet is in the ring, and has this header.
    Ring(u64),
}

impl<M: RingMemory> Reader<M> {
    /// Makes a reader, with the same `goes_first` as this thread's writer in the other direction.
    pub fn new(memory: M, goes_first: bool) -> Self {
        let fastbox = fastbox::Receiver::new(goes_first);
        Self { memory, cursor: Cursor::START, released: FIRST_POSITION, fastbox }
    }

    #[inline]
    fn next(&mut self) -> Option<Next> {
        loop {
            // Acquire: pairs with `publish`.
            let header = self.memory.header(self.cursor.offset).load(Ordering::Acquire);
            if self.fastbox.has_packet(self.memory.fastbox(), self.cursor.sequence) {
                return Some(Next::FastBox);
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

    /// Offers the next packet's flags and bytes to `take`. Returns true if `take` accepted a
    /// packet; one that it declines stays.
    #[inline]
    pub fn pop(&mut self, take: impl FnOnce(u8, &[u8]) -> bool) -> bool {
        let header = match self.next() {
            None => return false,
            Some(Next::FastBox) => return self.fastbox.pop(take),
            Some(Next::Ring(header)) => header,
        };
        let len = (header as u32 >> LENGTH_SHIFT) as usize;
        // The cursor moves first, so that a `take` that unwinds never gets the packet again.
        let before = self.cursor;
        self.cursor.advance(footprint(len), self.memory.capacity());
        // The next poll then finds its line in the cache.
        prefetch_for_read(std::ptr::from_ref(self.memory.header(self.cursor.offset)).cast());
        // SAFETY: the packet is published, and the writer keeps off it until `release`.
        let taken = unsafe {
            self.memory.read(before.offset + HEADER, len, |bytes| take(header as u8, bytes))
        };
        if !taken {
            self.cursor = before;
        }
        taken
    }

    /// Releases read space to the writer, a quarter of the ring at a time. Returns true if it
    /// released any: the writer must then be woken.
    #[inline]
    pub fn release(&mut self) -> bool {
        let due =
            self.cursor.position.wrapping_sub(self.released) as usize >= self.memory.capacity() / 4;
        if due {
            self.released = self.cursor.position;
            // Release: our reads of that space come before the writer's reuse of it.
            self.memory.consumed().store(self.released, Ordering::Release);
        }
        due
    }

    /// Marks the ring as polled. The caller must poll it until `try_stop_polling` succeeds.
    pub fn start_polling(&mut self) {
        // Relaxed: a writer that misses it only notifies the reader needlessly.
        self.memory.polled().store(1, Ordering::Relaxed);
    }

    /// Marks the ring as idle and returns true, unless it holds a packet.
    pub fn try_stop_polling(&mut self) -> bool {
        // Relaxed: ordered by the fence, which pairs with the one in `after_push`.
        self.memory.polled().store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let empty = self.next().is_none();
        if !empty {
            self.start_polling();
        }
        empty
    }
}
