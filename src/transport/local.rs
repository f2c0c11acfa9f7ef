//! The local rank: the state that all of a rank's threads and transports share.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use super::shm::{HostQueues, QueueOwner, Segment};
use crate::error::{Error, ErrorKind};
use crate::memory::{Allocator, HostMemory};
use crate::protocol::hosts::Hosts;
use crate::protocol::routing::topology::{Place, Topology};
use crate::protocol::shape::Shape;
use crate::sync::doorbell::Doorbell;

/// A rank's place in a routed job.
pub(crate) struct LocalRouting {
    pub topology: Topology,
    pub queues: HostQueues,
    pub host: u16,
    /// The rank's position on its host.
    pub position: usize,
    /// The numbers of the host's stripes.
    pub stripes: Range<u32>,
    pub lane_bytes: Option<usize>,
}

impl LocalRouting {
    pub fn new(
        topology: Topology,
        queues: HostQueues,
        rank: usize,
        lane_bytes: Option<usize>,
    ) -> Self {
        let (host, position) = (topology.hosts.of_rank(rank) as u16, topology.hosts.position(rank));
        Self { stripes: topology.stripes_of(host), topology, queues, host, position, lane_bytes }
    }

    /// The place of this rank's worker or service thread `index`.
    pub fn place_of(&self, index: usize) -> Place {
        let slot = self.position * (self.topology.shape.workers + 1) + index;
        Place { host: self.host, slot: slot as u16 }
    }
}

/// What the threads of one rank share: their doorbells, their memory, and the rank's failure.
pub(crate) struct LocalRank {
    pub shape: Shape,
    pub rank: usize,
    pub memory: Arc<HostMemory>,
    /// The zone of each thread, by index.
    zones: Vec<usize>,
    pub(super) segment: Arc<Segment>,
    /// The ranks that share memory. Under a forced network, each rank is a host of its own here.
    pub hosts: Arc<Hosts>,
    /// The ranks that share the segment, in order.
    pub(super) neighbours: Vec<usize>,
    /// The local id of this rank's thread 0.
    pub(super) first_local_id: usize,
    /// `None` unless the job is routed.
    pub routing: Option<Arc<LocalRouting>>,
    failure: OnceLock<Error>,
}

impl LocalRank {
    pub fn new(
        shape: Shape,
        rank: usize,
        segment: Arc<Segment>,
        hosts: Arc<Hosts>,
        memory: Arc<HostMemory>,
        zones: Vec<usize>,
        routing: Option<LocalRouting>,
    ) -> Arc<Self> {
        let neighbours = neighbours(&hosts, rank);
        let position = neighbours.binary_search(&rank).expect("a rank shares memory with itself");
        let first_local_id = position * shape.threads_per_rank();
        Arc::new(Self {
            shape,
            rank,
            memory,
            zones,
            segment,
            hosts,
            neighbours,
            first_local_id,
            routing: routing.map(Arc::new),
            failure: OnceLock::new(),
        })
    }

    /// The doorbell of this rank's thread `index`.
    #[inline]
    pub fn doorbell(&self, index: usize) -> Doorbell<'_> {
        self.segment.doorbell(self.first_local_id + index)
    }

    /// A rank's position among those that share memory with this one, if it does.
    #[inline]
    pub fn position_of(&self, rank: usize) -> Option<usize> {
        self.neighbours.binary_search(&rank).ok()
    }

    /// Makes an allocator for the zone of the thread `index`.
    pub fn allocator(&self, index: usize) -> Allocator {
        Allocator::new(&self.memory, self.zones[index])
    }

    /// A waker that rings the doorbell of the thread `index`.
    pub fn waker(self: &Arc<Self>, index: usize) -> Waker {
        struct DoorbellWaker(Arc<LocalRank>, usize);

        impl Wake for DoorbellWaker {
            fn wake(self: Arc<Self>) {
                self.wake_by_ref();
            }

            fn wake_by_ref(self: &Arc<Self>) {
                self.0.doorbell(self.1).ring();
            }
        }

        Arc::new(DoorbellWaker(self.clone(), index)).into()
    }

    /// Rings the doorbell of each of this rank's threads.
    pub fn wake_all(&self) {
        (0..self.shape.threads_per_rank()).for_each(|index| self.doorbell(index).ring());
        self.ring_router();
    }

    /// Puts the memory of the lanes into the thread `index` in the NUMA zone `zone`.
    pub fn place_inbox(&self, index: usize, zone: usize) {
        self.segment.place_inbox(self.first_local_id + index, zone);
        if let Some(routing) = self.routing.as_ref().filter(|_| index <= self.shape.workers) {
            routing.queues.place(routing.place_of(index).slot, zone);
        }
    }

    /// Makes every wait on this rank fail. Returns true if this is the first failure.
    pub fn fail(&self, error: Error) -> bool {
        let first = self.failure.set(error).is_ok();
        self.wake_all();
        first
    }

    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }
}

