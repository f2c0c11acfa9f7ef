//! The fast box: a cache line that two threads pass back and forth, each time with one small packet.
//!
//! A reply in the line that its call came in saves a transfer between the cores, since the replier
//! already has that line. The thread that received it last may send next; the other uses the ring.
//!
//! ```text
//! line = header payload:56     header = sequence:32 turn:16 length:8 flags:8
//! ```
//!
//! `sequence` is the number of the ring's packet that this one goes before.

use super::primitives::{AtomicU32, AtomicU64, Ordering};
use crate::sys::copy::prefetch_for_write;

const WORDS: usize = 7;
pub(crate) const MAX_BYTES: usize = 8 * WORDS;

/// One thread's view of a fast box's memory, which is zero at first.
#[derive(Clone, Copy)]
pub(crate) struct Slot<'a> {
    pub line: &'a [AtomicU64; 1 + WORDS],
    /// The last turn that this thread has received. The other thread has a word of its own.
    pub received: &'a AtomicU32,
}

/// A thread's sending side of a fast box.
pub(crate) struct Sender {
    /// The turn of the next packet to send. One thread has the odd turns, and the other the even.
    turn: u16,
}

impl Sender {
    /// Makes a sender. At most one of the two threads `goes_first`.
    pub fn new(goes_first: bool) -> Self {
        Self { turn: if goes_first { 1 } else { 2 } }
    }

    /// Returns true if this thread may send next.
    #[inline]
    pub fn has_turn(&self, slot: Slot<'_>) -> bool {
        // Acquire: the last packet has been copied out, perhaps by another thread than ours.
        slot.received.load(Ordering::Acquire) == u32::from(self.turn.wrapping_sub(1))
    }

    /// Sends a packet that goes before the ring's packet `sequence`. Returns false if the packet
    /// must take the ring.
    #[inline]
    pub fn push(&mut self, slot: Slot<'_>, sequence: u32, flags: u8, bytes: &[u8]) -> bool {
        if bytes.len() > MAX_BYTES || !self.has_turn(slot) {
            return false;
        }
        let [header, payload @ ..] = slot.line;
        let (words, rest) = bytes.as_chunks();
        // Relaxed, both: the header publishes them.
        for (atomic, word) in payload.iter().zip(words) {
            atomic.store(u64::from_le_bytes(*word), Ordering::Relaxed);
        }
        if !rest.is_empty() {
            let word = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
            payload[words.len()].store(word, Ordering::Relaxed);
        }
        let fields = u32::from(self.turn) << 16 | (bytes.len() as u32) << 8 | u32::from(flags);
        // Release: publishes the payload.
        header.store(u64::from(sequence) << 32 | u64::from(fields), Ordering::Release);
        self.turn = self.turn.wrapping_add(2);
        true
    }
}

/// A thread's receiving side of a fast box.
pub(crate) struct Receiver {
    /// The turn of the next packet to receive.
    turn: u16,
    /// Whether `header` and `payload` hold a packet. A packet is copied out before it is run, so
    /// that its reply finds the line free.
    is_holding: bool,
    header: u64,
    payload: [u64; WORDS],
}

impl Receiver {
    /// Makes a receiver, with the same `goes_first` as this thread's [`Sender`].
    pub fn new(goes_first: bool) -> Self {
        let turn = if goes_first { 2 } else { 1 };
        Self { turn, is_holding: false, header: 0, payload: [0; WORDS] }
    }

    /// Returns true if a packet goes before the ring's packet `sequence`. Look in the ring first:
    /// a thread that sees a packet there also sees any that goes before it.
    #[inline]
    pub fn has_packet(&mut self, slot: Slot<'_>, sequence: u32) -> bool {
        let [header, payload @ ..] = slot.line;
        // Acquire: pairs with `Sender::push`.
        let header = header.load(Ordering::Acquire);
        if header >> 16 == u64::from(sequence) << 16 | u64::from(self.turn) && !self.is_holding {
            // Relaxed: nobody writes them before the store below, which pairs with `has_turn`.
            self.payload = payload.each_ref().map(|word| word.load(Ordering::Relaxed).to_le());
            slot.received.store(self.turn.into(), Ordering::Release);
            // The line is likely to go back soon, with the reply or the next call.
            prefetch_for_write(std::ptr::from_ref(slot.line).cast());
            (self.is_holding, self.header, self.turn) = (true, header, self.turn.wrapping_add(2));
        }
        self.is_holding
    }

    /// Offers the packet that `has_packet` found. If `take` returns false, the packet stays.
    #[inline]
    pub fn pop(&mut self, take: impl FnOnce(u8, &[u8]) -> bool) -> bool {
        let [flags, len, ..] = self.header.to_le_bytes();
        // The packet is consumed first, so that a `take` that unwinds never gets it again.
        self.is_holding = false;
        self.is_holding = !take(flags, &bytemuck::bytes_of(&self.payload)[..len.into()]);
        !self.is_holding
    }
}
