//! The receiving ends of a thread's network lanes.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use futures_channel::oneshot;

use super::access::parse_answer;
use super::access_client::AccessClient;
use super::access_server::serve_accesses;
use super::demux::{Polling, ReceivedPacket};
use super::driver::{Bulk, Direction, RemoteMemory};
use super::mux::Mux;
use super::polling_turn::Contender;
use super::rendezvous::RendezvousRequest;
use super::tagged::{Content, Tag, Tagged, TaggedTransfer};
use crate::error::{Error, Result};
use crate::memory::{Allocator, Block};
use crate::platform::random::HashMap;
use crate::protocol::packet::Flags;
use crate::transport::link::{IdlePoll, Sink, Source};

const PACKETS_PER_POLL: usize = 16;
/// The bytes, about one batch of calls, after which a poll lets further packets take turns by lane.
/// So a poll is short, and a busy lane does not keep the others waiting.
const BYTES_PER_POLL: usize = 8 << 10;

/// The most block lanes whose blocks are read before their turn.
const MAX_READING_LANES: usize = 16;

/// The read of a block that a sender has announced.
enum BlockRead {
    /// It gives the block once it is complete.
    Moving(oneshot::Receiver<Arc<Block>>),
    /// There was no memory for it, but a tagged network sends the bytes anyway. The lane waits for them,
    /// so that its credit and barriers cover the transfer.
    Discarding(Error, oneshot::Receiver<()>),
}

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
    /// False for a thread that has no routed lanes even in a routed job.
    is_routable: bool,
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
        Self {
            state,
            held: HashMap::default(),
            contender,
            is_service_thread,
            is_routable: index <= local.shape.workers,
        }
    }
}

impl<S: Sink> Source<S> for NetworkSource {
    fn progress(&mut self) {
        self.state.mux.progress(&mut Polling::all());
        serve_accesses(&self.state.mux, self.is_service_thread);
        self.hand_over_routed();
    }

    fn poll_idle(&mut self, sink: &S, tries: u32) -> IdlePoll {
        let mux = &*self.state.mux;
        if !mux.turn.try_take(&mut self.contender) {
            return IdlePoll::Nothing;
        }
        let mut polling = Polling::idle(self.state.index, tries);
        let is_useful = mux.progress(&mut polling) | serve_accesses(mux, self.is_service_thread);
        self.hand_over_routed();
        let Some(packet) = polling.packet else {
            return if is_useful { IdlePoll::Useful } else { IdlePoll::Nothing };
        };
        self.take(packet, false, sink);
        self.state.return_credit();
        IdlePoll::Work
    }

    fn prepare_to_sleep(&mut self) {
        if self.state.mux.turn.leave(&mut self.contender) {
            self.state.mux.prepare_to_sleep();
        }
    }

    fn poll(&mut self, sink: &S) -> bool {
        let SourceState { mux, index, pending_credit, .. } = &self.state;
        let has_served = self.is_service_thread && serve_accesses(mux, true);
        let has_work =
            mux.demux.has_packets(*index) || !self.held.is_empty() || !pending_credit.is_empty();
        (has_work && self.take_some(sink)) | has_served
    }
}

impl NetworkSource {
    /// Any other thread passes on the routed messages that its polls have found.
    #[inline]
    fn hand_over_routed(&self) {
        if !self.is_routable {
            self.state.mux.demux.hand_over_routed();
        }
    }

    /// Offers the sink some packets of the queue, and a frame of each lane that is held.
    #[inline(never)]
    fn take_some(&mut self, sink: &impl Sink) -> bool {
        let (mut changed, mut bytes) = (false, 0);
        for _ in 0..PACKETS_PER_POLL {
            let Some(packet) = self.state.mux.demux.pop(self.state.index) else { break };
            let len = packet.bytes().len();
            self.take(packet, bytes >= BYTES_PER_POLL, sink);
            (changed, bytes) = (true, bytes + len);
        }
        let Self { state, held, .. } = self;
        held.retain(|&from, items| {
            changed |= !state.mux.demux.is_block_lane(from) && state.offer_frame(from, items, sink);
            !items.is_empty()
        });
        state.return_credit();
        changed
    }

    /// Offers the sink a packet, or holds it if it `takes_turns` or must wait.
    #[inline(always)]
    fn take(&mut self, packet: ReceivedPacket, takes_turns: bool, sink: &impl Sink) {
        let Self { state, held, .. } = self;
        let (from, flags) = (packet.from, packet.flags);
        if flags.has(Flags::ANSWER) {
            return state.take_answer(packet, sink);
        }
        let must_wait = takes_turns || held.contains_key(&from);
        if !must_wait && !flags.has(Flags::BLOCK) && sink.admits(from, flags, packet.bytes()) {
            return state.consume(packet, sink);
        }
        self.hold(packet);
    }

    #[inline(never)]
    fn hold(&mut self, packet: ReceivedPacket) {
        // A wide job has too many lanes for each to read ahead.
        let reads_ahead =
            !self.state.mux.demux.is_block_lane(packet.from) || self.held.len() < MAX_READING_LANES;
        let items = self.held.entry(packet.from).or_default();
        items.push_back(self.state.accept(packet, reads_ahead));
    }

