//! Moving packets between threads: through shared memory, verbs or MPI.

mod arrivals;
mod link;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
pub(crate) mod network;
pub(crate) mod shm;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) mod verbs;

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use futures_channel::oneshot;

use arrivals::Arrivals;
pub(crate) use link::{Link, Sink, Source, ZeroCopy};
pub(crate) use network::{DeviceCounters, Direction, RemoteMemory};
use network::{NetworkLink, Networks, Rdma};
use shm::{RingLink, RingSource, Segment};

use crate::error::{Error, Result};
use crate::memory::{Allocator, Block, HostMemory};
use crate::protocol::shape::Shape;
use crate::sync::doorbell::Doorbell;

/// What the threads of one rank share: their bells, their memory, and whether the rank can go on.
pub(crate) struct LocalRank {
    pub shape: Shape,
    pub rank: usize,
    pub memory: Arc<HostMemory>,
    /// The zone of each thread, by index.
    zones: Vec<usize>,
    segment: Arc<Segment>,
    /// For each rank, the lowest that it shares memory with.
    pub hosts: Vec<usize>,
    /// The ranks that share the segment, in order.
    neighbours: Vec<usize>,
    first_slot: usize,
    failure: OnceLock<Error>,
}

impl LocalRank {
    pub fn new(
        shape: Shape,
        rank: usize,
        segment: Arc<Segment>,
        hosts: Vec<usize>,
        memory: Arc<HostMemory>,
        zones: Vec<usize>,
    ) -> Arc<Self> {
        let neighbours = neighbours(&hosts, rank);
        let position = neighbours.binary_search(&rank).expect("a rank shares memory with itself");
        let first_slot = position * shape.threads_per_rank();
        Arc::new(Self {
            shape,
            rank,
            memory,
            zones,
            segment,
            hosts,
            neighbours,
            first_slot,
            failure: OnceLock::new(),
        })
    }

    /// The bell of this rank's thread with that index.
    #[inline]
    pub fn doorbell(&self, index: usize) -> Doorbell<'_> {
        self.segment.doorbell(self.first_slot + index)
    }

    /// A rank's position among those that share memory with this one, if it does.
    #[inline]
    pub fn position_of(&self, rank: usize) -> Option<usize> {
        self.neighbours.binary_search(&rank).ok()
    }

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

    pub fn wake_all(&self) {
        (0..self.shape.threads_per_rank()).for_each(|index| self.doorbell(index).ring());
    }

    pub fn place_inbox(&self, index: usize, zone: usize) {
        self.segment.place_inbox(self.first_slot + index, zone);
    }

    /// Makes every wait on this rank fail. Returns whether this is the first failure.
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
pub(crate) fn neighbours(hosts: &[usize], rank: usize) -> Vec<usize> {
    (0..hosts.len()).filter(|&other| hosts[other] == hosts[rank]).collect()
}

/// A rank's ways to every thread of the job.
pub(crate) struct Fabric {
    pub local: Arc<LocalRank>,
    pub networks: Option<Arc<Networks>>,
    /// The thread id of each slot of the segment.
    ids: Arc<[usize]>,
}

impl Fabric {
    pub fn new(local: Arc<LocalRank>, networks: Option<Arc<Networks>>) -> Arc<Self> {
        let shape = local.shape;
        let threads_of =
            |&rank| (0..shape.threads_per_rank()).map(move |index| shape.id(rank, index));
        let ids = local.neighbours.iter().flat_map(threads_of).collect();
        Arc::new(Self { local, networks, ids })
    }

    /// Opens the lane from this rank's thread `index` to the thread `to`. Once for each lane.
    pub fn link(&self, index: usize, to: usize) -> Box<dyn Link> {
        let LocalRank { shape, segment, neighbours, first_slot, memory, .. } = &*self.local;
        let (rank, their_index) = shape.locate(to);
        match neighbours.binary_search(&rank) {
            Ok(position) => {
                let slot = position * shape.threads_per_rank() + their_index;
                Box::new(RingLink::new(segment, first_slot + index, slot, memory))
            }
            Err(_) => {
                let networks = self.networks.as_ref().expect("start-up found a path to every rank");
                Box::new(NetworkLink::new(networks, index, to))
            }
        }
    }

    /// Whether the runtime may take transit blocks on every rank.
    pub fn memlock_unlimited(&self) -> bool {
        self.networks.as_ref().is_none_or(|networks| networks.memlock_unlimited())
    }

    pub fn rdma(&self) -> Option<&dyn Rdma> {
        self.networks.as_ref()?.rdma()
    }

    /// Whether `transfer` reaches the memory of `rank`.
    pub fn has_rdma_to(&self, rank: usize) -> bool {
        self.networks.as_ref().is_some_and(|networks| networks.has_rdma_to(rank))
    }

    /// Starts an RDMA between a block of the thread `index` and the memory of the thread `peer`. The
    /// block comes back when the transfer is complete.
    pub fn transfer(
        &self,
        index: usize,
        peer: usize,
        direction: Direction,
        local: (Arc<Block>, Range<usize>),
        remote: RemoteMemory,
    ) -> Result<oneshot::Receiver<Arc<Block>>> {
        let networks = self.networks.as_ref().expect("the remote key came over a network");
        networks.transfer(index, peer, direction, local, remote)
    }

    /// What the rank has asked of its RDMA device.
    pub fn device_counters(&self) -> DeviceCounters {
        self.rdma().map(|rdma| rdma.counters()).unwrap_or_default()
    }

    /// Gives the networks' idle receive memory back to the system.
    pub fn trim(&self) {
        self.networks.iter().for_each(|networks| networks.exchange.trim_pools());
    }

    pub fn stop_networks(&self) {
        self.networks.iter().for_each(|networks| networks.stop());
    }

    /// Opens the receiving ends of this rank's thread `index`. Once for each thread.
    pub fn inbox<S: Sink>(&self, index: usize) -> Inbox<S> {
        Inbox {
            rings: RingSource::new(
                &self.local.segment,
                self.local.first_slot + index,
                self.ids.clone(),
                &self.local.memory,
            ),
            networks: self
                .networks
                .as_ref()
                .map(|networks| Box::new(Arrivals::new(networks, index)) as _),
        }
    }
}

/// The sources of one thread.
pub(crate) struct Inbox<S> {
    /// The lanes from this host. Their type is known, so that polling them is inlined.
    pub rings: RingSource,
    /// The lanes from other hosts, if there are any.
    pub networks: Option<Box<dyn Source<S>>>,
}
