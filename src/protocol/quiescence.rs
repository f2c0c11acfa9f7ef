//! Termination detection: deciding that no work is left anywhere, by Mattern's four-counter method.
//!
//! Each thread counts the work that it starts (frames, tasks, callbacks) and the work that it
//! finishes. Work is counted as started before its cause is counted as finished. A wave sums both
//! counts over all threads. One balanced wave proves nothing, since the counts are read at
//! different times; two equal balanced waves in a row do.

use serde::{Deserialize, Serialize};

/// The counts of started and finished work, of one thread or of a whole wave. Two waves' tallies
/// are Mattern's four counters. Both counts wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub started: u64,
    pub finished: u64,
}

impl Tally {
    /// The first value of a thread's counts. It is just below the wrap, so that every job crosses
    /// that.
    pub const ORIGIN: u64 = u64::MAX - 20;

    pub fn plus(self, other: Self) -> Self {
        Self {
            started: self.started.wrapping_add(other.started),
            finished: self.finished.wrapping_add(other.finished),
        }
    }

    pub fn unfinished(self) -> u64 {
        self.started.wrapping_sub(self.finished)
    }
}

/// What a wave shows, together with the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// No work is left.
    Quiet,
    /// The counts changed since the last wave.
    Moving,
    /// Work is left, but none began or ended since the last wave.
    Waiting,
}

/// The four-counter test, which compares each wave with the one before. It outlives a barrier: its
/// last wave serves as the next barrier's first, so a barrier after no work takes one wave.
#[derive(Clone, Copy, Default)]
pub(crate) struct Detector {
    previous: Option<Tally>,
}

impl Detector {
    pub fn judge(&mut self, wave: Tally) -> Verdict {
        if self.previous.replace(wave) != Some(wave) {
            Verdict::Moving
        } else if wave.unfinished() == 0 {
            Verdict::Quiet
        } else {
            Verdict::Waiting
        }
    }
}
