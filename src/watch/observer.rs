//! Finding stalls: the watcher looks at its rank's threads at intervals, and notes what has lasted.
//!
//! No thread has to report its own stall, so it does not matter whether it sleeps, spins, runs other
//! calls, or is stuck in the program's code.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::lane::ThreadFlags;
use crate::metrics::{Awaited, Running, ThreadMetrics};
use crate::sys::sync::lock;
use crate::worker::Worker;

const LOOKS_PER_PERIOD: u32 = 8;

/// A value, and since when it has been seen.
struct Lasting<T>(Option<(T, Instant)>);

impl<T> Default for Lasting<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: PartialEq> Lasting<T> {
    /// Returns how long `value` has lasted, if there is one.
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
    /// It has polled all this time, with no call coming or going.
    pub polling: Option<Duration>,
}

impl Ages {
    fn longest(self) -> Option<Duration> {
        self.running.max(self.collective).max(self.wait).max(self.polling)
    }
}

#[derive(Default)]
struct History {
    /// With the thread's count of finished work, which tells one run of a handler from the next.
    running: Lasting<(Running, u64)>,
    collective: Lasting<u64>,
    polls: u64,
    /// The thread's progress, while its polls go on.
    polling: Lasting<u64>,
}

/// The rank as the watcher last saw it.
#[derive(Clone, Default)]
pub(super) struct Observation {
    /// By thread index.
    pub threads: Vec<Ages>,
    /// How long no call has run, and no collective has begun.
    pub quiet: Duration,
}

impl Observation {
    pub fn longest(&self) -> Duration {
        self.threads.iter().filter_map(|ages| ages.longest()).max().unwrap_or_default()
    }
}

#[derive(Default)]
struct Observer {
    threads: Vec<History>,
    progress: Lasting<u64>,
    last: Observation,
    last_request: Option<Instant>,
}

thread_local! {
    static OBSERVER: RefCell<Observer> = RefCell::default();
}

/// How long something must last before the job is examined, and the time between examinations.
pub(super) fn period(settings: &Settings) -> Duration {
    settings.stall_limit.map_or(settings.stall_time, |limit| limit.min(settings.stall_time))
}

/// The time between two looks.
pub(super) fn interval(settings: &Settings) -> Duration {
    period(settings) / LOOKS_PER_PERIOD
}

pub(super) fn last() -> Observation {
    OBSERVER.with_borrow(|observer| observer.last.clone())
}

/// Looks at the rank. Returns true if something has lasted, and no inquiry was asked for lately.
pub(super) fn wants_inquiry(w: &Worker) -> bool {
    let (now, period) = (Instant::now(), period(&w.shared().settings));
    OBSERVER.with_borrow_mut(|observer| {
        observer.look(w, now);
        let is_recent = |request: Instant| now - request < period;
        let wants =
            observer.last.longest() >= period && !observer.last_request.is_some_and(is_recent);
        if wants {
            observer.last_request = Some(now);
        }
        wants
    })
}

impl Observer {
    fn look(&mut self, w: &Worker, now: Instant) {
        let activities = &w.shared().metrics[..=w.workers()];
        self.threads.resize_with(activities.len(), History::default);
        let threads = self.threads.iter_mut().zip(activities).zip(&w.shared().flags);
        let threads = threads
            .map(|((history, activity), flags)| history.update(activity, flags, now))
            .collect();
        let total = activities.iter().map(|activity| progress(activity)).fold(0, u64::wrapping_add);
        let quiet = self.progress.update(Some(total), now).unwrap_or_default();
        self.last = Observation { threads, quiet };
    }
}

impl History {
    fn update(&mut self, activity: &ThreadMetrics, flags: &ThreadFlags, now: Instant) -> Ages {
        let finished = flags.tally().finished.wrapping_add(activity.steps.get());
        let running = activity.status.running().map(|running| (running, finished));
        let collective = activity.status.is_in_collective().then(|| activity.collectives.get());
        let waiting =
            lock(&activity.status.waiting).filter(|wait| !matches!(wait.awaited, Awaited::Calls));
        let has_polled = std::mem::replace(&mut self.polls, activity.polls.get()) != self.polls;
        let traffic = || progress(activity).wrapping_add(activity.batches.get());
        Ages {
            running: self.running.update(running, now),
            collective: self.collective.update(collective, now),
            wait: waiting.map(|wait| now.saturating_duration_since(wait.since)),
            polling: self.polling.update(has_polled.then(traffic), now),
        }
    }
}

/// A number that changes whenever the thread runs a call, enters a collective, or starts an RDMA.
fn progress(activity: &ThreadMetrics) -> u64 {
    let ThreadMetrics { run, steps, collectives, bytes_by_rdma, keepalives, .. } = activity;
    let counts = run.iter().chain([steps, collectives, bytes_by_rdma]).map(|count| count.get());
    counts.fold(0, u64::wrapping_add).wrapping_sub(keepalives.get())
}
