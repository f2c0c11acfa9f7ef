//! The part of a worker that lasts from one run to the next, whichever thread takes it.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crossbeam_utils::CachePadded;

use super::outbox::Outbox;
use super::replies::Replies;
use super::state::{Ledger, Table};
use super::tasks::Tasks;
use super::{Context, Core, Flusher, Patience, Rank, Worker};
use crate::error::{BoxError, Result};
use crate::memory::Allocator;
use crate::protocol::quiescence::{Detector, Tally};
use crate::protocol::shape::Shape;
use crate::sys::gate::{self, Owner};
use crate::transport::Inbox;

pub(crate) struct Seat {
    pub(super) outbox: Owner<Outbox>,
    /// `shape.threads()`, at hand for the check on every call.
    pub(super) threads: usize,
    pub(super) shape: Shape,
    pub(super) index: usize,
    pub(super) activity: Arc<Activity>,
    pub(super) inbox: RefCell<Inbox>,
    pub(super) patience: Patience,
    pub(super) allocator: Allocator,
    pub(super) ledger: RefCell<Ledger>,
    pub(super) bytes_by_rdma: Cell<u64>,
    pub detector: Cell<Detector>,
    /// Counts this worker's splits into teams and its large broadcasts, to name them.
    pub splits: Cell<u32>,
    /// How many groups the job has made.
    pub groups: Cell<u64>,
}

impl Seat {
    pub fn new(rank: &Rank, index: usize, patience: Patience, flusher: &mut Flusher) -> Self {
        let shape = rank.station.shape;
        let activity = rank.activities[index].clone();
        let (outbox, visitor) =
            gate::gate(Outbox::new(rank.fabric.clone(), index, activity.clone()));
        flusher.watch(visitor);
        Self {
            outbox,
            threads: shape.threads(),
            shape,
            index,
            activity,
            inbox: RefCell::new(rank.fabric.inbox(index)),
            patience,
            allocator: rank.station.allocator(index),
            ledger: RefCell::new(Ledger::new(rank.job)),
            bytes_by_rdma: Cell::default(),
            detector: Cell::default(),
            splits: Cell::default(),
            groups: Cell::default(),
        }
    }

    /// Runs `body` as this seat's worker on the calling thread. `body` must leave no work behind.
    /// If it fails, so does the job, and the seat is gone.
    pub fn occupy<T>(
        self,
        rank: &Arc<Rank>,
        body: impl FnOnce(&Worker) -> Result<T, BoxError>,
    ) -> Result<(T, Self)> {
        let id = self.shape.id(rank.station.rank, self.index);
        let worker = Worker(Rc::new_cyclic(|core| Core {
            rank: rank.clone(),
            id,
            context: Cell::new(Context::Body),
            caller: Cell::new(id),
            replied: Cell::default(),
            partial: RefCell::default(),
            deferred: RefCell::default(),
            mail: RefCell::default(),
            replies: Replies::new(core.clone(), self.allocator.clone()),
            tasks: Tasks::new(rank.station.clone(), self.index),
            states: Table::of_this_thread(rank.serial, self.index),
            departures: RefCell::default(),
            attached: Default::default(),
            seat: self,
        }));
        match panic::catch_unwind(AssertUnwindSafe(|| {
            worker.0.seat.allocator.with_cache(|| body(&worker))
        })) {
            Ok(Ok(value)) if rank.station.failure().is_none() => {
                let core =
                    Rc::into_inner(worker.0).expect("only tasks hold the worker, and none is left");
                return Ok((value, core.seat));
            }
            Ok(Ok(_)) => rank.fail(id, rank.station.failure().cloned().expect("just seen").into()),
            Ok(Err(error)) => rank.fail(id, error),
            Err(panic) => rank.crash(id, panic),
        }
        // Tasks and callbacks hold handles to what holds them.
        worker.0.tasks.abandon();
        worker.0.replies.abandon();
        Err(rank.station.failure().expect("it was set above").clone())
    }
}

/// What other threads of the rank may know of a thread.
pub(super) struct Activity(CachePadded<Counts>);

struct Counts {
    /// Written by the thread alone. Release and Acquire: whoever sees a piece of work as finished
    /// sees the work that it started.
    started: AtomicU64,
    finished: AtomicU64,
    /// Relaxed, these three: the outbox's gate orders what depends on them.
    odd_phase: AtomicBool,
    unsent: AtomicBool,
    blocked: AtomicBool,
}

impl Activity {
    pub fn new() -> Arc<Self> {
        let (started, finished) = (Tally::ORIGIN.into(), Tally::ORIGIN.into());
        let (odd_phase, unsent, blocked) = Default::default();
        Arc::new(Self(CachePadded::new(Counts { started, finished, odd_phase, unsent, blocked })))
    }

    #[inline]
    pub fn start_work(&self) {
        increment(&self.0.started);
    }

    #[inline]
    pub fn finish_work(&self) {
        increment(&self.0.finished);
    }

    pub fn tally(&self) -> Tally {
        let finished = self.0.finished.load(Ordering::Acquire);
        Tally { started: self.0.started.load(Ordering::Acquire), finished }
    }

    /// Whether the thread has passed an odd number of barriers.
    #[inline]
    pub fn odd_phase(&self) -> bool {
        self.0.odd_phase.load(Ordering::Relaxed)
    }

    pub fn set_odd_phase(&self, odd: bool) {
        self.0.odd_phase.store(odd, Ordering::Relaxed);
    }

    /// Whether the outbox may hold anything.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.0.unsent.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn set_unsent(&self, unsent: bool) {
        self.0.unsent.store(unsent, Ordering::Relaxed);
    }

    /// Whether any frame waits for a full lane.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.0.blocked.load(Ordering::Relaxed)
    }

    pub fn set_blocked(&self, blocked: bool) {
        self.0.blocked.store(blocked, Ordering::Relaxed);
    }
}

#[inline]
fn increment(count: &AtomicU64) {
    count.store(count.load(Ordering::Relaxed).wrapping_add(1), Ordering::Release);
}
