//! The open transfers: blocks and parts of regions, which MPI sends and receives in place.
#![allow(unsafe_code)]

use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use super::receives::PACKET_TAG;
use crate::sys::mpi::{Comm, Request, SendMode};
use crate::transport::net::{Demux, TaggedTransfer};

const FIRST_TAG: u32 = PACKET_TAG + 1;
/// The size of the messages that a transfer is cut into, which go one at a time. It keeps counts
/// inside MPI's 31 bits, and bounds the time of one test and the memory for discarding.
const PIECE_BYTES: usize = 16 << 20;

struct OpenTransfer {
    transfer: TaggedTransfer,
    /// The bytes before the piece that is posted.
    offset: usize,
    /// The destination of bytes that are discarded.
    scratch: Vec<u8>,
}

impl OpenTransfer {
    fn piece_bytes(&self) -> usize {
        PIECE_BYTES.min(self.transfer.len() - self.offset)
    }

    /// Posts the piece at `offset`.
    ///
    /// # Safety
    /// `self` lives, and posts no more, until the request is complete.
    unsafe fn post(&mut self, comm: &Comm) -> Request {
        let (len, tag) = (self.piece_bytes(), FIRST_TAG + self.transfer.tag());
        let start = self.transfer.start().map(|start| {
            // SAFETY: the offset is inside the transfer's bytes.
            unsafe { start.add(self.offset) }
        });
        let start = start.unwrap_or_else(|| {
            self.scratch.reserve(len);
            NonNull::from(self.scratch.spare_capacity_mut()).cast()
        });
        let (bytes, peer) = (NonNull::slice_from_raw_parts(start, len), self.transfer.peer);
        // SAFETY: the transfer or the scratch vector keeps the bytes, and the caller keeps those.
        unsafe {
            if self.transfer.is_send {
                // The tag is reused after the send, so the send must have been matched by then.
                comm.start_send(peer, tag, bytes, SendMode::Synchronous)
            } else {
                comm.start_receive(Some(peer), tag, bytes)
            }
        }
    }
}

pub(super) struct Transfers {
    comm: Arc<Comm>,
    max_tag: u32,
    requests: Vec<Request>,
    /// The transfer of each request.
    open: Vec<OpenTransfer>,
}

impl Transfers {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self { max_tag: comm.max_tag(), comm, requests: Vec::new(), open: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn start(&mut self, demux: &Demux, transfer: TaggedTransfer) {
        if transfer.tag() > self.max_tag - FIRST_TAG {
            return demux.fail(&format!(
                "has more large messages under way with {} than this MPI has tags ({}). Use fewer \
                 workers in each rank, or lower RANKWIRE_LANE_BYTES.",
                demux.rank_name(transfer.peer),
                self.max_tag,
            ));
        }
        let open = self.open.push_mut(OpenTransfer { transfer, offset: 0, scratch: Vec::new() });
        // SAFETY: it leaves `open` only once its request is complete, or else is leaked.
        self.requests.push(unsafe { open.post(&self.comm) });
    }

    /// Finishes the transfers that are complete, and posts the next pieces of others. Returns true if
    /// there were any.
    pub fn test(&mut self, demux: &Demux) -> bool {
        let mut changed = false;
        while !self.is_empty()
            && let Some((index, status)) = Request::test_any(&mut self.requests)
        {
            changed = true;
            let open = &mut self.open[index];
            let is_refused = !open.transfer.is_send && status.bytes == 0;
            open.offset += open.piece_bytes();
            if is_refused || open.offset == open.transfer.len() {
                self.requests.swap_remove(index);
                self.open.swap_remove(index).transfer.finish(demux);
            } else {
                // SAFETY: as in `start`.
                self.requests[index] = unsafe { open.post(&self.comm) };
            }
        }
        changed
    }
}

impl Drop for Transfers {
    /// Leaks the memory that MPI may still use, after a failure or a peer's silence at shutdown.
    fn drop(&mut self) {
        self.open.drain(..).for_each(mem::forget);
    }
}
