//! What a worker remembers between collectives.

use std::cell::Cell;

use crate::protocol::quiescence::Detector;
use crate::worker::Worker;

/// What a worker keeps from one collective to the next, and from run to run.
#[derive(Default)]
pub(super) struct History {
    /// The barrier's termination detector, which compares each wave with the one before.
    pub detector: Cell<Detector>,
    /// The count of this worker's splits into teams and its large broadcasts. Their ids include it.
    pub splits: Cell<u32>,
    /// The count of the groups that the job has made.
    pub groups: Cell<u64>,
}

#[inline]
pub(super) fn history(w: &Worker) -> &History {
    w.slot_extensions().get_or_default()
}
