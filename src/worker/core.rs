//! The engine's types, and the parts of them that the layers above may use.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::rank::Rank;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::{
    DeferredError, IdlePolicy, JobTag, ReplyEntry, ReplyTable, RunExtensions, ScopedReceiver,
    SlotExtensions, StateIds, StateTable, Tasks,
};
use crate::lane::{
    Attachments, DecodeContext, FastPath, HandlerTable, Mailbox, Outbox, PausedLanes, Reassembly,
    ThreadFlags, VecPool,
};
use crate::memory::Allocator;
use crate::metrics::{SpanGuard, SpanKind, ThreadMetrics, Tracer};
use crate::protocol::shape::Shape;
use crate::sync::biased_lock::Owner;
use crate::transport::Inbox;

/// A thread of the job: what a body or a handler makes calls through.
///
/// Workers are numbered from 0 to [`size`](Self::size), rank by rank. Each rank's
/// [service thread](Self::service_of) has a `Worker` too, with an id beyond those.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
/// let next = (w.id() + 1) % w.size();
/// assert_eq!(w.call(next, |w, ()| (w.caller(), w.id()), ()).wait()?, (w.id(), next));
/// # Ok(()) }).unwrap();
/// ```
///
/// # Handlers
///
/// A handler is a `fn`, or a closure that captures nothing. It runs on its target, while that
/// thread is inside the runtime (waiting, polling or sending), and never inside another handler or
/// a [`State::with`](crate::State::with). Calls from one thread to another start once each, in the
/// order sent. A handler may send, but not wait: see [`call_async`](Self::call_async).
///
/// Types cannot tell a zero-sized token that proves something about one process, such as that its
/// CPU has some instruction, from nothing. A handler must not capture one.
///
/// # Panics
///
/// Methods that take an id or a rank panic if it is out of range.
pub struct Worker {
    pub(super) core: Rc<Core>,
    /// A copy of `core.fast_path`, which a loop of sends can keep in registers.
    pub(super) fast_path: FastPath,
    job: JobTag,
}

/// The part of a worker that lasts from one run to the next. One thread at a time has it.
pub(crate) struct WorkerSlot {
    pub(super) outbox: Owner<Outbox>,
    pub(super) shape: Shape,
    pub(super) index: usize,
    pub(super) flags: Arc<ThreadFlags>,
    pub(super) metrics: Arc<ThreadMetrics>,
    pub(super) inbox: RefCell<Inbox<Worker>>,
    pub(super) idle_policy: IdlePolicy,
    pub(super) allocator: Allocator,
    pub(super) state_ids: RefCell<StateIds>,
    pub(super) extensions: SlotExtensions,
}

/// What one thread has during one run, while it acts as a worker.
pub(super) struct Core {
    pub(super) slot: WorkerSlot,
    /// The fast path into `slot.outbox`.
    pub(super) fast_path: FastPath,
    pub(super) lane_count: usize,
    pub(super) handlers: HandlerTable,
    pub(super) rank: Arc<Rank>,
    pub(super) id: usize,
    pub(super) context: Cell<Context>,
    pub(super) caller: Cell<usize>,
    /// True if the frame that is being run has calls that want a reply.
    pub(super) has_replied: Cell<bool>,
    pub(super) reassembly: Reassembly,
    /// What came beside the frame that is being run.
    pub(super) attachments: Attachments,
    pub(super) paused: PausedLanes,
    pub(super) deferred: DeferredError,
    /// The waits until one serves calls even if it need not wait.
    pub(super) waits_left: Cell<u8>,
    pub(super) mailbox: RefCell<Mailbox>,
    /// What takes pieces in the mailbox's place, while a large collective waits.
    pub(super) piece_receiver: ScopedReceiver,
    /// Vectors for collectives' messages, and for frames that come in pieces.
    pub(super) pool: RefCell<VecPool>,
    pub(super) replies: Rc<Replies>,
    pub(super) tasks: Tasks,
    pub(super) states: Rc<StateTable>,
    pub(super) local_completions: RefCell<Vec<LocalCompletion>>,
    pub(super) tracer: Option<Box<Tracer>>,
    pub(super) extensions: RunExtensions,
}

/// Whose code the thread is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Context {
    Body,
    /// The future of a `block_on`, which is part of the body.
    Awaiting,
    Handler,
    /// An async handler or a local task.
    Task,
    /// The closure of a `State::with`.
    Borrow,
}

