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

struct Pool {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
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
    submit(Box::new(move || drop(sender.send(panic::catch_unwind(AssertUnwindSafe(work))))))?;
    let outcome = receiver.await.expect("every job is run");
    Ok(outcome.unwrap_or_else(|panic| panic::resume_unwind(panic)))
}

fn submit(job: Box<dyn FnOnce() + Send>) -> Result<()> {
    let mut pool = lock(&POOL);
    if pool.busy + pool.jobs.len() >= pool.threads && pool.threads < MOST_THREADS {
        match sched::spawn("rankwire-helper", serve) {
            Ok(_detached) => pool.threads += 1,
            Err(error) if pool.threads == 0 => return Err(error),
            // The job waits for a thread that there is.
            Err(_) => {}
        }
    }
    pool.jobs.push_back(job);
    JOB_ADDED.notify_one();
    Ok(())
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
