//! A poller: a thread that polls a share of the completion queues, and waits when they are empty.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};

use super::connection::{Connection, SendId};
use super::receives::Receives;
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
    /// The connections, by the position that their requests' ids name.
    pub connections: Vec<Arc<Connection>>,
    pub completions: Vec<Arc<CompletionQueue>>,
    pub receives: Arc<SharedReceiveQueue>,
    pub channel: Arc<CompletionChannel>,
}

/// One poller's queues and receive buffers. Waiting threads may poll them too.
pub(super) struct Poller {
    demux: Arc<Demux>,
    device: String,
    // Declared before the receives, so that the queue pairs are destroyed first.
    queues: PollerQueues,
    /// The lock also keeps the messages in order among the threads that poll.
    receives: Mutex<Receives>,
    /// An eventfd that ends the poller's wait. It also orders the stop flag.
    wake_fd: OwnedFd,
    /// Set when another thread polls these queues. Relaxed: a missed change costs one standby interval.
    polled_by_others: AtomicBool,
    /// Set while the poller waits with its queues unarmed. Relaxed, for the same reason.
    on_standby: AtomicBool,
}

impl Poller {
    /// Posts `depth` of the buffers as receives, and keeps the rest as spares. No other handle to a
    /// connection may outlive the poller.
    pub fn new(
        demux: Arc<Demux>,
        device: String,
        queues: PollerQueues,
        buffers: Vec<PacketBuffer>,
        depth: usize,
    ) -> io::Result<Self> {
        let wake_fd = event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (polled_by_others, on_standby) = Default::default();
        let receives =
            Mutex::new(Receives::new(queues.receives.clone(), buffers, depth, demux.add_lender()));
        let poller =
            Self { demux, device, queues, receives, wake_fd, polled_by_others, on_standby };
        lock(&poller.receives).post_all()?;
        Ok(poller)
    }

    /// The poller's main function.
    pub fn run(&self, idle: Idle, stop: &StopFlag) {
        while !stop.is_set() {
            if self.poll_as_poller() {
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
                    if !self.poll_as_poller() {
                        self.wait(None);
                    }
                }
            }
        }
    }

    /// Polls on the poller's thread. Returns true if there were completions. If not, it posts the
    /// receives that wait for a batch, since the thread may sleep next.
    fn poll_as_poller(&self) -> bool {
        let found = self.poll(lock(&self.receives), true);
        self.demux.pass_on_accesses();
        found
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
        if let Ok(receives) = self.receives.try_lock() {
            self.poll(receives, false);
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
    fn poll(&self, mut receives: MutexGuard<'_, Receives>, may_sleep: bool) -> bool {
        let (mut found, mut sends) = (false, Vec::new());
        for queue in &self.queues.completions {
            let count = queue.poll(|completion| self.handle(completion, &mut receives, &mut sends));
            self.check(count.map(|count| found |= count > 0));
        }
        if may_sleep && !found {
            self.check(receives.post_all());
        }
        // The end of a send may free blocks and wake threads, so others may poll meanwhile.
        drop(receives);
        if !sends.is_empty() {
            for SendId { position, number } in sends {
                self.check(self.queues.connections[position].complete(number));
            }
            self.demux.notify_room();
        }
        found
    }

    /// Delivers a message, or adds a request of a send queue to `sends`.
    fn handle(&self, completion: Completion, receives: &mut Receives, sends: &mut Vec<SendId>) {
        let Completion { id, queue_pair, outcome } = completion;
        match (outcome, SendId::from_bits(id)) {
            (Ok(_), Some(send)) => {
                // A completion stands for all earlier ones of its queue pair.
                sends.pop_if(|last| last.position == send.position);
                sends.push(send);
            }
            (Ok(len), None) => self.check(receives.deliver(&self.demux, id, len)),
            (Err(status), _) => self.fail_connection(queue_pair, &status),
        }
    }

    /// Fails the rank. Devices differ in their statuses, and after any of them the queue pair is dead.
    #[cold]
    fn fail_connection(&self, queue_pair: u32, status: &str) {
        let mut connections = self.queues.connections.iter();
        let lost = connections.find(|connection| connection.queue_pair.number() == queue_pair);
        self.demux.fail(&format!(
            "lost its connection to {} over {}: {status}. Check that rank, and the link to it.",
            self.demux.rank_name(lost.expect("only they use these queues").peer),
            self.device,
        ));
    }

    /// Fails the rank if an operation on the queues failed.
    fn check(&self, result: io::Result<()>) {
        if let Err(error) = result {
            self.demux.fail(&format!("cannot use the queues of {}: {error}", self.device));
        }
    }
}
