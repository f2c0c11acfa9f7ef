//! The in-flight limit: back-pressure for what no lane bounds, namely calls to many and one-sided
//! accesses.

use std::cell::Cell;

use super::reply::Reply;
use crate::metrics::Awaited;
use crate::worker::Worker;

/// The most that a thread may have in flight.
pub(super) const MAX_IN_FLIGHT_BYTES: usize = 8 << 20;
/// What the smallest operation counts for.
const MIN_COST: usize = 32 << 10;

fn cost_of(bytes: usize) -> usize {
    bytes.clamp(MIN_COST, MAX_IN_FLIGHT_BYTES)
}

/// Starts an operation on so many bytes. A body first waits until earlier ones leave room for it, or
/// have all finished.
pub(crate) fn within_limit<R>(
    w: &Worker,
    bytes: usize,
    start: impl FnOnce() -> Reply<R>,
) -> Reply<R> {
    let (replies, cost) = (w.replies(), cost_of(bytes));
    let has_room = || replies.in_flight() == 0 || replies.in_flight() + cost <= MAX_IN_FLIGHT_BYTES;
    if w.may_wait() && !has_room() && w.wait(Awaited::InFlight, has_room).is_err() {
        w.unwind_if_job_failed();
    }
    let reply = start();
    replies.charge(&reply.entry, cost);
    reply
}

/// Bounds the results of accesses that finish at once, and is called before each. Callbacks keep such
/// results until they run, so a body runs them whenever the accesses add up to the limit.
#[inline]
pub(crate) fn bound_finished_accesses(w: &Worker, bytes: usize) {
    if w.replies().has_timers_or_callbacks() {
        run_callbacks_if_due(w, bytes);
    }
}

/// The cost of the accesses that have finished since their callbacks last ran.
#[derive(Default)]
struct FinishedCost(Cell<usize>);

#[inline(never)]
fn run_callbacks_if_due(w: &Worker, bytes: usize) {
    let FinishedCost(finished) = w.run_extensions().get_or_default();
    if finished.get() >= MAX_IN_FLIGHT_BYTES && w.may_wait() {
        finished.set(0);
        w.run_callbacks();
    }
    finished.update(|total| total.saturating_add(cost_of(bytes)));
}
