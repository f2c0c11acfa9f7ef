//! Lanes between hosts: what verbs and MPI have in common.
//!
//! A network moves messages between ranks, in order for each pair of threads. The [`Exchange`]
//! copies each message into its target's zone and queue, and keeps each lane's credit.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use crossbeam_queue::SegQueue;

use super::{Link, Sink, Station};
use crate::error::{Error, ErrorKind};
use crate::log::report;
use crate::memory::{Block, ZoneAllocator};
use crate::protocol::credit::Window;
use crate::protocol::packet::{Envelope, Flags};

pub(crate) trait Network: Send + Sync {
    fn largest_packet(&self) -> usize;

    /// Returns false if there is no room now. The rank's threads are then woken when there is.
    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool;

    /// Polls on the calling thread, unless another thread is polling.
    fn help(&self);

    /// A thread that was helping is about to sleep.
    fn stop_helping(&self);

    /// Stops the network's threads. Nothing is sent or received afterwards.
    fn stop(&self);
}

/// The credit between a local thread and one remote thread. All accesses are Relaxed: the counts
/// guard no memory, and the bell's fences order them against sleep.
#[derive(Default)]
struct Account {
    /// The cost of packets sent whose credit has not come back.
    in_flight: AtomicU32,
    /// Credit for packets run here, not yet returned.
    owed: AtomicU32,
}

struct Delivery {
    from: usize,
    flags: Flags,
    block: Block,
    len: usize,
}

struct Mailbox {
    queue: SegQueue<Delivery>,
    zone: Arc<ZoneAllocator>,
    /// By the remote thread's id.
    accounts: Box<[Account]>,
}

/// Where the networks hand over what they receive.
pub(crate) struct Exchange {
    pub station: Arc<Station>,
    pub window: Window,
    /// By thread index.
    mailboxes: Vec<Mailbox>,
    /// Host names by rank, for errors.
    hosts: Vec<String>,
    /// Messages, for the drain at shutdown. Relaxed: read when no thread sends any more.
    sent: AtomicU64,
    received: AtomicU64,
    /// A sender found no room. SeqCst: see `note_no_room`.
    starved: AtomicBool,
}

impl Exchange {
    /// `zones` has the allocator of each of the rank's threads.
    pub fn new(
        station: Arc<Station>,
        window: Window,
        zones: &[Arc<ZoneAllocator>],
        hosts: Vec<String>,
    ) -> Arc<Self> {
        let mailbox = |zone: &Arc<ZoneAllocator>| Mailbox {
            queue: SegQueue::new(),
            zone: zone.clone(),
            accounts: (0..station.shape.threads()).map(|_| Account::default()).collect(),
        };
        let mailboxes = zones.iter().map(mailbox).collect();
        let (sent, received, starved) = Default::default();
        Arc::new(Self { station, window, mailboxes, hosts, sent, received, starved })
    }

    /// Takes one message off a network. Those of one lane must be passed one at a time, in order.
    #[cfg(feature = "mpi")]
    pub fn deliver(&self, message: &[u8]) {
        let shape = self.station.shape;
        let is_ours = |(envelope, _): &(Envelope, _)| {
            (envelope.from as usize) < shape.threads()
                && shape.locate(envelope.to as usize).0 == self.station.rank
        };
        let Some((envelope, payload)) = Envelope::split(message).filter(is_ours) else {
            return self.fail("received a damaged message");
        };
        let (from, flags) = (envelope.from as usize, Flags(envelope.flags as u8));
        let (_, index) = shape.locate(envelope.to as usize);
        let mailbox = &self.mailboxes[index];
        mailbox.accounts[from].in_flight.fetch_sub(envelope.credit, Ordering::Relaxed);
        if !flags.has(Flags::CREDIT_ONLY) {
            let mut block = match mailbox.zone.take(payload.len()) {
                Ok(block) => block,
                Err(error) => return self.fail(&format!("has no memory for a message: {error}")),
            };
            block[..payload.len()].copy_from_slice(payload);
            mailbox.queue.push(Delivery { from, flags, block, len: payload.len() });
        }
        self.received.fetch_add(1, Ordering::Relaxed);
        self.station.bell(index).ring();
    }

    /// Call it before a last look for room: then either the look or `note_room` sees the other.
    pub fn note_no_room(&self) {
        self.starved.store(true, Ordering::SeqCst);
        std::sync::atomic::fence(Ordering::SeqCst);
    }

