//! The run queue of a simulation: which thread runs next, and at what virtual time.
//!
//! A thread that can run, or that blocks with a time limit, has a due time. The earliest runs next, and
//! the clock jumps to its time. Times count from the start of the simulation.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use foldhash::fast::FixedState;

use super::delays::{Delays, Slowdown};
use crate::error::{Error, ErrorKind};

/// The time of a step at which a thread keeps its turn. Loops that watch the clock need it to move.
const TICK: Duration = Duration::from_nanos(10);
/// After so many polls with no send, a thread offers its turn only once in as many.
const POLLS_PER_TURN: u32 = 256;
/// The polls with no send up to which a thread may just be computing, and polling now and then. So
/// its pauses stay short, and do not add up to a stall. Beyond, it waits, and long pauses save steps.
const MAX_COMPUTING_POLLS: u32 = 1 << 20;
const MAX_COMPUTING_PAUSE: Duration = Duration::from_micros(100);
const MAX_WAITING_PAUSE: Duration = Duration::from_millis(20);

/// A thread's number, in the order of their starts.
pub(super) type ThreadIndex = usize;

/// The simulated process that a thread belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Process {
    pub rank: usize,
    pub host: usize,
}

/// What a blocked thread waits for. Any wait may also end early, for no reason.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Event {
    /// A wake of the futex at this address.
    Futex(usize),
    Unpark(ThreadIndex),
    Exit(ThreadIndex),
    /// Nothing but the time limit.
    Timeout,
}

/// A summary of a simulation's steps.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Trace {
    /// A hash of which thread took each step, and when.
    pub fingerprint: u64,
    /// The virtual time of the last step.
    pub end: Duration,
    /// True if the limit of real time ended it, at a step that no seed decides.
    pub is_cut_short: bool,
}

struct ThreadState {
    name: String,
    process: Option<Process>,
    slowdown: Slowdown,
    /// The thread's time in `RunQueue::due`, if it has one.
    due: Option<Duration>,
    blocked_on: Option<Event>,
    /// The thread's polls and yields since it last sent or blocked.
    idle_polls: u32,
    has_exited: bool,
}

/// The state of all threads of a simulation.
pub(super) struct RunQueue {
    pub now: Duration,
    threads: Vec<ThreadState>,
    due: BTreeSet<(Duration, ThreadIndex)>,
    blocked: HashMap<Event, Vec<ThreadIndex>, FixedState>,
    /// The threads that have not exited.
    pub live: usize,
    delays: Delays,
    /// The ranks whose threads do not run for some time.
    stops: Vec<(usize, Range<Duration>)>,
    /// If no thread is due within this time, that is a deadlock.
    horizon: Duration,
    /// When a packet was last sent.
    last_send: Duration,
    /// The steps so far, including those after `trace` has ended.
    pub steps: u64,
    pub trace: Trace,
    pub is_tracing: bool,
    pub failure: Option<Error>,
}

impl RunQueue {
    pub fn new(random: Rng, threads: usize, horizon: Duration) -> Self {
        Self {
            now: Duration::ZERO,
            threads: Vec::new(),
            due: BTreeSet::new(),
            blocked: HashMap::default(),
            live: 0,
            delays: Delays::new(random, threads),
            stops: Vec::new(),
            horizon,
            last_send: Duration::ZERO,
            steps: 0,
            trace: Trace::default(),
            is_tracing: true,
            failure: None,
        }
    }

    /// Adds a thread, which is not yet due.
    pub fn add(&mut self, name: &str, process: Option<Process>) -> ThreadIndex {
        let (name, slowdown) = (name.to_owned(), self.delays.slowdown());
        let (due, blocked_on, idle_polls, has_exited) = Default::default();
        let state =
            ThreadState { name, process, slowdown, due, blocked_on, idle_polls, has_exited };
        self.threads.push(state);
        self.live += 1;
        self.threads.len() - 1
    }

    pub fn process(&mut self, thread: ThreadIndex) -> &mut Option<Process> {
        &mut self.threads[thread].process
    }

    pub fn name(&self, thread: ThreadIndex) -> String {
        let ThreadState { name, process, .. } = &self.threads[thread];
        process.map_or_else(|| name.clone(), |process| format!("{name} of rank {}", process.rank))
    }

    pub fn has_exited(&self, thread: ThreadIndex) -> bool {
        self.threads[thread].has_exited
    }

    /// Keeps a rank's threads from running `during` that time, which counts from now.
    pub fn stop_rank(&mut self, rank: usize, during: Range<Duration>) {
        let [start, end] = [during.start, during.end].map(|time| self.now.saturating_add(time));
        self.stops.push((rank, start..end));
    }

    pub fn note_send(&mut self, thread: ThreadIndex) {
        (self.last_send, self.threads[thread].idle_polls) = (self.now, 0);
    }

    /// Returns true if the running thread keeps its turn at this switch point.
    pub fn keeps_turn(&mut self, thread: ThreadIndex) -> bool {
        let keeps = self.is_spinning(thread) || !self.delays.must_switch();
        if keeps {
            self.now += TICK;
            self.record(thread);
        }
        keeps
    }

    /// Makes a thread due one of its steps after `pause`.
    pub fn make_due(&mut self, thread: ThreadIndex, pause: Duration) {
        let state = &mut self.threads[thread];
        // A thread of no rank is part of the simulation, and draws its own delays.
        let step = state.process.map_or(TICK, |_| self.delays.step(&mut state.slowdown));
        self.set_due(thread, self.now.saturating_add(pause).saturating_add(step));
    }

