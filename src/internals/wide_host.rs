//! One host of a wide job, without threads: the real outboxes, routers and inboxes, driven by hand.
//!
//! All hosts of such a job behave alike, so the network is a mirror. What this host sends to another
//! comes back as that host's message to this one, and the host has the whole load in both directions.
//! Like `parts`, it is all generic or inline.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use crate::call::{Stateless, handler_for_sends};
use crate::config::Settings;
use crate::error::{BoxError, Result};
use crate::lane::{Address, BacklogLimit, FastPath, Outbox, ThreadFlags};
use crate::memory::{Block, HeapLimits, HostMemory, PacketBufferPool};
use crate::metrics::ThreadMetrics;
use crate::protocol::credit::Window;
use crate::protocol::frame::{self, StateKey};
use crate::protocol::hosts::Hosts;
use crate::protocol::packet::{Envelope, Flags};
use crate::protocol::routing::record::{Header, Record};
use crate::protocol::shape::Shape;
use crate::sync::biased_lock::{self, Owner};
use crate::sys::mapping::Mapping;
use crate::sys::sync::lock;
use crate::transport::net::{Bulk, Demux, Driver, Mux, Polling};
use crate::transport::{
    Fabric, HostLayout, Inbox, LocalRank, RoutedSink, RouterScratch, Sink, Source,
};

/// The most bytes in a message: those of verbs, which has the shorter ones.
const MESSAGE_BYTES: usize = (16 << 10) - Envelope::BYTES;

/// The messages that are under way.
type Sent = Arc<Mutex<Vec<(Envelope, Vec<u8>)>>>;

struct Mirror(Sent);

impl Driver for Mirror {
    #[inline]
    fn name(&self) -> &'static str {
        "mirror"
    }

    #[inline]
    fn max_packet_bytes(&self) -> usize {
        MESSAGE_BYTES
    }

    #[inline]
    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool {
        lock(&self.0).push((envelope, payload.to_vec()));
        true
    }

    #[inline]
    fn bulk(&self) -> Bulk<'_> {
        unreachable!("the calls are small")
    }

    #[inline]
    fn progress(&self, _: &mut Polling) -> bool {
        false
    }

    #[inline]
    fn prepare_to_sleep(&self) {}

    #[inline]
    fn stop(&self) {}
}

/// Counts the calls that reach one worker, and checks each against its lane.
struct Counter {
    /// The worker's position on its host, and the number of workers there.
    position: usize,
    per_host: usize,
    calls: Cell<u64>,
    /// False if the network damages messages, so that any call may come.
    checks_calls: bool,
}

impl Sink for Counter {
    #[inline]
    fn admits(&self, _: usize, _: Flags, _: &[u8]) -> bool {
        true
    }

    /// An argument is the sender and the target, which the mirror has put on each other's hosts.
    #[inline]
    fn take(&self, from: usize, _: Flags, mut bytes: &[u8]) {
        let host_start = from - from % self.per_host;
        let expected = [from - host_start, host_start + self.position].map(|id| id as u32);
        while let Some(run) = frame::next_run(&mut bytes) {
            let is_expected = |call| call == bytemuck::bytes_of(&expected);
            assert!(!self.checks_calls || run.calls.chunks(8).all(is_expected));
            self.calls.update(|calls| calls + u64::from(run.count));
        }
    }

    #[inline]
    fn take_block(&self, _: usize, _: Flags, _: Result<Block>) {
        unreachable!("the calls are small");
    }
}

impl RoutedSink for Counter {
    #[inline]
    fn admits_epoch(&self, _: u64) -> bool {
        true
    }

    #[inline]
    fn finish_calls(&self, _: u64) {}

    #[inline]
    fn throttle(&self, _: usize, _: bool) {}

    #[inline]
    fn flush_replies(&self) {}

    #[inline]
    fn may_set_aside(&self, _: usize, _: usize) -> bool {
        false
    }
}

struct ModelWorker {
    outbox: Owner<Outbox>,
    fast_path: FastPath,
    inbox: Inbox<Counter>,
    counter: Counter,
    _metrics: Arc<ThreadMetrics>,
}

