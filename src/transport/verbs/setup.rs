//! Making a rank's queues and buffers, within the limits of its device.

use std::io;
use std::sync::Arc;

use super::buffers::{self, BufferCounts, Buffers};
use super::depths::{Depths, Limits};
use super::driver::VerbsDriver;
use super::factory::{ConnectionFactory, explain_shortage};
use super::poller::{Poller, PollerQueues};
use super::port::LocalPort;
use super::scratch::Scratch;
use super::table::ConnectionTable;
use crate::config::CompletionQueues;
use crate::error::{Error, Result};
use crate::log::report;
use crate::protocol::handshake::ConnectionId;
use crate::sys::limits::locked_memory_limit;
use crate::sys::verbs::{CompletionChannel, CompletionQueue, QueuePair, SharedReceiveQueue};
use crate::transport::net::Setup;

/// When a job makes its queue pairs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Timing {
    AtStart,
    OnFirstUse,
}

/// A rank's port, and the ranks that it is to reach over it.
pub(super) struct Adapter<'a> {
    pub setup: &'a Setup<'a>,
    pub peers: &'a [usize],
    pub port: LocalPort,
    /// The ranks that use the device, this one included.
    pub sharers: usize,
}

impl Adapter<'_> {
    /// The number of queue pairs, once all are made.
    fn total(&self) -> usize {
        self.peers.len() * self.setup.settings.queue_pairs
    }

    /// The position of the rank's first completion channel among those of its host.
    pub fn first_channel(&self) -> usize {
        self.setup.position() * self.setup.pollers.len()
    }

    /// Checks that the rank's share of the device, and its locked memory, hold all its queue pairs.
    pub fn check_room(&self) -> Result<()> {
        self.limits().check_room(&self.port.device.name, self.total())
    }

    /// Whether one completion queue for each poller can serve them too.
    pub fn fits_at_start(&self) -> bool {
        self.sizes(Timing::AtStart).is_ok()
    }

    fn limits(&self) -> Limits {
        let device = &self.port.device;
        Limits {
            queue_pairs: device.max_queue_pairs / self.sharers,
            sends: device.max_send_requests,
            receives: device.max_receive_requests,
            completions: device.max_completions,
            locked_bytes: locked_memory_limit(),
        }
    }

    /// Chooses the numbers of buffers, and the sizes of the queues.
    fn sizes(&self, timing: Timing) -> Result<(BufferCounts, Depths)> {
        let (settings, device, total) = (self.setup.settings, &self.port.device, self.total());
        let pollers = self.setup.pollers.len().min(total);
        let (counts, sharers) = match settings.completion_queues {
            CompletionQueues::Shared => (
                BufferCounts::wanted(settings.workers, self.peers.len(), pollers),
                total.div_ceil(pollers),
            ),
            // Each completion queue needs room for all receives, in locked memory.
            CompletionQueues::PerQueuePair => (buffers::SMALL, 1),
        };
        let limits = self.limits();
        let fit = match timing {
            Timing::AtStart => Depths::at_start,
            Timing::OnFirstUse => Depths::on_first_use,
        };
        let fit = |receives| fit(&device.name, limits, receives, total, sharers);
        // The buffers get what the send queues leave of half the limit.
        let queues = fit(counts.receives)?.send_queue_bytes(total);
        let limit = limits.locked_bytes.map(|limit| limit - 2 * queues.min(limit / 4));
        let counts = counts.within(limit, pollers, buffers::count_zones(&self.setup.thread_pools));
        let depths = fit(counts.receives)?;
        Ok((BufferCounts { receives: depths.receive, ..counts }, depths))
    }

    /// Makes the buffers, and posts the receives. It makes the queue pairs too, or leaves that to the
    /// factory that it returns.
    pub fn make_driver(self, timing: Timing) -> Result<(VerbsDriver, ConnectionFactory)> {
        let Setup { settings, demux, thread_pools, pollers, .. } = self.setup;
        let ((counts, depths), total) = (self.sizes(timing)?, self.total());
        let device = &self.port.device;
        let poller_pools: Vec<_> =
            pollers.iter().take(total).map(|poller| poller.pool.clone()).collect();
        let failed = |error| Error::startup(explain_shortage(&device.name, total, &error));

        let new_queues = |nth| {
            let channel = CompletionChannel::new(device, self.first_channel() + nth)?;
            Ok(PollerQueues { receives: SharedReceiveQueue::new(device, depths.receive)?, channel })
        };
        let shares = (0..poller_pools.len()).map(new_queues);
        let shares: Vec<_> = shares.collect::<io::Result<_>>().map_err(failed)?;
        let scratch = Scratch::new(device).map_err(failed)?;
        let mut factory = ConnectionFactory::new(&shares, depths, scratch);
        if timing == Timing::OnFirstUse {
            // A device that refuses such queue pairs must show while the job can still fall back.
            let completions =
                CompletionQueue::new(&shares[0].channel, depths.send).map_err(failed)?;
            QueuePair::new(&completions, &shares[0].receives, depths.send).map_err(failed)?;
        }
        // The queue pairs come before the buffers, which shrink to the locked memory that is left.
        let mut made = Vec::new();
        for &peer in if timing == Timing::AtStart { self.peers } else { &[] } {
            for nth in 0..settings.queue_pairs {
                made.push((ConnectionId { peer, nth }, factory.make(peer).map_err(failed)?));
            }
        }

        let ranks = demux.local.shape.ranks;
        let Buffers { counts, receives, send_pools } =
            buffers::register(device, counts, ranks, thread_pools, &poller_pools)?;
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

        let (me, description) = (demux.rank_name(demux.local.rank), &self.port.description);
        let queue_pairs = match timing {
            Timing::AtStart => format!("{total} queue pairs"),
            Timing::OnFirstUse => format!("up to {total} queue pairs, made on first use,"),
        };
        let receives = counts.receives * pollers.len();
        report!(info, "{me} uses {description}, with {queue_pairs} and {receives} receives");
        let pinned_bytes = counts.bytes(pollers.len(), buffers::count_zones(thread_pools))
            + depths.send_queue_bytes(total)
            + depths.receive_queue_bytes(pollers.len());
        Ok((VerbsDriver::new(connections, pollers, send_pools, self.port, pinned_bytes), factory))
    }
}
