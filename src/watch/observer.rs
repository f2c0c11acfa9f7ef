//! Finding stalls: the watcher samples its rank's threads at intervals, and notes what has lasted.
//!
//! No thread has to report its own stall, so it does not matter whether it sleeps, spins, runs other
//! calls, or is stuck in the program's code.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::lane::ThreadFlags;
use crate::metrics::{Awaited, Running, ThreadMetrics};
use crate::platform::clock;
use crate::sys::sync::lock;
use crate::worker::Worker;

const SAMPLES_PER_PERIOD: u32 = 8;

/// Tracks how long a sampled value has stayed the same. It holds the value and when it was first seen.
struct AgeTracker<T>(Option<(T, Instant)>);

impl<T> Default for AgeTracker<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: PartialEq> AgeTracker<T> {
    /// Records a sample, and returns how long `value` has lasted, if there is one.
    fn update(&mut self, value: Option<T>, now: Instant) -> Option<Duration> {
        let old = self.0.take();
        self.0 = value.map(|value| old.filter(|(old, _)| *old == value).unwrap_or((value, now)));
        self.0.as_ref().map(|(_, since)| now - *since)
    }
}

/// How long a thread has been in each thing that can be a stall.
#[derive(Clone, Copy, Default)]
pub(super) struct Ages {
    pub running: Option<Duration>,
    pub collective: Option<Duration>,
    pub wait: Option<Duration>,
    /// How long the thread has polled with no call coming or going.
    pub polling: Option<Duration>,
}

impl Ages {
    fn longest(self) -> Option<Duration> {
        self.running.max(self.collective).max(self.wait).max(self.polling)
    }
}

/// What the earlier samples have shown of one thread.
#[derive(Default)]
struct ThreadHistory {
    /// What the thread runs, and its count of finished work, which tells one run of a handler from
    /// the next.
    running: AgeTracker<(Running, u64)>,
    /// The thread's count of collectives, while it is inside one.
    collective: AgeTracker<u64>,
    /// The thread's count of polls at the last sample.
    polls: u64,
    /// The thread's progress, while its polls go on.
    polling: AgeTracker<u64>,
}

/// The rank as the watcher last saw it.
#[derive(Clone, Default)]
pub(super) struct Observation {
    /// Each thread's ages, by its index.
    pub threads: Vec<Ages>,
    /// How long no call has run, and no collective has begun.
    pub quiet: Duration,
}

impl Observation {
    pub fn longest(&self) -> Duration {
        self.threads.iter().filter_map(|ages| ages.longest()).max().unwrap_or_default()
    }
}

/// The state that lasts from sample to sample, as a run extension of the watcher.
#[derive(Default)]
struct StallDetector {
    threads: Vec<ThreadHistory>,
    progress: AgeTracker<u64>,
    last: Observation,
    last_request: Option<Instant>,
}

/// The time between two samples.
pub(super) fn interval(settings: &Settings) -> Duration {
    settings.stall_period() / SAMPLES_PER_PERIOD
}

fn observer(w: &Worker) -> &RefCell<StallDetector> {
    w.run_extensions().get_or_default()
}

/// Returns the result of the last sample.
pub(super) fn last(w: &Worker) -> Observation {
    observer(w).borrow().last.clone()
}

/// Samples the rank. Returns true if something has lasted a period, and no stall query was requested
/// within the last one.
pub(super) fn needs_stall_query(w: &Worker) -> bool {
    let (now, period) = (clock::now(), w.shared().settings.stall_period());
    let mut observer = observer(w).borrow_mut();
    observer.sample(w, now);
    let is_recent = |request: Instant| now - request < period;
    let needs_query =
        observer.last.longest() >= period && !observer.last_request.is_some_and(is_recent);
    if needs_query {
        observer.last_request = Some(now);
    }
    needs_query
}

impl StallDetector {
    fn sample(&mut self, w: &Worker, now: Instant) {
        let all_metrics = &w.shared().metrics[..w.shape().callers_per_rank()];
        self.threads.resize_with(all_metrics.len(), ThreadHistory::default);
        let threads = self.threads.iter_mut().zip(all_metrics).zip(&w.shared().flags);
        let threads = threads
            .map(|((history, metrics), flags)| history.update(metrics, flags, now))
            .collect();
        let total = all_metrics.iter().map(|metrics| progress(metrics)).fold(0, u64::wrapping_add);
        let quiet = self.progress.update(Some(total), now).unwrap_or_default();
        self.last = Observation { threads, quiet };
    }
}

impl ThreadHistory {
    fn update(&mut self, metrics: &ThreadMetrics, flags: &ThreadFlags, now: Instant) -> Ages {
        let finished = flags.tally().finished.wrapping_add(metrics.steps.get());
        let running = metrics.status.running().map(|running| (running, finished));
        let collective = metrics.status.is_in_collective().then(|| metrics.collectives.get());
        let waiting = lock(&metrics.status.waiting)
            .filter(|wait| !matches!(wait.awaited, Awaited::Calls | Awaited::Offload));
        let has_polled = std::mem::replace(&mut self.polls, metrics.polls.get()) != self.polls;
        let traffic = || progress(metrics).wrapping_add(metrics.batches.get());
        Ages {
            running: self.running.update(running, now),
            collective: self.collective.update(collective, now),
            wait: waiting.map(|wait| now.saturating_duration_since(wait.since)),
            polling: self.polling.update(has_polled.then(traffic), now),
        }
    }
}

/// Returns a number that changes whenever the thread runs a call, enters a collective, finishes a
/// piece of one, or starts an RDMA operation.
fn progress(metrics: &ThreadMetrics) -> u64 {
    let ThreadMetrics { run, steps, collectives, pieces, bytes_by_rdma, keepalives, .. } = metrics;
    let counts = [steps, collectives, pieces, bytes_by_rdma].into_iter().map(|count| count.get());
    counts.fold(run.total(), u64::wrapping_add).wrapping_sub(keepalives.get())
}
