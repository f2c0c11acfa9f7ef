//! The network over RDMA verbs: reliable-connected queue pairs to each peer rank.

mod connection;
mod health;
mod poller;
mod select;
mod setup;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use connection::{Connection, SendPool};
use poller::Poller;
pub(crate) use setup::Adapter;

use super::network::{DeviceCounters, Exchange, Network, Rdma, Transfer};
use crate::config::Idle;
use crate::error::{Error, Result};
use crate::protocol::packet::Envelope;
use crate::sys::stack;
use crate::sys::sync::lock;
use crate::sys::verbs::{Device, Endpoint, Route};

const MESSAGE_BYTES: usize = 16 << 10;

pub(crate) struct VerbsNetwork {
    /// By peer rank. Declared before the pollers, which must hold the last handles.
    connections: Vec<Vec<Arc<Connection>>>,
    pollers: Vec<Arc<Poller>>,
    /// By the sending thread's index.
    pools: Vec<Arc<SendPool>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    exchange: Arc<Exchange>,
    /// The ranks that it reaches, in order.
    peers: Vec<usize>,
    /// How often the links have been checked.
    checks: AtomicUsize,
    local: Endpoint,
    route: Route,
    device: Arc<Device>,
    port: String,
}

impl VerbsNetwork {
    /// What to tell each rank.
    pub fn endpoints(&self) -> Vec<Vec<Endpoint>> {
        let endpoint = |connection: &Arc<Connection>| Endpoint {
            queue_pair: connection.queue_pair.number(),
            ..self.local
        };
        self.connections.iter().map(|to_peer| to_peer.iter().map(endpoint).collect()).collect()
    }

    /// Connects to what each rank has told, and starts a service thread on each set of CPUs.
    pub fn connect(
        &self,
        endpoints: &[Vec<Endpoint>],
        idle: Idle,
        cpus: &[&[usize]],
    ) -> Result<()> {
        for (connection, &endpoint) in
            self.connections.iter().flatten().zip(endpoints.iter().flatten())
        {
            connection.connect(self.route, self.local, endpoint).map_err(|error| {
                Error::startup(format!(
                    "cannot connect {} to {}: {error}. Check that the two ports reach each other; \
                     choose others with RANKWIRE_DEVICE and RANKWIRE_GID, or set RANKWIRE_TRANSPORT=mpi.",
                    self.port,
                    self.exchange.name(connection.peer),
                ))
            })?;
        }
        for (poller, cpus) in self.pollers.iter().cloned().zip(cpus) {
            let (exchange, main) = (self.exchange.clone(), move || poller.run(idle));
            let fail_job = move |why| exchange.fail(&format!("cannot receive over verbs: {why}"));
            let thread = crate::platform::thread::spawn_low_latency(
                "rankwire-verbs",
                cpus,
                stack::min_bytes(),
                main,
                fail_job,
            )?;
            lock(&self.threads).push(thread);
        }
        Ok(())
    }

    /// A lane keeps to one queue pair, which keeps its order.
    fn connection(&self, index: usize, peer: usize) -> &Connection {
        let (rank, their_index) = self.exchange.local.shape.locate(peer);
        let to_peer = &self.connections[rank];
        &to_peer[(index + their_index) % to_peer.len()]
    }

    fn cannot_post(&self, connection: &Connection, error: &std::io::Error) {
        self.exchange.fail(&format!(
            "cannot send to {} over {}: {error}",
            self.exchange.name(connection.peer),
            self.device.name
        ));
    }
}

impl Rdma for VerbsNetwork {
    fn start(&self, index: usize, peer: usize, transfer: Transfer) {
        let connection = self.connection(index, peer);
        connection.transfer(transfer).unwrap_or_else(|error| self.cannot_post(connection, &error));
    }

    fn check_links(&self) {
        self.check_health();
    }

    fn counters(&self) -> DeviceCounters {
        let none = DeviceCounters {
            registrations: self.device.registrations(),
            ..DeviceCounters::default()
        };
        self.connections.iter().flatten().map(|connection| connection.counters()).fold(
            none,
            |sum, work| DeviceCounters {
                requests: sum.requests + work.requests,
                inline: sum.inline + work.inline,
                signalled: sum.signalled + work.signalled,
                ..sum
            },
        )
    }

    fn port(&self) -> &str {
        &self.port
    }
}

impl Network for VerbsNetwork {
    fn max_packet_bytes(&self) -> usize {
        MESSAGE_BYTES - Envelope::BYTES
    }

    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool {
        let (_, index) = self.exchange.local.shape.locate(envelope.from as usize);
        let connection = self.connection(index, envelope.to as usize);
        let attempt = || {
            let sent =
                connection.send([bytemuck::bytes_of(&envelope), payload], &self.pools[index]);
            sent.inspect_err(|error| self.cannot_post(connection, error)).unwrap_or(false)
        };
        attempt() || {
            self.exchange.note_no_room();
            attempt()
        }
    }

    fn rdma(&self) -> Option<&dyn Rdma> {
        Some(self)
    }

    fn help(&self) {
        self.pollers.iter().for_each(|poller| poller.help());
    }

    fn stop_helping(&self) {
        self.pollers.iter().for_each(|poller| poller.stop_helping());
    }

    fn stop(&self) {
        self.pollers.iter().for_each(|poller| poller.stop());
        for thread in lock(&self.threads).drain(..) {
            // A panic there has failed the job.
            let _ = thread.join();
        }
    }
}

impl Drop for VerbsNetwork {
    fn drop(&mut self) {
        self.stop();
    }
}
