//! The verbs driver: a rank's connections, send buffers and pollers.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::buffers::MESSAGE_BYTES;
use super::connection::Connection;
use super::connector::{Connector, Listener};
use super::factory::ConnectionFactory;
use super::health;
use super::poller::Poller;
use super::port::LocalPort;
use super::send_pool::SendPool;
use super::table::ConnectionTable;
use crate::config::Idle;
use crate::error::{Error, Result};
use crate::memory::scarce_locked_memory;
use crate::platform::thread::{self, ThreadGroup};
use crate::protocol::handshake::Contact;
use crate::protocol::packet::Envelope;
use crate::sys::stack;
use crate::sys::sync::lock;
use crate::sys::verbs::Endpoint;
use crate::transport::net::{
    Bulk, DeviceCounters, Driver, PollerSetup, Polling, PortInUse, Rdma, RdmaTransfer,
};

pub(super) struct VerbsDriver {
    // Declared before the pollers, which must hold the last handles to the connections.
    connections: Arc<ConnectionTable>,
    pollers: Vec<Arc<Poller>>,
    /// The send pool of each local thread, by index.
    send_pools: Vec<Arc<SendPool>>,
    threads: Mutex<ThreadGroup>,
    /// The number of link checks so far. Relaxed: only the watcher uses it.
    checks: AtomicUsize,
    port: LocalPort,
    /// The bytes that the queues and the buffers pin, once all queue pairs are made.
    pinned_bytes: usize,
}

impl VerbsDriver {
    /// Makes a driver whose queue pairs are not connected, and whose pollers do not run yet.
    pub fn new(
        connections: ConnectionTable,
        pollers: Vec<Arc<Poller>>,
        send_pools: Vec<Arc<SendPool>>,
        port: LocalPort,
        pinned_bytes: usize,
    ) -> Self {
        let (connections, (threads, checks)) = (Arc::new(connections), Default::default());
        Self { connections, pollers, send_pools, threads, checks, port, pinned_bytes }
    }

    /// The address of the local queue pair with this number.
    pub fn endpoint_of(&self, queue_pair: u32) -> Endpoint {
        self.port.endpoint_of(queue_pair)
    }

    /// For each rank, the addresses of the local queue pairs that it must connect to at start.
    pub fn endpoints(&self) -> Vec<Vec<(Endpoint, Contact)>> {
        let endpoint = |connection: &Connection| (self.port.endpoint, connection.contact());
        let ranks = 0..self.connections.demux.local.shape.ranks;
        ranks.map(|rank| self.connections.to_rank(rank).map(endpoint).collect()).collect()
    }

    /// Connects the queue pairs to the `endpoints` that each rank has sent at start. It begins behind
    /// its own rank, so that not all ranks resolve one host's address at once.
    pub fn connect(&self, endpoints: &[Vec<(Endpoint, Contact)>]) -> Result<()> {
        let demux = &self.connections.demux;
        for rank in (demux.local.rank..endpoints.len()).chain(0..demux.local.rank) {
            for (connection, &(peer, remote)) in
                self.connections.to_rank(rank).zip(&endpoints[rank])
            {
                connection.connect(&self.port, peer, remote).map_err(|error| {
                    Error::startup(self.port.explain_no_path(&demux.rank_name(rank), &error))
                })?;
            }
        }
        Ok(())
    }

    /// Makes the rank's heaps register their memory with the device.
    pub fn register_heaps(&self) {
        self.connections.demux.local.memory.register_with(self.port.device.clone());
    }

    /// Starts the connector's thread on `cpus`. `listeners` has the address of each rank's listener.
    pub fn start_connector(
        &self,
        listener: Listener,
        listeners: Vec<Option<Endpoint>>,
        factory: ConnectionFactory,
        cpus: &[usize],
    ) -> Result<()> {
        let (table, pollers, port) =
            (self.connections.clone(), self.pollers.clone(), self.port.clone());
        let connector = Connector::new(listener, listeners, factory, table, pollers, port);
        let mut threads = lock(&self.threads);
        let (demux, stop) = (self.connections.demux.clone(), threads.stop_flag());
        threads.add(thread::spawn_low_latency(
            "rankwire-conn",
            cpus,
            stack::min_bytes(),
            move || connector.run(&stop),
            move |why| demux.fail(&format!("cannot connect over verbs: {why}")),
        )?);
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

    /// Proves that every queue pair carries a full packet. Call it once all ranks have connected, and
    /// before the pollers start.
    pub fn verify(&self) -> Result<()> {
        health::verify(&self.connections, &self.port.description)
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
        let pool = &self.send_pools[index];
        let Some(buffer) = pool.copy_of(parts, connection.peer) else {
            return self.reclaim_buffers(pool).map(|()| false);
        };
        let sent = connection.send(buffer)?;
        if !sent {
            // Another thread took the last slot, and a third may have found this buffer missing.
            self.connections.demux.notify_room();
        }
        Ok(sent)
    }

    /// Asks for the completions that give buffers back to `pool`.
    #[cold]
    fn reclaim_buffers(&self, pool: &SendPool) -> io::Result<()> {
        let peers = self.connections.peers();
        let holders = peers.iter().filter(|&&rank| pool.is_held_by(rank));
        holders
            .flat_map(|&rank| self.connections.to_rank(rank))
            .try_for_each(Connection::reclaim_buffers)
    }
}

impl Rdma for VerbsDriver {
    fn start(&self, index: usize, peer: usize, transfer: RdmaTransfer) {
        let id = self.connections.of_lane(index, peer);
        match self.connections.get(id) {
            Some(connection) => self.connections.start(connection, transfer),
            None => self.connections.request(id, Some(transfer)),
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
        scarce_locked_memory()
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

    fn port(&self) -> PortInUse {
        self.port.in_use(self.pinned_bytes)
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
        let id = connections.of_lane(index, envelope.to as usize);
        let attempt = || {
            let Some(connection) = connections.get(id) else {
                connections.request(id, None);
                return false;
            };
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
        lock(&self.threads).stop(|| {
            self.pollers.iter().for_each(|poller| poller.wake());
            self.connections.wakeup.wake();
        });
    }
}

impl Drop for VerbsDriver {
    fn drop(&mut self) {
        self.stop();
    }
}
