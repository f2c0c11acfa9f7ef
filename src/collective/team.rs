//! Subsets of the workers.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::exchange::{Exchange, Operation, conclude};
use super::guard::history;
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::CollectiveInfo;
use crate::worker::Worker;

/// One worker's membership of an ordered group of workers, made by [`Worker::split`].
///
/// It has the collectives of [`Worker`], among its members only. A root is an index in the team.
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
    /// `None` for all workers in order.
    members: Option<Arc<[usize]>>,
    size: usize,
    index: usize,
}

/// Names a team in the messages of its collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct TeamId(u64);

impl TeamId {
    const EVERYONE: Self = Self(u64::MAX);

    /// The high half stands for the list of members. The low half is the lowest member's count of
    /// splits, which tells teams with equal lists apart.
    fn new(members: &[usize], workers: usize, splits: u32) -> Self {
        // Two members exchange the same messages in either order.
        let members = if let &[a, b] = members { &[a.min(b), a.max(b)] } else { members };
        let mut hasher = DefaultHasher::new();
        members.hash(&mut hasher);
        let is_everyone = members.iter().copied().eq(0..workers);
        let list = if is_everyone { u32::MAX } else { hasher.finish() as u32 };
        Self(u64::from(list) << 32 | u64::from(splits))
    }

    /// Whether the collectives of the two teams pair the same workers in the same rounds.
    pub fn has_rounds_of(self, other: Self) -> bool {
        self.0 >> 32 == other.0 >> 32
    }
}

impl Team {
    pub(super) fn everyone(w: &Worker) -> Self {
        Self {
            id: TeamId::EVERYONE,
            job: w.shared().job,
            members: None,
            size: w.size(),
            index: w.id(),
        }
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This worker's position among them.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The worker id of the member at `index`.
    ///
    /// # Panics
    /// If there is no such member.
    #[track_caller]
    pub fn member(&self, index: usize) -> usize {
        assert!(index < self.size, "there is no member {index}: the collective has {}", self.size);
        self.members.as_ref().map_or(index, |members| members[index])
    }

    /// Waits until every member has entered. Unlike [`Worker::barrier`], it waits for no calls.
    #[track_caller]
    pub fn sync(&self, w: &Worker) -> Result<()> {
        Exchange::new(w, self, Operation::Sync, 0).run(&mut ())?;
        conclude(w, ())
    }

    /// As [`Worker::split`], among this team's members.
    #[track_caller]
    pub fn split(&self, w: &Worker, color: usize, key: usize) -> Result<Team> {
        let splits = history(w).splits.get();
        let entries = self.collect(w, Operation::Split, None, (color, key, splits))?;
        let entries = entries.expect("without a root, every member gets the values");
        history(w).splits.set(splits.wrapping_add(1));
        let mut chosen: Vec<_> =
            (0..self.size).filter(|&index| entries[index].0 == color).collect();
        chosen.sort_by_key(|&index| entries[index].1);
        let index = chosen.iter().position(|&index| index == self.index).expect("its own color");
        let members: Arc<[_]> = chosen.iter().map(|&index| self.member(index)).collect();
        // No worker takes part in two splits with the same count, so the id is unique.
        let lowest = chosen.iter().min_by_key(|&&index| self.member(index)).expect("it has one");
        let id = TeamId::new(&members, w.size(), entries[*lowest].2);
        conclude(w, Team { id, job: self.job, members: Some(members), size: chosen.len(), index })
    }

    pub(super) fn id(&self) -> TeamId {
        self.id
    }

    pub(super) fn meeting(
        &self,
        operation: Operation,
        site: &'static Location<'static>,
    ) -> CollectiveInfo {
        let site = (!matches!(operation, Operation::EndOfBody | Operation::Finish)).then_some(site);
        CollectiveInfo {
            name: operation.name(),
            team: self.id.0,
            members: self.members.clone(),
            site,
        }
    }

    /// Whether `w` can enter a collective of this team now.
    #[inline]
    pub(super) fn check_entry(&self, w: &Worker) -> Result<()> {
        w.check_may_wait()?;
        if self.job != w.shared().job || self.member(self.index) != w.id() {
            return Err(self.refusal(w));
        }
        w.check_mailbox()
    }

    #[cold]
    fn refusal(&self, w: &Worker) -> Error {
        let which = if self.job == w.shared().job {
            format!("the Team that worker {} got from split", self.member(self.index))
        } else {
            "this Team: it is of another job. Split again".to_owned()
        };
        Error::new(ErrorKind::Usage, format!("{} cannot use {which}", w.name()))
    }
}