/// Routing, as far as it concerns the host's memory.
impl LocalRank {
    /// The number of threads for which each of this rank's has a lane and counters from the start.
    pub fn dense_lanes(&self) -> usize {
        if self.routing.is_some() { 0 } else { self.shape.threads() }
    }

    /// Whether the calls between this rank's threads and the thread `id` are routed.
    pub fn routes(&self, id: usize) -> bool {
        self.routing.as_deref().is_some_and(|LocalRouting { topology, host, .. }| {
            (topology.places.get(id))
                .is_some_and(|place| place.host != *host || topology.routes_inside(*host))
        })
    }

    /// The bytes in the queue of the worker or service thread `index` that it has not begun to read.
    pub fn unread_bytes(&self, index: usize) -> usize {
        let of = |routing: &LocalRouting| {
            routing.queues.unread(QueueOwner::Thread(routing.place_of(index).slot))
        };
        self.routing.as_deref().map_or(0, of)
    }

    #[inline]
    fn routed(&self) -> &LocalRouting {
        self.routing.as_ref().expect("the job is routed")
    }

    /// Rings the doorbell of this rank's router thread, if it has one.
    #[inline]
    pub(super) fn ring_router(&self) {
        self.routing
            .iter()
            .for_each(|routing| routing.queues.router_doorbell(routing.position).ring());
    }

    /// Rings the doorbell of the thread of this host that has `slot`.
    #[inline]
    pub(super) fn ring_slot(&self, slot: u16) {
        let (position, index) = self.routed().topology.split_slot(slot);
        self.segment.doorbell(position * self.shape.threads_per_rank() + index).ring();
    }

    /// Puts a record in the queue of the thread of this host that has `slot`.
    #[inline]
    pub(super) fn post_to_thread(&self, slot: u16, record: &[u8]) {
        self.post(QueueOwner::Thread(slot), record);
        self.ring_slot(slot);
    }

    /// Puts a record in the queue of the rank at `position` on this host.
    #[inline]
    pub(super) fn post_to_rank(&self, position: usize, record: &[u8]) {
        self.post(QueueOwner::Rank(position), record);
        self.routed().queues.router_doorbell(position).ring();
    }

    #[inline]
    fn post(&self, owner: QueueOwner, record: &[u8]) {
        if !self.routed().queues.push(owner, record) {
            self.fail_routing("exceeds its credit");
        }
    }

    /// Fails the rank. `what` continues the sentence "a routed message ...".
    #[cold]
    pub(super) fn fail_routing(&self, what: &str) {
        let message = format!(
            "rank {}: a routed message {what}. Unsafe code in the program, or a fault of the memory or \
             the network, has overwritten it.",
            self.rank
        );
        self.fail(Error::new(ErrorKind::Transport, message));
    }
}

/// The ranks that share memory with `rank`, itself included.
pub(crate) fn neighbours(hosts: &Hosts, rank: usize) -> Vec<usize> {
    hosts.ranks_of(hosts.of_rank(rank)).iter().map(|&other| other as usize).collect()
}
