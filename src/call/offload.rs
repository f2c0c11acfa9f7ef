//! Computing on other threads, while a worker goes on running calls.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;

use crate::error::Result;
use crate::metrics::Awaited;
use crate::platform::blocking_pool::BlockingPool;
use crate::platform::scoped_pool::ScopedPool;
use crate::sys::sched::{self, BorrowedThread};
use crate::sys::sync::lock;
use crate::worker::Worker;

/// A run extension: the thread that runs a worker's closures, once there has been one. It stays, and so
/// does what libraries such as OpenMP keep for each thread.
#[derive(Default)]
struct OffloadThread(RefCell<Option<ScopedPool>>);

impl Worker {
    /// Runs `f` on another thread, and this worker's calls until it has returned. In a handler, it is an
    /// error at once.
    ///
    /// Use it around anything that keeps the thread for long, such as a parallel iterator or tokio's
    /// `block_on`. `f` may borrow, has this thread's CPUs, and makes calls through a
    /// [`Client`](crate::Client). Its panic continues here. If the job fails, `offload` still waits for
    /// `f`, and then returns the error.
    ///
    /// ```
    /// use rayon::prelude::*;
    ///
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let mut numbers = vec![3, 1, 2];
    /// w.offload(|| numbers.par_sort())?;
    /// assert_eq!(numbers, [1, 2, 3]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn offload<R: Send>(&self, f: impl FnOnce() -> R + Send) -> Result<R> {
        self.check_may_wait()?;
        let OffloadThread(pool) = self.run_extensions().get_or_default();
        let mut pool = pool.borrow_mut();
        let pool = match &mut *pool {
            Some(pool) => pool,
            None => pool.insert(start_thread()?),
        };
        let (f, outcome) = (Mutex::new(Some(f)), Mutex::new(None));
        let doorbell = self.shared().local.doorbell(self.index());
        let cpus = sched::allowed_cpus().unwrap_or_default();
        let work = |_| {
            // Where pinning is forbidden, start-up has said so.
            let _ = sched::try_pin(&cpus);
            let f = lock(&f).take().expect("the pool has one thread");
            let result = panic::catch_unwind(AssertUnwindSafe(f));
            *lock(&outcome) = Some(result);
            doorbell.ring();
        };
        let served =
            pool.run_beside(&work, || self.wait(Awaited::Offload, || lock(&outcome).is_some()));
        let value = lock(&outcome).take().expect("the thread has finished");
        let value = value.unwrap_or_else(|panic| panic::resume_unwind(panic));
        served.map(|()| value)
    }

    /// Runs `f` on this thread, with all of the rank's CPUs in place of this worker's share. The threads
    /// that `f` starts keep those CPUs, and a pool that counts its CPUs finds that many.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let build = || w.with_rank_cpus(|| rayon::ThreadPoolBuilder::new().build().unwrap());
    /// let pool = w.rank_state(build)?.with(w, |pool| pool.clone());    // one for all workers
    /// assert_eq!(w.offload(|| pool.join(|| 1, || 2))?, (1, 2));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn with_rank_cpus<R>(&self, f: impl FnOnce() -> R) -> R {
        let _widened = BorrowedThread::move_to(BlockingPool::current().cpus());
        f()
    }
}

fn start_thread() -> Result<ScopedPool> {
    let mut pool = ScopedPool::default();
    pool.add("rankwire-offload", BlockingPool::current().stack_bytes())?;
    Ok(pool)
}