    /// Call it after making room.
    pub fn note_room(&self) {
        std::sync::atomic::fence(Ordering::SeqCst);
        if self.starved.load(Ordering::SeqCst) && self.starved.swap(false, Ordering::SeqCst) {
            self.station.wake_all();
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
            Error::new(ErrorKind::Transport, format!("{} {what}", self.name(self.station.rank)));
        if self.station.fail(error.clone()) {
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
}

impl Networks {
    pub fn new(exchange: Arc<Exchange>) -> Self {
        Self { routes: vec![None; exchange.station.shape.ranks], exchange, all: Vec::new() }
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

    fn towards(&self, id: usize) -> &dyn Network {
        let (rank, _) = self.exchange.station.shape.locate(id);
        &*self.all[usize::from(self.routes[rank].expect("start-up found a path to every rank"))]
    }

    fn account(&self, index: usize, peer: usize) -> &Account {
        &self.exchange.mailboxes[index].accounts[peer]
    }

    /// Sends a message from the local thread `index`, with all the credit that it owes `to`.
    fn send(&self, index: usize, to: usize, flags: Flags, payload: &[u8]) -> bool {
        let station = &self.exchange.station;
        let owed = &self.account(index, to).owed;
        let envelope = Envelope {
            from: station.shape.id(station.rank, index) as u32,
            to: to as u32,
            credit: owed.swap(0, Ordering::Relaxed),
            flags: flags.0.into(),
        };
        let sent = self.towards(to).send(envelope, payload);
        if sent {
            self.exchange.sent.fetch_add(1, Ordering::Relaxed);
        } else {
            // The packet stays with its sender, who will try again and take this credit along.
            owed.fetch_add(envelope.credit, Ordering::Relaxed);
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
}

impl Link for NetworkLink {
    fn largest_packet(&self) -> usize {
        self.networks
            .towards(self.to)
            .largest_packet()
            .min(self.networks.exchange.window.largest_packet())
    }

    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool {
        let window = self.networks.exchange.window;
        let in_flight = &self.networks.account(self.index, self.to).in_flight;
        let cost = window.cost(bytes.len());
        if !window.admits(in_flight.load(Ordering::Relaxed), cost) {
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
}

/// The packets that the networks have queued for one thread.
pub(super) struct Arrivals {
    networks: Arc<Networks>,
    index: usize,
    declined: VecDeque<Delivery>,
    /// Once declined, now ahead of the queue.
    retries: VecDeque<Delivery>,
    /// Threads whose credit is due but found no room to leave.
    creditors: Vec<usize>,
}

impl Arrivals {
    const PACKETS_PER_POLL: usize = 16;

    pub fn new(networks: &Arc<Networks>, index: usize) -> Self {
        let (declined, retries, creditors) = Default::default();
        Self { networks: networks.clone(), index, declined, retries, creditors }
    }

    pub fn networks(&self) -> &Networks {
        &self.networks
    }

    /// A sink that declines a packet must decline all later ones of its lane until this is called.
    pub fn retry_declined(&mut self) {
        self.declined.append(&mut self.retries);
        std::mem::swap(&mut self.declined, &mut self.retries);
    }

    #[inline(never)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let (networks, index) = (&*self.networks, self.index);
        let (mailbox, window) = (&networks.exchange.mailboxes[index], networks.exchange.window);
        let settle = |peer: usize| {
            !window.must_return(mailbox.accounts[peer].owed.load(Ordering::Relaxed))
                || networks.send(index, peer, Flags::CREDIT_ONLY, &[])
        };
        self.creditors.retain(|&peer| !settle(peer));

        let mut changed = false;
        for _ in 0..Self::PACKETS_PER_POLL {
            let Some(delivery) = self.retries.pop_front().or_else(|| mailbox.queue.pop()) else {
                break;
            };
            changed = true;
            let Delivery { from, flags, len, .. } = delivery;
            if !sink.take(from, flags, &delivery.block[..len]) {
                self.declined.push_back(delivery);
                continue;
            }
            mailbox.zone.release(delivery.block);
            mailbox.accounts[from].owed.fetch_add(window.cost(len), Ordering::Relaxed);
            if !settle(from) && !self.creditors.contains(&from) {
                self.creditors.push(from);
            }
        }
        changed
    }
}
