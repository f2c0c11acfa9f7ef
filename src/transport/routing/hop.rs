//! A gateway's state for one hop: from batches to bundles, and from bundles to messages.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::protocol::routing::bundle::Cursor;
use crate::protocol::routing::credit::{HopCredit, Outlet};
use crate::protocol::routing::limits::Limits;
use crate::protocol::routing::record::{Header, Kind, Record};
use crate::protocol::routing::sorter::{Sort, Sorter};
use crate::protocol::routing::topology::{Place, Topology};
use crate::sys::sync::lock;
use crate::transport::local::{LocalRank, LocalRouting};
use crate::transport::net::Mux;

/// The most hosts that a job may have for a hop to keep its memory while it is empty.
const MAX_KEPT_HOPS: usize = 32;

/// What the hops of one rank share.
pub(super) struct Gateways {
    pub local: Arc<LocalRank>,
    pub routing: Arc<LocalRouting>,
    pub mux: Option<Arc<Mux>>,
    pub limits: Limits,
    /// The cost of all parked bundles. Relaxed: `held_senders` orders what depends on it.
    parked: AtomicUsize,
    crowding: usize,
    max_parked: usize,
    /// The slots of the threads that are held back until half of `max_parked` has left.
    held_senders: Mutex<BTreeSet<u16>>,
}

impl Gateways {
    pub fn new(local: Arc<LocalRank>, mux: Option<Arc<Mux>>, limits: Limits) -> Self {
        let routing = local.routing.clone().expect("the job is routed");
        let LocalRouting { topology, host, stripes, .. } = &*routing;
        let threads = topology.slots(*host).div_ceil(stripes.len()).max(local.shape.workers + 1);
        let (parked, held_senders) = Default::default();
        Self {
            crowding: limits.crowding(threads),
            max_parked: limits.parked(threads),
            local,
            routing,
            mux,
            limits,
            parked,
            held_senders,
        }
    }

    #[inline]
    pub fn topology(&self) -> &Topology {
        &self.routing.topology
    }

    /// Holds back the threads that have calls in a bundle which is parked past the limit.
    #[cold]
    fn hold_senders(&self, bundle: Record<'_>) {
        let first = self.topology().stripes()[bundle.header.stripe as usize].slots.start;
        let (mut held, mut cursor) = (lock(&self.held_senders), Cursor::default());
        while let Some((sender, _)) = cursor.next(bundle.body()) {
            let slot = first + u16::from(sender);
            if self.parked.load(Ordering::Relaxed) > self.max_parked && held.insert(slot) {
                // Relaxed, here and below: it guards no memory, and the doorbell orders it against sleep.
                self.routing.queues.holds(slot).fetch_add(1, Ordering::Relaxed);
            }
        }
    }

    #[cold]
    fn release_senders(&self) {
        for slot in std::mem::take(&mut *lock(&self.held_senders)) {
            self.routing.queues.holds(slot).fetch_sub(1, Ordering::Relaxed);
            self.local.ring_slot(slot);
        }
    }
}

/// The way from one stripe to one host.
pub(super) struct Hop {
    /// What its bundles have in common. The epoch only grows.
    sort: Sort,
    /// The batches and packets that have come, and their cost.
    unsorted: Vec<u8>,
    unsorted_cost: usize,
    credit: HopCredit,
    messages: Messages,
    /// True if the hop is in its router's list of those that wait for the flush interval, or for room.
    pub is_late: bool,
    pub is_blocked: bool,
}

/// What a hop has for the network.
struct Messages {
    /// The rank that they go to, or `None` if the hop leads to this host.
    receiver: Option<usize>,
    open: Vec<u8>,
    /// Those that found no room. Credit bounds them.
    backlog: VecDeque<Vec<u8>>,
}

impl Hop {
    pub fn new(gateways: &Gateways, stripe: u32, host: u16) -> Self {
        let (topology, limits) = (gateways.topology(), gateways.limits);
        let sort = Sort {
            header: Header::new(Kind::BUNDLE, stripe, Place { host, slot: 0 }, 0),
            first_sender: topology.stripes()[stripe as usize].slots.start,
            slots: topology.slots(host),
            max_bytes: limits.message,
        };
        let receiver = (host != gateways.routing.host).then(|| topology.receiver(stripe, host));
        Self {
            sort,
            unsorted: Vec::new(),
            unsorted_cost: 0,
            credit: HopCredit::new(limits, sort.slots),
            messages: Messages { receiver, open: Vec::new(), backlog: VecDeque::new() },
            is_late: false,
            is_blocked: false,
        }
    }

