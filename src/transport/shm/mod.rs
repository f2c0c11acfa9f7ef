//! Lanes inside a host: a ring for each, which the target reads directly.

#![allow(unsafe_code)]

mod segment;

use std::ops::Range;
use std::sync::Arc;

use crate::sync::spsc::{Pushed, Reader, Writer};
use segment::SharedRing;
pub(crate) use segment::{Layout, Segment};

use crate::memory::{Block, HostMemory, Ticket};
use crate::protocol::packet::Flags;
use crate::sys::copy::prefetch_for_write;
use crate::transport::link::{Link, Sink, Source, ZeroCopy};
use std::sync::atomic::Ordering;

/// A ring that stays empty for this many polls is no longer watched, unless few are.
const PATIENCE: u32 = 256;
const ALWAYS_WATCHED: usize = 2;

pub(super) struct RingLink {
    writer: Writer<SharedRing>,
    segment: Arc<Segment>,
    memory: Arc<HostMemory>,
    from: usize,
    to: usize,
}

impl RingLink {
    pub fn new(segment: &Arc<Segment>, from: usize, to: usize, memory: &Arc<HostMemory>) -> Self {
        Self {
            writer: segment.writer(from, to),
            segment: segment.clone(),
            memory: memory.clone(),
            from,
            to,
        }
    }

    /// Tells a reader that is not watching. Returns whether the packet has left.
    #[inline(always)]
    fn follow_up(&self, pushed: Pushed) -> bool {
        if pushed == Pushed::Unwatched {
            self.give_notice();
        }
        pushed != Pushed::No
    }

    #[inline(never)]
    fn give_notice(&self) {
        // Release: a reader that takes the notice finds the packet.
        self.segment.notices(self.to)[self.from / 64]
            .fetch_or(1 << (self.from % 64), Ordering::Release);
        self.segment.doorbell(self.to).ring();
    }
}

impl Link for RingLink {
    fn max_packet_bytes(&self) -> usize {
        self.writer.max_packet_bytes()
    }

    fn prefetch(&self) {
        prefetch_for_write(self.writer.next_line());
    }

    fn prefetch_part(&mut self, part: Range<usize>, len: usize) {
        self.writer.lines_of(part, len).for_each(prefetch_for_write);
    }

    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool {
        assert!(!flags.has(Flags::BLOCK));
        // Both sides of a collective send at once, and would fight over the shuttle's line.
        let may_shuttle = !flags.has(Flags::COLLECTIVE);
        let pushed = may_shuttle.then(|| self.writer.push_by_shuttle(flags.0, bytes)).flatten();
        let pushed = pushed.unwrap_or_else(|| self.writer.push(flags.0, bytes, bytes.len()));
        self.follow_up(pushed)
    }

    fn zero_copy(&self) -> ZeroCopy {
        ZeroCopy::All
    }

    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block> {
        assert!(block.lies_in(&self.memory));
        let len = block.size().clamp(size_of::<Ticket>(), self.max_packet_bytes());
        let ticket = block.into_ticket();
        let pushed =
            self.writer.push(flags.with(Flags::BLOCK, true).0, bytemuck::bytes_of(&ticket), len);
        if self.follow_up(pushed) {
            return Ok(());
        }
        // SAFETY: the ticket was made just now, and did not leave.
        Err(unsafe { Block::redeem(&self.memory, ticket) })
    }
}

struct Ring {
    reader: Reader<SharedRing>,
    slot: usize,
    id: usize,
    empty_polls: u32,
}

/// The reading ends of the rings into one thread.
pub(crate) struct RingSource {
    segment: Arc<Segment>,
    slot: usize,
    /// The thread id of each slot.
    ids: Arc<[usize]>,
    memory: Arc<HostMemory>,
    watched: Vec<Ring>,
    /// By slot: rings that were used and are not watched now.
    resting: Vec<Option<Ring>>,
}

impl RingSource {
    pub fn new(
        segment: &Arc<Segment>,
        slot: usize,
        ids: Arc<[usize]>,
        memory: &Arc<HostMemory>,
    ) -> Self {
        let resting = (0..segment.threads()).map(|_| None).collect();
        Self {
            segment: segment.clone(),
            slot,
            ids,
            memory: memory.clone(),
            watched: Vec::new(),
            resting,
        }
    }

    #[inline(never)]
    fn take_notices(&mut self) {
        for (index, word) in self.segment.notices(self.slot).iter().enumerate() {
            // Acquire: pairs with `RingLink::give_notice`.
            let mut bits = word.swap(0, Ordering::Acquire);
            while bits != 0 {
                let slot = 64 * index + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                let mut source = match self.resting[slot].take() {
                    Some(source) => source,
                    None if self.watched.iter().any(|source| source.slot == slot) => continue,
                    None => {
                        let reader = self.segment.reader(slot, self.slot);
                        Ring { reader, slot, id: self.ids[slot], empty_polls: 0 }
                    }
                };
                source.reader.watch();
                self.watched.push(source);
            }
        }
    }

    /// Stops watching the rings that are empty, and have been for this many polls.
    #[inline(never)]
    pub fn unwatch(&mut self, empty_polls: u32) {
        let leaves = |source: &mut Ring| {
            source.empty_polls >= empty_polls && {
                source.empty_polls = 0;
                source.reader.unwatch()
            }
        };
        for source in self.watched.extract_if(.., leaves) {
            let slot = source.slot;
            self.resting[slot] = Some(source);
        }
    }
}

impl<S: Sink> Source<S> for RingSource {
    /// Offers one packet from each ring that has one. Returns whether anything changed.
    #[inline]
    fn poll(&mut self, sink: &S) -> bool {
        // Relaxed: a hint, checked again by `take_notices`.
        let noticed =
            self.segment.notices(self.slot).iter().any(|word| word.load(Ordering::Relaxed) != 0);
        if noticed {
            self.take_notices();
        }
        // A newly watched ring is a change even if empty: the thread must not sleep on it.
        let mut changed = noticed;
        let mut stale = false;
        for source in &mut self.watched {
            let (memory, from) = (&self.memory, source.id);
            if source.reader.pop(
                #[inline(always)]
                move |flags, bytes| offer(sink, memory, from, Flags(flags), bytes),
            ) {
                (changed, source.empty_polls) = (true, 0);
                if source.reader.give_back() {
                    self.segment.doorbell(source.slot).ring();
                }
            } else {
                source.empty_polls = source.empty_polls.saturating_add(1);
                stale |= source.empty_polls >= PATIENCE;
            }
        }
        if stale && self.watched.len() > ALWAYS_WATCHED {
            self.unwatch(PATIENCE);
        }
        changed
    }

    fn prepare_to_sleep(&mut self) {
        self.unwatch(0);
    }
}

#[inline(always)]
fn offer(
    sink: &impl Sink,
    memory: &Arc<HostMemory>,
    from: usize,
    flags: Flags,
    bytes: &[u8],
) -> bool {
    let admitted = sink.admits(from, flags, bytes);
    if admitted && flags.has(Flags::BLOCK) {
        std::hint::cold_path();
        let ticket = bytemuck::pod_read_unaligned(&bytes[..size_of::<Ticket>()]);
        // SAFETY: only `push_block` sets the flag, on a ticket of the mapping that the ring's two
        // ends share. An admitted packet is read once, and the ring orders the sender's accesses.
        sink.take_block(from, flags, Ok(unsafe { Block::redeem(memory, ticket) }));
    } else if admitted {
        sink.take(from, flags, bytes);
    }
    admitted
}
