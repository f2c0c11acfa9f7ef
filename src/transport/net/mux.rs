//! The multiplexer: it passes each outgoing message to the driver that reaches its target.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_channel::oneshot;

use super::access::DirectMessage;
use super::demux::{Demux, Polling};
use super::driver::{Direction, Driver, Rdma, RdmaTransfer, RemoteMemory};
use super::polling_turn::PollingTurn;
use super::tagged::Tags;
use crate::error::Result;
use crate::log::report;
use crate::memory::Block;
use crate::platform::bootstrap::Bootstrap;
use crate::platform::{clock, parking};
use crate::protocol::packet::{Envelope, Flags};

const DRAIN_LIMIT: Duration = Duration::from_secs(10);

/// A rank's drivers, and which of them leads to each other rank.
pub(crate) struct Mux {
    pub demux: Arc<Demux>,
    drivers: Vec<Arc<dyn Driver>>,
    /// For each rank, an index into `drivers`, or `None` if shared memory reaches it.
    routes: Vec<Option<u8>>,
    pub(super) tags: Tags,
    pub(super) turn: PollingTurn,
    memlock_unlimited: bool,
    max_message_bytes: usize,
}

impl Mux {
    /// Each of `connected` is a driver, and the ranks that it leads to.
    pub fn new(
        demux: Arc<Demux>,
        connected: Vec<(Box<dyn Driver>, Vec<usize>)>,
        memlock_unlimited: bool,
        max_message_bytes: usize,
    ) -> Self {
        let (mut drivers, mut routes) = (Vec::new(), vec![None; demux.local.shape.ranks]);
        for (driver, peers) in connected {
            peers.iter().for_each(|&rank| routes[rank] = Some(drivers.len() as u8));
            drivers.push(driver.into());
        }
        let tags = Tags::default();
        Self {
            demux,
            drivers,
            routes,
            tags,
            turn: PollingTurn::new(),
            memlock_unlimited,
            max_message_bytes,
        }
    }

    /// Polls every network. Returns true if a transfer needs more polling.
    #[inline]
    pub(super) fn progress(&self, polling: &mut Polling) -> bool {
        self.drivers.iter().fold(false, |needs_more, driver| driver.progress(polling) | needs_more)
    }

    pub fn prepare_to_sleep(&self) {
        self.drivers.iter().for_each(|driver| driver.prepare_to_sleep());
    }

    pub fn stop(&self) {
        self.drivers.iter().for_each(|driver| driver.stop());
    }

    /// Whether any amount of memory may be registered, here and on all other ranks.
    pub fn memlock_unlimited(&self) -> bool {
        self.memlock_unlimited
    }

    /// The most bytes that a message may have on every network of the job.
    pub fn max_message_bytes(&self) -> usize {
        self.max_message_bytes
    }

    /// The RDMA operations of the first driver that has any.
    pub fn rdma(&self) -> Option<&dyn Rdma> {
        self.drivers.iter().find_map(|driver| driver.rdma())
    }

    /// The driver that leads to `rank`, or `None` if shared memory does.
    pub fn driver_to_rank(&self, rank: usize) -> Option<&Arc<dyn Driver>> {
        self.routes[rank].map(|route| &self.drivers[usize::from(route)])
    }

    /// The rank at the other end of a lane.
    pub(super) fn rank_of(&self, lane: usize) -> usize {
        self.demux.local.shape.locate(self.demux.peer_of(lane)).0
    }

    /// The driver of a lane.
    pub(super) fn driver_to(&self, lane: usize) -> &Arc<dyn Driver> {
        self.driver_to_rank(self.rank_of(lane)).expect("start-up found a path to every rank")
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
        let local = block.registration(&range)?;
        let transfer = RdmaTransfer { direction, local, block, range, remote, done };
        let peer = self.demux.peer_of(peer);
        self.driver_to(peer).rdma().expect("its key came over RDMA").start(index, peer, transfer);
        Ok(receiver)
    }

    /// Adds to the credit that the local thread `index` owes `peer`, once it has consumed a packet or
    /// a block of `len` bytes. `was_read` says that this took an RDMA read. Returns true if the credit
    /// is now due.
    #[inline]
    pub(super) fn add_credit(&self, index: usize, peer: usize, len: usize, was_read: bool) -> bool {
        let more = u64::from(was_read) << 32 | u64::from(self.demux.window.cost(len));
        self.is_due(self.demux.credit(index, peer).owed.fetch_add(more, Ordering::Relaxed) + more)
    }

