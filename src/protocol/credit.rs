//! Flow control on a network lane, in bytes.
//!
//! A sender may have a window's worth of packets that the target has not yet run. The target
//! returns credit with its own packets, or by itself once it owes a quarter of the window. No
//! packet costs more than a quarter, so a sender whose packets have all run can always send.

/// The most that a lane holds on any transport, unless its size is set.
pub(crate) const MAX_DEFAULT_LANE_BYTES: usize = 256 << 10;

/// The credit of each network lane.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window(u32);

impl Window {
    /// Bounds the receive buffers that a burst of tiny packets can take.
    const MAX_PACKETS: u32 = 128;

    /// By default, the lanes into one thread share 32 MiB, within limits.
    pub fn new(lane_bytes: Option<usize>, threads: usize) -> Self {
        Self(lane_bytes.unwrap_or(((32 << 20) / threads).clamp(64 << 10, MAX_DEFAULT_LANE_BYTES))
            as u32)
    }

    pub fn max_packet_bytes(self) -> usize {
        self.0 as usize / 4
    }

    /// Of a packet, or of a block of any size.
    pub fn cost(self, bytes: usize) -> u32 {
        (bytes.min(self.max_packet_bytes()) as u32).max(self.0.div_ceil(Self::MAX_PACKETS))
    }

    pub fn admits(self, in_flight: u32, cost: u32) -> bool {
        in_flight + cost <= self.0
    }

    pub fn must_return(self, owed: u32) -> bool {
        owed >= self.0 / 4
    }
}
