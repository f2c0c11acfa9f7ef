//! The demultiplexer: it sorts the messages of all networks into a queue for each thread.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use crossbeam_queue::SegQueue;
use crossbeam_utils::CachePadded;

use super::access::DirectMessage;
use super::credit_table::{CreditState, CreditTable};
use super::rendezvous::{PendingRendezvous, RendezvousRequest};
use crate::error::{Error, ErrorKind};
use crate::log::report;
use crate::memory::{PacketBuffer, PacketBufferPool};
use crate::platform::random::HashMap;
use crate::protocol::credit::Window;
use crate::protocol::packet::{Envelope, Flags};
use crate::sync::room_flag::RoomFlag;
use crate::sys::sync::lock;
use crate::transport::local::LocalRank;

/// The name under which a poller lends its receive buffers to threads, and gets them back.
#[derive(Clone, Copy)]
pub(crate) struct Lender(u32);

/// A packet in its target's queue.
pub(super) struct ReceivedPacket {
    /// The lane that it came on.
    pub from: usize,
    pub flags: Flags,
    buffer: PacketBuffer,
    len: usize,
    /// `None` for a copy, in a buffer of the target's pool.
    lender: Option<Lender>,
}

impl ReceivedPacket {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

/// Who polls a network, and so how a driver goes about it.
pub(crate) struct Polling {
    /// How often an idle thread wants the driver to look for one message. With 0, the thread wants all
    /// that have arrived.
    pub tries: u32,
    /// The index of a thread that takes its next packet from here, and not from its queue.
    taker: usize,
    pub(super) packet: Option<ReceivedPacket>,
}

impl Polling {
    /// Asks for all messages, in their targets' queues.
    pub fn all() -> Self {
        Self { tries: 0, taker: usize::MAX, packet: None }
    }

    /// Asks for the next message, for the idle thread `index`.
    #[inline]
    pub(super) fn idle(index: usize, tries: u32) -> Self {
        Self { tries, taker: index, packet: None }
    }
}

/// What the next thread that polls must do for direct accesses.
pub(super) enum AccessWork {
    /// A request for a region of the local thread `index`.
    Request { index: usize, packet: ReceivedPacket },
    /// An answer that a transfer has made due, or a message that found no room.
    Send(DirectMessage),
}

/// The state of all network lanes into and out of one local thread.
struct ThreadLanes {
    received: SegQueue<ReceivedPacket>,
    /// The receive pool of the thread's zone.
    pool: Arc<PacketBufferPool>,
    credits: CreditTable,
    /// The blocks that each remote thread has yet to read, by its id, oldest first.
    pending: Mutex<HashMap<usize, VecDeque<PendingRendezvous>>>,
    /// Counts of messages, for the drain at shutdown and for `Stats`. Relaxed: they guard nothing.
    messages_sent: CachePadded<AtomicU64>,
    messages_received: CachePadded<AtomicU64>,
    messages_copied: AtomicU64,
}

/// Where drivers hand over the messages that they receive, and report their failures.
pub(crate) struct Demux {
    pub local: Arc<LocalRank>,
    pub(super) window: Window,
    /// The number of threads in the job.
    thread_count: usize,
    /// The lanes of each local thread, by index.
    threads: Vec<ThreadLanes>,
    access_work: SegQueue<AccessWork>,
    /// The messages of routed hops.
    routed: SegQueue<ReceivedPacket>,
    route: RwLock<Option<Box<dyn Fn() + Send + Sync>>>,
    /// The buffers that have come back to each lender.
    returned: Box<[SegQueue<PacketBuffer>]>,
    /// The number of lenders. Relaxed: only uniqueness matters.
    lenders: AtomicUsize,
    /// The name of each host of `local.hosts`, for errors.
    host_names: Vec<String>,
    room_wanted: RoomFlag,
}

impl Demux {
    /// `pools` has the receive pool of each of the rank's threads, by index.
    pub fn new(
        local: Arc<LocalRank>,
        window: Window,
        pools: &[Arc<PacketBufferPool>],
        max_lenders: usize,
        host_names: Vec<String>,
    ) -> Arc<Self> {
        let lanes = |pool: &Arc<PacketBufferPool>| ThreadLanes {
            received: SegQueue::new(),
            pool: pool.clone(),
            pending: Mutex::default(),
            credits: CreditTable::new(2 * local.shape.threads()),
            messages_sent: Default::default(),
            messages_received: Default::default(),
            messages_copied: Default::default(),
        };
        let threads = pools.iter().map(lanes).collect();
        let returned = (0..max_lenders).map(|_| SegQueue::new()).collect();
        let (access_work, routed, route, lenders, room_wanted) = Default::default();
        Arc::new(Self {
            thread_count: local.shape.threads(),
            local,
            window,
            threads,
            access_work,
            routed,
            route,
            returned,
            lenders,
            host_names,
            room_wanted,
        })
    }

