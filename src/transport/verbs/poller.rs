//! A service thread's share of the queues: polling them, and what it does when they are empty.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};

use super::connection::{Connection, SEND_ID};
use crate::config::Idle;
use crate::memory::Packet;
use crate::sys::sync::lock;
use crate::sys::verbs::{Channel, Completion, CompletionQueue, SharedReceiveQueue};
use crate::transport::network::Exchange;

/// While waiting workers poll, the service thread looks in this often instead of taking an
/// interrupt for each message. If a worker ends its wait and computes, the next message waits up to
/// this long: to prevent that, every wait would have to end with a system call or an interrupt.
const STAND_BY: Duration = Duration::from_millis(1);

/// A shared receive queue, its buffers, and the queue pairs and completion queues that use it.
pub(super) struct Queues {
    pub connections: HashMap<u32, Arc<Connection>>,
    pub completions: Vec<Arc<CompletionQueue>>,
    pub receives: Arc<SharedReceiveQueue>,
    pub channel: Arc<Channel>,
}

pub(super) struct Poller {
    exchange: Arc<Exchange>,
    device: String,
    // Declared before the buffers, so that the queue pairs are destroyed first.
    queues: Queues,
    /// A receive's id is its buffer's index. The lock keeps completions in order among threads.
    buffers: Mutex<Vec<Packet>>,
    alarm: OwnedFd,
    /// Relaxed, all three: a missed change costs one `STAND_BY`, and `alarm` orders `stopping`.
    helped: AtomicBool,
    standing_by: AtomicBool,
    stopping: AtomicBool,
}

impl Poller {
    /// Posts all the buffers as receives. No other handle to a connection may outlive the poller.
    pub fn new(
        exchange: Arc<Exchange>,
        device: String,
        queues: Queues,
        buffers: Vec<Packet>,
    ) -> io::Result<Self> {
        let alarm = event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (helped, standing_by, stopping) = Default::default();
        let buffers = Mutex::new(buffers);
        let poller =
            Self { exchange, device, queues, buffers, alarm, helped, standing_by, stopping };
        lock(&poller.buffers)
            .iter()
            .enumerate()
            .try_for_each(|(id, buffer)| poller.post(id as u64, buffer))?;
        Ok(poller)
    }

    fn post(&self, id: u64, buffer: &Packet) -> io::Result<()> {
        // SAFETY: the buffer is read only between its completion and its next posting, and it is
        // freed after the queue pairs.
        unsafe { self.queues.receives.post(id, buffer.span(buffer.capacity())) }
    }

    /// The service thread's main function.
    pub fn run(&self, idle: Idle) {
        while !self.stopping.load(Ordering::Relaxed) {
            if self.poll(&lock(&self.buffers)) {
                continue;
            }
            match idle {
                // Soft-RoCE does its work in kernel threads, which a bare spin would starve.
                Idle::Spin => thread::yield_now(),
                Idle::Sleep(time) => self.wait(Some(time)),
                Idle::Events if self.helped.swap(false, Ordering::Relaxed) => {
                    self.standing_by.store(true, Ordering::Relaxed);
                    self.wait(Some(STAND_BY));
                    self.standing_by.store(false, Ordering::Relaxed);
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

    fn wait(&self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let mut sources = [
            PollFd::new(&self.alarm, PollFlags::IN),
            PollFd::new(&*self.queues.channel, PollFlags::IN),
        ];
        // A signal only ends the wait early.
        let _ = event::poll(&mut sources, limit.as_ref());
        if !sources[0].revents().is_empty() {
            let _ = rustix::io::read(&self.alarm, &mut [0; 8]);
        }
        if !sources[1].revents().is_empty() {
            self.queues.channel.acknowledge_events();
        }
    }

    fn wake(&self) {
        // It fails only if the counter is full, and then the thread is awake.
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    pub fn help(&self) {
        if !self.helped.load(Ordering::Relaxed) {
            self.helped.store(true, Ordering::Relaxed);
        }
        if let Ok(buffers) = self.buffers.try_lock() {
            self.poll(&buffers);
        }
    }

    pub fn stop_helping(&self) {
        self.helped.store(false, Ordering::Relaxed);
        if self.standing_by.swap(false, Ordering::Relaxed) {
            self.wake();
        }
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.wake();
    }

    fn poll(&self, buffers: &[Packet]) -> bool {
        let mut found = false;
        for queue in &self.queues.completions {
            let count = queue.poll(|completion| self.handle(completion, buffers));
            self.check(count.map(|count| found |= count > 0));
        }
        found
    }

    fn handle(&self, completion: Completion, buffers: &[Packet]) {
        let Completion { id, queue_pair, outcome } = completion;
        let connection = || &self.queues.connections[&queue_pair];
        match outcome {
            Ok(_) if id & SEND_ID != 0 => {
                self.check(connection().complete(id));
                self.exchange.note_room();
            }
            Ok(len) => {
                let buffer = &buffers[id as usize];
                self.exchange.deliver(&buffer[..len]);
                self.check(self.post(id, buffer));
            }
            // Devices differ in their statuses, and after any of them the queue pair is dead.
            Err(status) => self.exchange.fail(&format!(
                "lost its connection to {} over {}: {status}. Check that rank, and the link to it.",
                self.exchange.name(connection().peer),
                self.device,
            )),
        }
    }

    fn check(&self, result: io::Result<()>) {
        if let Err(error) = result {
            self.exchange.fail(&format!("cannot use the queues of {}: {error}", self.device));
        }
    }
}
