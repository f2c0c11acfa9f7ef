//! The simulated network: one thread that delivers the messages and does the RDMA of all ranks.
//!
//! It keeps the order of each pair of threads, which is all that a driver promises, and otherwise
//! delays as the seed says.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::matching::{self, Unmatched};
use super::registrations::Registrations;
use crate::platform::clock;
use crate::platform::parking::Condvar;
use crate::platform::random::HashMap;
use crate::platform::simulation::rare_delay;
use crate::protocol::packet::Envelope;
use crate::sys::sync::lock;
use crate::transport::net::{Demux, RdmaTransfer, TaggedTransfer};

/// The least time that a message takes.
const LATENCY: Duration = Duration::from_micros(1);
/// How long a sender tries before it gives a link up.
const RETRY_TIME: Duration = Duration::from_millis(500);

/// The properties of a network that a seed chooses.
#[derive(Clone, Copy)]
pub(super) struct Properties {
    pub has_rdma: bool,
    /// Whether the ranks act as under `ulimit -l`, where they register as little as they can.
    pub is_memlock_limited: bool,
    pub max_packet_bytes: usize,
    /// The most messages that a rank may have under way.
    send_queue: usize,
    /// One in so many messages is late.
    late_odds: u32,
}

/// Something that is under way from one rank to another.
pub(super) enum Delivery {
    /// A message with its envelope.
    Message(Vec<u8>),
    /// A request for RDMA, which the target serves when it arrives.
    Transfer(RdmaTransfer),
    /// The news that a transfer has been served.
    Completion(RdmaTransfer),
    /// The bytes of a tagged send, on their way to the receive that has matched it.
    Matched { send: TaggedTransfer, receive: TaggedTransfer },
    /// The news that a tagged send has been received.
    Received(TaggedTransfer),
    /// A test of the link.
    Probe,
    /// The moment at which the sender gives up on something that was lost.
    GiveUp,
}

/// One rank's end of the network.
pub(super) struct Port {
    pub demux: Arc<Demux>,
    pub registrations: Arc<Registrations>,
}

/// What is under way.
struct Traffic {
    random: Rng,
    /// Each delivery with its source and target ranks, by its arrival and then the order of sending.
    arrivals: BTreeMap<(Instant, u64), (usize, usize, Delivery)>,
    sent: u64,
    /// The arrival of the last message between each pair of threads, while it is under way.
    last_arrivals: HashMap<(u32, u32), Instant>,
    /// The messages that each rank has under way.
    queued: Vec<usize>,
    /// The pairs of hosts that lose their link, and when.
    cuts: Vec<([usize; 2], Instant)>,
    unmatched: Unmatched,
    is_closed: bool,
}

/// The network of one simulation.
pub(crate) struct SimulatedNetwork {
    pub(super) properties: Properties,
    /// The host of each rank.
    hosts: Vec<usize>,
    pub(super) ports: Vec<OnceLock<Port>>,
    traffic: Mutex<Traffic>,
    /// Notified when the earliest arrival changes.
    changed: Condvar,
}

impl SimulatedNetwork {
    /// Makes a network for ranks of so many `workers` on these `hosts`.
    pub fn new(mut random: Rng, hosts: Vec<usize>, workers: usize, has_rdma: bool) -> Arc<Self> {
        // Room in a full queue wakes all of a rank's threads, so larger ranks get longer queues.
        let short_queue = hosts.len() * workers.div_ceil(2).pow(2);
        let properties = Properties {
            has_rdma,
            is_memlock_limited: random.u8(..4) == 0,
            max_packet_bytes: [2 << 10, 32 << 10][random.usize(..2)],
            send_queue: [short_queue, 4 * short_queue, usize::MAX][random.usize(..3)],
            late_odds: [2, 8, 64][random.usize(..3)],
        };
        let (arrivals, sent, last_arrivals, cuts, unmatched, is_closed) = Default::default();
        let queued = vec![0; hosts.len()];
        let traffic =
            Traffic { random, arrivals, sent, last_arrivals, queued, cuts, unmatched, is_closed };
        let (ports, traffic) = (hosts.iter().map(|_| OnceLock::new()).collect(), traffic.into());
        Arc::new(Self { properties, hosts, ports, traffic, changed: Condvar::default() })
    }

    /// Loses everything between two hosts, once the time `after` has passed.
    pub fn cut(&self, hosts: [usize; 2], after: Duration) {
        lock(&self.traffic).cuts.extend(clock::now().checked_add(after).map(|time| (hosts, time)));
    }

    /// Makes `run` return. What is under way is lost.
    pub fn close(&self) {
        lock(&self.traffic).is_closed = true;
        self.changed.notify_all();
    }

    /// Delivers each delivery at its time, until the network is closed.
    pub fn run(&self) {
        let mut traffic = lock(&self.traffic);
        while !traffic.is_closed {
            let (now, first) = (clock::now(), traffic.arrivals.first_entry());
            let left = first.as_ref().map_or(Duration::MAX, |first| first.key().0 - now);
            let Some(first) = first.filter(|_| left.is_zero()) else {
                traffic = self.changed.wait(&self.traffic, traffic, left);
                continue;
            };
            let ((arrival, _), (from, to, delivery)) = first.remove_entry();
            let is_lost = self.is_cut(&traffic, from, to);
            if let Delivery::Message(message) = &delivery {
                traffic.forget(from, message, arrival);
            }
            drop(traffic);
            self.arrive(from, to, delivery, is_lost);
            traffic = lock(&self.traffic);
        }
    }