    #[inline]
    fn is_due(&self, owed: u64) -> bool {
        self.demux.window.must_return(owed as u32) || owed >> 32 != 0
    }

    /// Sends `peer` its credit if enough is owed, or if a block has been read. Returns false if the
    /// credit is due but the network has no room.
    pub(super) fn return_credit(&self, index: usize, peer: usize) -> bool {
        let send = |envelope| self.driver_to(peer).send(envelope, &[]);
        !self.is_due(self.demux.credit(index, peer).owed.load(Ordering::Relaxed))
            || self.send(index, peer, Flags::CREDIT_ONLY, send)
    }

    /// Passes `send` the envelope of a message from the local thread `index`, with the credit that it
    /// owes `to`. Returns false if the network has no room.
    #[inline(always)]
    pub(super) fn send(
        &self,
        index: usize,
        to: usize,
        flags: Flags,
        send: impl FnOnce(Envelope) -> bool,
    ) -> bool {
        let local = &self.demux.local;
        let owed = &self.demux.credit(index, to).owed;
        let pending = owed.load(Ordering::Relaxed);
        let is_worth_it = self.demux.window.may_return(pending as u32) || self.is_due(pending);
        let returned = if is_worth_it { owed.swap(0, Ordering::Relaxed) } else { 0 };
        let lane_bit = if self.demux.is_block_lane(to) { Envelope::ON_BLOCK_LANE } else { 0 };
        let sent = send(Envelope {
            credit: returned as u32,
            blocks_read: (returned >> 32) as u16 | lane_bit,
            ..Envelope::new(local.shape.id(local.rank, index), self.demux.peer_of(to), flags)
        });
        if sent {
            self.demux.count_sent(index);
        } else {
            // The packet stays with its sender, who will try again and take this credit along.
            owed.fetch_add(returned, Ordering::Relaxed);
        }
        sent
    }

    /// Sends a message that is on no lane. If the network has no room, it queues the message and returns
    /// false. The service thread must then look at that queue, and is woken again when there is room.
    pub(super) fn send_direct(&self, mut message: DirectMessage) -> bool {
        let envelope = message.envelope;
        let sent = self.driver_to(envelope.to as usize).send_vec(envelope, &mut message.payload);
        if sent {
            self.demux.count_sent(self.demux.local.shape.locate(envelope.from as usize).1);
        } else {
            self.demux.push_direct(message);
        }
        sent
    }

    /// Sends the message of a routed hop to `rank`. Returns false if the network has no room.
    ///
    /// Any thread may send it, so it goes between the ranks' watchers, which keeps the order of a hop.
    pub fn send_routed(&self, rank: usize, message: &mut Vec<u8>) -> bool {
        let shape = self.demux.local.shape;
        let [from, to] =
            [self.demux.local.rank, rank].map(|rank| shape.id(rank, shape.watcher_index()));
        let sent = self.driver_to(to).send_vec(Envelope::new(from, to, Flags::ROUTED), message);
        if sent {
            self.demux.count_sent(shape.workers);
        }
        sent
    }

    /// Waits until every message of the job has arrived, so that no queue is destroyed under one.
    /// Collective, once only the pollers still run.
    pub fn drain(&self, bootstrap: &dyn Bootstrap) {
        self.demux.stop_routing();
        let start = clock::now();
        loop {
            self.progress(&mut Polling::all());
            parking::yield_now();
            let counts = (0..self.demux.local.shape.threads_per_rank())
                .map(|index| self.demux.messages(index));
            let [sent, received] = [0, 1].map(|nth| counts.clone().map(|counts| counts[nth]).sum());
            let is_late = clock::since(start) > DRAIN_LIMIT;
            let has_failed = self.demux.local.failure().is_some();
            let [sent, received, late, failed] =
                bootstrap.sum([sent, received, is_late.into(), has_failed.into()]);
            // After a failure, some messages may never come.
            if sent == received || failed > 0 {
                return;
            }
            if late > 0 {
                return report!(
                    warn,
                    "{} messages that only return credit were lost at shutdown",
                    sent - received
                );
            }
        }
    }
}
