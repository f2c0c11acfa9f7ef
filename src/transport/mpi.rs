//! The network of last resort: MPI messages on the runtime's own communicator.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::Duration;

use mpi::Threading;

use super::net::{Demux, Driver, Provider, Rdma, Setup};
use crate::error::{Error, Result};
use crate::platform::backoff::Exponential;
use crate::platform::thread::{self, StopFlag, ThreadGroup};
use crate::platform::{clock, parking};
use crate::protocol::packet::Envelope;
use crate::sys::mpi::{Comm, Request};
use crate::sys::stack;
use crate::sys::sync::lock;

const MESSAGE_BYTES: usize = 32 << 10;
const POSTED_RECEIVES: usize = 16;
const MAX_SPARE_BUFFERS: usize = 64;
/// The bounds of the poller's pause. MPI cannot wake a sleeper, so an idle rank polls, ever less often.
const MIN_PAUSE: Duration = Duration::from_micros(20);
const MAX_PAUSE: Duration = Duration::from_millis(1);
const PAUSE_FACTOR: f64 = 1.5;
/// The longest that a stopping driver waits for its sends to complete.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// Sets up the MPI network, which reaches every rank of a communicator.
pub(crate) struct MpiProvider {
    comm: Arc<Comm>,
}

impl MpiProvider {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self { comm }
    }
}

impl Provider for MpiProvider {
    fn probe(&mut self, _: &Setup<'_>) -> Result<String, String> {
        Ok("MPI".to_owned())
    }

    fn check(&self) -> Result<()> {
        match self.comm.threading() {
            Threading::Multiple => Ok(()),
            level => Err(Error::startup(format!(
                "the MPI transport needs MPI_THREAD_MULTIPLE, but MPI runs at the level {level:?}. \
                 Initialise it with mpi::initialize_with_threading(Threading::Multiple)."
            ))),
        }
    }

    fn connect(
        self: Box<Self>,
        setup: &Setup<'_>,
        peers: &[usize],
    ) -> Result<Option<Box<dyn Driver>>> {
        let start = || MpiDriver::start(self.comm, setup.demux.clone(), setup.pollers[0].cpus);
        let driver = setup.bootstrap.agree((!peers.is_empty()).then(start).transpose())?;
        Ok(driver.map(|driver| Box::new(driver) as _))
    }
}

struct MpiDriver {
    shared: Arc<DriverState>,
    poller: Thread,
    threads: Mutex<ThreadGroup>,
}

/// What the driver shares with its poller.
struct DriverState {
    demux: Arc<Demux>,
    /// This lock also orders our MPI calls, and so the messages of a lane that two threads send in
    /// turn.
    requests: Mutex<PendingRequests>,
    /// Tells the poller to go back to its shortest pause. Relaxed: it guards nothing, and unparking
    /// orders it.
    reset_backoff: AtomicBool,
}

/// The driver's MPI requests that have not completed.
struct PendingRequests {
    /// The communicator, until the driver stops.
    comm: Option<Arc<Comm>>,
    /// The sends. Only the lanes' credit bounds their number.
    sends: VecDeque<Request>,
    /// The receives in the order posted, which is the order in which MPI matches them.
    receives: VecDeque<Request>,
    /// The buffers of completed sends, for reuse.
    spare: Vec<Vec<u8>>,
}

impl MpiDriver {
    /// Posts the receives, and starts the poller on `cpus`. `comm` must allow calls from any thread.
    fn start(comm: Arc<Comm>, demux: Arc<Demux>, cpus: &[usize]) -> Result<Self> {
        let receives =
            (0..POSTED_RECEIVES).map(|_| comm.start_receive(vec![0; MESSAGE_BYTES])).collect();
        let requests = PendingRequests {
            comm: Some(comm),
            sends: VecDeque::new(),
            receives,
            spare: Vec::new(),
        };
        let shared = Arc::new(DriverState {
            demux: demux.clone(),
            requests: Mutex::new(requests),
            reset_backoff: AtomicBool::new(false),
        });
        let mut threads = ThreadGroup::default();
        let (polled, stop) = (shared.clone(), threads.stop_flag());
        let poller = threads.add(thread::spawn_low_latency(
            "rankwire-mpi",
            cpus,
            stack::min_bytes(),
            move || polled.run_poller(&stop),
            move |why| demux.fail(&format!("cannot receive over MPI: {why}")),
        )?);
        Ok(Self { shared, poller, threads: Mutex::new(threads) })
    }
}

impl DriverState {
    /// The poller's main function.
    fn run_poller(&self, stop: &StopFlag) {
        let mut backoff = Exponential::new(MIN_PAUSE..=MAX_PAUSE, PAUSE_FACTOR);
        while !stop.is_set() {
            if lock(&self.requests).progress(&self.demux)
                || self.reset_backoff.swap(false, Ordering::Relaxed)
            {
                backoff.reset();
            } else {
                parking::park_timeout(backoff.next_pause());
            }
        }
    }
}

impl PendingRequests {
    /// Handles the requests that have completed. Returns true if a message came.
    fn progress(&mut self, demux: &Demux) -> bool {
        let Some(comm) = &self.comm else { return false };
        let mut received = false;
        for _ in 0..POSTED_RECEIVES {
            let Some((bytes, len)) = pop_completed(&mut self.receives) else { break };
            demux.deliver(&bytes[..len]);
            self.receives.push_back(comm.start_receive(bytes));
            received = true;
        }
        while let Some((bytes, _)) = pop_completed(&mut self.sends) {
            if self.spare.len() < MAX_SPARE_BUFFERS {
                self.spare.push(bytes);
            }
        }
        // A send to a slow rank must not keep the buffers of finished ones behind it.
        if !self.sends.is_empty() {
            self.sends.rotate_left(1);
        }
        received
    }
}

/// Takes the first request if it has completed. Returns its buffer, and the bytes that it received.
fn pop_completed(requests: &mut VecDeque<Request>) -> Option<(Vec<u8>, usize)> {
    requests.pop_front()?.finish().map_err(|unfinished| requests.push_front(unfinished)).ok()
}

impl Driver for MpiDriver {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn max_packet_bytes(&self) -> usize {
        MESSAGE_BYTES - Envelope::BYTES
    }

    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool {
        let (rank, _) = self.shared.demux.local.shape.locate(envelope.to as usize);
        let requests = &mut *lock(&self.shared.requests);
        if let Some(comm) = &requests.comm {
            let mut bytes = requests.spare.pop().unwrap_or_default();
            bytes.clear();
            bytes.extend_from_slice(bytemuck::bytes_of(&envelope));
            bytes.extend_from_slice(payload);
            requests.sends.push_back(comm.start_send(rank, bytes));
        }
        true
    }

    fn rdma(&self) -> Option<&dyn Rdma> {
        None
    }

    fn progress(&self) {
        if let Ok(mut requests) = self.shared.requests.try_lock() {
            requests.progress(&self.shared.demux);
        }
    }

    fn prepare_to_sleep(&self) {
        self.shared.reset_backoff.store(true, Ordering::Relaxed);
        parking::unpark(&self.poller);
    }

    fn stop(&self) {
        lock(&self.threads).stop(|| ());
        let mut requests = lock(&self.shared.requests);
        if requests.comm.is_none() {
            return;
        }
        let start = clock::now();
        while !requests.sends.is_empty() && clock::since(start) < FLUSH_LIMIT {
            requests.progress(&self.shared.demux);
        }
        requests.receives.drain(..).for_each(Request::cancel);
        requests.comm = None;
    }
}

impl Drop for MpiDriver {
    fn drop(&mut self) {
        self.stop();
    }
}
