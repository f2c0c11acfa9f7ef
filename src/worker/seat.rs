//! The part of a worker that lasts from one run to the next, whichever thread takes it.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;

use super::activity::Activity;
use super::express::Express;
use super::handler;
use super::outbox::Outbox;
use super::replies::Replies;
use super::state::Ledger;
use super::state_table::Table;
use super::tasks::Tasks;
use super::tracer::Tracer;
use super::{Context, Core, Flusher, Patience, Rank, Worker};
use crate::error::{BoxError, Result};
use crate::log;
use crate::memory::Allocator;
use crate::protocol::quiescence::Detector;
use crate::protocol::shape::Shape;
use crate::sync::biased_lock::{self, Owner};
use crate::transport::Inbox;

pub(crate) struct Seat {
    pub(super) outbox: Owner<Outbox>,
    pub(super) shape: Shape,
    pub(super) index: usize,
    pub(super) activity: Arc<Activity>,
    pub(super) inbox: RefCell<Inbox<Worker>>,
    pub(super) patience: Patience,
    pub(super) allocator: Allocator,
    pub(super) ledger: RefCell<Ledger>,
    pub detector: Cell<Detector>,
    /// Counts this worker's splits into teams and its large broadcasts, to name them.
    pub splits: Cell<u32>,
    /// How many groups the job has made.
    pub groups: Cell<u64>,
}

impl Seat {
    pub fn new(rank: &Rank, index: usize, patience: Patience, flusher: &mut Flusher) -> Self {
        let shape = rank.local.shape;
        let activity = rank.activities[index].clone();
        let (outbox, visitor) =
            biased_lock::new(Outbox::new(rank.fabric.clone(), index, activity.clone()));
        flusher.watch(visitor);
        Self {
            outbox,
            shape,
            index,
            activity,
            inbox: RefCell::new(rank.fabric.inbox(index)),
            patience,
            allocator: rank.local.allocator(index),
            ledger: RefCell::new(Ledger::new(rank.job)),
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
        let id = self.shape.id(rank.local.rank, self.index);
        let is_watcher = self.index == self.shape.watcher_index();
        let reach = if is_watcher { self.shape.threads() } else { self.shape.callable() };
        let _named = log::Origin::thread(rank.local.rank, (!is_watcher).then_some(id));
        let worker = Worker::of(Rc::new_cyclic(|core| Core {
            express: Express::new(&self.outbox, reach),
            handlers: handler::Table::get(),
            tracer: (!is_watcher).then(|| Tracer::new(rank.timeline_start.is_some())).flatten(),
            rank: rank.clone(),
            id,
            context: Cell::new(Context::Body),
            caller: Cell::new(id),
            replied: Cell::default(),
            partial: RefCell::default(),
            paused: Default::default(),
            deferred: Default::default(),
            waits: Cell::default(),
            finished_cost: Cell::default(),
            fan_out: RefCell::default(),
            mail: RefCell::default(),
            replies: Replies::new(core.clone(), self.allocator.clone()),
            tasks: Tasks::new(rank.local.clone(), self.index),
            states: Table::of_this_thread(rank, self.index),
            departures: RefCell::default(),
            attached: Default::default(),
            seat: self,
        }));
        worker.0.seat.activity.set_occupied(true);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            worker.0.seat.allocator.with_cache(|| body(&worker))
        }));
        worker.0.seat.activity.set_occupied(false);
        match outcome {
            Ok(Ok(value)) if rank.local.failure().is_none() => {
                let core =
                    Rc::into_inner(worker.0).expect("only tasks hold the worker, and none is left");
                return Ok((value, core.seat));
            }
            Ok(Ok(_)) => rank.fail(id, rank.local.failure().cloned().expect("just seen").into()),
            Ok(Err(error)) => rank.fail(id, error),
            Err(panic) => rank.crash(id, panic),
        }
        // Tasks and callbacks hold handles to what holds them.
        worker.0.tasks.abandon();
        worker.0.replies.abandon();
        Err(rank.local.failure().expect("it was set above").clone())
    }
}
