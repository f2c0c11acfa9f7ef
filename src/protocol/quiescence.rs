//! Deciding that no work is left anywhere.
//!
//! Each thread counts the work that it starts (frames, tasks, callbacks) and the work that it
//! finishes. Work is counted as started before its cause is counted as finished. A wave sums both
//! counts over all threads. One balanced wave proves nothing, since the counts are read at
//! different times; two equal balanced waves in a row do.

use serde::{Deserialize, Serialize};

/// Both counts wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub started: u64,
    pub finished: u64,
}

impl Tally {
    /// Where a thread's counts begin: just below the wrap, so that every job crosses it.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Quiet,
    /// The counts changed since the last wave.
    Moving,
    /// Work is left, but none began or ended since the last wave.
    Waiting,
}

/// Outlives a barrier: its last wave serves as the next barrier's first, so a barrier after no
/// work takes one wave.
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
