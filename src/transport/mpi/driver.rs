//! The MPI driver: its three sets of requests, and the poller that tests them when no worker does.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::Duration;

use super::activity::Activity;
use super::receives::{MESSAGE_BYTES, RECEIVES, Receives};
use super::sends::Sends;
use super::transfers::Transfers;
use crate::config::Idle;
use crate::error::{Error, Result};
use crate::platform::backoff::Exponential;
use crate::platform::thread::{self, StopFlag, ThreadGroup};
use crate::platform::{clock, parking};
use crate::protocol::packet::Envelope;
use crate::sys::mpi::Comm;
use crate::sys::stack;
use crate::sys::sync::lock;
use crate::transport::net::{Bulk, Demux, Driver, Polling, Setup, Tagged, TaggedTransfer};

/// The bounds of the poller's pause. MPI cannot wake a sleeper, so an idle rank polls, ever less often.
const MIN_PAUSE: Duration = Duration::from_micros(20);
const MAX_PAUSE: Duration = Duration::from_millis(1);
const PAUSE_FACTOR: f64 = 1.5;
/// The longest that a stopping driver waits for its sends to complete.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct MpiDriver {
    shared: Arc<DriverState>,
    poller: Thread,
    threads: Mutex<ThreadGroup>,
}

/// What the driver shares with its poller. Each set of requests is `None` once the driver has stopped.
///
/// The flags are Relaxed. They guard nothing, and a missed change costs one of the poller's pauses.
struct DriverState {
    demux: Arc<Demux>,
    receives: Mutex<Option<Receives>>,
    /// This lock also orders the messages to a rank.
    sends: Mutex<Option<Sends>>,
    transfers: Mutex<Option<Transfers>>,
    /// Whether the set of the same name has any request. Each changes under that set's lock.
    has_sends: AtomicBool,
    has_transfers: AtomicBool,
    activity: Activity,
    /// Set when another thread polls. The poller then stands by.
    polled_by_others: AtomicBool,
    /// Tells the poller to go back to its shortest pause.
    resets_backoff: AtomicBool,
}

impl MpiDriver {
    /// Posts the receives, and starts the poller. `comm` must allow calls from any thread.
    pub fn start(comm: Arc<Comm>, setup: &Setup<'_>) -> Result<Self> {
        let (demux, poller, idle) = (setup.demux.clone(), &setup.pollers[0], setup.settings.idle);
        let receives =
            Receives::new(comm.clone(), &demux, poller.pool.clone()).map_err(|error| {
                Error::startup(format!("has no memory for MPI's receives: {error}"))
            })?;
        let [has_sends, has_transfers, polled_by_others, resets_backoff] = Default::default();
        let shared = Arc::new(DriverState {
            demux: demux.clone(),
            receives: Some(receives).into(),
            sends: Some(Sends::new(comm.clone(), demux.local.shape.ranks)).into(),
            transfers: Some(Transfers::new(comm)).into(),
            has_sends,
            has_transfers,
            activity: Activity::new(),
            polled_by_others,
            resets_backoff,
        });
        let mut threads = ThreadGroup::default();
        let (polled, stop) = (shared.clone(), threads.stop_flag());
        let poller = threads.add(thread::spawn_low_latency(
            "rankwire-mpi",
            poller.cpus,
            stack::min_bytes(),
            move || polled.run_poller(idle, &stop),
            move |why| demux.fail(&format!("cannot receive over MPI: {why}")),
        )?);
        Ok(Self { shared, poller, threads: Mutex::new(threads) })
    }

    /// Sends a packet with `send`, which returns true if that is complete at once.
    #[inline(always)]
    fn send_with(&self, envelope: Envelope, send: impl FnOnce(&mut Sends, usize) -> bool) -> bool {
        let shared = &*self.shared;
        let (rank, _) = shared.demux.local.shape.locate(envelope.to as usize);
        if let Some(sends) = &mut *lock(&shared.sends)
            && !send(sends, rank)
        {
            shared.has_sends.store(true, Ordering::Relaxed);
            shared.activity.note_start();
        }
        true
    }
}

impl DriverState {
    /// The poller's main function.
    fn run_poller(&self, idle: Idle, stop: &StopFlag) {
        let mut backoff = Exponential::new(MIN_PAUSE..=MAX_PAUSE, PAUSE_FACTOR);
        while !stop.is_set() {
            let is_busy = self.poll_all();
            self.demux.finish_poll();
            let stands_by = self.polled_by_others.swap(false, Ordering::Relaxed);
            if is_busy | stands_by | self.resets_backoff.swap(false, Ordering::Relaxed) {
                backoff.reset();
            }
            match idle {
                Idle::Events if stands_by => parking::park_timeout(MAX_PAUSE),
                _ if is_busy => {}
                Idle::Spin => parking::yield_now(),
                // A sleeper gets a shared CPU back sooner than a thread that yields it.
                _ if self.activity.needs_polling() => parking::park_timeout(MIN_PAUSE),
                Idle::Sleep(time) => parking::park_timeout(time),
                Idle::Events => parking::park_timeout(backoff.next_pause()),
            }
        }
    }

