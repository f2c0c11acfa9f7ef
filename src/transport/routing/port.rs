//! A thread's way to its gateways.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::router::{Router, RouterScratch};
use crate::protocol::packet::Flags;
use crate::protocol::routing::batch::{self, Tag};
use crate::protocol::routing::record::{self, Header, Kind, Record};
use crate::protocol::routing::topology::Place;

/// The sending end of all the routed lanes of one thread.
///
/// A record for a gateway of this rank is handed over at once. For another rank's it goes into that
/// rank's queue, where a thread may have only so much. Gateways take records whatever their targets
/// do, so the port is blocked only briefly, unless its thread is held back.
pub(crate) struct Port {
    router: Arc<Router>,
    slot: u16,
    stripe: u32,
    scratch: RouterScratch,
    /// The record that is being written.
    record: Vec<u8>,
    /// The records that could not be handed over yet, and their bytes.
    backlog: VecDeque<Vec<u8>>,
    backlog_bytes: usize,
    /// The hosts whose gateways may wait for more before they send this thread's last record.
    unflushed: BTreeSet<u16>,
}

impl Port {
    pub fn new(router: &Arc<Router>, index: usize) -> Self {
        let place = router.routing().place_of(index);
        let (scratch, record, backlog, backlog_bytes, unflushed) = Default::default();
        Self {
            router: router.clone(),
            slot: place.slot,
            stripe: router.topology().stripe_of(place),
            scratch,
            record,
            backlog,
            backlog_bytes,
            unflushed,
        }
    }

    /// The position of the thread's stripe among its host's.
    pub fn nth_stripe(&self) -> usize {
        (self.stripe - self.router.routing().stripes.start) as usize
    }

    /// Sends a batch of the thread's calls. Unless it `is_urgent`, it may wait for those of others.
    pub fn send_batch(
        &mut self,
        host: u16,
        (tags, frame): (&[Tag], &[u8]),
        epoch: u64,
        is_urgent: bool,
    ) {
        let header =
            Header { epoch, is_urgent: is_urgent.into(), ..self.header(Kind::BATCH, host) };
        self.send(header, |body| batch::write_batch(body, tags, frame));
    }

    /// Sends a packet, whose block has the `weight`.
    pub(super) fn send_packet(
        &mut self,
        to: Place,
        (flags, bytes): (Flags, &[u8]),
        epoch: u64,
        weight: usize,
    ) {
        let header = Header { epoch, amount: weight as u32, ..self.header(Kind::PACKET, to.host) };
        self.send(header, |body| batch::write_packet(body, to.slot, flags, bytes));
    }

    /// Makes what has been sent to `host` urgent.
    pub fn flush_host(&mut self, host: u16) {
        if self.unflushed.contains(&host) {
            self.send(Header { is_urgent: 1, ..self.header(Kind::BATCH, host) }, |_| ());
        }
    }

    /// Makes all that has been sent urgent.
    pub fn flush(&mut self) {
        while let Some(&host) = self.unflushed.first() {
            self.flush_host(host);
        }
    }

    /// Leaves all that has been sent to the gateways' own timers.
    pub fn forget_unflushed(&mut self) {
        self.unflushed.clear();
    }

    pub fn has_unflushed(&self) -> bool {
        !self.unflushed.is_empty()
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes
    }

    /// Hands over as much of the backlog as it can. Returns true if that was anything.
    pub fn drain(&mut self) -> bool {
        let before = self.backlog.len();
        while let Some(bytes) = self.backlog.pop_front() {
            if !self.hand_over(Record::next(&mut &bytes[..]).expect("a whole record waits")) {
                self.backlog.push_front(bytes);
                break;
            }
            self.backlog_bytes -= bytes.len();
        }
        self.backlog.len() < before
    }

    fn header(&self, kind: Kind, host: u16) -> Header {
        Header::new(kind, self.stripe, Place { host, slot: self.slot }, 0)
    }

    fn send(&mut self, header: Header, write: impl FnOnce(&mut Vec<u8>)) {
        if header.is_urgent != 0 {
            self.unflushed.remove(&header.host);
        } else {
            self.unflushed.insert(header.host);
        }
        let mut bytes = std::mem::take(&mut self.record);
        record::open(&mut bytes);
        write(&mut bytes);
        let record = record::close(&mut bytes, header);
        if !self.backlog.is_empty() || !self.hand_over(record) {
            self.backlog_bytes += record.bytes.len();
            self.backlog.push_back(record.bytes.to_vec());
        }
        self.record = bytes;
    }

    /// Returns false if the record must wait. The thread's doorbell rings when it need not.
    fn hand_over(&mut self, record: Record<'_>) -> bool {
        let (router, routing) = (&*self.router, self.router.routing());
        // Relaxed, all: see the writers, in the router and its hops.
        if routing.queues.holds(self.slot).load(Ordering::Relaxed) > 0 {
            return false;
        }
        let gateway = routing.topology.gateway(self.stripe, record.header.host);
        if gateway == routing.position {
            router.submit(record, &mut self.scratch);
            return true;
        }
        let in_flight = routing.queues.in_flight(self.slot);
        let cost = record.bytes.len() as u64 + u64::from(record.header.amount);
        let fits = in_flight.load(Ordering::Relaxed) + cost <= router.limits().in_flight as u64;
        if fits {
            in_flight.fetch_add(cost, Ordering::Relaxed);
            router.gateways.local.post_to_rank(gateway, record.bytes);
        }
        fits
    }
}
