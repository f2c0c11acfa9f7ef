//! Opening a device, and making its queues and buffers within its limits.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::buffers::{self, BufferCounts, Buffers};
use super::connector::Listener;
use super::depths::{Depths, Limits, MIN_SEND_DEPTH};
use super::driver::VerbsDriver;
use super::factory::{ConnectionFactory, explain_shortage};
use super::poller::{Poller, PollerQueues};
use super::port::LocalPort;
use super::select::{self, SubnetKind};
use super::table::ConnectionTable;
use crate::config::{CompletionQueues, Settings};
use crate::error::{Error, Result};
use crate::log::report;
use crate::memory::locked_memory;
use crate::protocol::handshake::{ConnectionId, Identity};
use crate::sys::mapping::locked_memory_limit;
use crate::sys::verbs::{
    self, CompletionChannel, CompletionQueue, Device, Endpoint, Gid, PathAttributes, Port,
    QueuePair, SharedReceiveQueue,
};
use crate::transport::net::Setup;

/// When a job makes its queue pairs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Timing {
    AtStart,
    OnFirstUse,
}

/// An open device, with the port and GID that a rank will use.
pub(super) struct Adapter {
    device: Arc<Device>,
    port: Port,
    gid: Gid,
}

impl Adapter {
    /// Chooses a port, or says why there is none. See [`select::choose`] for `zone` and `turn`.
    pub fn open(settings: &Settings, zone: Option<usize>, turn: usize) -> Result<Self, String> {
        let listed = verbs::list_ports();
        let (port, gid) = select::choose(&listed, settings, zone, turn).map_err(|why| {
            let hidden = listed.is_empty().then(verbs::hidden_devices).flatten();
            hidden.map_or(why.clone(), |hidden| format!("{why}: {hidden}"))
        })?;
        let probe = || {
            let device = Device::open(&port.device)?;
            let completions =
                CompletionQueue::new(&CompletionChannel::new(&device)?, 2 * MIN_SEND_DEPTH)?;
            let receives = SharedReceiveQueue::new(&device, MIN_SEND_DEPTH)?;
            QueuePair::new(&completions, &receives, MIN_SEND_DEPTH).map(|_| device)
        };
        let device = probe().map_err(|error| {
            format!("{} cannot make a reliable-connected queue pair with a shared receive queue: {error}", port.device)
        })?;
        Ok(Self { device, port, gid })
    }

    /// The name of the port's subnet. It is equal for ports that can talk to each other.
    pub fn subnet(&self) -> String {
        match SubnetKind::of(&self.gid) {
            SubnetKind::InfiniBand => {
                format!("the InfiniBand subnet {:x}", u128::from_be_bytes(self.gid.raw) >> 64)
            }
            kind => format!("{kind:?}"),
        }
    }

    /// Whether the device has room for all queue pairs to `peers`, if the other ranks of the host make as
    /// many on it.
    pub fn fits_at_start(&self, setup: &Setup<'_>, peers: &[usize]) -> bool {
        let host = setup.hosts[setup.bootstrap.rank()];
        let on_host = setup.hosts.iter().filter(|&&other| other == host).count();
        on_host * peers.len() * setup.settings.queue_pairs <= self.device.max_queue_pairs
            && self.sizes(setup, peers, Timing::AtStart).is_ok()
    }

    /// Makes the datagram queue pair over which a rank of the job with this number connects on first use.
    pub fn listen(&self, job: u64, rank: usize) -> Result<Listener> {
        Listener::new(&self.device, self.port.number, Identity { job, rank }).map_err(|error| {
            Error::startup(format!(
                "cannot make a datagram queue pair on {}: {error}. The locked-memory limit is {}. Raise it, \
                 or set RANKWIRE_CONNECT=start.",
                self.device.name,
                locked_memory()
            ))
        })
    }

    /// Chooses the numbers of buffers, and the sizes of the queues.
    fn sizes(
        &self,
        setup: &Setup<'_>,
        peers: &[usize],
        timing: Timing,
    ) -> Result<(BufferCounts, Depths)> {
        let (settings, device) = (setup.settings, &self.device);
        let total = peers.len() * settings.queue_pairs;
        let pollers = setup.pollers.len().min(total);
        let (counts, sharers) = match settings.completion_queues {
            CompletionQueues::Shared => (
                BufferCounts::wanted(settings.workers, peers.len(), pollers),
                total.div_ceil(pollers),
            ),
            // Each completion queue needs room for all receives, in locked memory.
            CompletionQueues::PerQueuePair => (buffers::SMALL, 1),
        };
        let zones = buffers::count_zones(&setup.thread_pools);
        let counts = counts.within(locked_memory_limit(), pollers, zones);
        let limits = Limits {
            queue_pairs: device.max_queue_pairs,
            sends: device.max_send_requests,
            receives: device.max_receive_requests,
            completions: device.max_completions,
        };
        let depths = match timing {
            Timing::AtStart => {
                Depths::at_start(&device.name, limits, counts.receives, total, sharers)
            }
            Timing::OnFirstUse => {
                Depths::on_first_use(&device.name, limits, counts.receives, sharers)
            }
        }?;
        Ok((BufferCounts { receives: depths.receive, ..counts }, depths))
    }

