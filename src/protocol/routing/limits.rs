//! The sizes that bound a routed job's memory. All follow from the size of a lane.

use super::record::Header;
use crate::protocol::credit::MAX_DEFAULT_LANE_BYTES;

/// The most bytes in a network message. A record's length has 16 bits.
pub(crate) const MAX_MESSAGE_BYTES: usize = 32 << 10;
/// The most that a lane's size counts for here, whatever is set.
const MAX_LANE_BYTES: usize = 4 << 20;
/// The credit that all the channels into one thread share, unless each would get too little.
const SHARED_WINDOW_BYTES: usize = 1 << 20;
const MIN_WINDOW_BYTES: usize = 1 << 10;
/// What a batch of a few calls takes in a queue.
const IN_FLIGHT_PER_STRIPE: usize = 128;
/// The room that a packet leaves in a message, for the headers of its bundle and its item.
const PACKET_OVERHEAD: usize = 2 * Header::BYTES;

/// The limits of a routed job. They are the same on every rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The most that a channel may ask for at once.
    pub lane: usize,
    /// The most that a thread may have on its way to the gateways of other ranks. One flush must fit.
    pub in_flight: usize,
    /// The credit that each channel has without asking.
    pub window: usize,
    /// The further credit that a thread may have granted to channels that asked.
    pub pool: usize,
    /// The most bytes in a message, and so in a bundle.
    pub message: usize,
}

impl Limits {
    /// `message` is the most that every network of the job takes.
    pub fn new(lane_bytes: Option<usize>, stripes: usize, message: usize) -> Self {
        let lane = lane_bytes.unwrap_or(MAX_DEFAULT_LANE_BYTES).min(MAX_LANE_BYTES);
        Self {
            lane,
            in_flight: lane + IN_FLIGHT_PER_STRIPE * stripes,
            window: (SHARED_WINDOW_BYTES / stripes).clamp(MIN_WINDOW_BYTES, lane),
            // Any one bundle must fit, with a block's weight.
            pool: (2 * lane).max(MAX_MESSAGE_BYTES + lane),
            message: message.min(MAX_MESSAGE_BYTES) / 8 * 8,
        }
    }

    /// The most bytes that can wait in one thread's queue: all its credit, and a request of each channel.
    pub fn queue(self, stripes: usize) -> usize {
        stripes * (self.window + Header::BYTES) + self.pool
    }

    /// The most bytes in a packet.
    pub fn packet(self) -> usize {
        (self.message - PACKET_OVERHEAD).min(self.lane / 4).min(16 << 10)
    }

    /// The most bytes in a call that fills a batch and stays in it. A larger one gets a frame.
    pub fn call(self) -> usize {
        (self.lane / 16).min(512)
    }

    /// The size at which a batch's frame is full. Any call below it fits in a bundle.
    pub fn batch(self) -> usize {
        self.packet()
    }

    /// The size from which a gateway sorts what it has for a host.
    pub fn sort(self) -> usize {
        (self.lane / 4).min(32 << 10)
    }

    /// The credit that a block of `size` bytes takes, which bounds the blocks in flight.
    pub fn weight(self, size: usize) -> usize {
        size.min(self.lane / 4)
    }

    /// The bytes that may wait for a channel's credit before its target is refused.
    pub fn refusal(self) -> usize {
        self.lane / 4
    }

    /// The bytes that may wait for credit in a rank, before every target that lacks any is refused. One
    /// target cannot reach it, since its senders, `threads` at most, see it refused first.
    pub fn crowding(self, threads: usize) -> usize {
        2 * (threads * self.in_flight + self.pool)
    }

    /// The bytes that may wait for credit in a rank, before the threads that add to them are held back
    /// on all their routed lanes.
    pub fn parked(self, threads: usize) -> usize {
        8 * self.crowding(threads)
    }
}
