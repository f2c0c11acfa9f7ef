//! The sending end of a network lane.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::access::MAX_INLINE_BYTES;
use super::credit_table::CreditState;
use super::driver::{Bulk, Driver};
use super::mux::Mux;
use super::rendezvous::{PendingRendezvous, RendezvousRequest};
use super::tagged::{Content, Tagged, TaggedTransfer};
use crate::memory::{Block, Purpose};
use crate::protocol::packet::{Envelope, Flags};
use crate::transport::link::{Link, ZeroCopy};

/// The fewest bytes that are copied into a block. Below this, a rendezvous's round trip costs more
/// than the copies that it saves.
const MIN_BOUNCE_BYTES: usize = 32 << 10;

/// The lane `to` of the local thread `index`.
pub(crate) struct NetworkLink {
    mux: Arc<Mux>,
    driver: Arc<dyn Driver>,
    index: usize,
    to: usize,
}

impl NetworkLink {
    pub fn new(mux: &Arc<Mux>, index: usize, to: usize) -> Self {
        Self { mux: mux.clone(), driver: mux.driver_to(to).clone(), index, to }
    }

    /// Sends a packet that stands for `len` bytes, with `send`. Returns false if there is no credit or
    /// no room.
    #[inline(always)]
    fn send(
        &mut self,
        flags: Flags,
        len: usize,
        send: impl FnOnce(&dyn Driver, Envelope) -> bool,
    ) -> bool {
        let demux = &self.mux.demux;
        let (credit, cost) = (demux.credit(self.index, self.to), demux.window.cost(len));
        let sent = self.has_credit(credit, cost)
            && self.mux.send(self.index, self.to, flags, |envelope| send(&*self.driver, envelope));
        if sent {
            credit
                .spent
                .store(credit.spent.load(Ordering::Relaxed).wrapping_add(cost), Ordering::Relaxed);
        }
        sent
    }

    #[inline]
    fn has_credit(&self, credit: &CreditState, cost: u32) -> bool {
        let [spent, returned] =
            [&credit.spent, &credit.returned].map(|count| count.load(Ordering::Relaxed));
        self.mux.demux.window.admits(spent.wrapping_sub(returned), cost)
    }

    fn announce(&mut self, flags: Flags, request: RendezvousRequest) -> bool {
        self.send(flags.with(Flags::BLOCK, true), request.size, |driver, envelope| {
            driver.send(envelope, bytemuck::bytes_of(&request))
        })
    }

    /// Keeps a block for the target to read.
    fn offer_block(&mut self, flags: Flags, block: Block) -> Result<(), Block> {
        let registration = match block.registration(&(0..block.len())) {
            Ok(registration) => registration,
            Err(error) => {
                self.mux.demux.fail(&error.to_string());
                return Err(block);
            }
        };
        let (address, key) = (block.start().addr().get() as u64, registration.remote_key);
        let request = RendezvousRequest { address, key, ..RendezvousRequest::new(&block) };
        // The block is recorded first, since the target may have read it before `announce` returns.
        let pending = PendingRendezvous { _registration: registration, block };
        self.mux.demux.push_pending(self.index, self.to, pending);
        if self.announce(flags, request) {
            return Ok(());
        }
        Err(self.mux.demux.cancel_pending(self.index, self.to).block)
    }

    /// Sends a block under a tag of its own.
    fn send_block(
        &mut self,
        network: &dyn Tagged,
        flags: Flags,
        block: Block,
    ) -> Result<(), Block> {
        let peer = self.mux.rank_of(self.to);
        let (tag, whole) = (self.mux.tags.pick(peer, true), 0..block.len());
        let request = RendezvousRequest { tag: tag.number(), ..RendezvousRequest::new(&block) };
        if !self.announce(flags, request) {
            return Err(block);
        }
        // A send ends some time after its target has the bytes, and until then a buffer would count
        // against the memory limit.
        let local = &self.mux.demux.local;
        let copy = || local.allocator(self.index).copy_of(Purpose::Bounce, &block).ok();
        let is_limited =
            block.purpose() == Purpose::Buffers && local.memory.is_limited(Purpose::Buffers);
        let block = is_limited.then(copy).flatten().unwrap_or(block);
        let content = Content::Block(Arc::new(block), whole, None);
        network.start(TaggedTransfer { peer, is_send: true, tag, content });
        Ok(())
    }
}

impl Link for NetworkLink {
    fn max_packet_bytes(&self) -> usize {
        self.driver.max_packet_bytes().min(self.mux.demux.window.max_packet_bytes())
    }

    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool {
        self.send(flags, bytes.len(), |driver, envelope| driver.send(envelope, bytes))
    }

    fn push_frame(&mut self, flags: Flags, frame: &mut Vec<u8>) -> bool {
        self.send(flags, frame.len(), |driver, envelope| driver.send_vec(envelope, frame))
    }

    fn zero_copy(&self) -> ZeroCopy {
        let packet = self.max_packet_bytes();
        let min_bounce_bytes = MIN_BOUNCE_BYTES.max(packet + 1);
        ZeroCopy {
            min_buffer_bytes: MAX_INLINE_BYTES.min(packet / 2) + 1,
            min_bounce_bytes: self.mux.memlock_unlimited().then_some(min_bounce_bytes),
            is_shared: false,
        }
    }

    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block> {
        let demux = &self.mux.demux;
        if !self.has_credit(demux.credit(self.index, self.to), demux.window.cost(block.size())) {
            return Err(block);
        }
        match self.driver.clone().bulk() {
            Bulk::Rdma(_) => self.offer_block(flags, block),
            Bulk::Tagged(network) => self.send_block(network, flags, block),
        }
    }
}
