//! Pauses that grow, for a thread that must look again and again at something that cannot wake it.

use std::ops::RangeInclusive;
use std::time::Duration;

/// A pause of an eighth of the time `waited` so far, within `bounds`. It makes the wait at most that
/// much longer.
pub(crate) fn proportional(waited: Duration, bounds: RangeInclusive<Duration>) -> Duration {
    (waited / 8).clamp(*bounds.start(), *bounds.end())
}

/// Pauses that grow by a factor, from the shortest to the longest.
#[cfg(any(feature = "mpi", feature = "cuda"))]
pub(crate) struct Exponential {
    bounds: RangeInclusive<Duration>,
    factor: f64,
    next: Duration,
}

#[cfg(any(feature = "mpi", feature = "cuda"))]
impl Exponential {
    pub fn new(bounds: RangeInclusive<Duration>, factor: f64) -> Self {
        Self { next: *bounds.start(), bounds, factor }
    }

    /// Returns the pause to take now, and makes the following one longer.
    pub fn next_pause(&mut self) -> Duration {
        let longer = self.next.mul_f64(self.factor).min(*self.bounds.end());
        std::mem::replace(&mut self.next, longer)
    }

    /// Goes back to the shortest pause.
    pub fn reset(&mut self) {
        self.next = *self.bounds.start();
    }
}