/// The first host of a routed job whose ranks lie host by host.
pub struct WideHost {
    workers: Vec<ModelWorker>,
    ranks: Vec<(Arc<Fabric>, Arc<Demux>, RouterScratch)>,
    sent: Sent,
    /// The network messages that the host has sent.
    pub messages: u64,
}

impl WideHost {
    /// Makes a host of a job of so many `hosts`, each with so many `ranks` of `workers`.
    #[inline]
    pub fn new(hosts: usize, ranks: usize, workers: usize) -> Result<Self, BoxError> {
        let (shape, settings) = (Shape { ranks: hosts * ranks, workers }, Settings::default());
        let lowest = Vec::from_iter((0..shape.ranks).map(|rank| rank - rank % ranks));
        let bytes = HostLayout::new(shape, &Hosts::new(&lowest).into(), 0, &settings).bytes();
        let limits = vec![HeapLimits::new(Some(2 << 20), ranks); ranks];
        let heap_bytes = limits.iter().map(|rank| rank.address_space()).sum();
        let [lanes, heaps] =
            [Mapping::private(bytes)?, Mapping::private(heap_bytes)?].map(Arc::new);
        let mut host = Self { workers: vec![], ranks: vec![], sent: Sent::default(), messages: 0 };
        for rank in 0..ranks {
            // Each rank has its own tables, as a process would.
            let all = Arc::new(Hosts::new(&lowest));
            let (segment, routing) =
                HostLayout::new(shape, &all, rank, &settings).place(lanes.clone());
            let routing = routing.ok_or("so small a job is not routed")?;
            let memory = HostMemory::new(heaps.clone(), &limits, rank, &[None]);
            let zones = vec![0; shape.threads_per_rank()];
            let local = LocalRank::new(shape, rank, segment, all, memory, zones, Some(routing));
            let pool = Arc::new(PacketBufferPool::new(None));
            let pools = vec![pool; shape.threads_per_rank()];
            let names = (0..hosts).map(|host| format!("host{host}")).collect();
            let demux =
                Demux::new(local.clone(), Window::new(None, shape.callers()), &pools, 0, names);
            let driver = (Box::new(Mirror(host.sent.clone())) as _, (ranks..shape.ranks).collect());
            let mux = Mux::new(demux.clone(), vec![driver], true, MESSAGE_BYTES);
            let fabric = Fabric::new(local, Some(mux));
            // The service thread is made too, since it takes memory.
            for index in 0..=workers {
                let (position, per_host) = (rank * workers + index, ranks * workers);
                let counter =
                    Counter { position, per_host, calls: Cell::new(0), checks_calls: true };
                let (flags, metrics) = (Arc::new(ThreadFlags::new()), ThreadMetrics::new(0));
                let outbox =
                    Outbox::new(fabric.clone(), index, flags, metrics.clone(), Arc::default());
                let (outbox, _) = biased_lock::new(outbox);
                // SAFETY: it stays beside its outbox, and a `WideHost` is not `Send`.
                let fast_path = unsafe { FastPath::new(&outbox) };
                let inbox = fabric.inbox(index);
                let worker = ModelWorker { outbox, fast_path, inbox, counter, _metrics: metrics };
                host.workers
                    .insert(if index < workers { position } else { host.workers.len() }, worker);
            }
            host.ranks.push((fabric, demux, RouterScratch::default()));
        }
        Ok(host)
    }

    /// Calls the job's worker `to` from the host's worker `from`, as `try_send` does. Returns false
    /// if the lane is full.
    #[inline]
    pub fn try_send(&self, from: usize, to: usize) -> bool {
        let ModelWorker { outbox, fast_path, .. } = &self.workers[from];
        let is_full = |outbox: &mut Outbox, _| outbox.is_full(to);
        if outbox.enter(false, is_full) == Some(true) {
            return false;
        }
        let handler = handler_for_sends::<Stateless, u64, _>(|_, _, _| ());
        let address = Address::new(to, handler, StateKey::NONE, true);
        let filled = fast_path.append(address, |out| {
            out.bytes.extend_from_slice(bytemuck::bytes_of(&[from as u32, to as u32]));
            Ok(())
        });
        if matches!(filled, Some(Ok(true))) {
            outbox.enter(false, |outbox, _| {
                if !outbox.extend(to) {
                    outbox.seal(to, BacklogLimit::SpillLimit);
                }
            });
        }
        true
    }

