//! Opening a device, and making its queues and buffers within its limits.

use std::collections::HashMap;
use std::io;
use std::net::Ipv6Addr;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::connection::{Connection, SendPool};
use super::poller::{Poller, Queues};
use super::select::{self, FabricKind};
use super::{MESSAGE_BYTES, VerbsNetwork};
use crate::config::{CompletionQueues, Settings};
use crate::error::{Error, Result};
use crate::log::report;
use crate::memory::{Packet, PacketPool, Registered, Registrar, RemoteKey, locked_memory};
use crate::sys::mapping::{Mapping, locked_memory_limit};
use crate::sys::verbs::{
    self, Channel, CompletionQueue, Device, Endpoint, Gid, Port, QueuePair, RemoteAccess, Route,
    SharedReceiveQueue,
};
use crate::transport::network::Exchange;
use crate::units::Size;

const SEND_DEPTH: usize = 128;
const MIN_SEND_DEPTH: usize = 4;
/// Receive buffers for each service thread, and half as many send buffers for each zone.
const RECEIVE_BUFFERS: usize = 256;
const MIN_RECEIVE_BUFFERS: usize = 8;

/// The port that a rank will use.
pub(crate) struct Adapter {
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
            let completions = CompletionQueue::new(&Channel::new(&device)?, 2 * MIN_SEND_DEPTH)?;
            let receives = SharedReceiveQueue::new(&device, MIN_SEND_DEPTH)?;
            QueuePair::new(&completions, &receives, MIN_SEND_DEPTH).map(|_| device)
        };
        let device = probe().map_err(|error| {
            format!("{} cannot make a reliable-connected queue pair with a shared receive queue: {error}", port.device)
        })?;
        Ok(Self { device, port, gid })
    }

    /// Equal for ports that can talk to each other.
    pub fn fabric(&self) -> String {
        match FabricKind::of(&self.gid) {
            FabricKind::InfiniBand => {
                format!("the InfiniBand subnet {:x}", u128::from_be_bytes(self.gid.raw) >> 64)
            }
            kind => format!("{kind:?}"),
        }
    }

    /// Makes the queue pairs to `peers`, and posts the receives. `sender_zones` has the allocator
    /// of each of the rank's threads, and `poller_zones` that of each polling thread.
    pub fn prepare(
        self,
        exchange: &Arc<Exchange>,
        settings: &Settings,
        peers: &[usize],
        sender_zones: &[Arc<PacketPool>],
        poller_zones: &[Arc<PacketPool>],
    ) -> Result<VerbsNetwork> {
        let Self { device, port, gid } = self;
        let total = peers.len() * settings.queue_pairs;
        let poller_zones = &poller_zones[..poller_zones.len().min(total)];
        let per_completion_queue = match settings.completion_queues {
            CompletionQueues::Shared => total.div_ceil(poller_zones.len()),
            CompletionQueues::PerQueuePair => 1,
        };
        let limits = [
            device.most_queue_pairs,
            device.most_send_requests,
            device.most_receive_requests,
            device.most_completions,
        ];
        let depths = Depths::fit(&device.name, limits, total, per_completion_queue)?;
        let failed = |error: io::Error| {
            Error::startup(format!(
                "cannot make {total} queue pairs on {}: {error}. The locked-memory limit is {}. \
                 Raise it, or use fewer ranks with more workers each.",
                device.name,
                locked_memory()
            ))
        };

        let new_queues = |_| {
            let (channel, receives) =
                (Channel::new(&device)?, SharedReceiveQueue::new(&device, depths.receive)?);
            Ok(Queues { connections: HashMap::new(), completions: Vec::new(), receives, channel })
        };
        let mut shares: Vec<_> =
            poller_zones.iter().map(new_queues).collect::<io::Result<_>>().map_err(failed)?;
        let scratch =
            Arc::new(poller_zones[0].registered(&device, 1, 64).map_err(failed)?.remove(0));
        let mut connections = vec![Vec::new(); exchange.local.shape.ranks];
        for nth in 0..total {
            let peer = peers[nth / settings.queue_pairs];
            let share = &mut shares[nth % poller_zones.len()];
            connections[peer].push(
                add_connection(share, peer, depths, per_completion_queue, &scratch)
                    .map_err(failed)?,
            );
        }

        let (receive_buffers, pools) =
            register(&device, depths.receive, sender_zones, poller_zones)?;
        let new_poller = |(queues, buffers)| {
            Poller::new(exchange.clone(), device.name.clone(), queues, buffers).map(Arc::new)
        };
        let pollers = shares
            .into_iter()
            .zip(receive_buffers)
            .map(new_poller)
            .collect::<io::Result<_>>()
            .map_err(failed)?;
        let (address, kind) = (Ipv6Addr::from(gid.raw), FabricKind::of(&gid));
        let described = format!(
            "{} port {}, GID {} ({address}, {kind:?})",
            port.device, port.number, gid.index
        );
        let me = exchange.name(exchange.local.rank);
        report!(info, "{me} uses {described}, with {total} queue pairs");
        exchange.local.memory.register_with(device.clone());
        Ok(VerbsNetwork {
            connections,
            pollers,
            pools,
            threads: Mutex::default(),
            exchange: exchange.clone(),
            peers: peers.to_vec(),
            checks: Default::default(),
            local: Endpoint {
                queue_pair: 0,
                lid: port.lid,
                gid: gid.raw,
                mtu: port.mtu,
                // Inside an InfiniBand subnet the LID is enough, unless the settings ask for a GID.
                needs_grh: port.needs_grh || settings.gid.is_some(),
                most_reads: device.most_reads,
                largest_message: port.largest_message,
            },
            route: Route { port: port.number, gid_index: gid.index, retries: settings.retries },
            device,
            port: described,
        })
    }
}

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
        total: usize,
        per_completion_queue: usize,
    ) -> Result<Self> {
        let [queue_pairs, sends, receives, completions] = limits;
        let receive = RECEIVE_BUFFERS.min(receives).min(completions / 2);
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

fn add_connection(
    share: &mut Queues,
    peer: usize,
    depths: Depths,
    per_completion_queue: usize,
    scratch: &Arc<Packet>,
) -> io::Result<Arc<Connection>> {
    if share.connections.len().is_multiple_of(per_completion_queue) {
        let entries = depths.receive + per_completion_queue * depths.send;
        share.completions.push(CompletionQueue::new(&share.channel, entries)?);
    }
    let completions = share.completions.last().expect("one was just made");
    let queue_pair = QueuePair::new(completions, &share.receives, depths.send)?;
    let connection = Arc::new(Connection::new(queue_pair, peer, depths.send, scratch.clone()));
    share.connections.insert(connection.queue_pair.number(), connection.clone());
    Ok(connection)
}

/// Receive buffers for each polling thread, and a send pool for each sending thread.
type Buffers = (Vec<Vec<Packet>>, Vec<Arc<SendPool>>);

/// Registers all the buffers. Their number is halved until they leave half of the locked-memory
/// limit to the program, and then until the kernel admits them.
fn register(
    device: &Arc<Device>,
    mut count: usize,
    sender_zones: &[Arc<PacketPool>],
    poller_zones: &[Arc<PacketPool>],
) -> Result<Buffers> {
    let first_in_zone =
        |zone| sender_zones.iter().position(|other| Arc::ptr_eq(other, zone)).expect("itself");
    let attempt = |count: usize| -> io::Result<Buffers> {
        let receives =
            poller_zones.iter().map(|zone| zone.registered(device, count, MESSAGE_BYTES));
        let receives = receives.collect::<io::Result<_>>()?;
        let mut pools: Vec<Arc<SendPool>> = Vec::new();
        for zone in sender_zones {
            let pool = match pools.get(first_in_zone(zone)) {
                Some(shared) => shared.clone(),
                None => {
                    let pool = SendPool::new(count / 2);
                    zone.registered(device, count / 2, MESSAGE_BYTES)?
                        .into_iter()
                        .for_each(|block| drop(pool.push(block)));
                    Arc::new(pool)
                }
            };
            pools.push(pool);
        }
        Ok((receives, pools))
    };
    let is_first = |&(index, zone): &(usize, _)| first_in_zone(zone) == index;
    let zones = sender_zones.iter().enumerate().filter(is_first).count();
    let bytes = |count: usize| (poller_zones.len() * count + zones * count / 2) * MESSAGE_BYTES;
    let share = locked_memory_limit().map_or(usize::MAX, |limit| limit / 2);
    while bytes(count) > share && count / 2 >= MIN_RECEIVE_BUFFERS {
        count /= 2;
    }
    loop {
        match attempt(count) {
            Ok(buffers) => return Ok(buffers),
            Err(_) if count / 2 >= MIN_RECEIVE_BUFFERS => count /= 2,
            Err(error) => {
                return Err(Error::startup(format!(
                    "cannot register {} with {} ({error}): the locked-memory limit is {}. Raise it (ulimit -l \
                     unlimited, in the environment that mpirun gives the ranks), or set RANKWIRE_TRANSPORT=mpi.",
                    Size(bytes(count)),
                    device.name,
                    locked_memory(),
                )));
            }
        }
    }
}

impl Registrar for Arc<Device> {
    fn register_range(
        &self,
        memory: &Arc<Mapping>,
        range: &Range<usize>,
        exposed: bool,
    ) -> io::Result<Registered> {
        let remote = if exposed { RemoteAccess::ReadAndWrite } else { RemoteAccess::Read };
        let registration = self.register(memory, range.start, range.len(), remote)?;
        Ok(Registered {
            local_key: registration.local_key(),
            remote_key: RemoteKey::from_bits(registration.remote_key().into()),
            _owner: Arc::new(registration),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_shrink_to_the_device_or_the_job_is_refused() {
        let fit = |limits, total| Depths::fit("a", limits, total, total);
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
