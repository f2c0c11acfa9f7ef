//! The sending end of a routed lane, for the calls that need frames of their own.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::port::Port;
use super::router::Router;
use crate::memory::Block;
use crate::protocol::packet::Flags;
use crate::protocol::routing::topology::Place;
use crate::sys::sync::lock;
use crate::transport::link::{Link, ZeroCopy};
use crate::transport::net::NetworkLink;

/// The fewest bytes that are copied into a block inside a host, as on a ring.
const MIN_BOUNCE_BYTES: usize = 32 << 10;

/// A link that keeps no state of its lane, so it may be dropped and made again at any time.
pub(in crate::transport) struct RoutedLink {
    router: Arc<Router>,
    port: Arc<Mutex<Port>>,
    to: usize,
    place: Place,
    /// The lane on which blocks go to another host.
    blocks: Option<NetworkLink>,
    epoch: u64,
}

impl RoutedLink {
    /// Opens the lane from this rank's thread `index`, whose port is `port`, to the thread `to`.
    pub fn new(router: &Arc<Router>, port: &Arc<Mutex<Port>>, index: usize, to: usize) -> Self {
        let place = router.topology().places[to];
        let mux = router.gateways.mux.as_ref().filter(|_| place.host != router.routing().host);
        let blocks = mux.map(|mux| NetworkLink::new(mux, index, mux.demux.block_lane(to)));
        Self { router: router.clone(), port: port.clone(), to, place, blocks, epoch: 0 }
    }

    fn has_room(&self, port: &Port) -> bool {
        let (word, bit) = self.router.routing().queues.refusal_bit(port.nth_stripe(), self.to);
        // Relaxed: see `set_refused`.
        port.backlog_bytes() == 0 && word.load(Ordering::Relaxed) & bit == 0
    }
}

impl Link for RoutedLink {
    fn max_packet_bytes(&self) -> usize {
        self.router.limits().packet()
    }

    fn set_epoch(&mut self, epoch: u64) -> bool {
        self.epoch = epoch;
        true
    }

    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool {
        let mut port = lock(&self.port);
        let has_room = self.has_room(&port);
        if has_room {
            port.send_packet(self.place, (flags, bytes), self.epoch, 0);
        }
        has_room
    }

    fn zero_copy(&self) -> ZeroCopy {
        let min_bounce_bytes = Some(MIN_BOUNCE_BYTES);
        let shared = ZeroCopy { min_buffer_bytes: 1, min_bounce_bytes, is_shared: true };
        self.blocks.as_ref().map_or(shared, Link::zero_copy)
    }

    /// Inside a host, the packet is the block's descriptor. Between hosts it is empty, and tells the
    /// target to take the next block of the block lane.
    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block> {
        let mut port = lock(&self.port);
        if !self.has_room(&port) {
            return Err(block);
        }
        let (weight, descriptor);
        weight = self.router.limits().weight(block.size());
        let bytes = match &mut self.blocks {
            Some(blocks) => blocks.push_block(flags, block).map(|()| &[][..])?,
            None => {
                assert!(block.belongs_to(&self.router.gateways.local.memory));
                descriptor = block.into_descriptor();
                bytemuck::bytes_of(&descriptor)
            }
        };
        port.send_packet(self.place, (flags.with(Flags::BLOCK, true), bytes), self.epoch, weight);
        Ok(())
    }
}