    fn arrive(&self, from: usize, to: usize, delivery: Delivery, is_lost: bool) {
        let [source, target] = [from, to].map(|rank| self.ports[rank].get().expect("it connected"));
        let peer = || source.demux.rank_name(to);
        match delivery {
            Delivery::GiveUp => {
                source.demux.fail(&format!("lost its connection to {}: the link is cut", peer()));
            }
            // The delivery stays with its sender until then, as it would in a device's queue.
            _ if is_lost => {
                let (traffic, now) = (&mut lock(&self.traffic), clock::now());
                self.schedule(traffic, now + RETRY_TIME, from, to, Delivery::GiveUp);
                if !matches!(delivery, Delivery::Message(_) | Delivery::Probe) {
                    self.schedule(traffic, now + 2 * RETRY_TIME, from, to, delivery);
                }
            }
            Delivery::Message(message) => target.demux.deliver_copy(&message),
            Delivery::Transfer(transfer) => match target.registrations.serve(&transfer) {
                Some(()) => self.post(from, to, Delivery::Completion(transfer)),
                None => source.demux.fail(&format!("was refused an RDMA access by {}", peer())),
            },
            Delivery::Completion(transfer) => transfer.finish(),
            Delivery::Matched { send, receive } => {
                matching::copy(&send, &receive);
                receive.finish(&target.demux);
                self.post(from, to, Delivery::Received(send));
            }
            Delivery::Received(send) => send.finish(&source.demux),
            Delivery::Probe => {}
        }
        target.demux.hand_over();
        source.demux.notify_room();
    }

    fn is_cut(&self, traffic: &Traffic, from: usize, to: usize) -> bool {
        let (a, b) = (self.hosts[from], self.hosts[to]);
        let is_between = |hosts| hosts == [a, b] || hosts == [b, a];
        traffic.cuts.iter().any(|&(hosts, time)| is_between(hosts) && time <= clock::now())
    }

    /// Sends a message. Returns false if the rank's send queue is full.
    pub(super) fn send(&self, from: usize, to: usize, envelope: Envelope, payload: &[u8]) -> bool {
        let traffic = &mut *lock(&self.traffic);
        if traffic.queued[from] == self.properties.send_queue {
            return false;
        }
        traffic.queued[from] += 1;
        let arrival = self.draw_arrival(traffic);
        let last = traffic.last_arrivals.entry((envelope.from, envelope.to)).or_insert(arrival);
        *last = arrival.max(*last + Duration::from_nanos(1));
        let (arrival, message) = (*last, [payload, bytemuck::bytes_of(&envelope)].concat());
        self.schedule(traffic, arrival, from, to, Delivery::Message(message));
        true
    }

    /// Sends a delivery that has no order against any other.
    pub(super) fn post(&self, from: usize, to: usize, delivery: Delivery) {
        let traffic = &mut *lock(&self.traffic);
        let arrival = self.draw_arrival(traffic);
        self.schedule(traffic, arrival, from, to, delivery);
    }

    /// Starts the half of a tagged transfer that `rank` has.
    pub(super) fn start_half(&self, rank: usize, half: TaggedTransfer) {
        let matched = lock(&self.traffic).unmatched.add(rank, half);
        if let Some((send, receive)) = matched {
            self.post(receive.peer, send.peer, Delivery::Matched { send, receive });
        }
    }

    /// Probes the links of `rank` that are cut. Probes of the others would change nothing.
    pub(super) fn probe(&self, rank: usize) {
        let cut = (0..self.hosts.len()).find(|&to| self.is_cut(&lock(&self.traffic), rank, to));
        cut.into_iter().for_each(|to| self.post(rank, to, Delivery::Probe));
    }

    fn draw_arrival(&self, Traffic { random, .. }: &mut Traffic) -> Instant {
        let is_late = random.u32(..self.properties.late_odds) == 0;
        let delay = if is_late { rare_delay(random) } else { LATENCY * random.u32(..16) / 16 };
        clock::now() + LATENCY + delay
    }

    fn schedule(
        &self,
        traffic: &mut Traffic,
        at: Instant,
        from: usize,
        to: usize,
        delivery: Delivery,
    ) {
        if traffic.arrivals.first_key_value().is_none_or(|(first, _)| at < first.0) {
            self.changed.notify_all();
        }
        traffic.sent += 1;
        traffic.arrivals.insert((at, traffic.sent), (from, to, delivery));
    }
}

impl Traffic {
    /// Takes a message that has arrived out of the counts of what is under way.
    fn forget(&mut self, from: usize, message: &[u8], arrival: Instant) {
        let (envelope, _) = Envelope::split(message).expect("`send` put it there");
        self.queued[from] -= 1;
        if self.last_arrivals[&(envelope.from, envelope.to)] == arrival {
            self.last_arrivals.remove(&(envelope.from, envelope.to));
        }
    }
}
