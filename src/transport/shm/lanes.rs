//! The lanes inside a host: each is a ring in shared memory, which its target reads directly.
//!
//! A thread polls only the rings that were busy lately, so that a poll costs little on a large host.
//! The others are idle. A sender that pushes to an idle ring sets its own bit in the target's pending
//! bitmap, and rings the target's doorbell. The target then takes the bit, and polls that ring again.
//! Before a thread sleeps, it makes all its rings idle, so that any packet rings its doorbell.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::segment::{LaneMemory, Segment};
use crate::memory::{Block, BlockDescriptor, HostMemory};
use crate::protocol::packet::Flags;
use crate::sync::primitives::Ordering;
use crate::sync::spsc::{Pushed, Reader, Writer};
use crate::sys::copy::prefetch_for_write;
use crate::transport::link::{Link, Sink, Source, ZeroCopy};

/// The fewest bytes that are copied into a block, instead of through the ring.
const MIN_BOUNCE_BYTES: usize = 32 << 10;
/// A packet of this size holds a large argument, and got no prefetches while it was written. So the
/// room for the next is prefetched while the target reads this one.
const MIN_PREFETCHED_BYTES: usize = 16 << 10;
/// A ring that stays empty for this many polls becomes idle.
const MAX_EMPTY_POLLS: u32 = 256;
/// While a thread polls no more rings than this, they become idle only when it sleeps.
const FEW_RINGS: usize = 2;

/// The sending end of a lane inside a host.
pub(crate) struct RingLink<M: LaneMemory = Segment> {
    pub(super) writer: Writer<M::Ring>,
    segment: Arc<M>,
    memory: Arc<HostMemory>,
    from: usize,
    to: usize,
}

impl<M: LaneMemory> RingLink<M> {
    /// Opens the lane between the threads with the local ids `from` and `to`.
    pub fn new(segment: &Arc<M>, from: usize, to: usize, memory: &Arc<HostMemory>) -> Self {
        Self {
            writer: segment.writer(from, to),
            segment: segment.clone(),
            memory: memory.clone(),
            from,
            to,
        }
    }

    /// Notifies the target if a packet went to an idle ring. Returns true if the packet was sent.
    #[inline(always)]
    pub(super) fn notify_if_idle(&self, pushed: Pushed) -> bool {
        if pushed == Pushed::Idle {
            self.notify();
        }
        pushed != Pushed::Full
    }

    /// Takes the lines for another packet of `len` bytes from the target's cache.
    #[inline(never)]
    fn prefetch_another(&mut self, len: usize) {
        self.writer.free_lines(0..len, len).for_each(prefetch_for_write);
    }

    #[inline(never)]
    fn notify(&self) {
        // Release: a reader that takes the bit finds the packet.
        self.segment.pending(self.to)[self.from / 64]
            .fetch_or(1 << (self.from % 64), Ordering::Release);
        self.segment.doorbell(self.to).ring();
    }
}

impl<M: LaneMemory> Link for RingLink<M> {
    fn max_packet_bytes(&self) -> usize {
        self.writer.max_packet_bytes()
    }

    fn prefetch(&self) {
        prefetch_for_write(self.writer.next_line());
    }

    fn prefetch_part(&mut self, part: Range<usize>, len: usize) {
        self.writer.free_lines(part, len).for_each(prefetch_for_write);
    }

    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool {
        assert!(!flags.has(Flags::BLOCK));
        // Both sides of a collective send at once, and would fight over the fast box's line.
        let may_use_fastbox = !flags.has(Flags::COLLECTIVE);
        let pushed = may_use_fastbox.then(|| self.writer.push_fastbox(flags.0, bytes)).flatten();
        let pushed = pushed.unwrap_or_else(|| self.writer.push(flags.0, bytes, bytes.len()));
        let is_sent = self.notify_if_idle(pushed);
        if is_sent && bytes.len() >= MIN_PREFETCHED_BYTES {
            self.prefetch_another(bytes.len());
        }
        is_sent
    }

    fn push_parts(&mut self, flags: Flags, parts: &[&[u8]]) -> Option<bool> {
        assert!(!flags.has(Flags::BLOCK));
        let pushed = self.writer.push_parts(flags.0, parts);
        Some(self.notify_if_idle(pushed))
    }

    fn zero_copy(&self) -> ZeroCopy {
        let min_bounce_bytes = Some(MIN_BOUNCE_BYTES.max(self.max_packet_bytes() + 1));
        ZeroCopy { min_buffer_bytes: 1, min_bounce_bytes, is_shared: true }
    }

    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block> {
        assert!(block.belongs_to(&self.memory));
        let len = block.size().clamp(size_of::<BlockDescriptor>(), self.max_packet_bytes());
        let descriptor = block.into_descriptor();
        let pushed = self.writer.push(
            flags.with(Flags::BLOCK, true).0,
            bytemuck::bytes_of(&descriptor),
            len,
        );
        if self.notify_if_idle(pushed) {
            return Ok(());
        }
        // SAFETY: the descriptor was made just now, and did not leave.
        Err(unsafe { Block::from_descriptor(&self.memory, descriptor) })
    }
}

