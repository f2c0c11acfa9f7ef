//! The network of last resort: MPI messages on the runtime's own communicator.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::network::{Exchange, Network, Rdma};
use crate::error::Result;
use crate::protocol::packet::Envelope;
use crate::sys::mpi::{Comm, Transfer};
use crate::sys::stack;
use crate::sys::sync::lock;

const MESSAGE_BYTES: usize = 32 << 10;
const POSTED_RECEIVES: usize = 16;
const SPARE_BUFFERS: usize = 64;
/// MPI cannot wake a sleeper, so an idle rank polls, ever less often.
const MIN_PAUSE: Duration = Duration::from_micros(20);
const MAX_PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct MpiNetwork {
    shared: Arc<Shared>,
    poller: Thread,
    running: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    exchange: Arc<Exchange>,
    /// Also orders our MPI calls, and so the messages of a lane that two threads send in turn.
    transfers: Mutex<Transfers>,
    /// Relaxed: the flags guard nothing, and unparking orders them.
    stopping: AtomicBool,
    hurry: AtomicBool,
}

struct Transfers {
    /// Taken when the network stops.
    comm: Option<Arc<Comm>>,
    /// As many as the lanes' credit allows.
    sends: VecDeque<Transfer>,
    /// In the order posted, which is the order in which MPI matches them.
    receives: VecDeque<Transfer>,
    spare: Vec<Vec<u8>>,
}

impl MpiNetwork {
    /// `comm` must allow calls from any thread.
    pub fn start(comm: Arc<Comm>, exchange: Arc<Exchange>, cpus: &[usize]) -> Result<Self> {
        let receives =
            (0..POSTED_RECEIVES).map(|_| comm.start_receive(vec![0; MESSAGE_BYTES])).collect();
        let transfers =
            Transfers { comm: Some(comm), sends: VecDeque::new(), receives, spare: Vec::new() };
        let (stopping, hurry) = Default::default();
        let shared =
            Arc::new(Shared { exchange, transfers: Mutex::new(transfers), stopping, hurry });
        let (polled, exchange) = (shared.clone(), shared.exchange.clone());
        let main = move || polled.poll_until_stopped();
        let fail_job = move |why| exchange.fail(&format!("cannot receive over MPI: {why}"));
        let running = crate::platform::thread::spawn_low_latency(
            "rankwire-mpi",
            cpus,
            stack::min_bytes(),
            main,
            fail_job,
        )?;
        Ok(Self { shared, poller: running.thread().clone(), running: Mutex::new(Some(running)) })
    }
}

impl Shared {
    fn poll_until_stopped(&self) {
        let mut pause = MIN_PAUSE;
        while !self.stopping.load(Ordering::Relaxed) {
            if lock(&self.transfers).advance(&self.exchange)
                || self.hurry.swap(false, Ordering::Relaxed)
            {
                pause = MIN_PAUSE;
            } else {
                thread::park_timeout(pause);
                pause = (pause + pause / 2).min(MAX_PAUSE);
            }
        }
    }
}

impl Transfers {
    fn advance(&mut self, exchange: &Exchange) -> bool {
        let Some(comm) = &self.comm else { return false };
        let mut changed = false;
        for _ in 0..POSTED_RECEIVES {
            let Some((bytes, len)) = finish_first(&mut self.receives) else { break };
            exchange.deliver(&bytes[..len]);
            self.receives.push_back(comm.start_receive(bytes));
            changed = true;
        }
        while let Some((bytes, _)) = finish_first(&mut self.sends) {
            if self.spare.len() < SPARE_BUFFERS {
                self.spare.push(bytes);
            }
        }
        // A send to a slow rank must not keep the buffers of finished ones behind it.
        if !self.sends.is_empty() {
            self.sends.rotate_left(1);
        }
        changed
    }
}

fn finish_first(transfers: &mut VecDeque<Transfer>) -> Option<(Vec<u8>, usize)> {
    transfers.pop_front()?.finish().map_err(|unfinished| transfers.push_front(unfinished)).ok()
}

impl Network for MpiNetwork {
    fn max_packet_bytes(&self) -> usize {
        MESSAGE_BYTES - Envelope::BYTES
    }

    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool {
        let (rank, _) = self.shared.exchange.local.shape.locate(envelope.to as usize);
        let transfers = &mut *lock(&self.shared.transfers);
        if let Some(comm) = &transfers.comm {
            let mut bytes = transfers.spare.pop().unwrap_or_default();
            bytes.clear();
            bytes.extend_from_slice(bytemuck::bytes_of(&envelope));
            bytes.extend_from_slice(payload);
            transfers.sends.push_back(comm.start_send(rank, bytes));
        }
        true
    }

    fn rdma(&self) -> Option<&dyn Rdma> {
        None
    }

    fn help(&self) {
        if let Ok(mut transfers) = self.shared.transfers.try_lock() {
            transfers.advance(&self.shared.exchange);
        }
    }

    fn stop_helping(&self) {
        self.shared.hurry.store(true, Ordering::Relaxed);
        self.poller.unpark();
    }

    fn stop(&self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.poller.unpark();
        if let Some(running) = lock(&self.running).take() {
            // A panic there has failed the job.
            let _ = running.join();
        }
        let mut transfers = lock(&self.shared.transfers);
        let limit = Instant::now() + Duration::from_secs(1);
        while !transfers.sends.is_empty() && Instant::now() < limit {
            transfers.advance(&self.shared.exchange);
        }
        transfers.receives.drain(..).for_each(Transfer::cancel);
        transfers.comm = None;
    }
}
