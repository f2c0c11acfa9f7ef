//! The scheduler, which passes one turn among the real threads of a simulation.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{Thread, ThreadId};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::run_queue::{Event, Process, RunQueue, ThreadIndex};
use crate::error::Error;
use crate::sys::sync::lock;

/// What the threads of one simulation share.
pub(super) struct Scheduler {
    seed: u64,
    /// The real moment that stands for the virtual time zero.
    origin: Instant,
    pub turns: Mutex<Turns>,
    /// Notified when the last thread has exited.
    pub ended: Condvar,
}

/// Whose turn it is, and whose will come.
pub(super) struct Turns {
    pub queue: RunQueue,
    pub running: Option<ThreadIndex>,
    /// True once the running thread has seen that it has the turn.
    pub is_awake: bool,
    /// What each thread waits on for its turn.
    gates: Vec<Arc<Condvar>>,
    indices: HashMap<ThreadId, ThreadIndex>,
    /// The threads that were unparked, and have not parked since.
    unparked: HashSet<ThreadIndex>,
    /// The source of all random numbers but the delays.
    random: Rng,
}

impl Scheduler {
    pub fn new(seed: u64, mut random: Rng, threads: usize, horizon: Duration) -> Arc<Self> {
        let queue = RunQueue::new(random.fork(), threads, horizon);
        let (running, is_awake, gates, indices, unparked) = Default::default();
        let turns =
            Mutex::new(Turns { queue, running, is_awake, gates, indices, unparked, random });
        Arc::new(Self { seed, origin: Instant::now(), turns, ended: Condvar::new() })
    }

    /// Adds a thread, which gets no turn until it is started.
    pub fn add(self: &Arc<Self>, name: &str, process: Option<Process>) -> SimulatedThread {
        let turns = &mut *lock(&self.turns);
        let gate = turns.gates.push_mut(Arc::default()).clone();
        SimulatedThread { scheduler: self.clone(), index: turns.queue.add(name, process), gate }
    }

    /// Gives the turn to the thread that is due next.
    pub fn pass_turn(&self, mut turns: MutexGuard<'_, Turns>) {
        let earlier = turns.running;
        (turns.running, turns.is_awake) = (turns.queue.next(), false);
        match turns.running {
            None => self.ended.notify_all(),
            next if next == earlier => {}
            Some(next) => {
                // The lock goes first, or the woken thread would only wait for it.
                let gate = turns.gates[next].clone();
                drop(turns);
                gate.notify_one();
            }
        }
    }
}

/// One thread of a simulation. Only that thread calls the methods, but for `start` and `cancel`.
#[derive(Clone)]
pub(crate) struct SimulatedThread {
    scheduler: Arc<Scheduler>,
    index: ThreadIndex,
    gate: Arc<Condvar>,
}

/// The life of a thread.
impl SimulatedThread {
    /// Adds a thread to this one's process.
    pub fn add_thread(&self, name: &str) -> Self {
        self.scheduler.add(name, self.process())
    }

    /// Makes the thread due, now that `real` stands for it.
    pub fn start(&self, real: &Thread) {
        let mut turns = lock(&self.scheduler.turns);
        turns.indices.insert(real.id(), self.index);
        turns.queue.make_due(self.index, Duration::ZERO);
    }

    /// Removes a thread that could not be started.
    pub fn cancel(&self) {
        lock(&self.scheduler.turns).queue.exit(self.index);
    }

    pub(super) fn await_turn(&self) -> MutexGuard<'_, Turns> {
        let is_waiting = |turns: &mut Turns| turns.running != Some(self.index);
        let turns = self.gate.wait_while(lock(&self.scheduler.turns), is_waiting);
        let mut turns = turns.unwrap_or_else(PoisonError::into_inner);
        turns.is_awake = true;
        turns
    }

    pub(super) fn exit(&self) {
        let mut turns = self.turns();
        turns.queue.exit(self.index);
        self.scheduler.pass_turn(turns);
    }

    /// Locks the scheduler. If the supervisor has taken this thread's turn away, it first queues again.
    fn turns(&self) -> MutexGuard<'_, Turns> {
        let mut turns = lock(&self.scheduler.turns);
        if turns.running == Some(self.index) {
            return turns;
        }
        turns.queue.make_due(self.index, Duration::ZERO);
        match turns.running {
            None => self.scheduler.pass_turn(turns),
            Some(_) => drop(turns),
        }
        self.await_turn()
    }

    /// Passes the turn on, and returns when it has come back.
    fn take_turns(&self, turns: MutexGuard<'_, Turns>) -> MutexGuard<'_, Turns> {
        self.scheduler.pass_turn(turns);
        self.await_turn()
    }
}