    /// Makes the lender of one poller of one network.
    pub fn add_lender(&self) -> Lender {
        let number = self.lenders.fetch_add(1, Ordering::Relaxed);
        assert!(number < self.returned.len());
        Lender(number as u32)
    }

    /// Takes a buffer that a thread has given back.
    #[inline]
    pub fn take_returned(&self, lender: Lender) -> Option<PacketBuffer> {
        self.returned[lender.0 as usize].pop()
    }

    /// Takes one message off a network, in the first `len` bytes of a buffer that goes to its target.
    /// Those of one lane must be passed one at a time, in order.
    #[inline]
    pub fn deliver(&self, buffer: PacketBuffer, len: usize, lender: Lender) {
        self.deliver_for(&mut Polling::all(), buffer, len, lender);
    }

    /// As `deliver`, with a short cut for a message to the very thread that polls.
    #[inline(always)]
    pub fn deliver_for(
        &self,
        polling: &mut Polling,
        buffer: PacketBuffer,
        len: usize,
        lender: Lender,
    ) {
        match self.open(&buffer[..len]) {
            Some((index, Envelope { from, flags, .. }))
                if index == polling.taker
                    && !flags.has(Flags::ACCESS)
                    && self.threads[index].received.is_empty() =>
            {
                let (from, len, lender) = (from as usize, len - Envelope::BYTES, Some(lender));
                polling.packet = Some(ReceivedPacket { from, flags, buffer, len, lender });
                polling.taker = usize::MAX;
            }
            Some((index, envelope)) => self.push(index, envelope, buffer, len, Some(lender)),
            None => self.returned[lender.0 as usize].push(buffer),
        }
    }

    /// As `deliver`, by a copy into the target's zone, for a driver that has no buffer to spare.
    pub fn deliver_copy(&self, message: &[u8]) {
        let Some((index, envelope)) = self.open(message) else { return };
        let (lanes, len) = (&self.threads[index], message.len() - Envelope::BYTES);
        match lanes.pool.take(len) {
            Ok(mut buffer) => {
                buffer[..len].copy_from_slice(&message[..len]);
                lanes.messages_copied.fetch_add(1, Ordering::Relaxed);
                self.push(index, envelope, buffer, message.len(), None);
            }
            Err(error) => self.fail(&format!("has no memory for a message: {error}")),
        }
    }

    /// Checks a message, counts it, and takes its credit. Returns its target's index and its envelope,
    /// whose `from` is then its lane, unless there is no more to it.
    #[inline(always)]
    fn open(&self, message: &[u8]) -> Option<(usize, Envelope)> {
        let is_valid = |(envelope, payload): &(Envelope, &[u8])| {
            envelope.fits(self.local.shape, self.local.rank)
                && (!envelope.flags.has(Flags::BLOCK)
                    || payload.len() == size_of::<RendezvousRequest>())
                && (envelope.blocks_read & Envelope::ON_BLOCK_LANE == 0
                    || envelope.flags == Flags::CREDIT_ONLY
                    || envelope.flags.with(Flags::MORE, true)
                        == Flags::BLOCK.with(Flags::MORE, true))
        };
        let Some((mut envelope, _)) = Envelope::split(message).filter(is_valid) else {
            self.fail_damaged();
            return None;
        };
        let (_, index) = self.local.shape.locate(envelope.to as usize);
        self.threads[index].messages_received.fetch_add(1, Ordering::Relaxed);
        if envelope.blocks_read & Envelope::ON_BLOCK_LANE != 0 {
            envelope.blocks_read &= !Envelope::ON_BLOCK_LANE;
            envelope.from = self.block_lane(envelope.from as usize) as u32;
        }
        if envelope.credit > 0 {
            self.take_credit(index, envelope);
        }
        (!envelope.flags.has(Flags::CREDIT_ONLY)).then_some((index, envelope))
    }

