//! The local rank: the state that all of a rank's threads and transports share.

use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use super::shm::Segment;
use crate::error::Error;
use crate::memory::{Allocator, HostMemory};
use crate::protocol::hosts::Hosts;
use crate::protocol::shape::Shape;
use crate::sync::doorbell::Doorbell;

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
    }

    /// Puts the memory of the lanes into the thread `index` in the NUMA zone `zone`.
    pub fn place_inbox(&self, index: usize, zone: usize) {
        self.segment.place_inbox(self.first_local_id + index, zone);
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

/// The ranks that share memory with `rank`, itself included.
pub(crate) fn neighbours(hosts: &Hosts, rank: usize) -> Vec<usize> {
    hosts.ranks_of(hosts.of_rank(rank)).iter().map(|&other| other as usize).collect()
}
