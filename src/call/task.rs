//! Futures on a worker: `block_on`, and local tasks.

use std::pin::pin;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use futures_lite::FutureExt;

use super::reply::{Promise, Reply};
use crate::error::Result;
use crate::metrics::Awaited;
use crate::worker::{Context, Worker};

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
        let wakes = self.block_on_waker();
        let waker = Waker::from(wakes.clone());
        let mut output = None;
        self.wait(Awaited::Future { has_value: size_of::<F::Output>() > 0 }, || {
            let poll = || future.as_mut().poll(&mut task::Context::from_waker(&waker));
            if wakes.take_wake()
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
        spawn_fallible(self, async move |w| Ok(f(w).await))
    }
}

/// As [`Worker::spawn`], and the task's error is the reply's.
pub(crate) fn spawn_fallible<R: 'static>(
    w: &Worker,
    f: impl AsyncFnOnce(&Worker) -> Result<R> + 'static,
) -> Reply<R> {
    let ((promise, reply), own) = (Promise::new(w), w.clone_handle());
    w.spawn_task(async move { promise.fulfil(&own, f(&own).await) });
    reply
}

/// Awaits `future`, and meanwhile calls `tick` at each `interval`, such as to report a stall.
pub(crate) async fn with_ticks<T>(
    w: &Worker,
    future: impl Future<Output = T>,
    interval: Duration,
    mut tick: impl FnMut(),
) -> T {
    let ticks = async {
        loop {
            let _expired = Reply::timer(w, interval).await;
            tick();
        }
    };
    pin!(future).or(ticks).await
}
