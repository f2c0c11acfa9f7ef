//! Holding back the calls of a rank's clients during a barrier.
//!
//! Quiescence assumes that nobody sends unprompted once all workers have entered. The first wave shows
//! that they have, and each rank's first worker then closes the gate. An open gate counts as unfinished
//! work, so a barrier ends only after all gates are closed and all earlier calls have finished. The gate
//! opens again in the next epoch, so no later call runs on a worker that is still inside.
//!
//! The work that a barrier waits for may itself wait for a client, as a helper's may. So a long barrier
//! opens the gate for a while, each time that it has lasted twice as long. The closed periods grow too,
//! and at last one is long enough for the lanes to drain.

use std::time::{Duration, Instant};

use crate::platform::clock;
use crate::protocol::quiescence::Verdict;
use crate::worker::{SharedWorker, Worker};

/// How long a barrier lasts before the gate first opens again.
const FIRST_OPENING: Duration = Duration::from_millis(10);
/// An opening lasts for this fraction of the time so far, and so prolongs a barrier by no more.
const OPEN_FRACTION: u32 = 8;

/// The gate of a rank, during one barrier. Dropping it opens the gate.
pub(super) struct ClientGate<'a> {
    w: &'a Worker,
    shared: &'a SharedWorker,
    /// The end of the first wave, which is about the same on all ranks. The times below count from it.
    start: Instant,
    open_until: Duration,
    next_opening: Duration,
}

impl<'a> ClientGate<'a> {
    pub fn new(w: &'a Worker) -> Self {
        let (shared, start) = (SharedWorker::of(w.shared()), clock::now());
        Self { w, shared, start, open_until: Duration::ZERO, next_opening: FIRST_OPENING }
    }

    /// Closes or opens the gate for the next wave. After the last, it passes the error of a client's
    /// one-way call on to this worker.
    pub fn after_wave(&mut self, verdict: Verdict) {
        if verdict == Verdict::Quiet {
            return self.shared.take_deferred().unwrap_or_else(|error| self.w.defer(error));
        }
        let waited = clock::since(self.start);
        while waited >= self.next_opening {
            self.open_until = waited + waited / OPEN_FRACTION;
            self.next_opening *= 2;
        }
        self.shared.hold(waited >= self.open_until);
        // If the job has failed, the next wave says so.
        let _ = self.shared.progress();
    }
}

impl Drop for ClientGate<'_> {
    fn drop(&mut self) {
        self.shared.hold(false);
    }
}
