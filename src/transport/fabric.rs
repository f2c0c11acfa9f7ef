//! The fabric: all of a rank's transports, and the choice among them for each lane.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_channel::oneshot;

use super::link::{Link, Source};
use super::local::LocalRank;
use super::net::{
    AccessClient, DeviceCounters, Direction, Mux, NetworkLink, NetworkSource, Rdma, RemoteMemory,
};
use super::routing::{Port, RoutedLink, RoutedSink, RoutedSource, Router};
use super::shm::{RingLink, RingSource};
use super::simulated::{SwitchingLink, SwitchingSource};
use crate::error::Result;
use crate::memory::Block;
use crate::platform::bootstrap::Bootstrap;
use crate::platform::simulation;

/// A rank's paths to every thread of the job.
pub(crate) struct Fabric {
    pub local: Arc<LocalRank>,
    /// `None` if shared memory reaches every rank.
    mux: Option<Arc<Mux>>,
    /// `None` unless the job is routed.
    pub router: Option<Arc<Router>>,
    /// The thread id of each local id.
    ids: Arc<[usize]>,
}

/// The sources of one thread.
pub(crate) struct Inbox<S> {
    /// The lanes from this host. Their type is known, so that polling them is inlined.
    pub rings: RingSource,
    /// The lanes from other hosts and the routed ones, if there are any. In a simulation it is always there.
    pub networks: Option<Box<dyn Source<S>>>,
}

impl Fabric {
    pub fn new(local: Arc<LocalRank>, mux: Option<Mux>) -> Arc<Self> {
        let shape = local.shape;
        let threads_of =
            |&rank| (0..shape.threads_per_rank()).map(move |index| shape.id(rank, index));
        let ids = local.neighbours.iter().flat_map(threads_of).collect();
        let mux = mux.map(Arc::new);
        Arc::new(Self { router: Router::new(&local, mux.clone()), local, mux, ids })
    }

    /// The router, if the thread `index` has routed lanes. Only workers and service threads do.
    pub fn router_of(&self, index: usize) -> Option<&Arc<Router>> {
        self.router.as_ref().filter(|_| index <= self.local.shape.workers)
    }

    /// Opens the routed lane from this rank's thread `index`, whose port is `port`, to the thread `to`.
    pub fn routed_link(&self, port: &Arc<Mutex<Port>>, index: usize, to: usize) -> Box<dyn Link> {
        let router = self.router.as_ref().expect("it made the port");
        with_switch_points(Box::new(RoutedLink::new(router, port, index, to)))
    }

    /// Opens the direct lane from this rank's thread `index` to the thread `to`. Call it once for each.
    pub fn link(&self, index: usize, to: usize) -> Box<dyn Link> {
        let LocalRank { shape, segment, first_local_id, memory, .. } = &*self.local;
        let (rank, their_index) = shape.locate(to);
        let link: Box<dyn Link> = match self.local.position_of(rank) {
            Some(position) => {
                let local_id = position * shape.threads_per_rank() + their_index;
                Box::new(RingLink::new(segment, first_local_id + index, local_id, memory))
            }
            None => {
                let mux = self.mux.as_ref().expect("start-up found a path to every rank");
                Box::new(NetworkLink::new(mux, index, to))
            }
        };
        with_switch_points(link)
    }

    /// Opens the receiving ends of this rank's thread `index`. Call it once for each thread.
    pub fn inbox<S: RoutedSink + 'static>(&self, index: usize) -> Inbox<S> {
        let LocalRank { segment, first_local_id, memory, .. } = &*self.local;
        let network = self.mux.as_ref().map(|mux| NetworkSource::new(mux, index));
        let networks = match self.router_of(index) {
            Some(router) => Some(Box::new(RoutedSource::new(router, index, network)) as _),
            None => network.map(|network| Box::new(network) as _),
        };
        Inbox {
            rings: RingSource::new(segment, first_local_id + index, self.ids.clone(), memory),
            networks: if simulation::is_active() {
                Some(Box::new(SwitchingSource(networks)))
            } else {
                networks
            },
        }
    }

    /// The name of the transport that leads to `rank`, as `RANKWIRE_TRANSPORT` spells it.
    pub fn transport_to(&self, rank: usize) -> &'static str {
        let driver = self.mux.as_ref().and_then(|mux| mux.driver_to_rank(rank));
        driver.map_or("shm", |driver| driver.name())
    }

    /// The rank's RDMA device, if it uses one.
    pub fn rdma(&self) -> Option<&dyn Rdma> {
        self.mux.as_ref()?.rdma()
    }

    /// Whether `transfer` reaches the memory of `rank`.
    pub fn has_rdma_to(&self, rank: usize) -> bool {
        let driver = self.mux.as_ref().and_then(|mux| mux.driver_to_rank(rank));
        driver.is_some_and(|driver| driver.rdma().is_some())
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
        let mux = self.mux.as_ref().expect("the remote key came over a network");
        mux.transfer(index, peer, direction, local, remote)
    }

    /// The direct accesses of the thread `index` to the regions of `owner`, on another host.
    pub fn access_client(&self, index: usize, owner: usize) -> AccessClient<'_> {
        let mux = self.mux.as_ref().expect("start-up found a path to every rank");
        AccessClient::new(mux, index, owner)
    }

    /// The numbers of network messages that the thread `index` has sent, has received, and of those
    /// has received by a copy.
    pub fn messages(&self, index: usize) -> [u64; 3] {
        self.mux.as_ref().map_or([0; 3], |mux| mux.demux.messages(index))
    }

    /// The counters of the rank's RDMA device, or zeros if it uses none.
    pub fn device_counters(&self) -> DeviceCounters {
        self.rdma().map(|rdma| rdma.counters()).unwrap_or_default()
    }

    /// Gives the networks' idle receive memory back to the system.
    pub fn trim(&self) {
        self.mux.iter().for_each(|mux| mux.demux.trim_pools());
    }

    /// Waits until every network message of the job has arrived. Collective, once no thread sends
    /// any more.
    pub fn drain_networks(&self, bootstrap: &dyn Bootstrap) {
        self.mux.iter().for_each(|mux| mux.drain(bootstrap));
    }

    /// Stops the networks' pollers. Nothing is sent or received over them afterwards.
    pub fn stop_networks(&self) {
        self.mux.iter().for_each(|mux| mux.stop());
    }
}

fn with_switch_points(link: Box<dyn Link>) -> Box<dyn Link> {
    if simulation::is_active() { Box::new(SwitchingLink(link)) } else { link }
}