    /// Takes a batch or a packet. Returns true if enough has come to sort it.
    pub fn add(&mut self, gateways: &Gateways, record: Record<'_>) -> bool {
        if record.header.len > 0 {
            self.unsorted.extend_from_slice(record.bytes);
            self.unsorted_cost += record.bytes.len() + record.header.amount as usize;
            self.sort.header.epoch = self.sort.header.epoch.max(record.header.epoch);
        }
        self.unsorted_cost >= gateways.limits.sort()
    }

    /// Sorts what has come, and sends the messages that it fills.
    pub fn sort(&mut self, gateways: &Gateways, sorter: &mut Sorter) {
        let outlet = &mut HopOutlet(gateways, &mut self.messages);
        sorter.sort(&self.sort, &self.unsorted, &mut |bundle| self.credit.offer(bundle, outlet));
        self.unsorted.clear();
        self.unsorted_cost = 0;
    }

    /// Sends all that has credit and room.
    pub fn flush(&mut self, gateways: &Gateways, sorter: &mut Sorter) {
        self.sort(gateways, sorter);
        self.messages.send_open(gateways);
        if gateways.topology().hosts.count() > MAX_KEPT_HOPS {
            (self.unsorted, self.messages.open) = (Vec::new(), Vec::new());
        }
    }

    /// Takes credit for one of this hop's channels. Returns true if bundles were waiting for it.
    pub fn add_credit(&mut self, gateways: &Gateways, credit: Header) -> bool {
        self.credit.add(credit, &mut HopOutlet(gateways, &mut self.messages))
    }

    /// Takes along credit for a channel that leads the other way.
    pub fn carry_credit(&mut self, gateways: &Gateways, credit: Header) {
        self.messages.append(gateways, credit.bytes());
    }

    /// Sends what the network had no room for. Returns true if it sent anything.
    pub fn drain(&mut self, gateways: &Gateways) -> bool {
        let Messages { receiver, backlog, .. } = &mut self.messages;
        let before = backlog.len();
        while backlog.pop_front_if(|message| transmit(gateways, *receiver, message)).is_some() {}
        backlog.len() < before
    }

    /// Whether it holds anything that only a flush would send.
    pub fn has_unsent(&self) -> bool {
        !self.unsorted.is_empty() || !self.messages.open.is_empty()
    }

    pub fn has_backlog(&self) -> bool {
        !self.messages.backlog.is_empty()
    }
}

impl Messages {
    fn append(&mut self, gateways: &Gateways, record: &[u8]) {
        if self.open.len() + record.len() > gateways.limits.message {
            self.send_open(gateways);
        }
        self.open.extend_from_slice(record);
    }

    fn send_open(&mut self, gateways: &Gateways) {
        if self.open.is_empty()
            || self.backlog.is_empty() && transmit(gateways, self.receiver, &mut self.open)
        {
            self.open.clear();
        } else {
            self.backlog.push_back(std::mem::take(&mut self.open));
        }
    }
}

fn transmit(gateways: &Gateways, receiver: Option<usize>, message: &mut Vec<u8>) -> bool {
    let (mux, rank) = gateways.mux.as_ref().zip(receiver).expect("only other hosts get messages");
    mux.send_routed(rank, message)
}

struct HopOutlet<'a>(&'a Gateways, &'a mut Messages);

impl Outlet for HopOutlet<'_> {
    fn send(&mut self, record: Record<'_>) {
        match self.1.receiver {
            Some(_) => self.1.append(self.0, record.bytes),
            None => self.0.local.post_to_thread(record.header.slot, record.bytes),
        }
    }

    fn note_parked(&mut self, bundle: Record<'_>, is_parked: bool) {
        let (gateways, cost) = (self.0, bundle.header.amount as usize);
        if !is_parked {
            let (before, half) =
                (gateways.parked.fetch_sub(cost, Ordering::Relaxed), gateways.max_parked / 2);
            if before > half && before - cost <= half {
                gateways.release_senders();
            }
        } else if gateways.parked.fetch_add(cost, Ordering::Relaxed) + cost > gateways.max_parked {
            gateways.hold_senders(bundle);
        }
    }

    fn is_crowded(&self) -> bool {
        self.0.parked.load(Ordering::Relaxed) > self.0.crowding
    }

    fn set_refused(&mut self, stripe: u32, target: Place, is_refused: bool) {
        let LocalRouting { topology, queues, stripes, .. } = &*self.0.routing;
        let nth = (stripe - stripes.start) as usize;
        let (word, bit) = queues.refusal_bit(nth, topology.id(target));
        let count = queues.refusals(nth, target.host);
        // Relaxed, all: they guard no memory, and the doorbells order them against sleep.
        word.fetch_xor(bit, Ordering::Relaxed);
        if is_refused {
            count.fetch_add(1, Ordering::Relaxed);
        } else {
            count.fetch_sub(1, Ordering::Relaxed);
            let senders = topology.stripes()[stripe as usize].slots.clone();
            senders.for_each(|slot| self.0.local.ring_slot(slot));
        }
    }
}
