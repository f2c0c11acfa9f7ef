//! Lanes between hosts: what verbs and MPI have in common.
//!
//! A network moves messages between ranks, in order for each pair of threads. The [`Exchange`]
//! copies each message into its target's zone and queue, and keeps each lane's credit.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use crossbeam_queue::SegQueue;
use futures_channel::oneshot;

use super::{Link, LocalRank, ZeroCopy};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::memory::{Block, Packet, PacketPool, Purpose, Registered, RemoteKey};
use crate::protocol::credit::Window;
use crate::protocol::packet::{Envelope, Flags};
use crate::sync::room_flag::RoomFlag;
use crate::sys::sync::lock;

pub(crate) trait Network: Send + Sync {
    fn max_packet_bytes(&self) -> usize;

    /// Returns false if there is no room now. The rank's threads are then woken when there is.
    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool;

    /// `None` if it moves only messages.
    fn rdma(&self) -> Option<&dyn Rdma>;

    /// Polls on the calling thread, unless another thread is polling.
    fn help(&self);

    /// A thread that was helping is about to sleep.
    fn stop_helping(&self);

    /// Stops the network's threads. Nothing is sent or received afterwards.
    fn stop(&self);
}

pub(crate) trait Rdma {
    /// Starts a transfer between the local thread `index` and the memory of the thread `peer`.
    fn start(&self, index: usize, peer: usize, transfer: Transfer);

    /// Reads the device's events, and probes a few links. One thread calls it now and then.
    fn check_links(&self);

    fn counters(&self) -> DeviceCounters;

    /// The device, port and GID, in words.
    fn port(&self) -> &str;
}

/// What a rank has asked of its device.
#[derive(Clone, Copy, Default)]
pub(crate) struct DeviceCounters {
    pub requests: u64,
    pub inline: u64,
    pub signalled: u64,
    pub registrations: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// Registered memory on another host.
pub(crate) struct RemoteMemory {
    pub address: u64,
    pub key: RemoteKey,
    /// Keeps the key valid.
    pub _lease: Option<Arc<dyn Send + Sync>>,
}

/// A range of a block, read from or written to remote memory.
pub(crate) struct Transfer {
    pub direction: Direction,
    pub local: Registered,
    pub block: Arc<Block>,
    pub range: Range<usize>,
    pub remote: RemoteMemory,
    done: oneshot::Sender<Arc<Block>>,
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
impl Transfer {
    pub fn finish(self) {
        drop((self.local, self.remote));
        // If nobody waits any more, the block is freed.
        let _ = self.done.send(self.block);
    }
}

/// The packet that tells a target where to read a block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Loan {
    pub address: u64,
    pub len: usize,
    /// The memory that it takes at the sender, which is what it costs.
    pub size: usize,
    pub key: RemoteKey,
    pub is_buffer: u64,
}

impl Loan {
    pub fn purpose(&self) -> Purpose {
        if self.is_buffer != 0 { Purpose::Buffers } else { Purpose::Bounce }
    }
}

/// The credit between a local thread and one remote thread. All accesses are Relaxed: the counts
/// guard no memory, and the bell's fences order them against sleep.
#[derive(Default)]
struct Account {
    /// The cost of packets sent whose credit has not come back.
    in_flight: AtomicU32,
    /// Not yet told: the credit for packets run here, and in the high half the blocks pulled.
    owed: AtomicU64,
}

pub(super) struct Delivery {
    pub from: usize,
    pub flags: Flags,
    packet: Packet,
    len: usize,
}

impl Delivery {
    pub fn bytes(&self) -> &[u8] {
        &self.packet[..self.len]
    }
}

/// Blocks that a target has yet to read, oldest first.
type Lent = VecDeque<(Registered, Block)>;

struct Mailbox {
    queue: SegQueue<Delivery>,
    zone: Arc<PacketPool>,
    /// By the remote thread's id.
    accounts: Box<[Account]>,
    lent: Mutex<HashMap<usize, Lent>>,
}

/// Where the networks hand over what they receive.
pub(crate) struct Exchange {
    pub local: Arc<LocalRank>,
    pub window: Window,
    /// By thread index.
    mailboxes: Vec<Mailbox>,
    /// Host names by rank, for errors.
    hosts: Vec<String>,
    /// Messages, for the drain at shutdown. Relaxed: read when no thread sends any more.
    sent: AtomicU64,
    received: AtomicU64,
    starved: RoomFlag,
}

impl Exchange {
    /// `zones` has the allocator of each of the rank's threads.
    pub fn new(
        local: Arc<LocalRank>,
        window: Window,
        zones: &[Arc<PacketPool>],
        hosts: Vec<String>,
    ) -> Arc<Self> {
        let mailbox = |zone: &Arc<PacketPool>| Mailbox {
            queue: SegQueue::new(),
            zone: zone.clone(),
            lent: Mutex::default(),
            accounts: (0..local.shape.threads()).map(|_| Account::default()).collect(),
        };
        let mailboxes = zones.iter().map(mailbox).collect();
        let (sent, received, starved) = Default::default();
        Arc::new(Self { local, window, mailboxes, hosts, sent, received, starved })
    }