    /// Tests all requests. Returns true if anything has come or moved.
    fn poll_all(&self) -> bool {
        self.poll(|receives| {
            (0..RECEIVES).take_while(|_| receives.poll_all(&self.demux)).count() > 0
        })
    }

    /// Tests the receives with `receive`, and then the other requests, so that a buffer is free again
    /// before the reply to it is seen. It skips a set that another thread has. Returns true if anything
    /// has come or moved.
    #[inline(always)]
    fn poll(&self, receive: impl FnOnce(&mut Receives) -> bool) -> bool {
        let start = self.has_open_requests().then(clock::now);
        let has_received = match self.receives.try_lock().as_deref_mut() {
            Ok(Some(receives)) => receive(receives),
            _ => false,
        };
        start.is_some_and(|start| self.activity.note_test(start, self.test_open_requests()))
            || has_received
    }

    #[inline]
    fn has_open_requests(&self) -> bool {
        self.has_sends.load(Ordering::Relaxed) || self.has_transfers.load(Ordering::Relaxed)
    }

    /// Returns true if any send or transfer has completed.
    #[inline(never)]
    fn test_open_requests(&self) -> bool {
        let mut changed = false;
        if self.has_sends.load(Ordering::Relaxed)
            && let Ok(Some(sends)) = self.sends.try_lock().as_deref_mut()
        {
            changed |= sends.test();
            self.has_sends.store(!sends.is_empty(), Ordering::Relaxed);
        }
        if self.has_transfers.load(Ordering::Relaxed)
            && let Ok(Some(transfers)) = self.transfers.try_lock().as_deref_mut()
        {
            changed |= transfers.test(&self.demux);
            self.has_transfers.store(!transfers.is_empty(), Ordering::Relaxed);
        }
        changed
    }
}

impl Tagged for MpiDriver {
    fn start(&self, transfer: TaggedTransfer) {
        let shared = &*self.shared;
        if let Some(transfers) = &mut *lock(&shared.transfers) {
            transfers.start(&shared.demux, transfer);
            shared.has_transfers.store(true, Ordering::Relaxed);
            shared.activity.note_start();
        }
    }
}

impl Driver for MpiDriver {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn max_packet_bytes(&self) -> usize {
        MESSAGE_BYTES - Envelope::BYTES
    }

    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool {
        self.send_with(envelope, |sends, rank| sends.send_copy(rank, envelope, payload))
    }

    fn send_vec(&self, envelope: Envelope, payload: &mut Vec<u8>) -> bool {
        self.send_with(envelope, |sends, rank| sends.send(rank, envelope, payload))
    }

    fn bulk(&self) -> Bulk<'_> {
        Bulk::Tagged(self)
    }

    fn progress(&self, polling: &mut Polling) -> bool {
        let shared = &*self.shared;
        if !shared.polled_by_others.load(Ordering::Relaxed) {
            shared.polled_by_others.store(true, Ordering::Relaxed);
        }
        let messages = if polling.tries == 0 { RECEIVES } else { 1 };
        // A longer test would delay the open requests, and pass for one that has moved data.
        if shared.has_open_requests() {
            polling.tries = polling.tries.min(1);
        }
        shared.poll(|receives| {
            (0..messages).take_while(|_| receives.poll(&shared.demux, polling)).count() > 0
        });
        shared.activity.needs_polling()
    }

    fn prepare_to_sleep(&self) {
        self.shared.polled_by_others.store(false, Ordering::Relaxed);
        self.shared.resets_backoff.store(true, Ordering::Relaxed);
        parking::unpark(&self.poller);
    }

    fn stop(&self) {
        lock(&self.threads).stop(|| ());
        let (shared, start) = (&*self.shared, clock::now());
        while lock(&shared.receives).is_some()
            && shared.has_open_requests()
            && clock::since(start) < FLUSH_LIMIT
        {
            shared.poll_all();
        }
        *lock(&shared.receives) = None;
        *lock(&shared.sends) = None;
        *lock(&shared.transfers) = None;
    }
}

impl Drop for MpiDriver {
    fn drop(&mut self) {
        self.stop();
    }
}
