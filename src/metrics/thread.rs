//! All that one thread publishes.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::counters::{PeerCounters, RelaxedCounter};
use super::status::Status;
use super::trace::Timeline;

/// One thread's counters, status and timeline. Any thread of the rank may read them.
#[derive(Default)]
pub(crate) struct ThreadMetrics {
    pub status: CachePadded<Status>,
    /// Calls and replies in closed runs, by the target's id.
    pub sent: PeerCounters,
    /// Calls and replies that have run, by the sender's id.
    pub run: PeerCounters,
    pub batches: RelaxedCounter,
    /// The bytes of calls. The flusher adds to them too, so they change only under the outbox's lock.
    pub bytes_copied: RelaxedCounter,
    pub bytes_moved: RelaxedCounter,
    /// The same for one-sided accesses, which the thread counts without that lock.
    pub access_bytes_copied: RelaxedCounter,
    pub access_bytes_moved: RelaxedCounter,
    pub bytes_by_rdma: RelaxedCounter,
    pub lane_waits: RelaxedCounter,
    pub sleeps: RelaxedCounter,
    pub nanoseconds_asleep: RelaxedCounter,
    /// Calls of `poll`, and turns taken for another executor.
    pub polls: RelaxedCounter,
    /// One-way calls, counted as each ends, and only under a stall limit. `run` counts whole runs.
    pub steps: RelaxedCounter,
    /// Calls that have run only to test a link, and so are no sign of progress.
    pub keepalives: RelaxedCounter,
    /// Collectives entered.
    pub collectives: RelaxedCounter,
    /// Pieces of large collectives that it has done its part in, and chunks of checkpoints.
    pub pieces: RelaxedCounter,
    pub timeline: Arc<Timeline>,
}

impl ThreadMetrics {
    /// `threads` is the number of threads whose calls are counted apart.
    pub fn new(threads: usize) -> Arc<Self> {
        let by_thread = || PeerCounters::new(threads);
        Arc::new(Self { sent: by_thread(), run: by_thread(), ..Self::default() })
    }
}