    /// Takes the next block of the routed lane from the thread `from`, once it is all here.
    pub fn take_routed_block(&mut self, from: usize) -> Option<Result<Block>> {
        let lane = self.state.mux.demux.block_lane(from);
        let items = self.held.get_mut(&lane)?;
        let Some(Item::Rendezvous { request, read, .. }) = items.front_mut() else {
            unreachable!("a block lane has nothing else, and is held only while it has any");
        };
        let block = self.state.poll_block(lane, *request, read)?;
        items.pop_front();
        if items.is_empty() {
            self.held.remove(&lane);
        }
        self.state.return_credit();
        Some(block)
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

    /// Makes an item of a packet. For a rendezvous request, it starts the read if it
    /// `reads_ahead` and memory allows.
    fn accept(&self, packet: ReceivedPacket, reads_ahead: bool) -> Item {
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
        let read = (reads_ahead && has_room).then(|| self.start_read(from, request).ok()).flatten();
        Item::Rendezvous { flags, request, read }
    }

    /// Allocates a block, and starts reading the sender's into it.
    fn start_read(&self, from: usize, request: RendezvousRequest) -> Result<BlockRead> {
        let RendezvousRequest { address, len, key, tag, .. } = request;
        let block = Arc::new(self.allocator.allocate(request.purpose(), len)?);
        let Bulk::Tagged(network) = self.mux.driver_to(from).bulk() else {
            let remote = RemoteMemory { address, key, _lease: None };
            let read =
                self.mux.transfer(self.index, from, Direction::Read, (block, 0..len), remote);
            return read.map(BlockRead::Moving);
        };
        let (done, receiver) = oneshot::channel();
        self.receive(network, from, tag, Content::Block(block, 0..len, Some(done)));
        Ok(BlockRead::Moving(receiver))
    }

    fn receive(&self, network: &dyn Tagged, from: usize, tag: u32, content: Content) {
        let peer = self.mux.rank_of(from);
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
    fn offer(&mut self, from: usize, item: Item, sink: &impl Sink) -> Option<Item> {
        match item {
            Item::Packet(packet) if sink.admits(from, packet.flags, packet.bytes()) => {
                self.consume(packet, sink);
                None
            }
            Item::Rendezvous { flags, request, mut read } if sink.admits(from, flags, &[]) => {
                let Some(block) = self.poll_block(from, request, &mut read) else {
                    return Some(Item::Rendezvous { flags, request, read });
                };
                sink.take_block(from, flags, block);
                None
            }
            item => Some(item),
        }
    }

    #[inline(always)]
    fn consume(&mut self, packet: ReceivedPacket, sink: &impl Sink) {
        sink.take(packet.from, packet.flags, packet.bytes());
        self.add_credit(packet.from, packet.bytes().len(), false);
        self.mux.demux.release(self.index, packet);
    }

    /// Returns a block whose `read` is complete, or an error if there was no memory for it. It starts
    /// the read if need be.
    fn poll_block(
        &mut self,
        from: usize,
        request: RendezvousRequest,
        read: &mut Option<BlockRead>,
    ) -> Option<Result<Block>> {
        let bulk = self.mux.driver_to(from).bulk();
        let block = match (read.take().map_or_else(|| self.start_read(from, request), Ok), &bulk) {
            (Ok(BlockRead::Moving(mut moving)), _) => match self.outcome_of(&mut moving) {
                Some(block) => Ok(Arc::into_inner(block).expect("only the transfer had it")),
                None => {
                    *read = Some(BlockRead::Moving(moving));
                    return None;
                }
            },
            (Ok(BlockRead::Discarding(error, mut done)), _) => match self.outcome_of(&mut done) {
                Some(()) => Err(error),
                None => {
                    *read = Some(BlockRead::Discarding(error, done));
                    return None;
                }
            },
            (Err(error), Bulk::Tagged(network)) => {
                let (sender, done) = oneshot::channel();
                let content = Content::Discarded(request.len, Some(sender));
                self.receive(*network, from, request.tag, content);
                *read = Some(BlockRead::Discarding(error, done));
                return self.poll_block(from, request, read);
            }
            (Err(error), Bulk::Rdma(_)) => Err(error),
        };
        let was_read = matches!(bulk, Bulk::Rdma(_));
        self.add_credit(from, request.size, was_read);
        Some(block)
    }

    /// Returns what a transfer has ended with, or has this thread woken when it ends. A transfer is
    /// dropped only once the rank has failed.
    fn outcome_of<T>(&self, transfer: &mut oneshot::Receiver<T>) -> Option<T> {
        match Pin::new(transfer).poll(&mut task::Context::from_waker(&self.waker)) {
            Poll::Ready(outcome) => outcome.ok(),
            Poll::Pending => None,
        }
    }

    #[inline(always)]
    fn return_credit(&mut self) {
        if !self.pending_credit.is_empty() {
            self.pending_credit.retain(|&peer| !self.mux.return_credit(self.index, peer));
        }
    }

    #[inline(always)]
    fn add_credit(&mut self, from: usize, len: usize, was_read: bool) {
        let is_due = self.mux.add_credit(self.index, from, len, was_read);
        if is_due && !self.pending_credit.contains(&from) {
            self.pending_credit.push(from);
        }
    }
}
