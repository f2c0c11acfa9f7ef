//! What the other threads of a rank may know of a thread: its counts, and what it is doing.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crossbeam_utils::CachePadded;

use super::Awaited;
use super::tracer::{Event, Meeting};
use crate::protocol::quiescence::Tally;

/// A number that one thread at a time adds to, and any may read. Relaxed: it guards nothing.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A wait that has lasted long enough to be shown to the watcher.
#[derive(Clone, Copy)]
pub(crate) struct Waiting {
    pub awaited: Awaited,
    pub since: Instant,
    /// The thread's suspended handlers and local tasks.
    pub tasks: usize,
    /// The id of one of those handlers.
    pub suspended: Option<usize>,
}

/// The program's code that a thread runs from inside the runtime.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Running {
    Handler { id: usize, caller: usize },
    Task,
    Callback,
}

#[derive(Default)]
pub(crate) struct Activity {
    marks: CachePadded<Marks>,
    /// Calls and replies in closed runs, by the target's id.
    pub sent: Box<[Counter]>,
    /// Calls and replies that have run, by the sender's id.
    pub run: Box<[Counter]>,
    pub batches: Counter,
    pub bytes_copied: Counter,
    pub bytes_moved: Counter,
    pub bytes_by_rdma: Counter,
    pub lane_waits: Counter,
    pub sleeps: Counter,
    pub nanoseconds_asleep: Counter,
    /// Calls of `poll`, and turns taken for another executor.
    pub polls: Counter,
    /// With a stall limit: one-way calls, counted as each ends. `run` counts whole runs.
    pub steps: Counter,
    /// Calls that have run only to test a link, and so are no sign of progress.
    pub probes: Counter,
    /// Collectives entered.
    pub collectives: Counter,
    /// The last of them.
    pub meeting: Mutex<Option<Meeting>>,
    pub waiting: Mutex<Option<Waiting>>,
    pub timeline: Mutex<Vec<Event>>,
    pub events_dropped: Counter,
}

#[derive(Default)]
struct Marks {
    /// Written by the thread alone. Release and Acquire: whoever sees a piece of work as finished
    /// sees the work that it started.
    started: AtomicU64,
    finished: AtomicU64,
    /// Relaxed, these three: the outbox's gate orders what depends on them.
    epoch: AtomicU64,
    unsent: AtomicBool,
    blocked: AtomicBool,
    /// Relaxed, these three: only a stall report reads them.
    occupied: AtomicBool,
    in_collective: AtomicBool,
    /// A `Running`. A handler has one more than its id in the high half, and its caller in the low.
    running: AtomicU64,
}

impl Activity {
    pub fn new(threads: usize) -> Arc<Self> {
        let (started, finished) = (Tally::ORIGIN.into(), Tally::ORIGIN.into());
        let by_thread = || (0..threads).map(|_| Counter::default()).collect();
        Arc::new(Self {
            marks: CachePadded::new(Marks { started, finished, ..Marks::default() }),
            sent: by_thread(),
            run: by_thread(),
            ..Self::default()
        })
    }

    #[inline]
    pub fn start_work(&self) {
        increment(&self.marks.started);
    }

    #[inline]
    pub fn finish_work(&self) {
        increment(&self.marks.finished);
    }

    pub fn tally(&self) -> Tally {
        let finished = self.marks.finished.load(Ordering::Acquire);
        Tally { started: self.marks.started.load(Ordering::Acquire), finished }
    }

    /// How many collectives of the whole job a worker has left. A service thread has the highest
    /// epoch that has reached it.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.marks.epoch.load(Ordering::Relaxed)
    }

    pub fn set_epoch(&self, epoch: u64) {
        self.marks.epoch.store(epoch, Ordering::Relaxed);
    }

    /// Whether the outbox may hold anything.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.marks.unsent.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn set_unsent(&self, unsent: bool) {
        self.marks.unsent.store(unsent, Ordering::Relaxed);
    }

    /// Whether any lane is full: a frame waits for it, or its target has throttled it.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.marks.blocked.load(Ordering::Relaxed)
    }

    pub fn set_blocked(&self, blocked: bool) {
        self.marks.blocked.store(blocked, Ordering::Relaxed);
    }

    /// Whether any thread has the seat now.
    pub fn is_occupied(&self) -> bool {
        self.marks.occupied.load(Ordering::Relaxed)
    }

    pub fn set_occupied(&self, occupied: bool) {
        self.marks.occupied.store(occupied, Ordering::Relaxed);
    }

    pub fn is_in_collective(&self) -> bool {
        self.marks.in_collective.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn set_in_collective(&self, inside: bool) {
        self.marks.in_collective.store(inside, Ordering::Relaxed);
    }

    pub fn running(&self) -> Option<Running> {
        match self.marks.running.load(Ordering::Relaxed) as usize {
            0 => None,
            1 => Some(Running::Task),
            2 => Some(Running::Callback),
            word => Some(Running::Handler { id: (word >> 32) - 1, caller: word as u32 as usize }),
        }
    }

    #[inline]
    pub fn set_running(&self, running: Option<Running>) {
        let word = match running {
            None => 0,
            Some(Running::Task) => 1,
            Some(Running::Callback) => 2,
            Some(Running::Handler { id, caller }) => (id + 1) << 32 | caller,
        };
        self.marks.running.store(word as u64, Ordering::Relaxed);
    }

    /// Shows the thread as running this while `f` runs.
    pub fn while_running(&self, running: Running, f: impl FnOnce()) {
        let outer = self.running();
        self.set_running(Some(running));
        f();
        self.set_running(outer);
    }
}

#[inline]
fn increment(count: &AtomicU64) {
    count.store(count.load(Ordering::Relaxed).wrapping_add(1), Ordering::Release);
}
