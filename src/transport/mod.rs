//! Moving packets between threads: through shared memory, verbs or MPI.

mod arrivals;
pub(crate) mod bell;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
pub(crate) mod network;
pub(crate) mod shm;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) mod verbs;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrivals::Arrivals;
use bell::Bell;
use network::{NetworkLink, Networks, Rdma};
use shm::{RingLink, Rings, Segment};

use crate::error::{Error, Result};
use crate::memory::{Allocator, Block, HostMemory};
use crate::protocol::packet::Flags;
use crate::protocol::shape::Shape;

/// The sending end of a lane. Packets arrive once, in order.
pub(crate) trait Link: Send {
    fn largest_packet(&self) -> usize;

    /// A hint that a packet may follow at once.
    fn warm(&self) {}

    /// A hint that a packet of `len` bytes is being written, and that these of them are next.
    fn warm_part(&mut self, _part: Range<usize>, _len: usize) {}

    /// Returns false if the lane is full. The sender's bell then rings when there is room.
    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool;

    fn carries(&self) -> Carries;

    /// As `push`, for a block of this rank's mapping, on a link that carries blocks. It takes as
    /// much room as its whole memory would, up to one packet's, which bounds the blocks in flight.
    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block>;
}

/// Which blocks a link moves without copying them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Carries {
    Bytes,
    /// The program's own, but none of the runtime's: the target may be short of locked memory.
    Buffers,
    Anything,
}

/// Where a thread's packets go.
pub(crate) trait Sink {
    /// Returns false to leave the packet, and those behind it on its lane, for later. A block has no
    /// `bytes` to look at.
    fn admits(&self, from: usize, flags: Flags, bytes: &[u8]) -> bool;

    fn take(&self, from: usize, flags: Flags, bytes: &[u8]);

    /// An error stands for a block that there was no memory for.
    fn take_block(&self, from: usize, flags: Flags, block: Result<Block>);
}

/// What the threads of one rank share: their bells, their memory, and whether the rank can go on.
pub(crate) struct Station {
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

impl Station {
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
    pub fn bell(&self, index: usize) -> Bell<'_> {
        self.segment.bell(self.first_slot + index)
    }

    /// A rank's position among those that share memory with this one, if it does.
    #[inline]
    pub fn position_of(&self, rank: usize) -> Option<usize> {
        self.neighbours.binary_search(&rank).ok()
    }

    pub fn allocator(&self, index: usize) -> Allocator {
        Allocator::new(&self.memory, self.zones[index])
    }

    pub fn wake_all(&self) {
        (0..self.shape.threads_per_rank()).for_each(|index| self.bell(index).ring());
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
    pub station: Arc<Station>,
    pub networks: Option<Arc<Networks>>,
    /// The thread id of each slot of the segment.
    ids: Arc<[usize]>,
}

impl Fabric {
    pub fn new(station: Arc<Station>, networks: Option<Arc<Networks>>) -> Arc<Self> {
        let shape = station.shape;
        let threads_of =
            |&rank| (0..shape.threads_per_rank()).map(move |index| shape.id(rank, index));
        let ids = station.neighbours.iter().flat_map(threads_of).collect();
        Arc::new(Self { station, networks, ids })
    }

    /// Opens the lane from this rank's thread `index` to the thread `to`. Once for each lane.
    pub fn link(&self, index: usize, to: usize) -> Box<dyn Link> {
        let Station { shape, segment, neighbours, first_slot, memory, .. } = &*self.station;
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
    pub fn pins_freely(&self) -> bool {
        self.networks.as_ref().is_none_or(|networks| networks.pins_freely())
    }

    pub fn rdma(&self) -> Option<&dyn Rdma> {
        self.networks.as_ref()?.rdma()
    }

    pub fn stop_networks(&self) {
        self.networks.iter().for_each(|networks| networks.stop());
    }

    /// Opens the receiving ends of this rank's thread `index`. Once for each thread.
    pub fn inbox(&self, index: usize) -> Inbox {
        Inbox {
            rings: Rings::new(
                &self.station.segment,
                self.station.first_slot + index,
                self.ids.clone(),
                &self.station.memory,
            ),
            arrivals: self.networks.as_ref().map(|networks| Arrivals::new(networks, index)),
        }
    }
}

/// The receiving ends of all the lanes into one thread.
pub(crate) struct Inbox {
    rings: Rings,
    arrivals: Option<Arrivals>,
}

impl Inbox {
    /// Offers `sink` some of the packets that have come. Returns whether anything changed.
    #[inline]
    pub fn poll(&mut self, sink: &impl Sink) -> bool {
        self.rings.poll(sink) | self.arrivals.as_mut().is_some_and(|arrivals| arrivals.poll(sink))
    }

    /// Does the service threads' polling, which saves a waiting thread the hop through them.
    #[inline]
    pub fn help_networks(&self) {
        if let Some(arrivals) = &self.arrivals {
            arrivals.networks().help();
        }
    }

    /// From now until a `poll` reports a change, every new packet rings the thread's bell.
    pub fn prepare_to_sleep(&mut self) {
        self.rings.unwatch(0);
        if let Some(arrivals) = &self.arrivals {
            arrivals.networks().stop_helping();
        }
    }
}
