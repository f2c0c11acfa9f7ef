//! The connector: the thread that makes a rank's queue pairs on first use, by the
//! [handshake](crate::protocol::handshake) over one datagram queue pair.
//!
//! It is not a poller, because making and connecting a queue pair are system calls that may block for
//! a second, and open connections must not wait for that.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::factory::{ConnectionFactory, explain_shortage};
use super::poller::Poller;
use super::port::{CURE_FOR_NO_PATH, LocalPort};
use super::table::ConnectionTable;
use crate::error::{Error, Result};
use crate::log::report;
use crate::memory::locked_memory;
use crate::platform::clock;
use crate::platform::thread::StopFlag;
use crate::protocol::handshake::{
    ConnectionId, Contact, Datagram, Due, Handshakes, Identity, Reaction, Step,
};
use crate::sys::verbs::{AddressHandle, CompletionChannel, DatagramQueuePair, Endpoint};

/// The time that a peer gets for each queue pair that it may have to make first, since all ranks may
/// turn to it at once.
const TIME_PER_QUEUE_PAIR: Duration = Duration::from_millis(2);
/// The entries of the listener's receive queue, and of its send queue.
const DEPTHS: [usize; 2] = [256, 128];

/// A rank's datagram queue pair, which receives from the moment that it is made.
pub(super) struct Listener {
    queue_pair: DatagramQueuePair,
    channel: Arc<CompletionChannel>,
    identity: Identity,
}

impl Listener {
    /// `nth_channel` is as for [`CompletionChannel::new`].
    pub fn new(port: &LocalPort, identity: Identity, nth_channel: usize) -> Result<Self> {
        let LocalPort { device, path, .. } = port;
        let listen = || {
            // With a Q_Key of the job's own, the device drops the datagrams of other programs.
            let (channel, q_key) =
                (CompletionChannel::new(device, nth_channel)?, identity.job as u32);
            let bytes = size_of::<Datagram>();
            let queue_pair = DatagramQueuePair::new(device, &channel, *path, q_key, bytes, DEPTHS)?;
            Ok(Self { queue_pair, channel, identity })
        };
        listen().map_err(|error: io::Error| {
            Error::startup(format!(
                "cannot make a datagram queue pair on {}: {error}. The locked-memory limit is {}. Raise it, \
                 or set RANKWIRE_CONNECT=start.",
                device.name,
                locked_memory()
            ))
        })
    }

    pub fn number(&self) -> u32 {
        self.queue_pair.number()
    }
}

/// The state of the connector's thread.
pub(super) struct Connector {
    listener: Listener,
    /// The address of each rank's listener, if it has one.
    listeners: Vec<Option<Endpoint>>,
    handshakes: Handshakes,
    /// The moment from which the handshakes' times count.
    start: Instant,
    /// The queue pairs that have been made, open or not.
    made: BTreeMap<ConnectionId, Arc<Connection>>,
    /// Why the last datagram to a rank could not be addressed, if it could not.
    unresolved: BTreeMap<usize, io::Error>,
    factory: ConnectionFactory,
    table: Arc<ConnectionTable>,
    pollers: Vec<Arc<Poller>>,
    port: LocalPort,
}

impl Connector {
    pub fn new(
        listener: Listener,
        listeners: Vec<Option<Endpoint>>,
        factory: ConnectionFactory,
        table: Arc<ConnectionTable>,
        pollers: Vec<Arc<Poller>>,
        port: LocalPort,
    ) -> Self {
        let time_limit = Duration::from_secs(1 << port.path.retries)
            + TIME_PER_QUEUE_PAIR * (listeners.len() * table.per_peer) as u32;
        let handshakes = Handshakes::new(time_limit, listener.identity.rank as u64);
        let (start, (made, unresolved)) = (clock::now(), Default::default());
        Self {
            listener,
            listeners,
            handshakes,
            start,
            made,
            unresolved,
            factory,
            table,
            pollers,
            port,
        }
    }

    /// The connector's main function. It goes on after the rank has failed, so that the watcher can tell
    /// the others.
    pub fn run(mut self, stop: &StopFlag) {
        while !stop.is_set() {
            if let Err(error) = self.serve(stop) {
                return self.table.demux.fail(&format!(
                    "cannot exchange datagrams over {}: {error}. Check that port's link, or set \
                     RANKWIRE_CONNECT=start.",
                    self.port.description
                ));
            }
        }
    }

