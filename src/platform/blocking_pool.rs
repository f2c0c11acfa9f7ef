//! Threads for work that blocks. They start on demand and end when idle, which those of the crate
//! `blocking` do not in its version 1.7.
//!
//! Each runtime has a pool, which its threads use. All other threads share one more.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use futures_channel::oneshot;

use super::parking::Condvar;
use super::{clock, thread};
use crate::error::Result;
use crate::sys::sync::lock;
use crate::sys::{sched, stack};

/// The most threads in a pool. Further work waits for one of them.
pub(crate) const MAX_HELPERS: usize = 512;
const MAX_IDLE_TIME: Duration = Duration::from_millis(500);

type Work = Box<dyn FnOnce() + Send>;

/// A pool of helper threads.
pub(crate) struct BlockingPool {
    /// The helpers' CPUs. If the list is empty, each has the CPUs of the thread that started it.
    cpus: Vec<usize>,
    stack_bytes: usize,
    queue: Mutex<WorkQueue>,
    work_added: Condvar,
}

/// The work that waits for a helper, and the counts of all helpers and of the busy ones.
#[derive(Default)]
struct WorkQueue {
    waiting: VecDeque<Work>,
    threads: usize,
    busy: usize,
}

impl WorkQueue {
    fn has_free_thread(&self) -> bool {
        self.busy + self.waiting.len() < self.threads
    }
}

thread_local! {
    /// The pool of the runtime that this thread works for.
    static CURRENT: RefCell<Option<Arc<BlockingPool>>> = const { RefCell::new(None) };
}

/// Runs `work` on a helper. A panic of `work` continues in the caller.
pub(crate) async fn run_blocking<R: Send + 'static>(
    work: impl FnOnce() -> R + Send + 'static,
) -> Result<R> {
    let outcome = {
        let pool = BlockingPool::current();
        let queue = &mut *lock(&pool.queue);
        pool.grow(queue)?;
        pool.submit(queue, work)
    };
    Ok(outcome.await)
}

/// Like [`run_blocking`], but gives `None` where `work` would have to wait for other work to end.
pub(crate) fn try_run_blocking<R: Send + 'static>(
    work: impl FnOnce() -> R + Send + 'static,
) -> Option<impl Future<Output = R>> {
    let pool = BlockingPool::current();
    let queue = &mut *lock(&pool.queue);
    pool.grow(queue).ok()?;
    queue.has_free_thread().then(|| pool.submit(queue, work))
}

/// Runs `work` on a helper. If no helper can start, this logs a warning, and `work` waits for the next
/// one that does.
#[cfg(feature = "cuda")]
pub(crate) fn run_detached(work: impl FnOnce() + Send + 'static) {
    let pool = BlockingPool::current();
    let queue = &mut *lock(&pool.queue);
    if let Err(error) = pool.grow(queue) {
        crate::log::report!(warn, "{error}");
    }
    pool.add(queue, Box::new(work));
}

/// A guard that gives a thread its earlier pool back when dropped.
pub(crate) struct Entered(Option<Arc<BlockingPool>>);

impl Drop for Entered {
    fn drop(&mut self) {
        let _ = CURRENT.try_with(|current| current.replace(self.0.take()));
    }
}

impl BlockingPool {
    pub fn new(cpus: Vec<usize>, stack_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            cpus,
            stack_bytes,
            queue: Mutex::default(),
            work_added: Condvar::default(),
        })
    }

    /// Makes this the pool that takes the calling thread's work.
    pub fn enter(self: &Arc<Self>) -> Entered {
        Entered(CURRENT.try_with(|current| current.replace(Some(self.clone()))).ok().flatten())
    }

    /// The helpers' CPUs, which are all of the rank's. Empty if threads are not pinned.
    pub fn cpus(&self) -> &[usize] {
        &self.cpus
    }

    pub fn stack_bytes(&self) -> usize {
        self.stack_bytes
    }

    /// The pool that takes the calling thread's work.
    pub fn current() -> Arc<Self> {
        static SHARED: LazyLock<Arc<BlockingPool>> =
            LazyLock::new(|| BlockingPool::new(Vec::new(), stack::min_bytes()));
        let entered = CURRENT.try_with(|current| current.borrow().clone());
        entered.ok().flatten().unwrap_or_else(|| SHARED.clone())
    }

    /// Starts a helper if none is free for more work. Fails only if the pool has no helper at all.
    fn grow(self: &Arc<Self>, queue: &mut WorkQueue) -> Result<()> {
        if !queue.has_free_thread() && queue.threads < MAX_HELPERS {
            let pool = self.clone();
            match thread::spawn("rankwire-helper", self.stack_bytes, move || pool.run_helper()) {
                Ok(_detached) => queue.threads += 1,
                Err(error) if queue.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Queues `work`, and returns a future of its result.
    fn submit<R: Send + 'static, F: FnOnce() -> R + Send + 'static>(
        &self,
        queue: &mut WorkQueue,
        work: F,
    ) -> impl Future<Output = R> + use<R, F> {
        let (sender, receiver) = oneshot::channel();
        let work = move || drop(sender.send(panic::catch_unwind(AssertUnwindSafe(work))));
        self.add(queue, Box::new(work));
        async {
            let outcome = receiver.await.expect("all work is run");
            outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
        }
    }

    fn add(&self, queue: &mut WorkQueue, work: Work) {
        queue.waiting.push_back(work);
        self.work_added.notify_one();
    }

    /// A helper's main function.
    fn run_helper(self: Arc<Self>) {
        // Where pinning is forbidden, start-up has said so, and every new helper would repeat it.
        let _ = sched::try_pin(&self.cpus);
        let _entered = self.enter();
        let mut queue = lock(&self.queue);
        loop {
            let idle_since = clock::now();
            while queue.waiting.is_empty()
                && let Some(left) = MAX_IDLE_TIME.checked_sub(clock::since(idle_since))
            {
                queue = self.work_added.wait(&self.queue, queue, left);
            }
            let Some(work) = queue.waiting.pop_front() else { break };
            queue.busy += 1;
            drop(queue);
            // A result that nobody awaits any more is dropped inside the work, and its `Drop` may
            // panic.
            let _ = panic::catch_unwind(AssertUnwindSafe(work));
            queue = lock(&self.queue);
            queue.busy -= 1;
        }
        queue.threads -= 1;
    }
}
