//! The receives of one shared receive queue, and their buffers.
//!
//! A message goes to its thread in the buffer that it arrived in, and a spare takes that buffer's
//! place. If there is no spare, the message is copied and the buffer stays. So every receive has a
//! buffer again at once, however long threads hold theirs.
//!
//! All lanes use buffers of one size. A second size would need a second queue pair to each peer, and
//! a lane's messages could then pass each other.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{io, mem};

use crate::memory::PacketBuffer;
use crate::sys::verbs::SharedReceiveQueue;
use crate::transport::net::{Demux, Lender};

/// One poller's receives. It must outlive the queue pairs that use its queue.
pub(super) struct Receives {
    queue: Arc<SharedReceiveQueue>,
    /// The buffer of each receive, by its id.
    buffers: Vec<PacketBuffer>,
    /// The ids of the receives that wait to be posted.
    unposted: Vec<u64>,
    /// The number of receives that are posted together. It is at most an eighth of all, so the queue
    /// does not run empty while a batch fills.
    batch: usize,
    /// The spares that have not been used yet. The others come back through the lender.
    spares: Vec<PacketBuffer>,
    lender: Lender,
}

impl Receives {
    /// Makes `depth` receives, which are not posted yet. The rest of the buffers are the spares.
    pub fn new(
        queue: Arc<SharedReceiveQueue>,
        mut buffers: Vec<PacketBuffer>,
        depth: usize,
        lender: Lender,
    ) -> Self {
        let (spares, unposted) = (buffers.split_off(depth), (0..depth as u64).collect());
        let batch = (depth / 8).clamp(1, SharedReceiveQueue::MAX_CHAIN);
        Self { queue, buffers, unposted, batch, spares, lender }
    }

    /// Delivers the message of `len` bytes that the receive `id` has completed with.
    #[inline]
    pub fn deliver(&mut self, demux: &Demux, id: u64, len: usize) -> io::Result<()> {
        let buffer = &mut self.buffers[id as usize];
        match demux.take_returned(self.lender).or_else(|| self.spares.pop()) {
            Some(spare) => demux.deliver(mem::replace(buffer, spare), len, self.lender),
            None => demux.deliver_copy(&buffer[..len]),
        }
        self.unposted.push(id);
        if self.unposted.len() < self.batch { Ok(()) } else { self.post_all() }
    }

    /// Posts the receives that wait for it.
    pub fn post_all(&mut self) -> io::Result<()> {
        let posted = self.unposted.chunks(SharedReceiveQueue::MAX_CHAIN).try_for_each(|ids| {
            let chain = ids.iter().map(|&id| {
                let buffer = &self.buffers[id as usize];
                (id, buffer.span(buffer.capacity()))
            });
            // SAFETY: a buffer is read or replaced only between its completion and its next posting,
            // and it is freed after the queue pairs.
            unsafe { self.queue.post(chain) }
        });
        self.unposted.clear();
        posted
    }
}
