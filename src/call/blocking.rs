//! Calls whose handlers may block. The service thread passes them to a pool of helper threads.

use std::sync::Arc;

use super::arg::{Parcel, Value};
use super::capture::{CapturesNothing, refuse_captures};
use super::reply::Reply;
use super::state::State;
use crate::platform::blocking_pool::run_blocking;
use crate::worker::Worker;

impl Worker {
    /// Runs `f(a)` on a helper thread of `rank`, where it may block without holding up any other
    /// call. Up to 512 run side by side, in no particular order. A panic is the reply's error. As
    /// with [`call_async`](Self::call_async), the caller bounds how many are under way.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone(), |w| {
    /// let exists = w.call_helper(0, |path: String| std::fs::exists(path).ok(), "/".to_owned());
    /// assert_eq!(exists.wait()?, Some(true));
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn call_helper<A, R, F>(&self, rank: usize, f: F, a: A) -> Reply<R>
    where
        A: Value + Send,
        R: Value + Send,
        F: Fn(A) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        self.call_async(
            self.service_of(rank),
            async move |_, a| Ok(run_blocking(move || f(a)).await?),
            a,
        )
    }
}

impl<T: Send + Sync + 'static> State<Arc<T>> {
    /// As [`Worker::call_helper`], and the handler also gets that rank's value of this
    /// [`rank_state`](Worker::rank_state).
    #[track_caller]
    pub fn call_helper<A, R, F>(self, w: &Worker, rank: usize, f: F, a: A) -> Reply<R>
    where
        A: Value + Send,
        R: Value + Send,
        F: Fn(&T, A) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        let pass_on = async move |w: &Worker, Parcel(state, a): Parcel<Self, A>| {
            let value = state.try_with(w, |value| value.clone())?;
            Ok(run_blocking(move || f(&value, a)).await?)
        };
        w.call_async(w.service_of(rank), pass_on, Parcel(self, a))
    }
}
