//! The receiving ends of a thread's network lanes.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use futures_channel::oneshot;

use super::access::parse_answer;
use super::access_client::AccessClient;
use super::access_server::serve_accesses;
use super::demux::ReceivedPacket;
use super::driver::{Bulk, Direction, RemoteMemory};
use super::mux::Mux;
use super::polling_turn::Contender;
use super::rendezvous::RendezvousRequest;
use super::tagged::{Content, Tag, Tagged, TaggedTransfer};
use crate::error::Result;
use crate::memory::{Allocator, Block};
use crate::platform::random::HashMap;
use crate::protocol::packet::Flags;
use crate::transport::link::{Occasion, Sink, Source};

const PACKETS_PER_POLL: usize = 16;
/// The bytes, about one batch of calls, after which a poll lets further packets take turns by lane.
/// So a poll is short, and a busy lane does not keep the others waiting.
const BYTES_PER_POLL: usize = 8 << 10;

/// The read of a block, which gives the block once it is complete.
type BlockRead = oneshot::Receiver<Arc<Block>>;

/// What a lane has for the sink.
enum Item {
    Packet(ReceivedPacket),
    /// A block of the sender's, and its read once that has started.
    Rendezvous {
        flags: Flags,
        request: RendezvousRequest,
        read: Option<BlockRead>,
    },
}

impl Item {
    fn flags(&self) -> Flags {
        match self {
            Self::Packet(packet) => packet.flags,
            Self::Rendezvous { flags, .. } => *flags,
        }
    }
}

/// The network lanes into one thread.
pub(crate) struct NetworkSource {
    state: SourceState,
    /// The items that wait for a read, for admission or for their turn, by the sender's id.
    held: HashMap<usize, VecDeque<Item>>,
    contender: Contender,
    /// The service thread also serves the direct accesses that pollers receive.
    is_service_thread: bool,
}

/// The part of a source that handles one item at a time.
struct SourceState {
    mux: Arc<Mux>,
    index: usize,
    allocator: Allocator,
    waker: Waker,
    /// The threads whose credit is due. It leaves at the end of a poll, unless a reply has taken it
    /// along by then, or else when the network has room.
    pending_credit: Vec<usize>,
}

impl NetworkSource {
    pub fn new(mux: &Arc<Mux>, index: usize) -> Self {
        let local = &mux.demux.local;
        let (allocator, waker) = (local.allocator(index), local.waker(index));
        let state =
            SourceState { mux: mux.clone(), index, allocator, waker, pending_credit: Vec::new() };
        let (contender, is_service_thread) = (Contender::new(index), index == local.shape.workers);
        Self { state, held: HashMap::default(), contender, is_service_thread }
    }
}

impl<S: Sink> Source<S> for NetworkSource {
    fn progress(&mut self, occasion: Occasion) -> bool {
        let mux = &*self.state.mux;
        if occasion == Occasion::Idle && !mux.turn.try_take(&mut self.contender) {
            return false;
        }
        let needs_more = mux.progress(occasion);
        // A stream of accesses keeps the thread awake, as one of calls would.
        serve_accesses(mux, self.is_service_thread) | needs_more
    }

    fn prepare_to_sleep(&mut self) {
        if self.state.mux.turn.leave(&mut self.contender) {
            self.state.mux.prepare_to_sleep();
        }
    }

    fn poll(&mut self, sink: &S) -> bool {
        let Self { state, held, is_service_thread, .. } = self;
        let (mut changed, mut bytes) = (*is_service_thread && serve_accesses(&state.mux, true), 0);
        for _ in 0..PACKETS_PER_POLL {
            let Some(packet) = state.mux.demux.pop(state.index) else { break };
            changed = true;
            if packet.flags.has(Flags::ANSWER) {
                state.take_answer(packet, sink);
                continue;
            }
            let from = packet.from;
            let must_wait = bytes >= BYTES_PER_POLL || held.contains_key(&from);
            bytes += packet.bytes().len();
            let item = state.accept(packet);
            let waiting = if must_wait { Some(item) } else { state.offer(from, item, sink) };
            waiting.into_iter().for_each(|item| held.entry(from).or_default().push_back(item));
        }
        if !held.is_empty() {
            held.retain(|&from, items| {
                changed |= state.offer_frame(from, items, sink);
                !items.is_empty()
            });
        }
        if !state.pending_credit.is_empty() {
            state.pending_credit.retain(|&peer| !state.mux.return_credit(state.index, peer));
        }
        changed
    }
}

