//! Threads for work that blocks. They start on demand and end when idle, which those of the crate
//! `blocking` do not in its version 1.7.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use futures_channel::oneshot;

use super::sched;
use super::sync::lock;
use crate::error::Result;

/// Further work waits for one of them.
const MOST_THREADS: usize = 512;
const MOST_IDLE_TIME: Duration = Duration::from_millis(500);

type Job = Box<dyn FnOnce() + Send>;

struct Pool {
    jobs: VecDeque<Job>,
    threads: usize,
    busy: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { jobs: VecDeque::new(), threads: 0, busy: 0 });
static JOB_ADDED: Condvar = Condvar::new();

/// A panic of `work` continues in the caller.
pub(crate) async fn run_blocking<R: Send + 'static>(
    work: impl FnOnce() -> R + Send + 'static,
) -> Result<R> {
    let (sender, receiver) = oneshot::channel();
    let job = move || drop(sender.send(panic::catch_unwind(AssertUnwindSafe(work))));
    {
        let mut pool = lock(&POOL);
        pool.grow()?;
        pool.add(Box::new(job));
    }
    let outcome = receiver.await.expect("every job is run");
    Ok(outcome.unwrap_or_else(|panic| panic::resume_unwind(panic)))
}

/// If no thread can start, this says so, and `job` waits for the next one that does.
#[cfg(feature = "cuda")]
pub(crate) fn run_detached(job: impl FnOnce() + Send + 'static) {
    let mut pool = lock(&POOL);
    if let Err(error) = pool.grow() {
        crate::log::report!(warn, "{error}");
    }
    pool.add(Box::new(job));
}

impl Pool {
    /// Gets a thread ready for one more job. Fails only if there is none at all.
    fn grow(&mut self) -> Result<()> {
        if self.busy + self.jobs.len() >= self.threads && self.threads < MOST_THREADS {
            match sched::spawn("rankwire-helper", serve) {
                Ok(_detached) => self.threads += 1,
                Err(error) if self.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn add(&mut self, job: Job) {
        self.jobs.push_back(job);
        JOB_ADDED.notify_one();
    }
}

fn serve() {
    let mut pool = lock(&POOL);
    loop {
        let waited =
            JOB_ADDED.wait_timeout_while(pool, MOST_IDLE_TIME, |pool| pool.jobs.is_empty());
        pool = waited.unwrap_or_else(PoisonError::into_inner).0;
        let Some(job) = pool.jobs.pop_front() else { break };
        pool.busy += 1;
        drop(pool);
        // A result that nobody awaits any more is dropped in there, and its `Drop` may panic.
        let _ = panic::catch_unwind(AssertUnwindSafe(job));
        pool = lock(&POOL);
        pool.busy -= 1;
    }
    pool.threads -= 1;
}