    #[inline(never)]
    fn take_credit(&self, index: usize, envelope: Envelope) {
        let (lanes, from) = (&self.threads[index], envelope.from as usize);
        lanes.credits.of(from).returned.fetch_add(envelope.credit, Ordering::Relaxed);
        if envelope.blocks_read > 0 {
            let mut pending = lock(&lanes.pending);
            let (pending, read) =
                (pending.entry(from).or_default(), usize::from(envelope.blocks_read));
            if read > pending.len() {
                return self.fail_damaged();
            }
            pending.drain(..read);
        }
        self.local.doorbell(index).ring();
    }

    /// Queues a message of `len` bytes for the thread `index`, or for any if it is a direct access.
    fn push(
        &self,
        index: usize,
        Envelope { from, flags, .. }: Envelope,
        buffer: PacketBuffer,
        len: usize,
        lender: Option<Lender>,
    ) {
        let (from, len) = (from as usize, len - Envelope::BYTES);
        let packet = ReceivedPacket { from, flags, buffer, len, lender };
        if flags == Flags::ROUTED {
            return self.routed.push(packet);
        }
        if flags.has(Flags::ACCESS) {
            return self.access_work.push(AccessWork::Request { index, packet });
        }
        self.threads[index].received.push(packet);
        self.local.doorbell(index).ring();
    }

    /// The number of the block lane with the thread `id`.
    #[inline]
    pub fn block_lane(&self, id: usize) -> usize {
        self.thread_count + id
    }

    #[inline]
    pub(super) fn is_block_lane(&self, lane: usize) -> bool {
        lane >= self.thread_count
    }

    /// The id of the remote thread of a lane.
    #[inline]
    pub(super) fn peer_of(&self, lane: usize) -> usize {
        lane.checked_sub(self.thread_count).unwrap_or(lane)
    }

    #[inline]
    pub fn has_routed(&self) -> bool {
        !self.routed.is_empty()
    }

    /// Passes `take` the oldest message of a routed hop, with the rank that sent it. Returns false if
    /// there is none.
    pub fn take_routed(&self, take: impl FnOnce(usize, &[u8])) -> bool {
        let Some(packet) = self.routed.pop() else { return false };
        take(self.local.shape.locate(packet.from).0, packet.bytes());
        self.release(self.local.shape.watcher_index(), packet);
        true
    }

    /// Sets what a poller does with the messages of routed hops.
    pub fn route_with(&self, route: impl Fn() + Send + Sync + 'static) {
        *self.route.write().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(route));
    }

