//! Making a worker slot, and making a thread act as its worker.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;

use super::core::{Context, Core, Replies, Worker, WorkerSlot};
use super::flusher::Flusher;
use super::progress::waits_per_turn;
use super::rank::Rank;
use super::thread_states;
use crate::error::{BoxError, Result};
use crate::exec::{IdlePolicy, ReplyTable, StateIds, StateTable, Tasks};
use crate::lane::{FastPath, Handler, HandlerTable, Outbox};
use crate::log;
use crate::metrics::{ProgramSpans, Tracer};
use crate::platform::simulation::{self, Preemption};
use crate::sync::biased_lock;

impl WorkerSlot {
    /// Makes the slot of the thread `index`. A rank's slots must be made in the order of their indices.
    pub fn new(rank: &Rank, index: usize, idle_policy: IdlePolicy, flusher: &mut Flusher) -> Self {
        let (flags, metrics) = (rank.flags[index].clone(), rank.metrics[index].clone());
        let outbox = Outbox::new(
            rank.fabric.clone(),
            index,
            flags.clone(),
            metrics.clone(),
            flusher.handle(),
        );
        let (outbox, remote_side) = biased_lock::new(outbox);
        flusher.add(remote_side);
        Self {
            outbox,
            shape: rank.local.shape,
            index,
            flags,
            metrics,
            inbox: RefCell::new(rank.fabric.inbox(index)),
            idle_policy,
            allocator: rank.local.allocator(index),
            state_ids: RefCell::new(StateIds::new(rank.job)),
            extensions: Default::default(),
        }
    }

    /// Runs `body` as this slot's worker on the calling thread. `body` must leave no work behind.
    /// If it fails, so does the job, and the slot is gone.
    pub fn enter<T>(
        self,
        rank: &Arc<Rank>,
        body: impl FnOnce(&Worker) -> Result<T, BoxError>,
    ) -> Result<(T, Self)> {
        let id = self.shape.id(rank.local.rank, self.index);
        let _origin = log::Origin::thread(rank.local.rank, (!self.is_watcher()).then_some(id));
        // A handler keeps its turn, since it may rightly send while it holds a lock of its rank.
        let _preemption = simulation::is_active().then(|| {
            let metrics = self.metrics.clone();
            Preemption::enable(move || metrics.status.running().is_none())
        });
        let timeline = rank.timeline_start.map(|_| self.metrics.timeline.clone());
        let tracer = || Tracer::new(rank.local.rank, id, timeline, Handler::name);
        let tracer = (!self.is_watcher()).then(tracer).flatten();
        let _spans = rank.program_spans.as_ref().map(ProgramSpans::subscribe);
        let states = thread_states::table_for(rank, self.index);
        let worker = self.into_worker(rank, states, tracer);
        worker.metrics().status.set_entered(true);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            worker.allocator().with_cache(|| body(&worker))
        }));
        worker.metrics().status.set_entered(false);
        match outcome {
            Ok(Ok(value)) if rank.local.failure().is_none() => {
                let core = Rc::into_inner(worker.core)
                    .expect("only tasks hold the worker, and none is left");
                return Ok((value, core.slot));
            }
            Ok(Ok(_)) => rank.fail(id, rank.local.failure().cloned().expect("just seen").into()),
            Ok(Err(error)) => rank.fail(id, error),
            Err(panic) => rank.crash(id, panic),
        }
        // Tasks and callbacks hold handles to what holds them.
        worker.core.tasks.abandon();
        worker.core.replies.abandon();
        Err(rank.local.failure().expect("it was set above").clone())
    }

    fn is_watcher(&self) -> bool {
        self.index == self.shape.watcher_index()
    }

    pub(super) fn into_worker(
        self,
        rank: &Arc<Rank>,
        states: Rc<StateTable>,
        tracer: Option<Box<Tracer>>,
    ) -> Worker {
        let id = self.shape.id(rank.local.rank, self.index);
        let lane_count = self.shape.lane_count(self.index);
        Worker::from_core(Rc::new_cyclic(|core| Core {
            // SAFETY: the core owns the outbox, and one thread at a time has the core. The only
            // copies of the fast path are in `Worker`s, which keep the core alive.
            fast_path: unsafe { FastPath::new(&self.outbox) },
            lane_count,
            handlers: HandlerTable::get(),
            tracer,
            rank: rank.clone(),
            id,
            context: Cell::new(Context::Body),
            caller: Cell::new(id),
            replies: Rc::new(Replies {
                table: ReplyTable::new(),
                core: core.clone(),
                allocator: self.allocator.clone(),
                no_attachments: Default::default(),
            }),
            tasks: Tasks::new(rank.local.waker(self.index)),
            states,
            slot: self,
            has_replied: Default::default(),
            reassembly: Default::default(),
            attachments: Default::default(),
            paused: Default::default(),
            deferred: Default::default(),
            waits_left: Cell::new(waits_per_turn()),
            mailbox: Default::default(),
            piece_receiver: Default::default(),
            pool: Default::default(),
            local_completions: Default::default(),
            extensions: Default::default(),
        }))
    }
}