    /// Counts a poll of the running thread, and returns its pause, or `None` if it keeps its turn.
    /// Pauses grow while nothing is sent, so that a loop of polls reaches a timeout in few steps.
    pub fn idle_pause(&mut self, thread: ThreadIndex) -> Option<Duration> {
        let polls = &mut self.threads[thread].idle_polls;
        *polls = polls.saturating_add(1);
        let max =
            if *polls < MAX_COMPUTING_POLLS { MAX_COMPUTING_PAUSE } else { MAX_WAITING_PAUSE };
        (!self.is_spinning(thread)).then(|| ((self.now - self.last_send) / 8).min(max))
    }

    /// Whether a thread is between two turns of a long loop of polls.
    fn is_spinning(&self, thread: ThreadIndex) -> bool {
        let polls = self.threads[thread].idle_polls;
        (POLLS_PER_TURN..MAX_COMPUTING_POLLS).contains(&polls)
            && !polls.is_multiple_of(POLLS_PER_TURN)
    }

    fn set_due(&mut self, thread: ThreadIndex, time: Duration) {
        if let Some(earlier) = self.threads[thread].due.replace(time) {
            self.due.remove(&(earlier, thread));
        }
        self.due.insert((time, thread));
    }

    /// Blocks a thread until `event` comes, or for at most `limit`.
    pub fn block(&mut self, thread: ThreadIndex, event: Event, limit: Option<Duration>) {
        self.threads[thread].blocked_on = Some(event);
        self.threads[thread].idle_polls = 0;
        self.blocked.entry(event).or_default().push(thread);
        limit.into_iter().for_each(|limit| self.make_due(thread, limit));
    }

    /// Wakes up to `count` of the threads that wait for `event`, the earliest first.
    pub fn wake(&mut self, event: Event, count: usize) {
        for _ in 0..count {
            let Some(&thread) = self.blocked.get(&event).and_then(|all| all.first()) else { break };
            self.unblock(thread);
            self.make_due(thread, Duration::ZERO);
        }
    }

    fn unblock(&mut self, thread: ThreadIndex) {
        if let Some(event) = self.threads[thread].blocked_on.take() {
            self.blocked.entry(event).or_default().retain(|&other| other != thread);
        }
    }

    pub fn exit(&mut self, thread: ThreadIndex) {
        self.threads[thread].has_exited = true;
        self.live -= 1;
        self.wake(Event::Exit(thread), usize::MAX);
    }

    /// Takes the next thread to run, and moves the clock to its time. Returns `None` if none ever will.
    pub fn next(&mut self) -> Option<ThreadIndex> {
        loop {
            if self.live > 0 && self.failure.is_none() && !self.will_run_soon() {
                self.fail(self.deadlock());
            }
            let (time, thread) = *self.due.first().filter(|(time, _)| *time < Duration::MAX)?;
            self.due.pop_first();
            self.threads[thread].due = None;
            let time = time.max(self.now);
            let rank = self.threads[thread].process.map(|process| process.rank);
            let stop = self.stops.iter().find(|(of, at)| Some(*of) == rank && at.contains(&time));
            if let Some((_, during)) = stop {
                self.set_due(thread, during.end);
                continue;
            }
            self.now = time;
            self.unblock(thread);
            self.record(thread);
            return Some(thread);
        }
    }

    /// Whether a thread is due within the horizon, or a stop is going to end.
    fn will_run_soon(&self) -> bool {
        self.due.first().is_some_and(|(time, _)| time.saturating_sub(self.now) <= self.horizon)
            || self.stops.iter().any(|(_, at)| self.now < at.end && at.end < Duration::MAX)
    }

    fn record(&mut self, thread: ThreadIndex) {
        self.steps += 1;
        if self.is_tracing {
            let Trace { fingerprint, end, .. } = &mut self.trace;
            *fingerprint = FixedState::default().hash_one((*fingerprint, thread, self.now));
            *end = self.now;
        }
    }

    /// Fails the simulation, unless it has failed already. All threads then run, so that they can end.
    pub fn fail(&mut self, error: Error) {
        if self.failure.is_some() {
            return;
        }
        (self.failure, self.is_tracing) = (Some(error), false);
        self.resume_all();
    }

    /// Ends all stops, and wakes all threads.
    pub fn resume_all(&mut self) {
        self.stops.clear();
        for thread in 0..self.threads.len() {
            let ThreadState { due, blocked_on, .. } = self.threads[thread];
            if due.is_some() || blocked_on.is_some() {
                self.unblock(thread);
                self.make_due(thread, Duration::ZERO);
            }
        }
    }

    /// Describes a deadlock that no watcher can report, since none runs.
    fn deadlock(&self) -> Error {
        let mut ranks = BTreeMap::<_, Vec<_>>::new();
        for thread in self.threads.iter().filter(|thread| !thread.has_exited) {
            thread.process.inspect(|it| ranks.entry(it.rank).or_default().push(&*thread.name));
        }
        let mut message = "no thread can run, not even a watcher. These have not ended:".to_owned();
        for (rank, names) in ranks {
            let is_stopped = self.stops.iter().any(|(of, at)| *of == rank && at.end > self.now);
            let state = if is_stopped { ", which is stopped" } else { "" };
            message += &format!("\n  in rank {rank}{state}: {}", names.join(", "));
        }
        Error::new(ErrorKind::Failed, message)
    }
}
