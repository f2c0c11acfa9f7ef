//! The local executor: async handlers, local tasks and `block_on`.

use std::cell::{Cell, RefCell};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll, Wake, Waker};

use crossbeam_queue::SegQueue;
use slab::Slab;

use super::activity::Running;
use super::{Awaited, Context, Reply, Worker};
use crate::error::Result;
use crate::transport::LocalRank;

struct Task {
    /// Taken while it is polled.
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    alarm: Arc<Alarm>,
    caller: usize,
    /// Its id, if this is an async handler.
    handler: Option<usize>,
}

pub(super) struct Tasks {
    all: RefCell<Slab<Task>>,
    live: Cell<usize>,
    ready: Arc<Ready>,
}

/// The keys of the tasks that were woken, from any thread.
struct Ready {
    keys: SegQueue<usize>,
    local: Arc<LocalRank>,
    index: usize,
}

/// The waker of a task, or with no key that of a `block_on`.
struct Alarm {
    key: Option<usize>,
    /// AcqRel, on both sides: a poll sees what was done before any wake that it absorbs.
    raised: AtomicBool,
    ready: Arc<Ready>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.raised.swap(true, Ordering::AcqRel) {
            if let Some(key) = self.key {
                self.ready.keys.push(key);
            }
            self.ready.local.doorbell(self.ready.index).ring();
        }
    }
}

impl Alarm {
    fn lower(&self) -> bool {
        self.raised.swap(false, Ordering::AcqRel)
    }
}

impl Tasks {
    pub fn new(local: Arc<LocalRank>, index: usize) -> Self {
        let ready = Arc::new(Ready { keys: SegQueue::new(), local, index });
        Self { all: RefCell::default(), live: Cell::default(), ready }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.live.get() == 0
    }

    pub fn len(&self) -> usize {
        self.live.get()
    }

    /// The id of some suspended handler. Only the first few tasks are tried, since every long wait asks.
    pub fn some_handler(&self) -> Option<usize> {
        let all = self.all.borrow();
        (0..16).find_map(|key| all.get(key)?.handler)
    }

    /// Drops every task, unfinished.
    pub fn abandon(&self) {
        drop(self.all.take());
    }

    fn alarm(&self, key: Option<usize>) -> Arc<Alarm> {
        Arc::new(Alarm { key, raised: AtomicBool::new(false), ready: self.ready.clone() })
    }
}

impl Worker {
    /// Runs a future to its end, and this worker's calls meanwhile. Any thread may wake it.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// let replies = (0..w.size()).map(|to| w.call(to, |w, ()| w.id(), ()));
    /// assert_eq!(w.block_on(futures::future::try_join_all(replies))??, [0, 1, 2]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output> {
        let mut future = pin!(future.into_future());
        let alarm = self.0.tasks.alarm(None);
        let waker = Waker::from(alarm.clone());
        waker.wake_by_ref();
        let mut output = None;
        self.wait(Awaited::Future { has_value: size_of::<F::Output>() > 0 }, || {
            let poll = || future.as_mut().poll(&mut task::Context::from_waker(&waker));
            // Relaxed: a hint, which the bell's fences keep from being stale before a sleep.
            if alarm.raised.load(Ordering::Relaxed)
                && alarm.lower()
                && let Poll::Ready(value) = self.within(Context::Awaiting, self.id(), poll)
            {
                output = Some(value);
            }
            output.is_some()
        })?;
        Ok(output.expect("the wait ended"))
    }

    /// Starts a local task, which runs on this worker under the rules for an async handler.
    ///
    /// A barrier waits for it, even if its reply is dropped. A panic in it ends the job.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let offset = 10;
    /// let task = w.spawn(async move |w| w.call(1, |w, ()| w.id(), ()).await.map(|id| id + offset));
    /// assert_eq!(task.wait()??, 11);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn spawn<R: 'static>(&self, f: impl AsyncFnOnce(&Worker) -> R + 'static) -> Reply<R> {
        self.spawn_fallible(async move |w| Ok(f(w).await))
    }

    /// As `spawn`, and the task's error is the reply's.
    pub(super) fn spawn_fallible<R: 'static>(
        &self,
        f: impl AsyncFnOnce(&Worker) -> Result<R> + 'static,
    ) -> Reply<R> {
        let (promise, reply) = self.promise();
        let own = self.another_handle();
        let key = self.add_task(None, async move {
            let result = f(&own).await;
            own.fulfil(promise, result);
        });
        self.0.tasks.all.borrow()[key].alarm.wake_by_ref();
        reply
    }

    /// Adds a task and polls it at once, so that it starts in the order of its call.
    pub(super) fn start_task(
        &self,
        handler: Option<usize>,
        future: impl Future<Output = ()> + 'static,
    ) {
        self.poll_task(self.add_task(handler, future));
    }

    fn add_task(
        &self,
        handler: Option<usize>,
        future: impl Future<Output = ()> + 'static,
    ) -> usize {
        let tasks = &self.0.tasks;
        self.0.seat.activity.start_work();
        tasks.live.set(tasks.len() + 1);
        let mut all = tasks.all.borrow_mut();
        let alarm = tasks.alarm(Some(all.vacant_key()));
        all.insert(Task { future: Some(Box::pin(future)), alarm, caller: self.caller(), handler })
    }

    /// Polls the tasks that are ready now. Returns whether there were any.
    pub(super) fn run_tasks(&self) -> bool {
        let keys = &self.0.tasks.ready.keys;
        let ready = keys.len();
        for key in std::iter::from_fn(|| keys.pop()).take(ready) {
            let caller = |task: &Task| task.handler.map(|_| task.caller);
            let caller = self.0.tasks.all.borrow().get(key).and_then(caller);
            match caller.filter(|&caller| self.must_pause(caller)) {
                Some(caller) => self.hold_task(caller, key),
                None => self.poll_task(key),
            }
        }
        if ready > 0 {
            self.flush();
        }
        ready > 0
    }

    pub(super) fn poll_task(&self, key: usize) {
        let (tasks, activity) = (&self.0.tasks, &self.0.seat.activity);
        // A waker may outlive its task. At worst it then wakes the key's next task for nothing.
        let take = |task: &mut Task| {
            Some((task.future.take()?, task.alarm.clone(), task.caller, task.handler))
        };
        let taken = tasks.all.borrow_mut().get_mut(key).and_then(take);
        let Some((mut future, alarm, caller, handler)) = taken else { return };
        alarm.lower();
        let poll = || {
            if future.as_mut().poll(&mut task::Context::from_waker(&alarm.into())).is_pending() {
                tasks.all.borrow_mut()[key].future = Some(future);
                return;
            }
            drop(future);
            tasks.all.borrow_mut().remove(key);
            tasks.live.set(tasks.len() - 1);
            activity.finish_work();
        };
        let running = handler.map_or(Running::Task, |id| Running::Handler { id, caller });
        activity.while_running(running, || self.run_guarded(Context::Task, caller, poll));
    }

    pub(crate) fn has_tasks(&self) -> bool {
        !self.0.tasks.is_empty()
    }
}
