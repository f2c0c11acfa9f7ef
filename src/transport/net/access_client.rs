//! The side of a direct access that asks for it.
//!
//! Such messages have no credit, so a thread may have only a few open with each owner. Further small
//! ones are better off in batches, as calls to the owner's service thread.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_channel::oneshot;

use super::access::{AccessRequest, DirectAccess, DirectMessage, MAX_INLINE_BYTES, Operation};
use super::driver::Bulk;
use super::mux::Mux;
use super::tagged::{Content, TaggedTransfer};
use crate::memory::Block;
use crate::protocol::packet::{Envelope, Flags};

/// The number of open accesses from which a small one is not sent directly.
const MAX_OPEN_SMALL: u32 = 4;
/// The same for one with a transfer. A body never has more, by its in-flight limit.
const MAX_OPEN_LARGE: u32 = 256;

/// The direct accesses of the local thread `index` to the regions of the remote thread `owner`.
#[derive(Clone, Copy)]
pub(crate) struct AccessClient<'a> {
    mux: &'a Mux,
    index: usize,
    owner: usize,
}

impl<'a> AccessClient<'a> {
    pub fn new(mux: &'a Mux, index: usize, owner: usize) -> Self {
        Self { mux, index, owner }
    }

    /// Whether an access of `len` bytes carries them in its messages. A larger one needs `transfer`.
    pub fn is_small(self, len: usize) -> bool {
        let room = self.mux.driver_to(self.owner).max_packet_bytes() - size_of::<AccessRequest>();
        len <= MAX_INLINE_BYTES.min(room)
    }

    /// Whether an access of `len` bytes may be sent now.
    pub fn has_room(self, len: usize) -> bool {
        let open = self.mux.demux.credit(self.index, self.owner).accesses.load(Ordering::Relaxed);
        open < if self.is_small(len) { MAX_OPEN_SMALL } else { MAX_OPEN_LARGE }
    }

    /// Sends a small access, with the bytes that it writes.
    pub fn request(self, access: DirectAccess, bytes: &[u8]) {
        self.send(AccessRequest::new(access, None), bytes);
    }

    /// Sends a read into a range of a block, or a write from it, on a network without RDMA. The block
    /// comes back when it is free again.
    pub fn transfer(
        self,
        access: DirectAccess,
        (block, range): (Arc<Block>, Range<usize>),
    ) -> oneshot::Receiver<Arc<Block>> {
        let Bulk::Tagged(network) = self.mux.driver_to(self.owner).bulk() else {
            unreachable!("a network with RDMA uses that")
        };
        assert_eq!(range.len(), access.len);
        let (peer, _) = self.mux.demux.local.shape.locate(self.owner);
        let is_send = matches!(access.operation, Operation::Write);
        let tag = self.mux.tags.pick(peer, is_send);
        self.send(AccessRequest::new(access, Some(tag.number())), &[]);
        let (done, receiver) = oneshot::channel();
        let content = Content::Block(block, range, Some(done));
        network.start(TaggedTransfer { peer, is_send, tag, content });
        receiver
    }

    fn send(self, request: AccessRequest, bytes: &[u8]) {
        let local = &self.mux.demux.local;
        let mut payload = Vec::with_capacity(bytes.len() + size_of_val(&request) + Envelope::BYTES);
        payload.extend_from_slice(bytes);
        payload.extend_from_slice(bytemuck::bytes_of(&request));
        let me = local.shape.id(local.rank, self.index);
        let envelope = Envelope::new(me, self.owner, Flags::ACCESS);
        self.count_open(1);
        if !self.mux.send_direct(DirectMessage { envelope, payload }) {
            self.mux.demux.hand_over();
        }
    }

    /// Notes that an answer has come.
    pub(super) fn count_answer(self) {
        self.count_open(-1);
    }

    fn count_open(self, change: i32) {
        let open = &self.mux.demux.credit(self.index, self.owner).accesses;
        open.store(open.load(Ordering::Relaxed).wrapping_add_signed(change), Ordering::Relaxed);
    }
}
