//! The demultiplexer: it sorts the messages of all networks into a queue for each thread.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crossbeam_queue::SegQueue;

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

/// The credit between a local thread and one remote thread. All accesses are Relaxed: the counts
/// guard no memory, and the doorbell's fences order them against sleep.
#[derive(Default)]
pub(super) struct CreditState {
    /// The cost of packets sent whose credit has not come back.
    pub in_flight: AtomicU32,
    /// Credit not yet returned to the peer. Low 32 bits: bytes consumed. High 32 bits: blocks read.
    pub owed: AtomicU64,
}

/// A packet in its target's queue.
pub(super) struct ReceivedPacket {
    pub from: usize,
    pub flags: Flags,
    buffer: PacketBuffer,
    len: usize,
}

impl ReceivedPacket {
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

/// The state of all network lanes into and out of one local thread.
struct ThreadLanes {
    received: SegQueue<ReceivedPacket>,
    /// The receive pool of the thread's zone.
    pool: Arc<PacketBufferPool>,
    /// The credit with each remote thread, by its id.
    credits: Box<[CreditState]>,
    /// The blocks that each remote thread has yet to read, by its id, oldest first.
    pending: Mutex<HashMap<usize, VecDeque<PendingRendezvous>>>,
}

/// Where drivers hand over the messages that they receive, and report their failures.
pub(crate) struct Demux {
    pub local: Arc<LocalRank>,
    pub(super) window: Window,
    /// The lanes of each local thread, by index.
    threads: Vec<ThreadLanes>,
    /// The host name of each rank, for errors.
    host_names: Vec<String>,
    /// Counts of messages, for the drain at shutdown. Relaxed: read when no thread sends any more.
    pub(super) sent: AtomicU64,
    pub(super) received: AtomicU64,
    room_wanted: RoomFlag,
}

impl Demux {
    /// `pools` has the receive pool of each of the rank's threads, by index.
    pub fn new(
        local: Arc<LocalRank>,
        window: Window,
        pools: &[Arc<PacketBufferPool>],
        host_names: Vec<String>,
    ) -> Arc<Self> {
        let lanes = |pool: &Arc<PacketBufferPool>| ThreadLanes {
            received: SegQueue::new(),
            pool: pool.clone(),
            pending: Mutex::default(),
            credits: (0..local.shape.threads()).map(|_| CreditState::default()).collect(),
        };
        let threads = pools.iter().map(lanes).collect();
        let (sent, received, room_wanted) = Default::default();
        Arc::new(Self { local, window, threads, host_names, sent, received, room_wanted })
    }

    /// Takes one message off a network. Those of one lane must be passed one at a time, in order.
    pub fn deliver(&self, message: &[u8]) {
        let shape = self.local.shape;
        let is_valid = |(envelope, payload): &(Envelope, &[u8])| {
            envelope.fits(shape, self.local.rank)
                && (!Flags(envelope.flags as u8).has(Flags::BLOCK)
                    || payload.len() == size_of::<RendezvousRequest>())
        };
        let Some((envelope, payload)) = Envelope::split(message).filter(is_valid) else {
            return self.fail("received a damaged message");
        };
        let (from, flags) = (envelope.from as usize, Flags(envelope.flags as u8));
        let (_, index) = shape.locate(envelope.to as usize);
        let lanes = &self.threads[index];
        lanes.credits[from].in_flight.fetch_sub(envelope.credit, Ordering::Relaxed);
        if envelope.blocks_read > 0 {
            let mut pending = lock(&lanes.pending);
            let (pending, read) =
                (pending.entry(from).or_default(), usize::from(envelope.blocks_read));
            if read > pending.len() {
                return self.fail("received a damaged message");
            }
            pending.drain(..read);
        }
        if !flags.has(Flags::CREDIT_ONLY) {
            let mut buffer = match lanes.pool.take(payload.len()) {
                Ok(buffer) => buffer,
                Err(error) => return self.fail(&format!("has no memory for a message: {error}")),
            };
            buffer[..payload.len()].copy_from_slice(payload);
            lanes.received.push(ReceivedPacket { from, flags, buffer, len: payload.len() });
        }
        self.received.fetch_add(1, Ordering::Relaxed);
        self.local.doorbell(index).ring();
    }

    /// Takes the oldest packet that has come for the thread `index`.
    pub(super) fn pop(&self, index: usize) -> Option<ReceivedPacket> {
        self.threads[index].received.pop()
    }

    /// Returns a packet's buffer to the pool of the thread `index`.
    pub(super) fn release(&self, index: usize, packet: ReceivedPacket) {
        self.threads[index].pool.release(packet.buffer);
    }

    /// The credit between the local thread `index` and the thread `peer`.
    pub(super) fn credit(&self, index: usize, peer: usize) -> &CreditState {
        &self.threads[index].credits[peer]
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
        format!("rank {rank} on {}", self.host_names[rank])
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
