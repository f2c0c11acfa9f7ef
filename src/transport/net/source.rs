//! The receiving ends of a thread's network lanes.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use futures_channel::oneshot;

use super::demux::ReceivedPacket;
use super::driver::{Direction, RemoteMemory};
use super::mux::Mux;
use super::rendezvous::RendezvousRequest;
use crate::error::Result;
use crate::memory::{Allocator, Block};
use crate::platform::random::HashMap;
use crate::protocol::packet::Flags;
use crate::transport::link::{Sink, Source};

const PACKETS_PER_POLL: usize = 16;
/// The bytes, about one batch of calls, after which a poll lets further packets take turns by lane.
/// So a poll is short, and a busy lane does not keep the others waiting.
const BYTES_PER_POLL: usize = 8 << 10;

/// What a lane has for the sink.
enum Item {
    Packet(ReceivedPacket),
    /// A block of the sender's, and its RDMA read once that has started.
    Rendezvous {
        flags: Flags,
        request: RendezvousRequest,
        read: Option<oneshot::Receiver<Arc<Block>>>,
    },
}

/// The network lanes into one thread.
pub(crate) struct NetworkSource {
    state: SourceState,
    /// The items that wait for a read, for admission or for their turn, by the sender's id.
    held: HashMap<usize, VecDeque<Item>>,
}

/// The part of a source that handles one item at a time.
struct SourceState {
    mux: Arc<Mux>,
    index: usize,
    allocator: Allocator,
    waker: Waker,
    /// The threads whose credit is due, but found no room on the network.
    pending_credit: Vec<usize>,
}

impl NetworkSource {
    pub fn new(mux: &Arc<Mux>, index: usize) -> Self {
        let local = &mux.demux.local;
        let (allocator, waker) = (local.allocator(index), local.waker(index));
        let state =
            SourceState { mux: mux.clone(), index, allocator, waker, pending_credit: Vec::new() };
        Self { state, held: HashMap::default() }
    }
}

impl<S: Sink> Source<S> for NetworkSource {
    fn progress(&self) {
        self.state.mux.progress();
    }

    fn prepare_to_sleep(&mut self) {
        self.state.mux.prepare_to_sleep();
    }

    fn poll(&mut self, sink: &S) -> bool {
        let Self { state, held } = self;
        state.pending_credit.retain(|&peer| !state.mux.return_credit(state.index, peer));
        let (mut changed, mut bytes) = (false, 0);
        for _ in 0..PACKETS_PER_POLL {
            let Some(packet) = state.mux.demux.pop(state.index) else { break };
            changed = true;
            let from = packet.from;
            let must_wait = bytes >= BYTES_PER_POLL || held.contains_key(&from);
            bytes += packet.bytes().len();
            let item = state.accept(packet);
            let waiting = if must_wait { Some(item) } else { state.offer(from, item, sink) };
            waiting.into_iter().for_each(|item| held.entry(from).or_default().push_back(item));
        }
        held.retain(|&from, items| {
            match items.pop_front().and_then(|item| state.offer(from, item, sink)) {
                Some(item) => items.push_front(item),
                None => changed = true,
            }
            !items.is_empty()
        });
        changed
    }
}

impl SourceState {
    /// Makes an item of a packet. For a rendezvous request, it starts the read if memory allows.
    fn accept(&self, packet: ReceivedPacket) -> Item {
        let (from, flags) = (packet.from, packet.flags);
        if !flags.has(Flags::BLOCK) {
            return Item::Packet(packet);
        }
        let request: RendezvousRequest = bytemuck::pod_read_unaligned(packet.bytes());
        self.mux.demux.release(self.index, packet);
        // Reading ahead overlaps transfers with handlers. Under a limit, it would take the memory
        // that the calls before this one need.
        let has_room =
            self.mux.memlock_unlimited() && !self.allocator.memory.is_limited(request.purpose());
        let read = has_room.then(|| self.start_read(from, request).ok()).flatten();
        Item::Rendezvous { flags, request, read }
    }

    /// Allocates a block, and starts reading the sender's into it.
    fn start_read(
        &self,
        from: usize,
        request: RendezvousRequest,
    ) -> Result<oneshot::Receiver<Arc<Block>>> {
        let RendezvousRequest { address, len, key, .. } = request;
        let block = self.allocator.allocate(request.purpose(), len)?;
        self.mux.transfer(
            self.index,
            from,
            Direction::Read,
            (Arc::new(block), 0..len),
            RemoteMemory { address, key, _lease: None },
        )
    }

    /// Hands an item to the sink, or gives it back if it must wait.
    fn offer(&mut self, from: usize, item: Item, sink: &impl Sink) -> Option<Item> {
        let (flags, bytes) = match &item {
            Item::Packet(packet) => (packet.flags, packet.bytes()),
            Item::Rendezvous { flags, .. } => (*flags, &[][..]),
        };
        if !sink.admits(from, flags, bytes) {
            return Some(item);
        }
        match item {
            Item::Packet(packet) => {
                sink.take(from, flags, packet.bytes());
                self.mux.add_credit(self.index, from, packet.bytes().len(), false);
                self.mux.demux.release(self.index, packet);
            }
            Item::Rendezvous { request, read, .. } => {
                let block = match read.map_or_else(|| self.start_read(from, request), Ok) {
                    Ok(mut read) => match Pin::new(&mut read)
                        .poll(&mut task::Context::from_waker(&self.waker))
                    {
                        Poll::Ready(Ok(block)) => {
                            Ok(Arc::into_inner(block).expect("only the transfer had it"))
                        }
                        // A read is dropped only once the rank has failed.
                        _ => return Some(Item::Rendezvous { flags, request, read: Some(read) }),
                    },
                    Err(error) => Err(error),
                };
                sink.take_block(from, flags, block);
                self.mux.add_credit(self.index, from, request.size, true);
            }
        }
        if !self.mux.return_credit(self.index, from) && !self.pending_credit.contains(&from) {
            self.pending_credit.push(from);
        }
        None
    }
}
