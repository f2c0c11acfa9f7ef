//! What a worker remembers between collectives.

use std::cell::{Cell, RefCell};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use crate::protocol::hierarchy::is_hierarchical;
use crate::protocol::hosts::Hosts;
use crate::protocol::quiescence::Detector;
use crate::worker::Worker;

/// The id of the team of all workers in order.
pub(super) const EVERYONE: u64 = u64::MAX;

/// What the copies of one worker's `Team` share. Only that worker uses the counts, so they are Relaxed.
#[derive(Debug, Default)]
pub(super) struct TeamState {
    /// The count of the blocking collectives that the worker has entered. It stays 0 for `EVERYONE`.
    pub entered: AtomicU64,
    /// The count of the nonblocking ones that it has started.
    pub started: AtomicU64,
    /// The members, grouped by the memory that they share.
    pub hosts: OnceLock<Hosts>,
}

/// What a worker keeps from one collective to the next, and from run to run.
#[derive(Default)]
pub(super) struct History {
    /// True if this job's barriers go host by host, and not through the butterfly.
    pub has_waves_by_host: bool,
    /// The barrier's termination detector, which compares each wave with the one before.
    pub detector: Cell<Detector>,
    /// The count of this worker's splits into teams. Their ids include it.
    pub splits: Cell<u32>,
    /// The count of the groups that the job has made.
    pub groups: Cell<u64>,
    pub everyone: Arc<TeamState>,
    /// The states of the teams that it has split off, with their ids.
    teams: RefCell<Vec<(u64, Arc<TeamState>)>>,
}

impl History {
    /// Makes the state of a new team, and forgets the teams that have been dropped.
    pub fn add_team(&self, id: u64) -> Arc<TeamState> {
        let mut teams = self.teams.borrow_mut();
        teams.retain(|(_, state)| Arc::strong_count(state) > 1);
        teams.push_mut((id, Arc::default())).1.clone()
    }

    pub fn team_state(&self, id: u64) -> Option<Arc<TeamState>> {
        let teams = self.teams.borrow();
        let split = teams.iter().find(|(its, _)| *its == id).map(|(_, state)| state);
        split.or((id == EVERYONE).then_some(&self.everyone)).cloned()
    }
}

// Left to the compiler, this is a call that adds measurably to a barrier within a host.
#[inline(always)]
pub(super) fn history(w: &Worker) -> &History {
    w.slot_extensions().get().unwrap_or_else(|| begin_history(w))
}

#[cold]
fn begin_history(w: &Worker) -> &History {
    let has_waves_by_host = is_hierarchical(&w.shared().local.hosts, w.shape());
    w.slot_extensions().get_or_init(|| History { has_waves_by_host, ..History::default() })
}
