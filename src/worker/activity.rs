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

/// A wait that has gone to sleep.
#[derive(Clone)]
pub(crate) struct Waiting {
    pub awaited: Awaited,
    pub since: Instant,
    pub meeting: Option<Meeting>,
    pub tasks: usize,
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
    odd_phase: AtomicBool,
    unsent: AtomicBool,
    blocked: AtomicBool,
    /// Relaxed, these three: only a stall report reads them.
    occupied: AtomicBool,
    in_collective: AtomicBool,
    /// One more than the handler's id in the high half, and the caller's id.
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

    /// Whether the thread has passed an odd number of barriers.
    #[inline]
    pub fn odd_phase(&self) -> bool {
        self.marks.odd_phase.load(Ordering::Relaxed)
    }

    pub fn set_odd_phase(&self, odd: bool) {
        self.marks.odd_phase.store(odd, Ordering::Relaxed);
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

    /// Whether any frame waits for a full lane.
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

    /// The ids of the handler that runs, and of its caller.
    pub fn running(&self) -> Option<(usize, usize)> {
        let word = self.marks.running.load(Ordering::Relaxed) as usize;
        Some(((word >> 32).checked_sub(1)?, word as u32 as usize))
    }

    #[inline]
    pub fn set_running(&self, running: Option<(usize, usize)>) {
        let word = running.map_or(0, |(handler, caller)| (handler + 1) << 32 | caller);
        self.marks.running.store(word as u64, Ordering::Relaxed);
    }
}

#[inline]
fn increment(count: &AtomicU64) {
    count.store(count.load(Ordering::Relaxed).wrapping_add(1), Ordering::Release);
}
