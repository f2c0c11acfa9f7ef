//! Flow control on a network lane, in bytes.
//!
//! A sender may have a window's worth of packets that the target has not yet run. The target
//! returns credit with its own packets once an eighth of the window is pending, and by itself at a
//! quarter. No packet costs more than a quarter, so a sender whose packets have all run can always
//! send.

/// The most bytes that a lane holds on any transport, unless its size is set.
pub(crate) const MAX_DEFAULT_LANE_BYTES: usize = 256 << 10;

/// The credit that each network lane starts with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window(u32);

impl Window {
    /// The most packets in a window. This bounds the receive buffers that a burst of tiny packets
    /// can take.
    const MAX_PACKETS: u32 = 128;

    /// Makes a window of `lane_bytes`. By default, the lanes into one thread share 32 MiB, within
    /// limits.
    pub fn new(lane_bytes: Option<usize>, threads: usize) -> Self {
        Self(lane_bytes.unwrap_or(((32 << 20) / threads).clamp(64 << 10, MAX_DEFAULT_LANE_BYTES))
            as u32)
    }

    pub fn max_packet_bytes(self) -> usize {
        self.0 as usize / 4
    }

    /// Returns the credit that a packet, or a block of any size, takes.
    pub fn cost(self, bytes: usize) -> u32 {
        (bytes.min(self.max_packet_bytes()) as u32).max(self.0.div_ceil(Self::MAX_PACKETS))
    }

    /// Returns true if `cost` fits in the window beside the credit that is in flight.
    pub fn admits(self, in_flight: u32, cost: u32) -> bool {
        in_flight + cost <= self.0
    }

    /// Returns true if so much credit is pending that a packet should take it along. Most small
    /// packets then change no count that another thread writes.
    pub fn may_return(self, pending: u32) -> bool {
        pending >= self.0 / 8
    }

    /// Returns true if so much credit is pending that the target must return it without waiting for
    /// a packet of its own.
    pub fn must_return(self, pending: u32) -> bool {
        pending >= self.0 / 4
    }
}
