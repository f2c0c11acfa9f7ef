//! Back-pressure for operations that no lane bounds: calls to many, and one-sided accesses.

use super::{Awaited, Reply, Worker};

/// What a thread may have under way.
pub(super) const WINDOW_BYTES: usize = 8 << 20;
/// What the smallest operation counts for.
const MIN_COST: usize = 32 << 10;

fn cost_of(bytes: usize) -> usize {
    bytes.clamp(MIN_COST, WINDOW_BYTES)
}

impl Worker {
    /// Starts an operation. A body first waits until earlier ones leave room for it, or have all
    /// finished.
    pub(super) fn within_window<R>(
        &self,
        bytes: usize,
        start: impl FnOnce() -> Reply<R>,
    ) -> Reply<R> {
        let (replies, cost) = (&self.0.replies, cost_of(bytes));
        let has_room = || replies.in_flight() == 0 || replies.in_flight() + cost <= WINDOW_BYTES;
        if self.may_wait() && !has_room() && self.wait(Awaited::Window, has_room).is_err() {
            self.leave_if_job_failed();
        }
        let reply = start();
        replies.charge(&reply.slot, cost);
        reply
    }

    /// Comes before an access that finishes at once. Callbacks keep the results of such accesses
    /// until they run, so a body runs them after each window's worth.
    #[inline]
    pub(super) fn bound_finished_accesses(&self, bytes: usize) {
        if self.0.replies.has_chores() {
            self.run_callbacks_if_due(bytes);
        }
    }

    #[inline(never)]
    fn run_callbacks_if_due(&self, bytes: usize) {
        let finished = &self.0.finished_cost;
        if finished.get() >= WINDOW_BYTES && self.may_wait() {
            finished.set(0);
            self.run_callbacks();
        }
        finished.update(|total| total.saturating_add(cost_of(bytes)));
    }
}
