//! The sending end of a network lane.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::mux::Mux;
use super::rendezvous::{PendingRendezvous, RendezvousRequest};
use crate::memory::{Block, Purpose};
use crate::protocol::packet::Flags;
use crate::transport::link::{Link, ZeroCopy};

/// The lane from the local thread `index` to the remote thread `to`.
pub(crate) struct NetworkLink {
    mux: Arc<Mux>,
    index: usize,
    to: usize,
}

impl NetworkLink {
    pub fn new(mux: &Arc<Mux>, index: usize, to: usize) -> Self {
        Self { mux: mux.clone(), index, to }
    }

    /// Sends a packet that stands for `len` bytes. Returns false if there is no credit or no room.
    fn send(&self, flags: Flags, bytes: &[u8], len: usize) -> bool {
        let in_flight = &self.mux.demux.credit(self.index, self.to).in_flight;
        let cost = self.mux.demux.window.cost(len);
        if !self.has_credit(len) {
            return false;
        }
        // The cost is charged first, since the credit may be back before `send` returns.
        in_flight.fetch_add(cost, Ordering::Relaxed);
        let sent = self.mux.send(self.index, self.to, flags, bytes);
        if !sent {
            in_flight.fetch_sub(cost, Ordering::Relaxed);
        }
        sent
    }

    fn has_credit(&self, len: usize) -> bool {
        let demux = &self.mux.demux;
        let in_flight = demux.credit(self.index, self.to).in_flight.load(Ordering::Relaxed);
        demux.window.admits(in_flight, demux.window.cost(len))
    }
}

impl Link for NetworkLink {
    fn max_packet_bytes(&self) -> usize {
        self.mux.driver_to(self.to).max_packet_bytes().min(self.mux.demux.window.max_packet_bytes())
    }

    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool {
        self.send(flags, bytes, bytes.len())
    }

    fn zero_copy(&self) -> ZeroCopy {
        match self.mux.driver_to(self.to).rdma() {
            None => ZeroCopy::None,
            Some(_) if self.mux.memlock_unlimited() => ZeroCopy::All,
            Some(_) => ZeroCopy::Buffers,
        }
    }

    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block> {
        let demux = &self.mux.demux;
        if !self.has_credit(block.size()) {
            return Err(block);
        }
        let registration = match block.registration(&(0..block.len())) {
            Ok(registration) => registration,
            Err(error) => {
                demux.fail(&error.to_string());
                return Err(block);
            }
        };
        let request = RendezvousRequest {
            address: block.start().addr().get() as u64,
            len: block.len(),
            size: block.size(),
            key: registration.remote_key,
            is_buffer: (block.purpose() == Purpose::Buffers).into(),
        };
        // The block is recorded first, since the target may have read it before `send` returns.
        let pending = PendingRendezvous { _registration: registration, block };
        demux.push_pending(self.index, self.to, pending);
        if self.send(flags.with(Flags::BLOCK, true), bytemuck::bytes_of(&request), request.size) {
            return Ok(());
        }
        Err(demux.cancel_pending(self.index, self.to).block)
    }
}
