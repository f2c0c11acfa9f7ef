//! The two ends of a lane, as traits: a `Link` sends packets, and a `Source` passes them to a `Sink`.

use std::ops::Range;

use crate::error::Result;
use crate::memory::Block;
use crate::protocol::packet::Flags;

/// The sending end of a lane. Packets arrive once, in order.
pub(crate) trait Link: Send {
    fn max_packet_bytes(&self) -> usize;

    /// Hints that a packet may follow at once.
    fn prefetch(&self) {}

    /// Hints that a packet of `len` bytes is being written, and that the bytes `part` are next.
    fn prefetch_part(&mut self, _part: Range<usize>, _len: usize) {}

    /// Tells the link its sender's new epoch. Returns false if packets must carry it.
    fn set_epoch(&mut self, _epoch: u64) -> bool {
        false
    }

    /// Sends a packet. Returns false if the lane is full: the sender's doorbell then rings when there
    /// is room.
    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool;

    /// As `push`. A link that sends the frame from where it is leaves another vector in its place.
    fn push_frame(&mut self, flags: Flags, frame: &mut Vec<u8>) -> bool {
        self.push(flags, frame)
    }

    /// As `push`, for a packet that holds `parts`, one after the other. Returns `None` if the link has
    /// no memory of its own to join them in.
    fn push_parts(&mut self, _flags: Flags, _parts: &[&[u8]]) -> Option<bool> {
        None
    }

    fn zero_copy(&self) -> ZeroCopy;

    /// Sends a block of this rank's mapping that `zero_copy` allows, or returns it if the lane is full.
    /// The block takes the room of its whole memory, up to one packet's, which bounds the blocks
    /// in flight.
    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block>;
}

/// What a link moves as blocks. The rest is copied into frames.
#[derive(Clone, Copy)]
pub(crate) struct ZeroCopy {
    /// The smallest buffer that moves.
    pub min_buffer_bytes: usize,
    /// The fewest other bytes that are copied into a bounce block, or `None` if the target may be
    /// short of locked memory.
    pub min_bounce_bytes: Option<usize>,
    /// Whether the target reads a block where it is. If not, a network reads it, best from the cache.
    pub is_shared: bool,
}

/// The consumer of a thread's packets.
pub(crate) trait Sink {
    /// Returns false to leave the packet, and those behind it on its lane, for later. For a block,
    /// `bytes` is empty.
    fn admits(&self, from: usize, flags: Flags, bytes: &[u8]) -> bool;

    fn take(&self, from: usize, flags: Flags, bytes: &[u8]);

    /// Consumes a block. An error stands for a block that there was no memory for.
    fn take_block(&self, from: usize, flags: Flags, block: Result<Block>);

    /// Consumes the answer to a direct access to a region of the thread `owner`: the bytes of its
    /// result, or `None` if it was refused.
    fn take_answer(&self, _owner: usize, _token: u32, _result: Option<&[u8]>) {}
}

/// What an idle thread has found on the networks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IdlePoll {
    Nothing,
    /// Nothing for itself, but its polling is of use: it serves accesses, or a transfer needs it.
    Useful,
    /// A packet of its own.
    Work,
}

/// The receiving ends of the lanes that one transport leads into a thread. It is generic over the
/// sink, so that passing on a packet takes no virtual call.
pub(crate) trait Source<S: Sink>: Send {
    /// Offers `sink` some of the packets that have come. Returns true if anything changed.
    fn poll(&mut self, sink: &S) -> bool;

    /// Does the pollers' work on the calling thread, so that `poll` finds all that has arrived.
    fn progress(&mut self) {}

    /// Does the pollers' work on an idle thread, unless another does. It looks up to `tries` times,
    /// and offers `sink` a packet that is for it at once.
    fn poll_idle(&mut self, _sink: &S, _tries: u32) -> IdlePoll {
        IdlePoll::Nothing
    }

    /// Makes every new packet ring the thread's doorbell, until a `poll` reports a change.
    fn prepare_to_sleep(&mut self);
}
