//! Opening a device, and making its queues and buffers within its limits.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::buffers::{self, BufferCounts, Buffers};
use super::connection::Connection;
use super::driver::{LocalPort, VerbsDriver};
use super::poller::{Poller, PollerQueues};
use super::select::{self, SubnetKind};
use super::table::ConnectionTable;
use crate::config::{CompletionQueues, Settings};
use crate::error::{Error, Result};
use crate::log::report;
use crate::memory::{PacketBuffer, locked_memory};
use crate::sys::mapping::locked_memory_limit;
use crate::sys::verbs::{
    self, CompletionChannel, CompletionQueue, Device, Endpoint, Gid, PathAttributes, Port,
    QueuePair, SharedReceiveQueue,
};
use crate::transport::net::Setup;

const SEND_DEPTH: usize = 128;
const MIN_SEND_DEPTH: usize = 4;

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

    /// Makes the queue pairs to `peers` and their buffers, and posts the receives.
    pub fn make_driver(self, setup: &Setup<'_>, peers: &[usize]) -> Result<VerbsDriver> {
        let Setup { settings, demux, thread_pools, pollers, .. } = setup;
        let Self { device, port, gid } = self;
        let total = peers.len() * settings.queue_pairs;
        let poller_pools: Vec<_> =
            pollers.iter().take(total).map(|poller| poller.pool.clone()).collect();
        let per_completion_queue = match settings.completion_queues {
            CompletionQueues::Shared => total.div_ceil(poller_pools.len()),
            CompletionQueues::PerQueuePair => 1,
        };
        let limits = [
            device.max_queue_pairs,
            device.max_send_requests,
            device.max_receive_requests,
            device.max_completions,
        ];
        let zones = buffers::count_zones(thread_pools);
        let counts = match settings.completion_queues {
            CompletionQueues::Shared => {
                BufferCounts::wanted(settings.workers, peers.len(), poller_pools.len())
            }
            // Each completion queue needs room for all receives, in locked memory.
            CompletionQueues::PerQueuePair => buffers::SMALL,
        };
        let counts = counts.within(locked_memory_limit(), poller_pools.len(), zones);
        let depths =
            Depths::fit(&device.name, limits, counts.receives, total, per_completion_queue)?;
        let failed = |error: io::Error| {
            Error::startup(format!(
                "cannot make {total} queue pairs on {}: {error}. The locked-memory limit is {}. \
                 Raise it, or use fewer ranks with more workers each.",
                device.name,
                locked_memory()
            ))
        };

        let new_queues = |_| {
            let (channel, receives) = (
                CompletionChannel::new(&device)?,
                SharedReceiveQueue::new(&device, depths.receive)?,
            );
            Ok(PollerQueues { connections: Vec::new(), completions: Vec::new(), receives, channel })
        };
        let mut shares: Vec<_> =
            poller_pools.iter().map(new_queues).collect::<io::Result<_>>().map_err(failed)?;
        let scratch =
            Arc::new(poller_pools[0].registered(&device, 1, 64).map_err(failed)?.remove(0));
        let mut connections = vec![Vec::new(); demux.local.shape.ranks];
        for nth in 0..total {
            let peer = peers[nth / settings.queue_pairs];
            let share = &mut shares[nth % poller_pools.len()];
            connections[peer].push(
                add_connection(share, peer, depths, per_completion_queue, &scratch)
                    .map_err(failed)?,
            );
        }

        let counts = BufferCounts { receives: depths.receive, ..counts };
        let Buffers { counts, receives, send_pools } =
            buffers::register(&device, counts, connections.len(), thread_pools, &poller_pools)?;
        let new_poller = |(queues, buffers)| {
            Poller::new(demux.clone(), device.name.clone(), queues, buffers, counts.receives)
                .map(Arc::new)
        };
        let pollers = shares
            .into_iter()
            .zip(receives)
            .map(new_poller)
            .collect::<io::Result<_>>()
            .map_err(failed)?;
        let (address, kind) = (Ipv6Addr::from(gid.raw), SubnetKind::of(&gid));
        let description = format!(
            "{} port {}, GID {} ({address}, {kind:?})",
            port.device, port.number, gid.index
        );
        let me = demux.rank_name(demux.local.rank);
        let receives = counts.receives * poller_pools.len();
        report!(info, "{me} uses {description}, with {total} queue pairs and {receives} receives");
        demux.local.memory.register_with(device.clone());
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
        let connections = ConnectionTable {
            by_rank: connections,
            peers: peers.to_vec(),
            demux: demux.clone(),
            device,
        };
        Ok(VerbsDriver::new(
            connections,
            pollers,
            send_pools,
            LocalPort { endpoint, path, description },
        ))
    }
}

/// The number of entries in each send queue, and in each shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Depths {
    send: usize,
    receive: usize,
}

impl Depths {
    /// Shortens the queues until a completion queue holds every request that could end in it:
    /// after an error, unsignalled sends complete too.
    fn fit(
        device: &str,
        limits: [usize; 4],
        wanted_receives: usize,
        total: usize,
        per_completion_queue: usize,
    ) -> Result<Self> {
        let [queue_pairs, sends, receives, completions] = limits;
        let receive = wanted_receives.min(receives).min(completions / 2);
        let send = SEND_DEPTH.min(sends).min((completions - receive) / per_completion_queue);
        if total > queue_pairs || send < MIN_SEND_DEPTH {
            return Err(Error::startup(format!(
                "needs {total} queue pairs, but {device} allows {queue_pairs}, and {completions} entries \
                 in a completion queue. Use fewer ranks with more workers each, or lower RANKWIRE_QUEUE_PAIRS."
            )));
        }
        Ok(Self { send, receive })
    }
}

/// Makes a queue pair to `peer` in one poller's share of the queues.
fn add_connection(
    share: &mut PollerQueues,
    peer: usize,
    depths: Depths,
    per_completion_queue: usize,
    scratch: &Arc<PacketBuffer>,
) -> io::Result<Arc<Connection>> {
    if share.connections.len().is_multiple_of(per_completion_queue) {
        let entries = depths.receive + per_completion_queue * depths.send;
        share.completions.push(CompletionQueue::new(&share.channel, entries)?);
    }
    let completions = share.completions.last().expect("one was just made");
    let queue_pair = QueuePair::new(completions, &share.receives, depths.send)?;
    let position = share.connections.len();
    let connection =
        Arc::new(Connection::new(queue_pair, peer, position, depths.send, scratch.clone()));
    share.connections.push(connection.clone());
    Ok(connection)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_shrink_to_the_device_or_the_job_is_refused() {
        let fit = |limits, total| Depths::fit("a", limits, 256, total, total);
        assert_eq!(fit([1000, 4096, 4096, 32767], 2).unwrap(), Depths { send: 128, receive: 256 });
        assert_eq!(
            fit([1000, 4096, 4096, 32767], 1000).unwrap(),
            Depths { send: 32, receive: 256 }
        );
        assert_eq!(fit([1000, 16, 64, 32767], 2).unwrap(), Depths { send: 16, receive: 64 });
        for (limits, total) in [([1000, 4096, 4096, 32767], 1001), ([1000, 4096, 4096, 1024], 500)]
        {
            assert!(
                fit(limits, total)
                    .unwrap_err()
                    .to_string()
                    .contains("fewer ranks with more workers")
            );
        }
    }
}
