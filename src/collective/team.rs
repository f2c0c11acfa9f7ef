//! Teams: the ordered sets of workers among which a collective runs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::history::{EVERYONE, TeamState, history};
use super::operation::Operation;
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::CollectiveInfo;
use crate::protocol::hosts::Hosts;
use crate::worker::Worker;

/// One worker's membership of an ordered group of workers, made by [`Worker::split`].
///
/// It has the collectives of [`Worker`], among its members only, and their
/// [nonblocking](Self::nonblocking) forms. A root is an index in the team.
/// Unless it has every worker, they do not hold back calls: one that is sent after such a
/// collective may run on a member that is still inside it.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(6), |w| {
/// let row = w.split(w.id() / 3, w.id())?;
/// let sum = row.all_reduce(w, w.id(), |a, b| a + b)?;
/// assert_eq!(sum, if w.id() < 3 { 0 + 1 + 2 } else { 3 + 4 + 5 });
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct Team {
    id: TeamId,
    job: u64,
    /// The members' worker ids, or `None` for all workers in order.
    members: Option<Arc<[usize]>>,
    size: usize,
    index: usize,
    /// `None` for all workers in order, whose state is in the worker's history.
    state: Option<Arc<TeamState>>,
}

/// Names a team in the messages of its collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TeamId(pub u64);

impl TeamId {
    /// Makes a team's id. The high half is a hash of the list of members. The low half is the lowest
    /// member's count of splits, which tells teams with equal lists apart.
    pub fn new(members: &[usize], workers: usize, splits: u32) -> Self {
        // Two members exchange the same messages in either order.
        let members = if let &[a, b] = members { &[a.min(b), a.max(b)] } else { members };
        let mut hasher = DefaultHasher::new();
        members.hash(&mut hasher);
        let is_everyone = members.iter().copied().eq(0..workers);
        let list = if is_everyone { u32::MAX } else { hasher.finish() as u32 };
        Self(u64::from(list) << 32 | u64::from(splits))
    }

    /// Returns true if the collectives of the two teams pair the same workers in the same rounds.
    pub fn has_rounds_of(self, other: Self) -> bool {
        self.0 >> 32 == other.0 >> 32
    }
}

impl Team {
    /// Returns the team of all workers, in the order of their ids.
    #[inline]
    pub(super) fn everyone(w: &Worker) -> Self {
        Self {
            id: TeamId(EVERYONE),
            job: w.shared().job,
            members: None,
            size: w.size(),
            index: w.id(),
            state: None,
        }
    }

    /// Returns a team of the same job, in which this worker is `members[index]`.
    pub(super) fn subteam(
        &self,
        w: &Worker,
        id: TeamId,
        members: Arc<[usize]>,
        index: usize,
    ) -> Self {
        let state = Some(history(w).add_team(id.0));
        Self { id, job: self.job, size: members.len(), members: Some(members), index, state }
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This worker's position among the members.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The worker id of the member at `index`.
    ///
    /// # Panics
    /// If there is no such member.
    #[inline]
    #[track_caller]
    pub fn member(&self, index: usize) -> usize {
        assert!(index < self.size, "there is no member {index}: the collective has {}", self.size);
        self.members.as_ref().map_or(index, |members| members[index])
    }

    pub(super) fn id(&self) -> TeamId {
        self.id
    }

    /// `w` is the member, or its service thread.
    pub(super) fn state<'a>(&'a self, w: &'a Worker) -> &'a TeamState {
        self.state.as_deref().unwrap_or_else(|| &history(w).everyone)
    }

    /// The members' indices, grouped by the memory that they share.
    pub(super) fn hosts<'a>(&'a self, w: &'a Worker) -> &'a Hosts {
        self.state(w).hosts.get_or_init(|| {
            let host_of = |index| w.shared().local.hosts.of_rank(w.rank_of(self.member(index)));
            Hosts::new(&Vec::from_iter((0..self.size).map(host_of)))
        })
    }

    /// Counts a blocking collective of this team, and describes it for stall reports.
    pub(super) fn enter(
        &self,
        operation: Operation,
        site: &'static Location<'static>,
    ) -> CollectiveInfo {
        self.state.iter().for_each(|state| _ = state.entered.fetch_add(1, Relaxed));
        let site = (!matches!(operation, Operation::EndOfBody | Operation::Finish)).then_some(site);
        CollectiveInfo {
            name: operation.name(),
            team: self.id.0,
            members: self.members.clone(),
            site,
        }
    }

    /// Checks that `w` can enter a collective of this team now.
    // Left to the compiler, this is a call that adds measurably to a barrier within a host.
    #[inline(always)]
    pub(super) fn check_entry(&self, w: &Worker) -> Result<()> {
        w.check_may_wait()?;
        self.check_member(w)
    }

    /// Checks that this is `w`'s own team, and that collectives have not failed.
    #[inline(always)]
    pub(super) fn check_member(&self, w: &Worker) -> Result<()> {
        if self.job != w.shared().job
            || self.index >= self.size
            || self.member(self.index) != w.id()
        {
            return Err(self.wrong_owner(w));
        }
        w.check_mailbox()
    }

    /// Returns the error for a team that belongs to another worker or job.
    #[cold]
    fn wrong_owner(&self, w: &Worker) -> Error {
        let which = if w.id() >= w.size() {
            "collectives, which are for workers".to_owned()
        } else if self.job == w.shared().job {
            format!("the Team that worker {} got from split", self.member(self.index))
        } else {
            "this Team: it is of another job. Split again".to_owned()
        };
        Error::new(ErrorKind::Usage, format!("{} cannot use {which}", w.name()))
    }
}
