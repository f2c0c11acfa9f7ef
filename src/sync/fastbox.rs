//! A cache line that two threads pass back and forth, each time with one small packet.
//!
//! A reply in the line that its call came in saves a transfer between the cores, since the replier
//! already has that line. Whoever was sent the line last may send it next; the other uses the ring.
//!
//! ```text
//! line = header payload:56     header = place:32 turn:16 length:8 flags:8
//! ```
//!
//! `place` is the sequence number of the ring's packet that this one goes before.

use super::primitives::{AtomicU32, AtomicU64, Ordering};
use crate::sys::copy::prefetch_for_write;

const WORDS: usize = 7;
pub(crate) const MAX_BYTES: usize = 8 * WORDS;

/// One thread's view of the memory, which is zero at first.
#[derive(Clone, Copy)]
pub(crate) struct Berth<'a> {
    pub line: &'a [AtomicU64; 1 + WORDS],
    /// The last turn that this thread has unloaded. The other thread has a word of its own.
    pub unloaded: &'a AtomicU32,
}

pub(crate) struct Loader {
    turn: u16,
}

impl Loader {
    /// At most one of the two threads goes first.
    pub fn new(goes_first: bool) -> Self {
        Self { turn: if goes_first { 1 } else { 2 } }
    }

    #[inline]
    pub fn has_turn(&self, berth: Berth<'_>) -> bool {
        // Acquire: the last packet has been copied out, perhaps by another thread than ours.
        berth.unloaded.load(Ordering::Acquire) == u32::from(self.turn.wrapping_sub(1))
    }

    /// Returns false if the packet must take the ring.
    #[inline]
    pub fn load(&mut self, berth: Berth<'_>, place: u32, flags: u8, bytes: &[u8]) -> bool {
        if bytes.len() > MAX_BYTES || !self.has_turn(berth) {
            return false;
        }
        let [header, payload @ ..] = berth.line;
        let (words, rest) = bytes.as_chunks();
        // Relaxed, both: the header publishes them.
        for (slot, word) in payload.iter().zip(words) {
            slot.store(u64::from_le_bytes(*word), Ordering::Relaxed);
        }
        if !rest.is_empty() {
            let word = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
            payload[words.len()].store(word, Ordering::Relaxed);
        }
        let fields = u32::from(self.turn) << 16 | (bytes.len() as u32) << 8 | u32::from(flags);
        // Release: publishes the payload.
        header.store(u64::from(place) << 32 | u64::from(fields), Ordering::Release);
        self.turn = self.turn.wrapping_add(2);
        true
    }
}

pub(crate) struct Unloader {
    turn: u16,
    /// A packet is copied out before it is run, so that its reply finds the line free.
    is_holding: bool,
    header: u64,
    payload: [u64; WORDS],
}

impl Unloader {
    /// As for this thread's [`Loader`].
    pub fn new(goes_first: bool) -> Self {
        let turn = if goes_first { 2 } else { 1 };
        Self { turn, is_holding: false, header: 0, payload: [0; WORDS] }
    }

    /// Whether a packet goes before the ring's packet `place`. Look for that one first: whoever
    /// sees it then sees any that goes before it.
    #[inline]
    pub fn has_packet(&mut self, berth: Berth<'_>, place: u32) -> bool {
        let [header, payload @ ..] = berth.line;
        // Acquire: pairs with `Loader::load`.
        let header = header.load(Ordering::Acquire);
        if header >> 16 == u64::from(place) << 16 | u64::from(self.turn) && !self.is_holding {
            // Relaxed: nobody writes them before the store below, which pairs with `has_turn`.
            self.payload = payload.each_ref().map(|word| word.load(Ordering::Relaxed).to_le());
            berth.unloaded.store(self.turn.into(), Ordering::Release);
            // The line is likely to go back soon, with the reply or the next call.
            prefetch_for_write(std::ptr::from_ref(berth.line).cast());
            (self.is_holding, self.header, self.turn) = (true, header, self.turn.wrapping_add(2));
        }
        self.is_holding
    }

    /// Offers the packet that `has_packet` found. If `take` declines, it stays.
    #[inline]
    pub fn pop(&mut self, take: impl FnOnce(u8, &[u8]) -> bool) -> bool {
        let [flags, len, ..] = self.header.to_le_bytes();
        // Passed first, so that a `take` that unwinds never gets the packet again.
        self.is_holding = false;
        self.is_holding = !take(flags, &bytemuck::bytes_of(&self.payload)[..len.into()]);
        !self.is_holding
    }
}