/// A reply that completes when some calls have left this thread.
pub(super) struct LocalCompletion {
    /// For each lane, the outbox's mark behind the last of those calls.
    pub(super) marks: Vec<(usize, u64)>,
    pub(super) token: u32,
}

/// The state of one of a worker's replies.
pub(crate) type WorkerReplyEntry = ReplyEntry<Worker, Attachments>;

/// A worker's reply table, with what it takes to decode a reply. It may outlive the worker.
pub(crate) struct Replies {
    pub(super) table: ReplyTable<Worker, Attachments>,
    pub(super) core: Weak<Core>,
    pub(super) allocator: Allocator,
    /// Stands in for the attachments of an answer that has none.
    pub(super) no_attachments: Attachments,
}

impl Replies {
    /// The worker, or `None` once its body has ended.
    #[inline]
    pub fn worker(&self) -> Option<Worker> {
        self.core.upgrade().map(Worker::from_core)
    }

    /// What it takes to decode a reply that came with these attachments.
    #[inline(always)]
    pub fn decode_context<'a>(&'a self, attachments: Option<&'a Attachments>) -> DecodeContext<'a> {
        let attachments = attachments.unwrap_or(&self.no_attachments);
        DecodeContext { allocator: &self.allocator, attachments }
    }
}

impl Deref for Replies {
    type Target = ReplyTable<Worker, Attachments>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl Worker {
    /// This thread's id: `rank() * workers() + index()` for a worker.
    #[inline]
    pub fn id(&self) -> usize {
        self.core.id
    }

    /// The number of workers in the job.
    #[inline]
    pub fn size(&self) -> usize {
        self.shape().size()
    }

    /// This worker's position in its rank. A service thread's is `workers()`.
    #[inline]
    pub fn index(&self) -> usize {
        self.core.slot.index
    }

    /// The number of workers in each rank.
    #[inline]
    pub fn workers(&self) -> usize {
        self.shape().workers
    }

    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.core.rank.local.rank
    }

    /// The number of ranks in the job.
    #[inline]
    pub fn ranks(&self) -> usize {
        self.shape().ranks
    }

    /// This rank's position among the ranks on its host.
    pub fn local_rank(&self) -> usize {
        self.core.rank.hosts.position(self.rank())
    }

    /// The number of hosts that the job runs on.
    pub fn hosts(&self) -> usize {
        self.core.rank.hosts.count()
    }

    /// The host of the worker or service thread with this id. Hosts are numbered from 0, in the
    /// order of their lowest ranks.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// let on_this_host = w.split(w.host_of(w.id()), w.id())?;
    /// assert_eq!((w.hosts(), on_this_host.size()), (1, 3));
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn host_of(&self, id: usize) -> usize {
        self.core.rank.hosts.of_rank(self.rank_of(id))
    }

    /// In a handler, the id of the thread that made the call. In a body, this worker's own. For a
    /// call through a [`Client`](crate::Client), it is the id of that rank's service thread.
    #[inline]
    pub fn caller(&self) -> usize {
        let sender = self.sender();
        if sender < self.lane_count() { sender } else { self.shape().caller_of(sender) }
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
        self.shape().service_of(rank)
    }
}

/// What the layers above may know of the thread.
impl Worker {
    /// Makes a handle. There is no other way, so every handle keeps its fast path's outbox alive.
    #[inline]
    pub(super) fn from_core(core: Rc<Core>) -> Self {
        let (fast_path, job) = (core.fast_path, JobTag::of(core.rank.job));
        Self { core, fast_path, job }
    }

    /// Another handle to this worker, for a task to own. It must be gone when the run ends.
    pub(crate) fn clone_handle(&self) -> Self {
        Self::from_core(self.core.clone())
    }

    /// What this thread shares with the others of its rank.
    #[inline]
    pub(crate) fn shared(&self) -> &Rank {
        &self.core.rank
    }

    #[inline]
    pub(crate) fn shape(&self) -> Shape {
        self.core.slot.shape
    }

    /// As `caller`, but for a client's call it is the shared worker, to which the reply goes.
    #[inline]
    pub(crate) fn sender(&self) -> usize {
        self.core.caller.get()
    }

    /// The thread's name in messages.
    pub(crate) fn name(&self) -> impl fmt::Display {
        self.shape().name(self.id())
    }

