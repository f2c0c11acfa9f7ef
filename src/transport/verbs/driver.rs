//! The verbs driver: a rank's connections, send buffers and pollers.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::buffers::MESSAGE_BYTES;
use super::connection::Connection;
use super::health;
use super::poller::Poller;
use super::send_pool::SendPool;
use super::table::ConnectionTable;
use crate::config::Idle;
use crate::error::{Error, Result};
use crate::platform::thread::{self, ThreadGroup};
use crate::protocol::packet::Envelope;
use crate::sys::mapping::locked_memory_limit;
use crate::sys::stack;
use crate::sys::sync::lock;
use crate::sys::verbs::{Endpoint, PathAttributes};
use crate::transport::net::{
    Bulk, DeviceCounters, Driver, PollerSetup, Polling, Rdma, RdmaTransfer,
};

/// The addresses of the port that a rank uses.
pub(super) struct LocalPort {
    /// The address of each local queue pair, but for its number.
    pub endpoint: Endpoint,
    pub path: PathAttributes,
    /// The device, port and GID, in words.
    pub description: String,
}

pub(super) struct VerbsDriver {
    // Declared before the pollers, which must hold the last handles to the connections.
    connections: ConnectionTable,
    pollers: Vec<Arc<Poller>>,
    /// The send pool of each local thread, by index.
    send_pools: Vec<Arc<SendPool>>,
    threads: Mutex<ThreadGroup>,
    /// The number of link checks so far. Relaxed: only the watcher uses it.
    checks: AtomicUsize,
    port: LocalPort,
}

impl VerbsDriver {
    /// Makes a driver whose queue pairs are not connected, and whose pollers do not run yet.
    pub fn new(
        connections: ConnectionTable,
        pollers: Vec<Arc<Poller>>,
        send_pools: Vec<Arc<SendPool>>,
        port: LocalPort,
    ) -> Self {
        let (threads, checks) = Default::default();
        Self { connections, pollers, send_pools, threads, checks, port }
    }

    /// For each rank, the addresses of the local queue pairs that it must connect to.
    pub fn endpoints(&self) -> Vec<Vec<Endpoint>> {
        let endpoint = |connection: &Arc<Connection>| Endpoint {
            queue_pair: connection.queue_pair.number(),
            ..self.port.endpoint
        };
        let by_rank = self.connections.by_rank.iter();
        by_rank.map(|to_peer| to_peer.iter().map(endpoint).collect()).collect()
    }

    /// Connects the queue pairs to the `endpoints` that each rank has sent.
    pub fn connect(&self, endpoints: &[Vec<Endpoint>]) -> Result<()> {
        let LocalPort { endpoint: local, path, description } = &self.port;
        for (connection, &remote) in self.connections.iter().zip(endpoints.iter().flatten()) {
            connection.connect(*path, *local, remote).map_err(|error| {
                Error::startup(format!(
                    "cannot connect {description} to {}: {error}. Check that the two ports reach each other; \
                     choose others with RANKWIRE_DEVICE and RANKWIRE_GID, or set RANKWIRE_TRANSPORT=mpi.",
                    self.connections.demux.rank_name(connection.peer),
                ))
            })?;
        }
        Ok(())
    }

    /// Starts the thread of each poller.
    pub fn start_pollers(&self, idle: Idle, setups: &[PollerSetup<'_>]) -> Result<()> {
        let mut threads = lock(&self.threads);
        for (poller, setup) in self.pollers.iter().cloned().zip(setups) {
            let (demux, stop) = (self.connections.demux.clone(), threads.stop_flag());
            threads.add(thread::spawn_low_latency(
                "rankwire-verbs",
                setup.cpus,
                stack::min_bytes(),
                move || poller.run(idle, &stop),
                move |why| demux.fail(&format!("cannot receive over verbs: {why}")),
            )?);
        }
        Ok(())
    }

    /// Proves that every queue pair carries a packet. Call it once all ranks have connected.
    pub fn verify(&self) -> Result<()> {
        health::verify(&self.connections, &self.port.description, || {
            _ = self.progress(&mut Polling::all())
        })
    }

    /// Sends `parts` as one message of the local thread `index`. Returns false if there is no slot or
    /// no buffer for it. A completion is then on its way.
    fn try_send(
        &self,
        index: usize,
        connection: &Connection,
        parts: [&[u8]; 2],
    ) -> io::Result<bool> {
        if connection.is_full() {
            return Ok(false);
        }
        if parts[0].len() + parts[1].len() <= connection.queue_pair.inline_bytes {
            return connection.send_inline(parts);
        }
        let (pool, by_rank) = (&self.send_pools[index], &self.connections.by_rank);
        let Some(buffer) = pool.copy_of(parts, connection.peer) else {
            let mut holders = pool.holders().flat_map(|rank| &by_rank[rank]);
            return holders.try_for_each(|each| each.reclaim_buffers()).map(|()| false);
        };
        let sent = connection.send(buffer)?;
        if !sent {
            // Another thread took the last slot, and a third may have found this buffer missing.
            self.connections.demux.notify_room();
        }
        Ok(sent)
    }
}

impl Rdma for VerbsDriver {
    fn start(&self, index: usize, peer: usize, transfer: RdmaTransfer) {
        let connection = self.connections.of_lane(index, peer);
        if let Err(error) = connection.transfer(transfer) {
            self.connections.fail_post(connection, &error);
        }
    }

    fn check_links(&self) {
        health::handle_events(&self.connections, self.port.path.port);
        health::probe_some(&self.connections, self.checks.fetch_add(1, Ordering::Relaxed));
        for connection in self.connections.iter() {
            if let Err(error) = connection.reclaim_buffers() {
                self.connections.fail_post(connection, &error);
            }
        }
        self.connections.demux.local.memory.trim_registrations();
    }

    fn is_memlock_limited(&self) -> bool {
        locked_memory_limit().is_some()
    }

    fn counters(&self) -> DeviceCounters {
        let registrations = self.connections.device.registrations();
        let mut total = DeviceCounters { registrations, ..DeviceCounters::default() };
        for counters in self.connections.iter().map(Connection::counters) {
            total.requests += counters.requests;
            total.inline += counters.inline;
            total.signalled += counters.signalled;
        }
        total
    }

    fn port(&self) -> &str {
        &self.port.description
    }
}

impl Driver for VerbsDriver {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn max_packet_bytes(&self) -> usize {
        MESSAGE_BYTES - Envelope::BYTES
    }

    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool {
        let connections = &self.connections;
        let (_, index) = connections.demux.local.shape.locate(envelope.from as usize);
        let connection = connections.of_lane(index, envelope.to as usize);
        let attempt = || {
            let sent = self.try_send(index, connection, [payload, bytemuck::bytes_of(&envelope)]);
            sent.inspect_err(|error| connections.fail_post(connection, error)).unwrap_or(false)
        };
        attempt() || {
            connections.demux.request_room();
            attempt()
        }
    }

    fn bulk(&self) -> Bulk<'_> {
        Bulk::Rdma(self)
    }

    fn progress(&self, _: &mut Polling) -> bool {
        self.pollers.iter().for_each(|poller| poller.progress());
        false
    }

    fn prepare_to_sleep(&self) {
        self.pollers.iter().for_each(|poller| poller.end_standby());
    }

    fn stop(&self) {
        lock(&self.threads).stop(|| self.pollers.iter().for_each(|poller| poller.wake()));
    }
}

impl Drop for VerbsDriver {
    fn drop(&mut self) {
        self.stop();
    }
}
