//! The sends of packets.
#![allow(unsafe_code)]

use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use super::receives::{MESSAGE_BYTES, PACKET_TAG};
use crate::protocol::packet::Envelope;
use crate::sys::mpi::{Comm, Request, SendMode};

const MAX_SPARE_VECTORS: usize = 32;

/// The sends that have not completed. Only the lanes' credit bounds their number.
pub(super) struct Sends {
    comm: Arc<Comm>,
    requests: Vec<Request>,
    /// The bytes of each request.
    messages: Vec<Vec<u8>>,
    /// The empty vectors of completed sends, for reuse.
    spare: Vec<Vec<u8>>,
    /// The sequence number of the next message to each rank.
    sequences: Vec<u8>,
}

impl Sends {
    pub fn new(comm: Arc<Comm>, ranks: usize) -> Self {
        let (requests, messages, spare) = Default::default();
        Self { comm, requests, messages, spare, sequences: vec![0; ranks] }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Sends `payload` from where it is, and leaves it empty. Returns true if the send is complete.
    #[inline]
    pub fn send(&mut self, rank: usize, envelope: Envelope, payload: &mut Vec<u8>) -> bool {
        let sequence = self.sequences[rank];
        self.sequences[rank] = sequence.wrapping_add(1);
        payload.extend_from_slice(bytemuck::bytes_of(&Envelope { sequence, ..envelope }));
        let bytes = NonNull::from(&payload[..]);
        // SAFETY: unless the request is complete below, `messages` keeps the bytes until it is.
        let mut request =
            unsafe { self.comm.start_send(rank, PACKET_TAG, bytes, SendMode::Standard) };
        let is_complete = request.is_complete();
        if is_complete {
            payload.clear();
        } else {
            self.requests.push(request);
            self.messages.push(mem::replace(payload, self.spare.pop().unwrap_or_default()));
        }
        is_complete
    }

    /// As `send`, by a copy.
    pub fn send_copy(&mut self, rank: usize, envelope: Envelope, payload: &[u8]) -> bool {
        let mut copy = self.spare.pop().unwrap_or_default();
        copy.extend_from_slice(payload);
        let is_complete = self.send(rank, envelope, &mut copy);
        self.keep(copy);
        is_complete
    }

    /// Frees the bytes of the sends that have completed. Returns true if there were any.
    pub fn test(&mut self) -> bool {
        let before = self.requests.len();
        while !self.is_empty()
            && let Some((index, _)) = Request::test_any(&mut self.requests)
        {
            self.requests.swap_remove(index);
            let message = self.messages.swap_remove(index);
            self.keep(message);
        }
        self.requests.len() < before
    }

    fn keep(&mut self, mut vector: Vec<u8>) {
        let is_useful = (1..=2 * MESSAGE_BYTES).contains(&vector.capacity());
        if is_useful && self.spare.len() < MAX_SPARE_VECTORS {
            vector.clear();
            self.spare.push(vector);
        }
    }
}

impl Drop for Sends {
    /// Leaks the bytes that MPI may still read.
    fn drop(&mut self) {
        self.messages.drain(..).for_each(mem::forget);
    }
}