    /// Takes one message off a network. Those of one lane must be passed one at a time, in order.
    #[cfg(feature = "mpi")]
    pub fn deliver(&self, message: &[u8]) {
        let shape = self.local.shape;
        let is_sound = |(envelope, payload): &(Envelope, &[u8])| {
            envelope.fits(shape, self.local.rank)
                && (!Flags(envelope.flags as u8).has(Flags::BLOCK)
                    || payload.len() == size_of::<Loan>())
        };
        let Some((envelope, payload)) = Envelope::split(message).filter(is_sound) else {
            return self.fail("received a damaged message");
        };
        let (from, flags) = (envelope.from as usize, Flags(envelope.flags as u8));
        let (_, index) = shape.locate(envelope.to as usize);
        let mailbox = &self.mailboxes[index];
        mailbox.accounts[from].in_flight.fetch_sub(envelope.credit, Ordering::Relaxed);
        if envelope.pulled > 0 {
            let mut lent = lock(&mailbox.lent);
            let (lent, pulled) = (lent.entry(from).or_default(), usize::from(envelope.pulled));
            if pulled > lent.len() {
                return self.fail("received a damaged message");
            }
            lent.drain(..pulled);
        }
        if !flags.has(Flags::CREDIT_ONLY) {
            let mut packet = match mailbox.zone.take(payload.len()) {
                Ok(packet) => packet,
                Err(error) => return self.fail(&format!("has no memory for a message: {error}")),
            };
            packet[..payload.len()].copy_from_slice(payload);
            mailbox.queue.push(Delivery { from, flags, packet, len: payload.len() });
        }
        self.received.fetch_add(1, Ordering::Relaxed);
        self.local.doorbell(index).ring();
    }

    pub(super) fn next_delivery(&self, index: usize) -> Option<Delivery> {
        self.mailboxes[index].queue.pop()
    }

    pub(super) fn recycle(&self, index: usize, delivery: Delivery) {
        self.mailboxes[index].zone.release(delivery.packet);
    }

    /// Shrinks the receive pools.
    pub fn trim_pools(&self) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.zone.trim());
    }

    /// Call it before a last look for room: then either the look or `note_room` sees the other.
    pub fn note_no_room(&self) {
        self.starved.raise();
    }

    /// Call it after making room.
    pub fn note_room(&self) {
        if self.starved.lower() {
            self.local.wake_all();
        }
    }

    /// Messages sent and received so far.
    pub fn traffic(&self) -> [u64; 2] {
        [&self.sent, &self.received].map(|count| count.load(Ordering::Relaxed))
    }

    pub fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.hosts[rank])
    }

    /// Fails the rank. `what` continues the sentence "rank 3 on node1 ...".
    #[cold]
    pub fn fail(&self, what: &str) {
        let error =
            Error::new(ErrorKind::Transport, format!("{} {what}", self.name(self.local.rank)));
        if self.local.fail(error.clone()) {
            report!(error, "{error}");
        }
    }
}

/// A rank's networks, and which of them leads to each other rank.
pub(crate) struct Networks {
    pub exchange: Arc<Exchange>,
    all: Vec<Box<dyn Network>>,
    /// By rank: an index into `all`.
    routes: Vec<Option<u8>>,
    memlock_unlimited: bool,
}

impl Networks {
    pub fn new(exchange: Arc<Exchange>, memlock_unlimited: bool) -> Self {
        Self {
            memlock_unlimited,
            routes: vec![None; exchange.local.shape.ranks],
            exchange,
            all: Vec::new(),
        }
    }

    pub fn add(&mut self, network: Box<dyn Network>, peers: &[usize]) {
        peers.iter().for_each(|&rank| self.routes[rank] = Some(self.all.len() as u8));
        self.all.push(network);
    }

    pub fn help(&self) {
        self.all.iter().for_each(|network| network.help());
    }

    pub fn stop_helping(&self) {
        self.all.iter().for_each(|network| network.stop_helping());
    }

    pub fn stop(&self) {
        self.all.iter().for_each(|network| network.stop());
    }

    /// Whether any amount of memory may be registered, here and on all other ranks.
    pub fn memlock_unlimited(&self) -> bool {
        self.memlock_unlimited
    }

    pub fn rdma(&self) -> Option<&dyn Rdma> {
        self.all.iter().find_map(|network| network.rdma())
    }

    pub fn has_rdma_to(&self, rank: usize) -> bool {
        self.routes[rank].is_some_and(|route| self.all[usize::from(route)].rdma().is_some())
    }

    /// Starts a transfer with a thread that RDMA reaches. The block comes back when it is complete.
    pub fn transfer(
        &self,
        index: usize,
        peer: usize,
        direction: Direction,
        (block, range): (Arc<Block>, Range<usize>),
        remote: RemoteMemory,
    ) -> Result<oneshot::Receiver<Arc<Block>>> {
        assert!(!range.is_empty() && range.end <= block.len());
        let (done, receiver) = oneshot::channel();
        let transfer =
            Transfer { direction, local: block.registration(&range)?, block, range, remote, done };
        self.towards(peer).rdma().expect("its key came over RDMA").start(index, peer, transfer);
        Ok(receiver)
    }