/// The receiving end of one lane.
struct Incoming<R> {
    reader: Reader<R>,
    /// The sender's local id.
    local_id: usize,
    /// The sender's thread id in the job.
    id: usize,
    /// Consecutive polls that took no packet from the ring.
    empty_polls: u32,
}

/// The receiving ends of the lanes from a host's threads into one of them.
pub(crate) struct RingSource<M: LaneMemory = Segment> {
    segment: Arc<M>,
    local_id: usize,
    /// The thread id in the job for each local id.
    ids: Arc<[usize]>,
    memory: Arc<HostMemory>,
    polled: Vec<Incoming<M::Ring>>,
    /// The rings that were opened and are idle, by their sender's local id.
    idle: Vec<Option<Incoming<M::Ring>>>,
}

impl<M: LaneMemory> RingSource<M> {
    /// Makes the source of the thread `local_id`. A ring is opened when its first packet comes.
    pub fn new(
        segment: &Arc<M>,
        local_id: usize,
        ids: Arc<[usize]>,
        memory: &Arc<HostMemory>,
    ) -> Self {
        let idle = (0..segment.threads()).map(|_| None).collect();
        Self {
            segment: segment.clone(),
            local_id,
            ids,
            memory: memory.clone(),
            polled: Vec::new(),
            idle,
        }
    }

    /// Whether any ring has been busy lately.
    #[inline]
    pub fn polls_any(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Clears the pending bitmap, and starts to poll the rings whose bits were set.
    #[inline(never)]
    fn take_pending(&mut self) {
        for (index, word) in self.segment.pending(self.local_id).iter().enumerate() {
            // Acquire: pairs with `RingLink::notify`.
            let mut bits = word.swap(0, Ordering::Acquire);
            while bits != 0 {
                let from = 64 * index + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                let mut ring = match self.idle[from].take() {
                    Some(ring) => ring,
                    None if self.polled.iter().any(|ring| ring.local_id == from) => continue,
                    None => {
                        let reader = self.segment.reader(from, self.local_id);
                        Incoming { reader, local_id: from, id: self.ids[from], empty_polls: 0 }
                    }
                };
                ring.reader.start_polling();
                self.polled.push(ring);
            }
        }
    }

    /// Stops polling the rings that are empty, and have been for `empty_polls` polls.
    #[inline(never)]
    fn stop_polling(&mut self, empty_polls: u32) {
        let becomes_idle = |ring: &mut Incoming<M::Ring>| {
            ring.empty_polls >= empty_polls && {
                ring.empty_polls = 0;
                ring.reader.try_stop_polling()
            }
        };
        for ring in self.polled.extract_if(.., becomes_idle) {
            let from = ring.local_id;
            self.idle[from] = Some(ring);
        }
    }
}

impl<S: Sink, M: LaneMemory> Source<S> for RingSource<M> {
    /// Offers one packet from each ring that has one. Returns true if anything changed.
    #[inline]
    fn poll(&mut self, sink: &S) -> bool {
        // Relaxed: a hint, checked again by `take_pending`.
        let pending = self.segment.pending(self.local_id);
        let is_pending = pending.iter().any(|word| word.load(Ordering::Relaxed) != 0);
        if is_pending {
            self.take_pending();
        }
        // A newly polled ring is a change even if empty: the thread must not sleep on it.
        let mut changed = is_pending;
        let mut any_stale = false;
        for ring in &mut self.polled {
            let (memory, from) = (&self.memory, ring.id);
            if ring.reader.pop(
                #[inline(always)]
                move |flags, bytes| offer(sink, memory, from, Flags(flags), bytes),
            ) {
                (changed, ring.empty_polls) = (true, 0);
                if ring.reader.release() {
                    self.segment.doorbell(ring.local_id).ring();
                }
            } else {
                ring.empty_polls = ring.empty_polls.saturating_add(1);
                any_stale |= ring.empty_polls >= MAX_EMPTY_POLLS;
            }
        }
        if any_stale && self.polled.len() > FEW_RINGS {
            self.stop_polling(MAX_EMPTY_POLLS);
        }
        changed
    }

    fn prepare_to_sleep(&mut self) {
        self.stop_polling(0);
    }
}

/// Passes a packet to `sink`, or the block that it describes. Returns true if `sink` admitted it.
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
        let descriptor = bytemuck::pod_read_unaligned(&bytes[..size_of::<BlockDescriptor>()]);
        // SAFETY: only `push_block` sets the flag, on a descriptor of the mapping that the ring's two
        // ends share. An admitted packet is read once, and the ring orders the sender's accesses.
        sink.take_block(from, flags, Ok(unsafe { Block::from_descriptor(memory, descriptor) }));
    } else if admitted {
        sink.take(from, flags, bytes);
    }
    admitted
}
