//! A thread's view of the job: making calls, running them, and waiting.

mod activity;
mod arg;
mod backlog;
mod buffers;
mod call;
mod cargo;
mod countdown;
mod deferred;
mod dispatch;
mod express;
mod fan_out;
mod flusher;
mod handler;
mod helper;
mod intake;
mod lease;
mod loans;
mod mail;
mod outbox;
mod patience;
mod paused;
#[cfg(feature = "cuda")]
mod pooled;
pub mod probes;
mod progress;
mod rank;
mod region;
mod relay;
mod replies;
mod reply;
mod route;
mod seat;
mod state;
mod state_table;
mod stats;
mod tasks;
mod tracer;
mod window;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) use activity::{Activity, Running, Waiting};
pub use arg::{Arg, Parcel, Payload, Ref, Value, View, Wire};
pub use buffers::Exposed;
pub use countdown::Countdown;
pub(crate) use flusher::Flusher;
pub(crate) use handler::{Handler, build_identity};
pub(crate) use patience::Patience;
pub(crate) use progress::Awaited;
pub(crate) use rank::{Rank, exit_with};
pub use region::{Atomic, Region};
pub use relay::Targets;
pub use reply::Reply;
pub(crate) use seat::Seat;
pub use state::State;
pub(crate) use state_table::StateCleanup;
pub use stats::Stats;
pub(crate) use tracer::{Event, Meeting, Stretch};

use crate::error::{Error, ErrorKind, Result};
use crate::protocol::shape::Shape;

/// A thread of the job: what a body or a handler makes calls through.
///
/// Workers are numbered from 0 to [`size`](Self::size), rank by rank. Each rank's
/// [service thread](Self::service_of) has a `Worker` too, with an id beyond those.
///
/// # Handlers
///
/// A handler is a `fn`, or a closure that captures nothing. It runs on its target, while that
/// thread is inside the runtime (waiting, polling or sending), and never inside another handler or
/// a [`State::with`]. Calls from one thread to another start once each, in the order sent. A
/// handler may send, but not wait: see [`call_async`](Self::call_async).
///
/// Types cannot tell a zero-sized token that proves something about one process, such as that its
/// CPU has some instruction, from nothing. A handler must not capture one.
///
/// # Panics
///
/// Methods that take an id or a rank panic if it is out of range.
pub struct Worker(Rc<Core>, express::Express, state::JobTag);

/// What a thread has while it acts as a worker.
struct Core {
    seat: Seat,
    express: express::Express,
    handlers: handler::Table,
    rank: Arc<Rank>,
    id: usize,
    context: Cell<Context>,
    caller: Cell<usize>,
    /// The frame being run has made a reply.
    replied: Cell<bool>,
    /// Frames that have come in part, by sender.
    partial: RefCell<HashMap<usize, intake::Partial>>,
    /// The blocks of the frame being run.
    attached: cargo::Attached,
    paused: paused::PausedLanes,
    deferred: deferred::Deferred,
    /// Counts waits, wrapping, so that every few of them serve calls even if they need not wait.
    waits: Cell<u8>,
    /// What the accesses count for that have finished since their callbacks last ran.
    finished_cost: Cell<usize>,
    /// On a service thread: the calls to many that it passes to its rank's threads.
    fan_out: RefCell<fan_out::FanOut>,
    mail: RefCell<mail::Mail>,
    replies: Rc<replies::Replies>,
    tasks: tasks::Tasks,
    states: Rc<state_table::Table>,
    departures: RefCell<Vec<countdown::Departure>>,
    tracer: Option<Box<tracer::Tracer>>,
}

/// Whose code the thread is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Context {
    Body,
    /// The future of a `block_on`, which is part of the body.
    Awaiting,
    Handler,
    /// An async handler or a local task.
    Task,
    Borrow,
}

impl Worker {
    /// This thread's id: `rank() * workers() + index()` for a worker.
    #[inline]
    pub fn id(&self) -> usize {
        self.0.id
    }

    /// The number of workers in the job.
    #[inline]
    pub fn size(&self) -> usize {
        self.shape().size()
    }

    /// This worker's position in its rank. A service thread's is `workers()`.
    #[inline]
    pub fn index(&self) -> usize {
        self.0.seat.index
    }

    /// The number of workers in each rank.
    #[inline]
    pub fn workers(&self) -> usize {
        self.shape().workers
    }

    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank.local.rank
    }

    /// The number of ranks in the job.
    #[inline]
    pub fn ranks(&self) -> usize {
        self.shape().ranks
    }

    /// This rank's position among the ranks on its host.
    pub fn local_rank(&self) -> usize {
        self.0.rank.local_rank
    }

    /// In a handler, the id of the thread that made the call. In a body, this worker's own.
    #[inline]
    pub fn caller(&self) -> usize {
        self.0.caller.get()
    }

    /// The rank of the worker or service thread with this id.
    #[track_caller]
    pub fn rank_of(&self, id: usize) -> usize {
        self.check_id(id);
        self.shape().locate(id).0
    }

    /// The id of a rank's service thread, which runs calls even while the rank's workers compute
    /// or sit in MPI. Its handlers reach data through [`rank_state`](Self::rank_state).
    #[track_caller]
    pub fn service_of(&self, rank: usize) -> usize {
        assert!(rank < self.ranks(), "there is no rank {rank}: the job has {}", self.ranks());
        self.size() + rank
    }

    #[inline]
    pub(crate) fn shape(&self) -> Shape {
        self.0.seat.shape
    }

    pub(crate) fn seat(&self) -> &Seat {
        &self.0.seat
    }

    pub(crate) fn home(&self) -> &Rank {
        &self.0.rank
    }

    pub(crate) fn name(&self) -> impl fmt::Display {
        self.shape().name(self.id())
    }

    fn another_handle(&self) -> Self {
        Self::of(self.0.clone())
    }

    #[inline]
    #[track_caller]
    fn check_id(&self, id: usize) {
        if id >= self.reach() {
            self.no_such_id(id);
        }
    }

    #[cold]
    #[track_caller]
    fn no_such_id(&self, id: usize) -> ! {
        panic!("there is no worker {id}: the job has {} workers", self.size())
    }

    /// Runs `f` in another context, on behalf of `caller`.
    #[inline]
    fn within<R>(&self, context: Context, caller: usize, f: impl FnOnce() -> R) -> R {
        struct Restore<'a>(&'a Core, Context, usize);
        impl Drop for Restore<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.context.set(self.1);
                self.0.caller.set(self.2);
            }
        }
        let _restore =
            Restore(&self.0, self.0.context.replace(context), self.0.caller.replace(caller));
        f()
    }

    /// Whether handlers may run now.
    #[inline]
    fn may_wait(&self) -> bool {
        matches!(self.0.context.get(), Context::Body | Context::Awaiting)
            && !self.0.seat.outbox.is_inside()
    }

    #[inline]
    pub(crate) fn check_may_wait(&self) -> Result<()> {
        if self.may_wait() { Ok(()) } else { Err(self.cannot_wait()) }
    }

    #[cold]
    fn cannot_wait(&self) -> Error {
        let (place, cure) = match self.0.context.get() {
            _ if self.0.seat.outbox.is_inside() => {
                ("a Serialize implementation", "Do it before the call")
            }
            Context::Task => ("an async handler or a task", "Await instead"),
            Context::Borrow => ("State::with", "Let the borrow end first"),
            _ => ("a handler", "Use Reply::then, or call_async and await"),
        };
        Error::new(ErrorKind::Usage, format!("{} cannot wait inside {place}. {cure}.", self.name()))
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("id", &self.id())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
