//! The router: a rank's gateways, and its share of the messages that reach its host.
//!
//! Each hop has a lock, so the threads of a rank sort for different hosts at once. Locks are taken in
//! the order of the fields of [`Router`]. Its flags are Relaxed: each hints at what a lock guards, and
//! the router thread's doorbell orders them against its sleep.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::hop::{Gateways, Hop};
use crate::protocol::routing::limits::{Limits, MAX_MESSAGE_BYTES};
use crate::protocol::routing::record::{Header, Kind, Record};
use crate::protocol::routing::sorter::Sorter;
use crate::protocol::routing::topology::Topology;
use crate::sync::doorbell::Doorbell;
use crate::sync::primitives::AtomicU32;
use crate::sys::sync::lock;
use crate::transport::local::{LocalRank, LocalRouting};
use crate::transport::net::Mux;
use crate::transport::shm::{QueueOwner, QueueReader};

/// The most messages, and about the most bytes of the rank's queue, that one `serve` takes.
const MESSAGES_PER_TURN: usize = 16;
const BYTES_PER_TURN: usize = 64 << 10;

/// The number of a hop among those of this host's stripes.
type HopNumber = u32;

/// What a hop must do once it has taken a record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Next {
    Wait,
    Sort,
    Flush,
}

/// Some hops, in a list that is seldom empty for long, or seldom not.
#[derive(Default)]
struct HopList {
    hops: Mutex<Vec<HopNumber>>,
    has_any: AtomicBool,
}

impl HopList {
    /// Returns true if it is the first.
    fn push(&self, hop: HopNumber) -> bool {
        let mut hops = lock(&self.hops);
        hops.push(hop);
        !self.has_any.swap(true, Ordering::Relaxed)
    }

    fn take(&self) -> Vec<HopNumber> {
        let mut hops = lock(&self.hops);
        self.has_any.store(false, Ordering::Relaxed);
        std::mem::take(&mut hops)
    }

    #[inline]
    fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Relaxed)
    }
}

/// What one thread needs to do the router's work.
#[derive(Default)]
pub(crate) struct RouterScratch {
    sorter: Sorter,
    /// The hops that have taken records in this turn, and have more to do.
    due: Vec<(HopNumber, Next)>,
}

/// The routing that one rank does for its host.
pub(crate) struct Router {
    pub(super) gateways: Gateways,
    /// Held from taking a message until its lock in `passing` is held.
    taking: Mutex<()>,
    /// Keeps the order of one rank's messages, while those of others are passed on beside them.
    passing: [Mutex<()>; 32],
    /// The rank's queue, which has the records of other ranks' threads.
    reader: Mutex<QueueReader>,
    has_rest: AtomicBool,
    /// The hops of the host's stripes. Only those that this rank is the gateway of are ever made.
    hops: Box<[OnceLock<Box<Mutex<Hop>>>]>,
    /// The hops that wait for the flush interval, and those that wait for room on the network.
    late: HopList,
    blocked: HopList,
    /// Set when a thread other than the router thread polls for its work.
    pub(super) is_helped: AtomicBool,
    /// The word that the router thread sleeps on while it is helped.
    nap: AtomicU32,
}

impl Router {
    pub fn new(local: &Arc<LocalRank>, mux: Option<Arc<Mux>>) -> Option<Arc<Self>> {
        let LocalRouting { topology, queues, stripes, position, lane_bytes, .. } =
            &**local.routing.as_ref()?;
        let message = mux.as_ref().map_or(MAX_MESSAGE_BYTES, |mux| mux.max_message_bytes());
        let limits = Limits::new(*lane_bytes, topology.stripes().len(), message);
        let (taking, passing, has_rest, late, blocked, is_helped, nap) = Default::default();
        let router = Arc::new(Self {
            gateways: Gateways::new(local.clone(), mux.clone(), limits),
            taking,
            passing,
            reader: queues.reader(QueueOwner::Rank(*position)).into(),
            has_rest,
            hops: (0..stripes.len() * topology.hosts.count()).map(|_| OnceLock::new()).collect(),
            late,
            blocked,
            is_helped,
            nap,
        });
        let weak = Arc::downgrade(&router);
        let route =
            move || _ = weak.upgrade().map(|router| router.serve(&mut Default::default(), false));
        mux.inspect(|mux| mux.demux.route_with(route));
        Some(router)
    }

    #[inline]
    pub fn routing(&self) -> &LocalRouting {
        &self.gateways.routing
    }

    #[inline]
    pub fn topology(&self) -> &Topology {
        self.gateways.topology()
    }

    #[inline]
    pub fn limits(&self) -> Limits {
        self.gateways.limits
    }