    /// Ends the routing by pollers, which may send, and waits for those that are at it.
    pub fn stop_routing(&self) {
        *self.route.write().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Passes on some of the routed messages that have come, which saves waking the router thread, and
    /// hands over the rest. A poller calls it after each poll.
    pub fn finish_poll(&self) {
        if self.has_routed()
            && let Some(route) = &*self.route.read().unwrap_or_else(PoisonError::into_inner)
        {
            route();
        }
        self.hand_over();
    }

    /// Leaves the routed messages that have come to the router thread. Whoever has polled, and has not
    /// taken them all, must call it.
    #[inline]
    pub fn hand_over_routed(&self) {
        if self.has_routed() {
            self.local.ring_router();
        }
    }

    /// As `hand_over_routed`, and leaves the direct accesses to the service thread.
    pub fn hand_over(&self) {
        self.hand_over_routed();
        if self.has_access_work() {
            self.local.doorbell(self.local.shape.workers).ring();
        }
    }

    #[inline]
    pub(super) fn has_access_work(&self) -> bool {
        !self.access_work.is_empty()
    }

    /// Takes, one by one, as much work as is queued now.
    pub(super) fn drain_access_work(&self) -> impl Iterator<Item = AccessWork> {
        (0..self.access_work.len()).map_while(|_| self.access_work.pop())
    }

    pub(super) fn push_direct(&self, message: DirectMessage) {
        self.access_work.push(AccessWork::Send(message));
    }

    /// Takes the oldest packet that has come for the thread `index`.
    #[inline]
    pub(super) fn pop(&self, index: usize) -> Option<ReceivedPacket> {
        // Looking is cheaper than a failed pop, which has a fence.
        self.has_packets(index).then(|| self.threads[index].received.pop())?
    }

    #[inline]
    pub(super) fn has_packets(&self, index: usize) -> bool {
        !self.threads[index].received.is_empty()
    }

    /// Gives back the buffer of a packet for the thread `index`.
    #[inline]
    pub(super) fn release(&self, index: usize, packet: ReceivedPacket) {
        match packet.lender {
            Some(Lender(number)) => self.returned[number as usize].push(packet.buffer),
            None => self.threads[index].pool.release(packet.buffer),
        }
    }

    /// Counts a message from the thread `index`.
    #[inline]
    pub(super) fn count_sent(&self, index: usize) {
        self.threads[index].messages_sent.fetch_add(1, Ordering::Relaxed);
    }

    /// The numbers of messages that the thread `index` has sent, has received, and of those has
    /// received by a copy.
    pub fn messages(&self, index: usize) -> [u64; 3] {
        let ThreadLanes { messages_sent, messages_received, messages_copied, .. } =
            &self.threads[index];
        [&**messages_sent, messages_received, messages_copied]
            .map(|count| count.load(Ordering::Relaxed))
    }

    /// The credit between the local thread `index` and the thread `peer`.
    #[inline]
    pub(super) fn credit(&self, index: usize, peer: usize) -> &CreditState {
        self.threads[index].credits.of(peer)
    }

    /// Keeps a block of the thread `index` until the thread `to` says that it has read it.
    pub(super) fn push_pending(&self, index: usize, to: usize, rendezvous: PendingRendezvous) {
        lock(&self.threads[index].pending).entry(to).or_default().push_back(rendezvous);
    }

    /// Undoes the last `push_pending`, whose request could not be sent.
    pub(super) fn cancel_pending(&self, index: usize, to: usize) -> PendingRendezvous {
        let last = lock(&self.threads[index].pending).entry(to).or_default().pop_back();
        last.expect("nobody was told of it")
    }

    /// Shrinks the receive pools.
    pub fn trim_pools(&self) {
        self.threads.iter().for_each(|lanes| lanes.pool.trim());
    }

    /// Asks for the rank's threads to be woken when a driver has room again. Call it before a last
    /// look for room: then either the look or `notify_room` sees the other.
    pub fn request_room(&self) {
        self.room_wanted.raise();
    }

    /// Wakes the rank's threads if one has asked for room. Call it after making room.
    pub fn notify_room(&self) {
        if self.room_wanted.lower() {
            self.local.wake_all();
        }
    }

    /// Names a rank for a message: "rank 3 on node1".
    pub fn rank_name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.host_names[self.local.hosts.of_rank(rank)])
    }

    #[cold]
    pub fn fail_damaged(&self) {
        self.fail("received a damaged message");
    }

    /// Fails the rank. `what` continues the sentence "rank 3 on node1 ...".
    #[cold]
    pub fn fail(&self, what: &str) {
        let message = format!("{} {what}", self.rank_name(self.local.rank));
        let error = Error::new(ErrorKind::Transport, message);
        if self.local.fail(error.clone()) {
            report!(error, "{error}");
        }
    }
}
