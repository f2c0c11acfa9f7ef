//! A poller: a thread that polls a share of the completion queues, and waits when they are empty.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};

use super::connection::{Connection, SEND_ID};
use crate::config::Idle;
use crate::memory::PacketBuffer;
use crate::platform::parking;
use crate::platform::thread::StopFlag;
use crate::sys::sync::lock;
use crate::sys::verbs::{Completion, CompletionChannel, CompletionQueue, SharedReceiveQueue};
use crate::transport::net::Demux;

/// How often a poller on standby polls. It stands by while waiting workers poll for it, so that
/// messages raise no interrupts. If a worker ends its wait and computes, the next message waits up to
/// this long: to prevent that, every wait would have to end with a system call or an interrupt.
const STANDBY_INTERVAL: Duration = Duration::from_millis(1);

/// A shared receive queue, and the queue pairs and completion queues that use it.
pub(super) struct PollerQueues {
    pub connections: HashMap<u32, Arc<Connection>>,
    pub completions: Vec<Arc<CompletionQueue>>,
    pub receives: Arc<SharedReceiveQueue>,
    pub channel: Arc<CompletionChannel>,
}

/// One poller's queues and receive buffers. Waiting threads may poll them too.
pub(super) struct Poller {
    demux: Arc<Demux>,
    device: String,
    // Declared before the buffers, so that the queue pairs are destroyed first.
    queues: PollerQueues,
    /// The receive buffers, indexed by a receive's id. The lock keeps completions in order among
    /// threads.
    buffers: Mutex<Vec<PacketBuffer>>,
    /// An eventfd that ends the poller's wait. It also orders the stop flag.
    wake_fd: OwnedFd,
    /// Set when another thread polls these queues. Relaxed: a missed change costs one standby interval.
    polled_by_others: AtomicBool,
    /// Set while the poller waits with its queues unarmed. Relaxed, for the same reason.
    on_standby: AtomicBool,
}

impl Poller {
    /// Posts all the buffers as receives. No other handle to a connection may outlive the poller.
    pub fn new(
        demux: Arc<Demux>,
        device: String,
        queues: PollerQueues,
        buffers: Vec<PacketBuffer>,
    ) -> io::Result<Self> {
        let wake_fd = event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (polled_by_others, on_standby) = Default::default();
        let buffers = Mutex::new(buffers);
        let poller = Self { demux, device, queues, buffers, wake_fd, polled_by_others, on_standby };
        lock(&poller.buffers)
            .iter()
            .enumerate()
            .try_for_each(|(id, buffer)| poller.post(id as u64, buffer))?;
        Ok(poller)
    }

    fn post(&self, id: u64, buffer: &PacketBuffer) -> io::Result<()> {
        // SAFETY: the buffer is read only between its completion and its next posting, and it is
        // freed after the queue pairs.
        unsafe { self.queues.receives.post(id, buffer.span(buffer.capacity())) }
    }

    /// The poller's main function.
    pub fn run(&self, idle: Idle, stop: &StopFlag) {
        while !stop.is_set() {
            let found = self.poll(&lock(&self.buffers));
            self.demux.pass_on_accesses();
            if found {
                continue;
            }
            match idle {
                // Soft-RoCE does its work in kernel threads, which a bare spin would starve.
                Idle::Spin => parking::yield_now(),
                Idle::Sleep(time) => self.wait(Some(time)),
                Idle::Events if self.polled_by_others.swap(false, Ordering::Relaxed) => {
                    self.on_standby.store(true, Ordering::Relaxed);
                    self.wait(Some(STANDBY_INTERVAL));
                    self.on_standby.store(false, Ordering::Relaxed);
                }
                Idle::Events => {
                    self.check(self.queues.completions.iter().try_for_each(|queue| queue.arm()));
                    // What came before the arming raises no event.
                    if !self.poll(&lock(&self.buffers)) {
                        self.wait(None);
                    }
                }
            }
        }
    }

    /// Sleeps until a completion event, a `wake`, or the time limit.
    fn wait(&self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let mut fds = [
            PollFd::new(&self.wake_fd, PollFlags::IN),
            PollFd::new(&*self.queues.channel, PollFlags::IN),
        ];
        // A signal only ends the wait early.
        let _ = event::poll(&mut fds, limit.as_ref());
        if !fds[0].revents().is_empty() {
            let _ = rustix::io::read(&self.wake_fd, &mut [0; 8]);
        }
        if !fds[1].revents().is_empty() {
            self.queues.channel.acknowledge_events();
        }
    }

    /// Ends the poller's current or next wait.
    pub fn wake(&self) {
        // The write fails only if the counter is full, and then the thread is awake.
        let _ = rustix::io::write(&self.wake_fd, &1u64.to_ne_bytes());
    }

    /// Polls on the calling thread, unless another is polling, and puts the poller on standby.
    pub fn progress(&self) {
        if !self.polled_by_others.load(Ordering::Relaxed) {
            self.polled_by_others.store(true, Ordering::Relaxed);
        }
        if let Ok(buffers) = self.buffers.try_lock() {
            self.poll(&buffers);
        }
    }

    /// Makes the poller arm its queues again.
    pub fn end_standby(&self) {
        self.polled_by_others.store(false, Ordering::Relaxed);
        if self.on_standby.swap(false, Ordering::Relaxed) {
            self.wake();
        }
    }

    /// Handles the completions that have come. Returns true if there were any.
    fn poll(&self, buffers: &[PacketBuffer]) -> bool {
        let mut found = false;
        for queue in &self.queues.completions {
            let count = queue.poll(|completion| self.handle(completion, buffers));
            self.check(count.map(|count| found |= count > 0));
        }
        found
    }

    fn handle(&self, completion: Completion, buffers: &[PacketBuffer]) {
        let Completion { id, queue_pair, outcome } = completion;
        let connection = || &self.queues.connections[&queue_pair];
        match outcome {
            Ok(_) if id & SEND_ID != 0 => {
                self.check(connection().complete(id));
                self.demux.notify_room();
            }
            Ok(len) => {
                let buffer = &buffers[id as usize];
                self.demux.deliver_copy(&buffer[..len]);
                self.check(self.post(id, buffer));
            }
            // Devices differ in their statuses, and after any of them the queue pair is dead.
            Err(status) => self.demux.fail(&format!(
                "lost its connection to {} over {}: {status}. Check that rank, and the link to it.",
                self.demux.rank_name(connection().peer),
                self.device,
            )),
        }
    }

    /// Fails the rank if an operation on the queues failed.
    fn check(&self, result: io::Result<()>) {
        if let Err(error) = result {
            self.demux.fail(&format!("cannot use the queues of {}: {error}", self.device));
        }
    }
}
