//! The shared worker: one more worker in each rank, which makes the calls of all its clients.
//!
//! It has lanes of its own, but no thread: whichever thread holds its lock acts as it. So a client that
//! waits reads its own reply, and no third thread lies on the path of a call.
//!
//! Of the program's code it runs only wakers, and the `Serialize` and `Drop` of arguments. The only calls
//! that an outbox sends to it are answers, and the thread that takes an answer decodes it.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread::Thread;
use std::time::Duration;

use super::core::{Worker, WorkerSlot};
use super::rank::Rank;
use crate::error::{Error, ErrorKind, Result};
use crate::platform::parking;
use crate::platform::simulation::{self, KeepsTurn};
use crate::platform::thread::ThreadGroup;
use crate::sys::sync::lock;

/// A worker that may change threads.
struct Movable(Worker);

// SAFETY: a `Worker` is not `Send` because of its `Rc`s, its fast path, and the values, tasks and
// callbacks of the program that it holds. Only the `shared*` files of this folder reach this one.
// They keep all its `Rc`s inside it, give it only callbacks whose other captures are `Send`, and never
// show it to the program. The handlers that it runs store only bytes, blocks and errors. So all that
// is not `Send` moves together, and the lock orders its use.
unsafe impl Send for Movable {}

/// How a rank's clients wait, and where their background thread runs.
pub(crate) struct SharedSettings {
    pub cpus: Vec<usize>,
    /// How long the background thread polls before it sleeps.
    pub thread_spin_time: Duration,
    /// True if a client that waits must yield its CPU from the start.
    pub is_oversubscribed: bool,
}

/// A rank's shared worker. It outlives its job, and then holds only an error.
pub(crate) struct SharedWorker {
    state: Mutex<SharedState>,
    /// The background thread, from the first client on.
    pub(super) background: Mutex<ThreadGroup>,
    pub(super) settings: SharedSettings,
    /// How long a client polls before it sleeps.
    pub(super) spin_time: Duration,
    is_simulated: bool,
}

/// What the lock guards.
pub(super) struct SharedState {
    /// The worker, or why it has gone.
    worker: Result<Movable>,
    pub(super) thread: Option<Thread>,
    /// True while a barrier holds new calls back.
    pub(super) is_held: bool,
    /// True once the job is finishing.
    pub(super) refuses_calls: bool,
    /// True if a client has polled since the background thread last looked, and needs no help.
    pub(super) is_polled: bool,
    /// The signals of the clients that wait until they may call a thread, with that thread's id.
    pub(super) waiters: Vec<(usize, oneshot::Sender<()>)>,
}

thread_local! {
    /// True while the thread holds the lock of a shared worker.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// The lock of a shared worker that has not gone.
pub(super) struct SharedGuard<'a> {
    _inside: Inside,
    pub(super) state: MutexGuard<'a, SharedState>,
    _keeps_turn: Option<KeepsTurn>,
}

/// Sets `IS_INSIDE`, and restores it when it is dropped, also after a waker's panic.
struct Inside {
    was_inside: bool,
}

impl Inside {
    #[inline(always)]
    fn enter() -> Self {
        Self { was_inside: IS_INSIDE.replace(true) }
    }
}

impl Drop for Inside {
    #[inline(always)]
    fn drop(&mut self) {
        IS_INSIDE.set(self.was_inside);
    }
}

impl SharedWorker {
    /// Makes the shared worker of `rank`, which keeps it until `stop`.
    pub fn install(rank: &Arc<Rank>, slot: WorkerSlot, settings: SharedSettings) {
        let state = SharedState {
            worker: Ok(Movable(slot.into_worker(rank, Rc::default(), None))),
            thread: None,
            is_held: false,
            refuses_calls: false,
            is_polled: false,
            waiters: Vec::new(),
        };
        let shared = Self {
            state: Mutex::new(state),
            background: Mutex::default(),
            settings,
            spin_time: rank.settings.spin_time,
            is_simulated: simulation::is_active(),
        };
        rank.extensions.get_or_init(|| Arc::new(shared));
    }

    pub fn of(rank: &Rank) -> &Arc<Self> {
        rank.extensions.get().expect("start-up has installed it")
    }

    /// Takes the lock. Fails if the job has ended or failed.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<SharedGuard<'_>> {
        self.check_thread()?;
        self.guard(lock(&self.state))
    }

    /// As `lock`, but gives `None` if another thread has it.
    #[inline(always)]
    pub(super) fn try_lock(&self) -> Result<Option<SharedGuard<'_>>> {
        self.check_thread()?;
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Ok(None),
        };
        self.guard(state).map(Some)
    }

    #[inline(always)]
    fn check_thread(&self) -> Result<()> {
        let why = if IS_INSIDE.get() {
            "the Serialize or the Drop of an argument, or a waker, cannot use a Client. Do it before \
             or after the call."
        } else if self.is_simulated != simulation::is_active() {
            "in a Simulation, only its own threads can use a Client. Use it inside Worker::offload, or \
             test this part with testing::Job."
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Usage, why))
    }

    #[inline(always)]
    fn guard<'a>(&self, mut state: MutexGuard<'a, SharedState>) -> Result<SharedGuard<'a>> {
        let Movable(w) = state.worker.as_ref().map_err(Error::clone)?;
        if let Some(failure) = w.shared().local.failure().cloned() {
            state.end(failure.clone());
            return Err(failure);
        }
        let _keeps_turn = self.is_simulated.then(KeepsTurn::new);
        Ok(SharedGuard { _inside: Inside::enter(), state, _keeps_turn })
    }

    /// Makes every later call fail. The earlier ones go on.
    pub fn refuse_calls(&self) {
        if let Ok(mut guard) = self.lock() {
            guard.state.refuses_calls = true;
            guard.state.waiters.clear();
        }
    }

    /// Drops the worker, and waits for the background thread.
    pub fn stop(&self) {
        lock(&self.state).end(job_ended());
        lock(&self.background).stop(|| ());
    }
}

pub(super) fn job_ended() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the job of this Client has ended. Make the last call before the job finishes.",
    )
}

impl SharedState {
    /// Drops the worker, and with it the senders of all answers and signals, which wakes their
    /// receivers.
    #[cold]
    fn end(&mut self, error: Error) {
        self.wake_thread();
        let _inside = Inside::enter();
        if self.worker.is_ok()
            && let Ok(Movable(w)) = mem::replace(&mut self.worker, Err(error))
        {
            w.replies().abandon();
            self.waiters.clear();
        }
    }

    /// Wakes the background thread, in whichever way it sleeps.
    pub(super) fn wake_thread(&self) {
        self.thread.iter().for_each(parking::unpark);
        self.worker.iter().for_each(|Movable(w)| w.shared().local.doorbell(w.index()).ring());
    }
}

impl SharedGuard<'_> {
    /// The worker. Nothing that is not `Send` may enter or leave it: see `Movable`.
    #[inline]
    pub(super) fn worker(&self) -> &Worker {
        &self.state.worker.as_ref().expect("the guard was made with it").0
    }

    /// Signals the waiters whose lanes have room.
    #[cold]
    fn signal_waiters(&mut self) {
        let mut waiters = mem::take(&mut self.state.waiters);
        let is_full = |to| self.worker().with_outbox(|outbox| outbox.is_full(to));
        waiters.retain(|(to, signal)| is_full(*to) && !signal.is_closed());
        self.state.waiters = waiters;
    }
}

impl Drop for SharedGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.state.waiters.is_empty() && !self.state.is_held {
            self.signal_waiters();
        }
    }
}
