//! The two records of a rendezvous: what the target is sent, and what the sender keeps.

use bytemuck::{Pod, Zeroable};

use crate::memory::{Block, Purpose, Registered, RemoteKey};

/// The packet that announces a block: a request to send (RTS).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RendezvousRequest {
    /// Where the block can be read, if the network has RDMA.
    pub address: u64,
    pub key: RemoteKey,
    pub len: usize,
    /// The memory that the block takes at the sender, which sets its cost in credit.
    pub size: usize,
    /// The tag under which the block is sent, if the network has no RDMA.
    pub tag: u32,
    pub is_buffer: u32,
}

impl RendezvousRequest {
    /// Announces a block, but not yet how to get it.
    pub fn new(block: &Block) -> Self {
        let is_buffer = (block.purpose() == Purpose::Buffers).into();
        Self { len: block.len(), size: block.size(), is_buffer, ..Self::zeroed() }
    }

    /// The heap that the target must read the block into.
    pub fn purpose(&self) -> Purpose {
        if self.is_buffer != 0 { Purpose::Buffers } else { Purpose::Bounce }
    }
}

/// A block that its target has yet to read by RDMA.
pub(super) struct PendingRendezvous {
    // Declared first, so that it is released before the block.
    pub _registration: Registered,
    pub block: Block,
}
