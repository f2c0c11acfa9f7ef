//! Packets: a frame, or a piece of one, small enough for a transport.

use bytemuck::{Pod, Zeroable};

use super::shape::Shape;

/// What a packet says about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags(pub u8);

impl Flags {
    /// The sender has passed an odd number of barriers.
    pub const ODD_PHASE: Self = Self(1);
    /// The frame is a collective's message: it holds no calls, and quiescence does not count it.
    pub const COLLECTIVE: Self = Self(2);
    /// The frame is not whole yet: this is a piece of it, or a block attached to it.
    pub const MORE: Self = Self(4);
    /// The packet only returns credit, and needs none.
    pub const CREDIT_ONLY: Self = Self(8);
    /// The packet says where a block lies. Without `MORE`, that block is the frame.
    pub const BLOCK: Self = Self(16);

    #[inline]
    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    #[inline]
    pub fn with(self, flag: Self, set: bool) -> Self {
        if set { Self(self.0 | flag.0) } else { self }
    }
}

/// What precedes a packet on a network, where many lanes share a connection.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub from: u32,
    pub to: u32,
    /// Credit returned to the opposite lane.
    pub credit: u32,
    /// How many more of the opposite lane's blocks have been read, and may be freed.
    pub pulled: u16,
    pub flags: u16,
}

impl Envelope {
    pub const BYTES: usize = size_of::<Self>();

    pub fn split(message: &[u8]) -> Option<(Self, &[u8])> {
        let (envelope, payload) = message.split_at_checked(Self::BYTES)?;
        Some((bytemuck::pod_read_unaligned(envelope), payload))
    }

    /// Whether it goes from a thread of the job to one of `rank`.
    pub fn fits(self, shape: Shape, rank: usize) -> bool {
        (self.from.max(self.to) as usize) < shape.threads()
            && shape.locate(self.to as usize).0 == rank
    }
}