impl SourceState {
    fn take_answer(&self, packet: ReceivedPacket, sink: &impl Sink) {
        AccessClient::new(&self.mux, self.index, packet.from).count_answer();
        match parse_answer(packet.bytes()) {
            Some((token, result)) => sink.take_answer(packet.from, token, result),
            None => self.mux.demux.fail_damaged(),
        }
        self.mux.demux.release(self.index, packet);
    }

    /// Makes an item of a packet. For a rendezvous request, it starts the read if memory allows.
    #[inline]
    fn accept(&self, packet: ReceivedPacket) -> Item {
        if packet.flags.has(Flags::BLOCK) {
            self.accept_block(packet)
        } else {
            Item::Packet(packet)
        }
    }

    #[inline(never)]
    fn accept_block(&self, packet: ReceivedPacket) -> Item {
        let (from, flags) = (packet.from, packet.flags);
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
    fn start_read(&self, from: usize, request: RendezvousRequest) -> Result<BlockRead> {
        let RendezvousRequest { address, len, key, tag, .. } = request;
        let block = Arc::new(self.allocator.allocate(request.purpose(), len)?);
        let Bulk::Tagged(network) = self.mux.driver_to(from).bulk() else {
            let remote = RemoteMemory { address, key, _lease: None };
            return self.mux.transfer(self.index, from, Direction::Read, (block, 0..len), remote);
        };
        let (done, receiver) = oneshot::channel();
        self.receive(network, from, tag, Content::Block(block, 0..len, Some(done)));
        Ok(receiver)
    }

    fn receive(&self, network: &dyn Tagged, from: usize, tag: u32, content: Content) {
        let (peer, _) = self.mux.demux.local.shape.locate(from);
        network.start(TaggedTransfer { peer, is_send: false, tag: Tag::of_peer(tag), content });
    }

    /// Hands the sink a lane's items up to the end of a frame. Returns true if it took any.
    fn offer_frame(&mut self, from: usize, items: &mut VecDeque<Item>, sink: &impl Sink) -> bool {
        let before = items.len();
        while let Some(item) = items.pop_front() {
            let has_more = item.flags().has(Flags::MORE);
            if let Some(item) = self.offer(from, item, sink) {
                items.push_front(item);
                break;
            }
            if !has_more {
                break;
            }
        }
        items.len() < before
    }

    /// Hands an item to the sink, or gives it back if it must wait.
    #[inline(always)]
    fn offer(&mut self, from: usize, item: Item, sink: &impl Sink) -> Option<Item> {
        match item {
            Item::Packet(packet) if sink.admits(from, packet.flags, packet.bytes()) => {
                sink.take(from, packet.flags, packet.bytes());
                self.add_credit(from, packet.bytes().len(), false);
                self.mux.demux.release(self.index, packet);
                None
            }
            Item::Rendezvous { flags, request, read } if sink.admits(from, flags, &[]) => {
                let read = self.offer_block(from, flags, request, read, sink)?;
                Some(Item::Rendezvous { flags, request, read: Some(read) })
            }
            item => Some(item),
        }
    }

    /// Hands a block to the sink, or gives back its read if that is not complete.
    #[inline(never)]
    fn offer_block(
        &mut self,
        from: usize,
        flags: Flags,
        request: RendezvousRequest,
        read: Option<BlockRead>,
        sink: &impl Sink,
    ) -> Option<BlockRead> {
        let block = match read.map_or_else(|| self.start_read(from, request), Ok) {
            Ok(mut read) => {
                match Pin::new(&mut read).poll(&mut task::Context::from_waker(&self.waker)) {
                    Poll::Ready(Ok(block)) => {
                        Ok(Arc::into_inner(block).expect("only the transfer had it"))
                    }
                    // A read is dropped only once the rank has failed.
                    _ => return Some(read),
                }
            }
            Err(error) => Err(error),
        };
        let bulk = self.mux.driver_to(from).bulk();
        if let (Err(_), Bulk::Tagged(network)) = (&block, &bulk) {
            self.receive(*network, from, request.tag, Content::Discarded(request.len));
        }
        let was_read = matches!(bulk, Bulk::Rdma(_));
        self.add_credit(from, request.size, was_read);
        sink.take_block(from, flags, block);
        None
    }

    #[inline]
    fn add_credit(&mut self, from: usize, len: usize, was_read: bool) {
        let is_due = self.mux.add_credit(self.index, from, len, was_read);
        if is_due && !self.pending_credit.contains(&from) {
            self.pending_credit.push(from);
        }
    }
}
