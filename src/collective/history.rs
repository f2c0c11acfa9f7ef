//! What a worker remembers between collectives.

use std::cell::Cell;

use crate::protocol::hierarchy::is_hierarchical;
use crate::protocol::quiescence::Detector;
use crate::worker::Worker;

/// What a worker keeps from one collective to the next, and from run to run.
#[derive(Default)]
pub(super) struct History {
    /// True if this job's barriers go host by host, and not through the butterfly.
    pub has_waves_by_host: bool,
    /// The barrier's termination detector, which compares each wave with the one before.
    pub detector: Cell<Detector>,
    /// The count of this worker's splits into teams and its large broadcasts. Their ids include it.
    pub splits: Cell<u32>,
    /// The count of the groups that the job has made.
    pub groups: Cell<u64>,
}

// Left to the compiler, this is a call that adds measurably to a barrier within a host.
#[inline(always)]
pub(super) fn history(w: &Worker) -> &History {
    w.slot_extensions().get().unwrap_or_else(|| begin_history(w))
}

#[cold]
fn begin_history(w: &Worker) -> &History {
    let has_waves_by_host = is_hierarchical(&w.shared().local.hosts, w.shape());
    w.slot_extensions().get_or_init(|| History { has_waves_by_host, ..History::default() })
}