    /// Notes that the local thread `index` is done with a packet or a pulled block of `len` bytes.
    pub(super) fn owe(&self, index: usize, peer: usize, len: usize, pulled: bool) {
        let owed = u64::from(pulled) << 32 | u64::from(self.exchange.window.cost(len));
        self.account(index, peer).owed.fetch_add(owed, Ordering::Relaxed);
    }

    /// Returns credit if it is due, and reports pulled blocks at once. False if there was no room for that.
    pub(super) fn settle(&self, index: usize, peer: usize) -> bool {
        let owed = self.account(index, peer).owed.load(Ordering::Relaxed);
        let is_due = self.exchange.window.must_return(owed as u32) || owed >> 32 != 0;
        !is_due || self.send(index, peer, Flags::CREDIT_ONLY, &[])
    }

    fn towards(&self, id: usize) -> &dyn Network {
        let (rank, _) = self.exchange.local.shape.locate(id);
        &*self.all[usize::from(self.routes[rank].expect("start-up found a path to every rank"))]
    }

    fn account(&self, index: usize, peer: usize) -> &Account {
        &self.exchange.mailboxes[index].accounts[peer]
    }

    /// Sends a message from the local thread `index`, with all the credit that it owes `to`.
    fn send(&self, index: usize, to: usize, flags: Flags, payload: &[u8]) -> bool {
        let local = &self.exchange.local;
        let owed = &self.account(index, to).owed;
        let told = owed.swap(0, Ordering::Relaxed);
        let envelope = Envelope {
            from: local.shape.id(local.rank, index) as u32,
            to: to as u32,
            credit: told as u32,
            pulled: (told >> 32) as u16,
            flags: flags.0.into(),
        };
        let sent = self.towards(to).send(envelope, payload);
        if sent {
            self.exchange.sent.fetch_add(1, Ordering::Relaxed);
        } else {
            // The packet stays with its sender, who will try again and take this credit along.
            owed.fetch_add(told, Ordering::Relaxed);
        }
        sent
    }
}

pub(super) struct NetworkLink {
    networks: Arc<Networks>,
    index: usize,
    to: usize,
}

impl NetworkLink {
    pub fn new(networks: &Arc<Networks>, index: usize, to: usize) -> Self {
        Self { networks: networks.clone(), index, to }
    }

    /// Sends a packet that stands for `len` bytes, if there is credit and room.
    fn send(&self, flags: Flags, bytes: &[u8], len: usize) -> bool {
        let in_flight = &self.networks.account(self.index, self.to).in_flight;
        let cost = self.networks.exchange.window.cost(len);
        if !self.has_credit(len) {
            return false;
        }
        // Charged first, since the credit may be back before `send` returns.
        in_flight.fetch_add(cost, Ordering::Relaxed);
        let sent = self.networks.send(self.index, self.to, flags, bytes);
        if !sent {
            in_flight.fetch_sub(cost, Ordering::Relaxed);
        }
        sent
    }

    fn has_credit(&self, len: usize) -> bool {
        let window = self.networks.exchange.window;
        window.admits(
            self.networks.account(self.index, self.to).in_flight.load(Ordering::Relaxed),
            window.cost(len),
        )
    }
}

impl Link for NetworkLink {
    fn max_packet_bytes(&self) -> usize {
        self.networks
            .towards(self.to)
            .max_packet_bytes()
            .min(self.networks.exchange.window.max_packet_bytes())
    }

    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool {
        self.send(flags, bytes, bytes.len())
    }

    fn zero_copy(&self) -> ZeroCopy {
        match self.networks.towards(self.to).rdma() {
            None => ZeroCopy::None,
            Some(_) if self.networks.memlock_unlimited => ZeroCopy::All,
            Some(_) => ZeroCopy::Buffers,
        }
    }

    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block> {
        let exchange = &self.networks.exchange;
        if !self.has_credit(block.size()) {
            return Err(block);
        }
        let registered = match block.registration(&(0..block.len())) {
            Ok(registered) => registered,
            Err(error) => {
                exchange.fail(&error.to_string());
                return Err(block);
            }
        };
        let loan = Loan {
            address: block.start().addr().get() as u64,
            len: block.len(),
            size: block.size(),
            key: registered.remote_key,
            is_buffer: (block.purpose() == Purpose::Buffers).into(),
        };
        // Lent first, since it may have been read before `send` returns.
        let lent = &exchange.mailboxes[self.index].lent;
        lock(lent).entry(self.to).or_default().push_back((registered, block));
        if self.send(flags.with(Flags::BLOCK, true), bytemuck::bytes_of(&loan), loan.size) {
            return Ok(());
        }
        Err(lock(lent).entry(self.to).or_default().pop_back().expect("nobody was told of it").1)
    }
}