    /// Handles a batch of datagrams and all that is due, and sleeps if no datagram had come.
    fn serve(&mut self, stop: &StopFlag) -> io::Result<()> {
        let Listener { queue_pair, identity, .. } = &mut self.listener;
        // What came before the arming raises no event, so the poll follows it.
        queue_pair.arm()?;
        let mut received = Vec::new();
        let count = queue_pair.receive(|bytes| received.extend(identity.decode(bytes)))?;
        for (id, step, remote) in received {
            self.react(id, step, remote)?;
        }

        self.table.take_requests().into_iter().for_each(|id| self.handshakes.begin(id));
        for (id, due) in self.handshakes.take_due(clock::since(self.start)) {
            match due {
                // Each send may block, and shutdown waits for this thread.
                _ if stop.is_set() => return Ok(()),
                Due::Send(step) => self.send(id, step)?,
                Due::GiveUp(waited) => self.fail_silent(id.peer, waited),
            }
        }
        if count == 0 {
            let due = self.handshakes.next_due();
            let limit = due.map(|due| due.saturating_sub(clock::since(self.start)));
            self.table.wakeup.wait(&self.listener.channel, limit);
        }
        Ok(())
    }

    /// Responds to a datagram from the end `remote`.
    fn react(&mut self, id: ConnectionId, step: Step, remote: Contact) -> io::Result<()> {
        let listener = self.listeners.get(id.peer).copied().flatten();
        let Some(listener) = listener.filter(|_| id.nth < self.table.per_peer) else {
            return Ok(());
        };
        let Reaction { connect, answer, open } =
            self.handshakes.receive(id, step, clock::since(self.start));
        if connect && !self.connect(id, listener, remote) {
            return Ok(());
        }
        if let Some(step) = answer {
            self.send(id, step)?;
        }
        if open {
            let demux = &self.table.demux;
            let [me, peer] = [demux.local.rank, id.peer].map(|rank| demux.rank_name(rank));
            report!(debug, "{me} has connected queue pair {} to {peer}", id.nth);
            self.table.open(id, self.made[&id].clone());
        }
        Ok(())
    }

    /// Returns the queue pair of a connection, and makes it if there is none. Returns `None`, and fails
    /// the rank, if the device refuses.
    fn queue_pair(&mut self, id: ConnectionId) -> Option<Arc<Connection>> {
        if !self.made.contains_key(&id) {
            match self.factory.make(id.peer) {
                Ok((poller, connection)) => {
                    self.pollers[poller].add(connection.clone());
                    self.made.insert(id, connection);
                }
                Err(error) => {
                    let count = self.factory.made() + 1;
                    self.abandon(id, &explain_shortage(&self.table.device.name, count, &error));
                }
            }
        }
        self.made.get(&id).cloned()
    }

    /// Connects a queue pair to `remote`, on the port of `peer`. Returns false, and fails the rank, if it cannot.
    fn connect(&mut self, id: ConnectionId, peer: Endpoint, remote: Contact) -> bool {
        let Some(connection) = self.queue_pair(id) else { return false };
        let connected = connection.connect(&self.port, peer, remote);
        if let Err(error) = &connected {
            let peer = self.table.demux.rank_name(id.peer);
            self.abandon(id, &self.port.explain_no_path(&peer, error));
        }
        connected.is_ok()
    }

    /// Sends one datagram. If the peer's address cannot be resolved now, it counts as lost.
    fn send(&mut self, id: ConnectionId, step: Step) -> io::Result<()> {
        let Some(connection) = self.queue_pair(id) else { return Ok(()) };
        let remote = self.listeners[id.peer].expect("every peer has a listener");
        match AddressHandle::new(&self.table.device, self.port.path, self.port.endpoint, remote) {
            Ok(address) => {
                self.unresolved.remove(&id.peer);
                let Listener { queue_pair, identity, .. } = &mut self.listener;
                let datagram = identity.encode(id, step, connection.contact());
                queue_pair.send(address.into(), bytemuck::bytes_of(&datagram))
            }
            Err(error) => {
                self.unresolved.insert(id.peer, error);
                Ok(())
            }
        }
    }

    /// Ends a handshake, and fails the rank.
    fn abandon(&mut self, id: ConnectionId, why: &str) {
        self.handshakes.abandon(id);
        self.table.demux.fail(why);
    }

    /// Fails the rank, because `peer` has not answered.
    fn fail_silent(&self, peer: usize, waited: Duration) {
        let unresolved = self.unresolved.get(&peer);
        let cause = unresolved.map(|error| format!(", and its address does not resolve ({error})"));
        self.table.demux.fail(&format!(
            "cannot connect {} to {}: it has not answered in {waited:.1?}{}. See whether that rank still \
             runs, and raise RANKWIRE_RETRIES if it is only slow. {CURE_FOR_NO_PATH}",
            self.port.description,
            self.table.demux.rank_name(peer),
            cause.unwrap_or_default(),
        ));
    }
}
