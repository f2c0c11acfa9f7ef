//! The tasks of one thread, and their wakers: async handlers, local tasks and `block_on`.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use crossbeam_queue::SegQueue;
use slab::Slab;

type BoxedFuture = Pin<Box<dyn Future<Output = ()>>>;

struct Task {
    /// The future, except while it is polled.
    future: Option<BoxedFuture>,
    waker: Arc<TaskWaker>,
    caller: usize,
    /// The handler's id, if the task is an async handler.
    handler: Option<usize>,
}

/// What all wakers of a thread share. Any thread may use it.
struct ReadyQueue {
    /// The keys of the tasks that were woken.
    keys: SegQueue<usize>,
    /// Wakes the thread itself.
    thread: Waker,
}

/// The waker of a task, or of a `block_on`.
pub(crate) struct TaskWaker {
    /// The task's key. A `block_on` has none.
    key: Option<usize>,
    /// True from a wake until the next poll. AcqRel, on both sides: a poll sees what was done before
    /// any wake that it absorbs.
    is_woken: AtomicBool,
    ready: Arc<ReadyQueue>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::AcqRel) {
            if let Some(key) = self.key {
                self.ready.keys.push(key);
            }
            self.ready.thread.wake_by_ref();
        }
    }
}

impl TaskWaker {
    /// Returns true if there was a wake since the last call.
    #[inline]
    pub fn take_wake(&self) -> bool {
        // Relaxed: a hint, which the doorbell's fences keep from being stale before a sleep.
        self.is_woken.load(Ordering::Relaxed) && self.is_woken.swap(false, Ordering::AcqRel)
    }
}

/// The tasks of one thread, by key.
pub(crate) struct Tasks {
    tasks: RefCell<Slab<Task>>,
    /// The number of tasks, which can be read with no borrow.
    len: Cell<usize>,
    ready: Arc<ReadyQueue>,
}

/// A task that has been taken out of the table, to be polled.
pub(crate) struct Runnable<'a> {
    tasks: &'a Tasks,
    key: usize,
    future: BoxedFuture,
    waker: Arc<TaskWaker>,
    pub caller: usize,
    pub handler: Option<usize>,
}

impl Tasks {
    /// `thread` wakes the thread that polls the tasks.
    pub fn new(thread: Waker) -> Self {
        let ready = Arc::new(ReadyQueue { keys: SegQueue::new(), thread });
        Self { tasks: RefCell::default(), len: Cell::default(), ready }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len.get() == 0
    }

    pub fn len(&self) -> usize {
        self.len.get()
    }

    /// The id of some suspended handler. Only the first few tasks are tried, since every long wait
    /// asks.
    pub fn some_handler(&self) -> Option<usize> {
        let tasks = self.tasks.borrow();
        (0..16).find_map(|key| tasks.get(key)?.handler)
    }

    /// The thread that called a task, if that is an async handler.
    pub fn handlers_caller(&self, key: usize) -> Option<usize> {
        self.tasks.borrow().get(key).and_then(|task| task.handler.map(|_| task.caller))
    }

    /// Adds a task that has not been woken, and returns its key.
    pub fn add(&self, future: BoxedFuture, caller: usize, handler: Option<usize>) -> usize {
        self.len.update(|len| len + 1);
        let mut tasks = self.tasks.borrow_mut();
        let waker = self.waker(Some(tasks.vacant_key()));
        tasks.insert(Task { future: Some(future), waker, caller, handler })
    }

    pub fn wake(&self, key: usize) {
        self.tasks.borrow()[key].waker.wake_by_ref();
    }

    /// Takes the keys of the tasks that are ready now, and of none that is woken meanwhile.
    pub fn take_ready(&self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(|| self.ready.keys.pop()).take(self.ready.keys.len())
    }

    /// Takes out a task, unless it has ended or is being polled. A waker may outlive its task, and
    /// at worst then wakes the key's next task for nothing.
    pub fn take(&self, key: usize) -> Option<Runnable<'_>> {
        let mut tasks = self.tasks.borrow_mut();
        let &mut Task { ref mut future, ref waker, caller, handler } = tasks.get_mut(key)?;
        let future = future.take()?;
        waker.is_woken.swap(false, Ordering::AcqRel);
        Some(Runnable { tasks: self, key, future, waker: waker.clone(), caller, handler })
    }

    /// Drops every task, unfinished.
    pub fn abandon(&self) {
        drop(self.tasks.take());
    }

    /// Makes a waker for the future of a `block_on`, which is in no table.
    pub fn block_on_waker(&self) -> Arc<TaskWaker> {
        self.waker(None)
    }

    fn waker(&self, key: Option<usize>) -> Arc<TaskWaker> {
        Arc::new(TaskWaker { key, is_woken: AtomicBool::new(false), ready: self.ready.clone() })
    }
}

impl Runnable<'_> {
    /// Polls the task. Returns true if it has ended, and otherwise puts it back.
    pub fn poll(self) -> bool {
        let Self { tasks, key, mut future, waker, .. } = self;
        if future.as_mut().poll(&mut Context::from_waker(&waker.into())).is_pending() {
            tasks.tasks.borrow_mut()[key].future = Some(future);
            return false;
        }
        drop(future);
        tasks.tasks.borrow_mut().remove(key);
        tasks.len.update(|len| len - 1);
        true
    }
}