    fn local_port(&self, settings: &Settings) -> LocalPort {
        let Self { device, port, gid } = self;
        let (address, kind) = (Ipv6Addr::from(gid.raw), SubnetKind::of(gid));
        let description = format!(
            "{} port {}, GID {} ({address}, {kind:?})",
            port.device, port.number, gid.index
        );
        let endpoint = Endpoint {
            queue_pair: 0,
            lid: port.lid,
            gid: gid.raw,
            mtu: port.mtu,
            // Inside an InfiniBand subnet the LID is enough, unless the settings ask for a GID.
            needs_grh: port.needs_grh || settings.gid.is_some(),
            max_reads: device.max_reads,
            max_message_bytes: port.max_message_bytes,
        };
        let path =
            PathAttributes { port: port.number, gid_index: gid.index, retries: settings.retries };
        LocalPort { endpoint, path, description }
    }

    /// Makes the buffers for `peers`, and posts the receives. It makes their queue pairs too, or leaves
    /// that to the factory that it returns.
    pub fn make_driver(
        self,
        setup: &Setup<'_>,
        peers: &[usize],
        timing: Timing,
    ) -> Result<(VerbsDriver, ConnectionFactory)> {
        let Setup { settings, demux, thread_pools, pollers, .. } = setup;
        let (counts, depths) = self.sizes(setup, peers, timing)?;
        let (port, device) = (self.local_port(settings), self.device);
        let total = peers.len() * settings.queue_pairs;
        let poller_pools: Vec<_> =
            pollers.iter().take(total).map(|poller| poller.pool.clone()).collect();
        let failed = |error| Error::startup(explain_shortage(&device.name, total, &error));

        let new_queues = |_| {
            let channel = CompletionChannel::new(&device)?;
            Ok(PollerQueues {
                receives: SharedReceiveQueue::new(&device, depths.receive)?,
                channel,
            })
        };
        let shares: Vec<_> =
            poller_pools.iter().map(new_queues).collect::<io::Result<_>>().map_err(failed)?;
        let scratch = poller_pools[0].registered(&device, 1, 64).map_err(failed)?.remove(0);
        let mut factory = ConnectionFactory::new(&shares, depths, scratch);
        // The queue pairs come before the buffers, which shrink to the locked memory that is left.
        let mut made = Vec::new();
        for &peer in if timing == Timing::AtStart { peers } else { &[] } {
            for nth in 0..settings.queue_pairs {
                made.push((ConnectionId { peer, nth }, factory.make(peer).map_err(failed)?));
            }
        }

        let ranks = demux.local.shape.ranks;
        let Buffers { counts, receives, send_pools } =
            buffers::register(&device, counts, ranks, thread_pools, &poller_pools)?;
        let new_poller = |(queues, buffers)| {
            Poller::new(demux.clone(), device.name.clone(), queues, buffers, counts.receives)
                .map(Arc::new)
        };
        let pollers = shares.into_iter().zip(receives).map(new_poller);
        let pollers: Vec<_> = pollers.collect::<io::Result<_>>().map_err(failed)?;
        let connections = ConnectionTable::new(demux.clone(), device.clone(), settings.queue_pairs)
            .map_err(failed)?;
        for (id, (poller, connection)) in made {
            pollers[poller].add(connection.clone());
            connections.open(id, connection);
        }

        let (me, description) = (demux.rank_name(demux.local.rank), &port.description);
        let queue_pairs = match timing {
            Timing::AtStart => format!("{total} queue pairs"),
            Timing::OnFirstUse => format!("up to {total} queue pairs, made on first use,"),
        };
        let receives = counts.receives * poller_pools.len();
        report!(info, "{me} uses {description}, with {queue_pairs} and {receives} receives");
        demux.local.memory.register_with(device);
        Ok((VerbsDriver::new(connections, pollers, send_pools, port), factory))
    }
}
