//! The monotonic clock, which is virtual in a simulation, and a timer for waits that take long.

use std::time::{Duration, Instant};

use super::simulation;

#[inline]
pub(crate) fn now() -> Instant {
    simulation::current().map_or_else(Instant::now, |me| me.now())
}

/// The time that has passed since `start`.
#[inline]
pub(crate) fn since(start: Instant) -> Duration {
    now().saturating_duration_since(start)
}

/// Tells a wait when to report that it is taking long: once in each stall time.
pub(crate) struct StallTimer {
    start: Instant,
    stall_time: Duration,
    /// How long the wait will have lasted when the next report is due.
    next_report: Duration,
}

impl StallTimer {
    /// Starts timing a wait that begins now.
    pub fn start(stall_time: Duration) -> Self {
        Self { start: now(), stall_time, next_report: stall_time }
    }

    /// The time until the next report is due.
    #[cfg(any(feature = "mpi", feature = "cuda"))]
    pub fn remaining(&self) -> Duration {
        self.next_report.saturating_sub(since(self.start))
    }

    /// Returns how long the wait has lasted, if a report is due. The next is due a stall time later.
    pub fn take_due(&mut self) -> Option<Duration> {
        let waited = since(self.start);
        (waited >= self.next_report).then(|| {
            self.next_report = waited.saturating_add(self.stall_time);
            waited
        })
    }
}