    /// Does a worker's timed flush.
    #[inline]
    pub fn flush_on_time(&self, worker: usize) {
        self.workers[worker].outbox.enter(false, |outbox, _| outbox.flush_on_time());
    }

    /// Lets a worker run the calls that have reached it, and send what has waited for room. Returns the
    /// number of calls that it has run so far.
    #[inline]
    pub fn poll(&mut self, worker: usize) -> u64 {
        let ModelWorker { outbox, inbox: Inbox { rings, networks }, counter, .. } =
            &mut self.workers[worker];
        while rings.poll(counter) | networks.as_mut().is_some_and(|source| source.poll(counter)) {}
        outbox.enter(false, |outbox, _| outbox.drain_all());
        counter.calls.get()
    }

    /// Does the work of the router threads and the network. With `is_due`, the flush interval of the
    /// hops has passed.
    #[inline]
    pub fn route(&mut self, is_due: bool) {
        self.route_through(is_due, &mut |_| ()).expect("no message is damaged");
    }

    /// Has some workers of a new host call some of another, while `damage` changes each message on the
    /// network. Returns the number of calls that ran, or the failure of a rank.
    #[inline]
    pub fn exchange(mut damage: impl FnMut(&mut Vec<u8>)) -> Result<u64> {
        let (hosts, ranks, workers) = (4, 2, 4);
        let mut host = Self::new(hosts, ranks, workers).expect("such a job is routed");
        host.workers.iter_mut().for_each(|worker| worker.counter.checks_calls = false);
        let per_host = ranks * workers;
        for from in [0, 1, per_host - 1] {
            for to in [per_host, per_host + 2, per_host, 2 * per_host - 1] {
                assert!(host.try_send(from, to));
            }
            host.flush_on_time(from);
        }
        // The later turns carry the credit that the first has made due.
        (0..3).try_fold(0, |_, _| {
            host.route_through(true, &mut damage)?;
            Ok((0..host.workers.len()).map(|worker| host.poll(worker)).sum())
        })
    }

    /// As `route`, on a network that passes each message to `damage`.
    #[inline]
    fn route_through(&mut self, is_due: bool, damage: &mut dyn FnMut(&mut Vec<u8>)) -> Result<()> {
        let mut has_worked = true;
        while std::mem::take(&mut has_worked) {
            for (fabric, _, scratch) in &mut self.ranks {
                let router = fabric.router.as_ref().expect("the job is routed");
                has_worked |= router.serve(scratch, true);
                if is_due && !has_worked {
                    router.flush_late_hops(scratch);
                }
                fabric.local.failure().cloned().map_or(Ok(()), Err)?;
            }
            let sent = std::mem::take(&mut *lock(&self.sent));
            has_worked |= !sent.is_empty();
            self.messages += sent.len() as u64;
            sent.into_iter()
                .for_each(|(envelope, message)| self.reflect(envelope, &message, damage));
        }
        Ok(())
    }

    /// Delivers a message as the one that its target would have sent to this host.
    #[inline]
    fn reflect(
        &self,
        Envelope { from, to, flags, .. }: Envelope,
        mut message: &[u8],
        damage: &mut dyn FnMut(&mut Vec<u8>),
    ) {
        let local = &self.ranks[0].0.local;
        let topology = &local.routing.as_ref().expect("the job is routed").topology;
        let [here, there] = [from, to].map(|id| local.shape.locate(id as usize).0);
        let (other, stripes) = (local.hosts.of_rank(there) as u16, topology.stripes_of(0).end);
        let mut mirrored = Vec::with_capacity(message.len() + Envelope::BYTES);
        while let Some(Record { header, bytes }) = Record::next(&mut message) {
            let (stripe, host) = match header.host {
                0 => (header.stripe % stripes, other),
                _ => (header.stripe + u32::from(other) * stripes, 0),
            };
            mirrored.extend_from_slice(Header { stripe, host, ..header }.bytes());
            mirrored.extend_from_slice(&bytes[Header::BYTES..]);
        }
        damage(&mut mirrored);
        mirrored.extend_from_slice(bytemuck::bytes_of(&Envelope::new(
            to as usize,
            from as usize,
            flags,
        )));
        self.ranks[here].1.deliver_copy(&mirrored);
    }
}