    #[inline(always)]
    pub(crate) fn job_tag(&self) -> JobTag {
        self.job
    }

    #[inline(always)]
    pub(crate) fn flags(&self) -> &ThreadFlags {
        &self.core.slot.flags
    }

    #[inline(always)]
    pub(crate) fn metrics(&self) -> &ThreadMetrics {
        &self.core.slot.metrics
    }

    /// The allocator of this thread's zone.
    #[inline(always)]
    pub(crate) fn allocator(&self) -> &Allocator {
        &self.core.slot.allocator
    }

    #[inline(always)]
    pub(crate) fn replies(&self) -> &Rc<Replies> {
        &self.core.replies
    }

    #[inline(always)]
    pub(crate) fn states(&self) -> &StateTable {
        &self.core.states
    }

    pub(crate) fn state_ids(&self) -> &RefCell<StateIds> {
        &self.core.slot.state_ids
    }

    /// The upper layers' state for this worker that lasts from run to run.
    #[inline]
    pub(crate) fn slot_extensions(&self) -> &SlotExtensions {
        &self.core.slot.extensions
    }

    /// The upper layers' state for this thread that ends with the run.
    #[inline]
    pub(crate) fn run_extensions(&self) -> &RunExtensions {
        &self.core.extensions
    }

    /// What it takes to decode the frame that is being run.
    #[inline]
    pub(crate) fn decode_context(&self) -> DecodeContext<'_> {
        DecodeContext { allocator: self.allocator(), attachments: &self.core.attachments }
    }

    /// Begins a span, if anyone listens.
    #[inline]
    pub(crate) fn trace(&self, kind: SpanKind) -> Option<Box<SpanGuard<'_>>> {
        self.core.tracer.as_deref().map(|tracer| tracer.begin(kind))
    }

    /// The number of threads that this one can call. Their ids are the lowest.
    #[inline]
    pub(crate) fn lane_count(&self) -> usize {
        self.core.lane_count
    }

    /// Panics unless this thread can call the thread `id`.
    #[inline]
    #[track_caller]
    pub(crate) fn check_id(&self, id: usize) {
        self.core.slot.shape.check_id(id, self.lane_count());
    }

    /// Runs `f` on the outbox. Inside a `Serialize`, it gives the default instead.
    #[inline]
    pub(super) fn with_outbox<R: Default>(&self, f: impl FnOnce(&mut Outbox) -> R) -> R {
        self.core.slot.outbox.enter(false, |outbox, _| f(outbox)).unwrap_or_default()
    }
}

/// Whose code is running, and whether it may wait.
impl Worker {
    #[inline]
    pub(crate) fn context(&self) -> Context {
        self.core.context.get()
    }

    /// Runs `f` in another context, on behalf of `caller`.
    #[inline]
    pub(crate) fn within<R>(&self, context: Context, caller: usize, f: impl FnOnce() -> R) -> R {
        struct Restore<'a>(&'a Core, Context, usize);
        impl Drop for Restore<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.context.set(self.1);
                self.0.caller.set(self.2);
            }
        }
        let core = &*self.core;
        let _restore = Restore(core, core.context.replace(context), core.caller.replace(caller));
        f()
    }

    /// As `within`, for code whose panic has no caller to go to, and so ends the job.
    #[inline]
    pub(crate) fn run_guarded(&self, context: Context, caller: usize, f: impl FnOnce()) {
        if let Err(panic) =
            panic::catch_unwind(AssertUnwindSafe(|| self.within(context, caller, f)))
        {
            self.shared().crash(self.id(), panic);
        }
    }

    /// Whether the thread is inside the `Serialize` of an argument, where it can make no call.
    #[inline]
    pub(crate) fn is_encoding(&self) -> bool {
        self.core.slot.outbox.is_inside()
    }

    /// Whether the code that is running may wait, and so let handlers run.
    #[inline]
    pub(crate) fn may_wait(&self) -> bool {
        matches!(self.context(), Context::Body | Context::Awaiting) && !self.is_encoding()
    }

    #[inline]
    pub(crate) fn check_may_wait(&self) -> Result<()> {
        if self.may_wait() { Ok(()) } else { Err(self.cannot_wait()) }
    }

    #[cold]
    fn cannot_wait(&self) -> Error {
        let (place, cure) = match self.context() {
            _ if self.is_encoding() => ("a Serialize implementation", "Do it before the call"),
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
