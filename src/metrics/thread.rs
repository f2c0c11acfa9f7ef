//! All that one thread publishes.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::counters::Counter;
use super::status::Status;
use super::trace::Timeline;

/// One thread's counters, status and timeline. Any thread of the rank may read them.
#[derive(Default)]
pub(crate) struct ThreadMetrics {
    pub status: CachePadded<Status>,
    /// Calls and replies in closed runs, by the target's id.
    pub sent: Box<[Counter]>,
    /// Calls and replies that have run, by the sender's id.
    pub run: Box<[Counter]>,
    pub batches: Counter,
    pub bytes_copied: Counter,
    pub bytes_moved: Counter,
    pub bytes_by_rdma: Counter,
    pub lane_waits: Counter,
    pub sleeps: Counter,
    pub nanoseconds_asleep: Counter,
    /// Calls of `poll`, and turns taken for another executor.
    pub polls: Counter,
    /// One-way calls, counted as each ends, and only under a stall limit. `run` counts whole runs.
    pub steps: Counter,
    /// Calls that have run only to test a link, and so are no sign of progress.
    pub keepalives: Counter,
    /// Collectives entered.
    pub collectives: Counter,
    pub timeline: Arc<Timeline>,
}

impl ThreadMetrics {
    /// `threads` is the number of threads in the job.
    pub fn new(threads: usize) -> Arc<Self> {
        let by_thread = || (0..threads).map(|_| Counter::default()).collect();
        Arc::new(Self { sent: by_thread(), run: by_thread(), ..Self::default() })
    }
}
