//! Packets: a frame, or a piece of one, small enough for a transport.

use bytemuck::{Pod, Zeroable};

use super::shape::Shape;

/// The flags of a packet, which say what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Flags(pub u8);

impl Flags {
    /// The packet ends with its sender's epoch, which has changed since the lane's last packet. It
    /// may hold nothing else.
    pub const EPOCH: Self = Self(1);
    /// The frame is a collective's message: it holds no calls, and quiescence does not count it.
    pub const COLLECTIVE: Self = Self(2);
    /// The frame is not whole yet: this is a piece of it, or a block attached to it.
    pub const MORE: Self = Self(4);
    /// The packet only returns credit, and needs none.
    pub const CREDIT_ONLY: Self = Self(8);
    /// The packet says where a block lies. Without `MORE`, that block is the frame.
    pub const BLOCK: Self = Self(16);
    /// The packet is no part of a frame. Its one byte tells whether the opposite lane must count as
    /// full from now on.
    pub const THROTTLE: Self = Self(32);
    /// The message is on no lane. It asks for a direct access to a region of its target.
    pub const ACCESS: Self = Self(64);
    /// The message is on no lane. It answers a direct access.
    pub const ANSWER: Self = Self(128);
    /// The message is on no lane. It holds the records of a routed hop, for any thread to pass on.
    pub const ROUTED: Self = Self(Self::ACCESS.0 | Self::ANSWER.0);

    /// Returns true if any of the bits of `flag` is set.
    #[inline]
    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    #[inline]
    pub fn with(self, flag: Self, set: bool) -> Self {
        if set { Self(self.0 | flag.0) } else { self }
    }
}

/// The bytes of the epoch at the end of a packet.
pub(crate) const EPOCH_BYTES: usize = size_of::<u64>();

/// Splits a packet that has [`Flags::EPOCH`] into its frame and the epoch.
#[inline]
pub(crate) fn split_epoch(packet: &[u8]) -> Option<(&[u8], u64)> {
    let (frame, epoch) = packet.split_last_chunk::<EPOCH_BYTES>()?;
    Some((frame, u64::from_le_bytes(*epoch)))
}

/// Splits a message into its bytes and the record that ends it.
#[inline]
pub(crate) fn split_trailer<T: Pod>(message: &[u8]) -> Option<(T, &[u8])> {
    let (bytes, trailer) = message.split_at(message.len().checked_sub(size_of::<T>())?);
    Some((bytemuck::pod_read_unaligned(trailer), bytes))
}

/// The address of a packet on a network, where many lanes share a connection. It follows the packet,
/// so that a frame can be sent from where it was built.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub from: u32,
    pub to: u32,
    /// The credit that is returned to the opposite lane.
    pub credit: u32,
    /// The number of the opposite lane's blocks that have been read by RDMA since the last envelope,
    /// and may be freed. It also has the bit [`Self::ON_BLOCK_LANE`].
    pub blocks_read: u16,
    pub flags: Flags,
    /// A number that the driver may set, to put its messages back in order.
    pub sequence: u8,
}

impl Envelope {
    pub const BYTES: usize = size_of::<Self>();
    /// The bit that puts a packet and its credit on the block lane beside a routed lane.
    pub const ON_BLOCK_LANE: u16 = 1 << 15;

    /// An envelope that returns no credit.
    #[inline]
    pub fn new(from: usize, to: usize, flags: Flags) -> Self {
        Self { from: from as u32, to: to as u32, flags, ..Self::zeroed() }
    }

    #[inline]
    pub fn split(message: &[u8]) -> Option<(Self, &[u8])> {
        split_trailer(message)
    }

    /// Returns true if the packet goes from a thread of the job to a thread of `rank`.
    pub fn fits(self, shape: Shape, rank: usize) -> bool {
        (self.from.max(self.to) as usize) < shape.threads()
            && shape.locate(self.to as usize).0 == rank
    }
}