    pub(super) fn nap(&self) -> Doorbell<'_> {
        Doorbell(&self.nap)
    }

    /// Takes a batch or a packet of one of this rank's threads, for a hop of this rank.
    pub(super) fn submit(&self, record: Record<'_>, scratch: &mut RouterScratch) {
        let number = self.hop_number(record.header.stripe, record.header.host);
        self.with_hop(number, |hop| {
            let next = self.add(hop, record);
            self.go_on(hop, next, &mut scratch.sorter);
        });
    }

    /// Sends the credit of one of this rank's threads on its way.
    pub(super) fn return_credit(&self, credit: Header, scratch: &mut RouterScratch) {
        self.pass_credit(credit, &mut scratch.due);
        self.finish_turn(scratch);
    }

    /// Whether `serve` may find work. It takes no lock.
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.has_messages() || self.has_records() || self.blocked.has_any()
    }

    #[inline]
    fn has_messages(&self) -> bool {
        self.gateways.mux.as_ref().is_some_and(|mux| mux.demux.has_routed())
    }

    #[inline]
    fn has_records(&self) -> bool {
        let LocalRouting { queues, position, .. } = self.routing();
        queues.unread(QueueOwner::Rank(*position)) > 0 || self.has_rest.load(Ordering::Relaxed)
    }

    /// Does a bounded share of the router's work. Returns true if there was any. Unless it
    /// `is_last_resort`, it leaves alone what another thread has begun.
    #[inline(never)]
    pub fn serve(&self, scratch: &mut RouterScratch, is_last_resort: bool) -> bool {
        let mut has_worked = false;
        for _ in (0..MESSAGES_PER_TURN).take_while(|_| self.has_messages()) {
            let Some(taking) = acquire(&self.taking, is_last_resort) else { break };
            has_worked |= self.take_message(taking, &mut scratch.due);
        }
        self.gateways.mux.iter().for_each(|mux| mux.demux.hand_over_routed());
        // The last resort must not miss what another thread leaves as it lets the lock go.
        if (is_last_resort || self.has_records())
            && let Some(mut reader) = acquire(&self.reader, is_last_resort)
        {
            has_worked |= reader.read(|records| self.take_records(records, &mut scratch.due));
            self.has_rest.store(reader.has_rest(), Ordering::Relaxed);
        }
        self.finish_turn(scratch);
        if self.blocked.has_any() {
            for number in self.blocked.take() {
                self.with_hop(number, |hop| {
                    hop.is_blocked = false;
                    has_worked |= hop.drain(&self.gateways);
                });
            }
        }
        has_worked
    }

    /// Whether any hop waits for the flush interval.
    pub(super) fn has_late_hops(&self) -> bool {
        self.late.has_any()
    }

    /// Flushes the hops that wait for the flush interval.
    pub fn flush_late_hops(&self, scratch: &mut RouterScratch) {
        for number in self.late.take() {
            self.with_hop(number, |hop| {
                hop.is_late = false;
                hop.flush(&self.gateways, &mut scratch.sorter);
            });
        }
    }

    /// Passes on the records of one message from another host. Returns false if there is none.
    fn take_message(&self, taking: MutexGuard<'_, ()>, due: &mut Vec<(HopNumber, Next)>) -> bool {
        let demux = &self.gateways.mux.as_ref().expect("it has messages").demux;
        demux.take_routed(|from, mut message| {
            let _passing = lock(&self.passing[from % self.passing.len()]);
            drop(taking);
            while !message.is_empty() {
                match Record::next(&mut message).filter(|record| self.is_valid(record.header)) {
                    None => return demux.fail_damaged(),
                    Some(Record { header, .. }) if is_credit(header) => {
                        self.pass_credit(header, due)
                    }
                    Some(record) => {
                        self.gateways.local.post_to_thread(record.header.slot, record.bytes);
                    }
                }
            }
        })
    }

    /// Whether a record from the network is of a channel between this host and another, and has a
    /// body only if it is a bundle. Credit is passed on as a bare header.
    fn is_valid(&self, header: Header) -> bool {
        let LocalRouting { topology, host, stripes, .. } = self.routing();
        let starts_here = stripes.contains(&header.stripe);
        (is_credit(header) || [Kind::BUNDLE, Kind::REQUEST].contains(&header.kind))
            && (header.kind == Kind::BUNDLE || header.len == 0)
            && (header.stripe as usize) < topology.stripes().len()
            && topology.has(header.target())
            && starts_here == is_credit(header)
            && starts_here != (header.host == *host)
            && header.amount as usize <= self.limits().pool
    }

    /// Gives some records of the rank's queue to their hops. Returns the bytes that it has taken.
    fn take_records(&self, records: &[u8], due: &mut Vec<(HopNumber, Next)>) -> usize {
        let mut rest = records;
        while records.len() - rest.len() < BYTES_PER_TURN
            && let Some(record @ Record { header, .. }) = Record::next(&mut rest)
        {
            if is_credit(header) {
                self.pass_credit(header, due);
                continue;
            }
            let number = self.hop_number(header.stripe, header.host);
            due.push((number, self.with_hop(number, |hop| self.add(hop, record))));
            let cost = record.bytes.len() as u64 + u64::from(header.amount);
            // Relaxed: the queue's own words order its memory, and the doorbell orders this against sleep.
            let before =
                self.routing().queues.in_flight(header.slot).fetch_sub(cost, Ordering::Relaxed);
            // No record costs more than half the limit, so a sender with less in flight is not waiting.
            if before > self.limits().in_flight as u64 / 2 {
                self.gateways.local.ring_slot(header.slot);
            }
        }
        records.len() - rest.len()
    }

    fn add(&self, hop: &mut Hop, record: Record<'_>) -> Next {
        match hop.add(&self.gateways, record) {
            _ if record.header.is_urgent != 0 => Next::Flush,
            true => Next::Sort,
            false => Next::Wait,
        }
    }

    /// Moves credit one step towards the gateway of its channel. From the target's host it goes with
    /// the hop that leads back.
    fn pass_credit(&self, credit: Header, due: &mut Vec<(HopNumber, Next)>) {
        let LocalRouting { topology, stripes, position, .. } = self.routing();
        let has_arrived = stripes.contains(&credit.stripe);
        let (stripe, host) = if has_arrived {
            (credit.stripe, credit.host)
        } else {
            (topology.stripe_of(credit.target()), topology.stripes()[credit.stripe as usize].host)
        };
        let gateway = topology.gateway(stripe, host);
        if gateway != *position {
            return self.gateways.local.post_to_rank(gateway, credit.bytes());
        }
        let number = self.hop_number(stripe, host);
        let must_flush = self.with_hop(number, |hop| {
            if has_arrived {
                hop.add_credit(&self.gateways, credit)
            } else {
                hop.carry_credit(&self.gateways, credit);
                credit.is_urgent != 0
            }
        });
        due.extend(must_flush.then_some((number, Next::Flush)));
    }

    /// Does what the hops are due, once for all the records that each has taken.
    fn finish_turn(&self, RouterScratch { sorter, due }: &mut RouterScratch) {
        due.retain(|&(_, next)| next != Next::Wait);
        due.sort_unstable_by(|a, b| b.cmp(a));
        due.dedup_by_key(|(number, _)| *number);
        for (number, next) in due.drain(..) {
            self.with_hop(number, |hop| self.go_on(hop, next, sorter));
        }
    }

    fn go_on(&self, hop: &mut Hop, next: Next, sorter: &mut Sorter) {
        match next {
            Next::Wait => {}
            Next::Sort => hop.sort(&self.gateways, sorter),
            Next::Flush => hop.flush(&self.gateways, sorter),
        }
    }

    fn hop_number(&self, stripe: u32, host: u16) -> HopNumber {
        let LocalRouting { topology, stripes, .. } = self.routing();
        (stripe - stripes.start) * topology.hosts.count() as u32 + u32::from(host)
    }

    /// Runs `f` on a hop, and then lists it for whatever it waits for.
    #[inline]
    fn with_hop<R>(&self, number: HopNumber, f: impl FnOnce(&mut Hop) -> R) -> R {
        let LocalRouting { topology, stripes, queues, position, .. } = self.routing();
        let hop = &mut *lock(self.hops[number as usize].get_or_init(|| {
            let hosts = topology.hosts.count() as u32;
            let (stripe, host) = (stripes.start + number / hosts, (number % hosts) as u16);
            Box::new(Hop::new(&self.gateways, stripe, host).into())
        }));
        let result = f(hop);
        if hop.has_unsent() && !std::mem::replace(&mut hop.is_late, true) && self.late.push(number)
        {
            queues.router_doorbell(*position).ring();
            self.nap().ring();
        }
        if hop.has_backlog() && !std::mem::replace(&mut hop.is_blocked, true) {
            self.blocked.push(number);
            // Room may have come, and the router thread have looked, before the hop was listed.
            hop.drain(&self.gateways);
        }
        result
    }
}

fn is_credit(header: Header) -> bool {
    [Kind::CREDIT, Kind::GRANT].contains(&header.kind)
}

fn acquire<T>(mutex: &Mutex<T>, waits: bool) -> Option<MutexGuard<'_, T>> {
    if waits { Some(lock(mutex)) } else { mutex.try_lock().ok() }
}
