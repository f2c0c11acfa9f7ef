//! The two records of a rendezvous: what the target is sent, and what the sender keeps.

use bytemuck::{Pod, Zeroable};

use crate::memory::{Block, Purpose, Registered, RemoteKey};

/// The packet that tells a target where to read a block: a request to send (RTS).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RendezvousRequest {
    pub address: u64,
    pub len: usize,
    /// The memory that the block takes at the sender, which sets its cost in credit.
    pub size: usize,
    pub key: RemoteKey,
    pub is_buffer: u64,
}

impl RendezvousRequest {
    /// The heap that the target must read the block into.
    pub fn purpose(&self) -> Purpose {
        if self.is_buffer != 0 { Purpose::Buffers } else { Purpose::Bounce }
    }
}

/// A block that its target has yet to read.
pub(super) struct PendingRendezvous {
    // Declared first, so that it is released before the block.
    pub _registration: Registered,
    pub block: Block,
}
