//! The choice of one thread among a rank's idle ones to poll its networks.
//!
//! The others only read a word that seldom changes, so they keep off the drivers' locks. A thread
//! that leaves its wait does not say so: another takes over when it sees that the polls have stopped.
//! All accesses are Relaxed, since they are hints. The drivers' locks exclude, and the pollers see to
//! it that somebody polls.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;

/// The idle rounds between two looks at whether the holder still polls.
const ROUNDS_PER_LOOK: u32 = 8;
const NOBODY: usize = usize::MAX;

/// The turn to poll.
pub(super) struct PollingTurn {
    /// The index of the thread that has it.
    holder: CachePadded<AtomicUsize>,
    /// The holders' polls, wrapping.
    polls: CachePadded<AtomicU32>,
}

/// One thread's view of the turn.
pub(super) struct Contender {
    index: usize,
    /// Its idle rounds since it last slept, or 0 if it has not wanted the turn since.
    rounds: u32,
    polls_seen: u32,
}

impl Contender {
    pub fn new(index: usize) -> Self {
        Self { index, rounds: 0, polls_seen: 0 }
    }
}

impl PollingTurn {
    pub fn new() -> Self {
        Self { holder: AtomicUsize::new(NOBODY).into(), polls: Default::default() }
    }

    /// Returns true if the thread should poll in this idle round.
    #[inline]
    pub fn try_take(&self, me: &mut Contender) -> bool {
        me.rounds = me.rounds.wrapping_add(1).max(1);
        let holder = self.holder.load(Ordering::Relaxed);
        if holder != me.index {
            let looks = me.rounds.is_multiple_of(ROUNDS_PER_LOOK);
            if holder != NOBODY && (!looks || self.has_been_used(me)) {
                return false;
            }
            self.holder.store(me.index, Ordering::Relaxed);
        }
        self.polls.store(self.polls.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
        true
    }

    /// Notes that the thread is about to sleep. Returns true if the pollers must take over.
    pub fn leave(&self, me: &mut Contender) -> bool {
        if std::mem::take(&mut me.rounds) == 0 {
            return false;
        }
        let holder = self.holder.load(Ordering::Relaxed);
        let is_free = holder == me.index || holder == NOBODY || !self.has_been_used(me);
        if is_free {
            self.holder.store(NOBODY, Ordering::Relaxed);
        }
        is_free
    }

    /// Whether anyone has polled since this thread last asked.
    fn has_been_used(&self, me: &mut Contender) -> bool {
        let polls = self.polls.load(Ordering::Relaxed);
        std::mem::replace(&mut me.polls_seen, polls) != polls
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_thread_polls_until_it_stops_or_sleeps() {
        let (turn, [mut first, mut second]) = (PollingTurn::new(), [0, 1].map(Contender::new));
        assert!((0..100).all(|_| turn.try_take(&mut first) && !turn.try_take(&mut second)));
        assert!(!turn.leave(&mut second), "the first still polls");

        assert!((0..2 * ROUNDS_PER_LOOK).any(|_| turn.try_take(&mut second)));
        assert!(!turn.try_take(&mut first));

        assert!(turn.leave(&mut second));
        assert!(!turn.leave(&mut second), "it has not polled since");
        assert!(turn.try_take(&mut first));
    }
}
