//! A poller: a thread that polls a share of the completion queues, and waits when they are empty.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::connection::{Connection, SendId};
use super::receives::Receives;
use super::wakeup::Wakeup;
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

/// The queues that all of a poller's queue pairs share.
#[derive(Clone)]
pub(super) struct PollerQueues {
    pub receives: Arc<SharedReceiveQueue>,
    pub channel: Arc<CompletionChannel>,
}

/// What belongs to the thread that polls.
struct Polled {
    /// The connections, by the position that their requests' ids name. They are declared before the
    /// receives, so that the queue pairs are destroyed first.
    connections: Vec<Arc<Connection>>,
    completions: Vec<Arc<CompletionQueue>>,
    receives: Receives,
}

/// A connection, and the number of a request of its send queue that has completed.
type CompletedSend = (Arc<Connection>, u32);

/// One poller's queues and receive buffers. Waiting threads may poll them too.
pub(super) struct Poller {
    demux: Arc<Demux>,
    device: String,
    channel: Arc<CompletionChannel>,
    /// The lock also keeps the messages in order among the threads that poll.
    polled: Mutex<Polled>,
    wakeup: Wakeup,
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
        let PollerQueues { receives, channel } = queues;
        let (wakeup, (polled_by_others, on_standby)) = (Wakeup::new()?, Default::default());
        let mut receives = Receives::new(receives, buffers, depth, demux.add_lender());
        receives.post_all()?;
        let polled = Polled { connections: Vec::new(), completions: Vec::new(), receives }.into();
        Ok(Self { demux, device, channel, polled, wakeup, polled_by_others, on_standby })
    }

    /// Takes over the connection with the next position, before it is connected.
    pub fn add(&self, connection: Arc<Connection>) {
        let Polled { connections, completions, .. } = &mut *lock(&self.polled);
        assert_eq!(connection.position, connections.len());
        let queue = connection.queue_pair.completion_queue();
        if !completions.last().is_some_and(|last| Arc::ptr_eq(last, queue)) {
            completions.push(queue.clone());
            // The poller may sleep, and has not armed this queue.
            self.wake();
        }
        connections.push(connection);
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
                    self.check(
                        lock(&self.polled).completions.iter().try_for_each(|queue| queue.arm()),
                    );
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
        let found = self.poll(lock(&self.polled), true);
        self.demux.finish_poll();
        found
    }

    /// Sleeps until a completion event, a `wake`, or the time limit.
    fn wait(&self, limit: Option<Duration>) {
        self.wakeup.wait(&self.channel, limit);
    }

    /// Ends the poller's current or next wait.
    pub fn wake(&self) {
        self.wakeup.wake();
    }

    /// Polls on the calling thread, unless another is polling, and puts the poller on standby.
    pub fn progress(&self) {
        if !self.polled_by_others.load(Ordering::Relaxed) {
            self.polled_by_others.store(true, Ordering::Relaxed);
        }
        if let Ok(polled) = self.polled.try_lock() {
            self.poll(polled, false);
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
    fn poll(&self, mut polled: MutexGuard<'_, Polled>, may_sleep: bool) -> bool {
        let (mut found, mut sends) = (false, Vec::new());
        let Polled { connections, completions, receives } = &mut *polled;
        for queue in completions {
            let count = queue.poll(|each| self.handle(each, connections, receives, &mut sends));
            self.check(count.map(|count| found |= count > 0));
        }
        if may_sleep && !found {
            self.check(receives.post_all());
        }
        // The end of a send may free blocks and wake threads, so others may poll meanwhile.
        drop(polled);
        if !sends.is_empty() {
            for (connection, number) in sends {
                self.check(connection.complete(number));
            }
            self.demux.notify_room();
        }
        found
    }

    /// Delivers a message, or adds a request of a send queue to `sends`.
    fn handle(
        &self,
        completion: Completion,
        connections: &[Arc<Connection>],
        receives: &mut Receives,
        sends: &mut Vec<CompletedSend>,
    ) {
        let Completion { id, queue_pair, outcome } = completion;
        match (outcome, SendId::from_bits(id)) {
            (Ok(_), Some(SendId { position, number })) => match sends.last_mut() {
                // A completion stands for all earlier ones of its queue pair.
                Some((connection, last)) if connection.position == position => *last = number,
                _ => sends.push((connections[position].clone(), number)),
            },
            (Ok(len), None) => self.check(receives.deliver(&self.demux, id, len)),
            (Err(status), _) => self.fail_connection(connections, queue_pair, &status),
        }
    }

    /// Fails the rank. Devices differ in their statuses, and after any of them the queue pair is dead.
    #[cold]
    fn fail_connection(&self, connections: &[Arc<Connection>], queue_pair: u32, status: &str) {
        let lost =
            connections.iter().find(|connection| connection.queue_pair.number() == queue_pair);
        self.demux.fail(&format!(
            "lost its connection to {} over {}: {status}. Check that rank, and the link to it. If it \
             happens under load on RoCE, check that RANKWIRE_TRAFFIC_CLASS is the lossless one.",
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