/// Giving up the turn, and waking others. A thread that wakes another keeps its turn, so it may hold
/// a lock.
impl SimulatedThread {
    /// Lets other threads run first, if the seed says so. Returns true if the simulation has failed.
    pub(super) fn offer_turn(&self) -> bool {
        let mut turns = self.turns();
        if !turns.queue.keeps_turn(self.index) {
            turns.queue.make_due(self.index, Duration::ZERO);
            turns = self.take_turns(turns);
        }
        turns.queue.failure.is_some()
    }

    /// Passes the turn on for a pause, if there is any point in that.
    pub(super) fn idle(&self) {
        let mut turns = self.turns();
        if let Some(pause) = turns.queue.idle_pause(self.index) {
            turns.queue.make_due(self.index, pause);
            drop(self.take_turns(turns));
        }
    }

    pub(super) fn note_send(&self) {
        self.turns().queue.note_send(self.index);
    }

    /// Blocks until `event` comes, or for at most `limit`. It may return early.
    pub fn block(&self, event: Event, limit: Option<Duration>) {
        let mut turns = self.turns();
        turns.queue.block(self.index, event, limit);
        drop(self.take_turns(turns));
    }

    /// Wakes up to `count` of the threads that wait for `event`.
    pub fn wake(&self, event: Event, count: usize) {
        self.turns().queue.wake(event, count);
    }

    /// Blocks until this thread is unparked, as [`std::thread::park`] does.
    pub fn park(&self, limit: Option<Duration>) {
        let take_token = || self.turns().unparked.remove(&self.index);
        if !take_token() {
            self.block(Event::Unpark(self.index), limit);
            take_token();
        }
    }

    pub fn unpark(&self, other: &Thread) {
        let turns = &mut *self.turns();
        let other = turns.indices[&other.id()];
        turns.unparked.insert(other);
        turns.queue.wake(Event::Unpark(other), 1);
    }

    /// Blocks until `other` has returned from its main function.
    pub fn join(&self, other: &Thread) {
        let other = self.turns().indices[&other.id()];
        while !self.turns().queue.has_exited(other) {
            self.block(Event::Exit(other), None);
        }
    }
}

/// The simulation as a whole.
impl SimulatedThread {
    pub fn seed(&self) -> u64 {
        self.scheduler.seed
    }

    /// The virtual time since the start of the simulation.
    pub fn elapsed(&self) -> Duration {
        self.turns().queue.now
    }

    pub fn now(&self) -> Instant {
        self.scheduler.origin + self.elapsed()
    }

    /// Returns the next number of the seed's sequence.
    pub fn random(&self) -> u64 {
        self.turns().random.u64(..)
    }

    pub fn process(&self) -> Option<Process> {
        *self.turns().queue.process(self.index)
    }

    /// Moves this thread, and so those that it starts, into a process.
    pub fn enter_process(&self, process: Process) {
        *self.turns().queue.process(self.index) = Some(process);
    }

    /// Keeps a rank's threads from running `during` that time, which counts from now.
    pub fn stop_rank(&self, rank: usize, during: Range<Duration>) {
        self.turns().queue.stop_rank(rank, during);
    }

    /// Lets all stopped ranks run again.
    pub fn resume_ranks(&self) {
        self.turns().queue.resume_all();
    }

    /// Leaves the later steps out of the trace.
    pub fn end_trace(&self) {
        self.turns().queue.is_tracing = false;
    }

    /// Fails the simulation, and wakes all threads. The first error stays.
    pub fn fail(&self, error: Error) {
        self.turns().queue.fail(error);
    }

    pub fn has_failed(&self) -> bool {
        self.turns().queue.failure.is_some()
    }
}
