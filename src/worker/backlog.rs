//! Back-pressure for code that sends from inside a borrow, where no send waits.

use super::{Awaited, Worker};
use crate::error::Result;

impl Worker {
    /// Whether any of this thread's calls are queued behind a full lane. It costs one load.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.0.seat.activity.is_blocked()
    }

    /// Runs the calls that have arrived, and waits until each full lane has taken what was queued
    /// behind it. In a handler or a borrow, it is an error at once.
    ///
    /// Sends inside [`State::with`](crate::State::with) never wait, so a long loop there can queue
    /// without bound. End the borrow when there [is a backlog](Self::has_backlog), and call this:
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let (numbers, sum) = (w.state(vec![1u64; 100_000])?, w.state(0)?);
    /// while numbers.with(w, |numbers| {
    ///     while !w.has_backlog() && let Some(number) = numbers.pop() {
    ///         sum.send(w, 1 - w.id(), |_, sum, number: u64| *sum += number, number);
    ///     }
    ///     !numbers.is_empty()
    /// }) {
    ///     w.catch_up()?;
    /// }
    /// assert_eq!(sum.into_inner(w)?, 100_000);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn catch_up(&self) -> Result<()> {
        self.check_may_wait()?;
        self.poll();
        for to in (0..self.reach()).take_while(|_| self.has_backlog()) {
            let is_clear = || !self.with_outbox(|outbox| outbox.is_full(to));
            if !is_clear() {
                self.wait(Awaited::Lane(to), is_clear)?;
            }
        }
        self.take_deferred()
    }
}
