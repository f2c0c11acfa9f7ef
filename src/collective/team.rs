//! Subsets of the workers.

use std::sync::Arc;

use super::exchange::{Exchange, Operation, conclude};
use crate::error::{Error, ErrorKind, Result};
use crate::worker::{Meeting, Worker};

/// One worker's membership of an ordered group of workers, made by [`Worker::split`].
///
/// It has the collectives of [`Worker`], among its members only. A root is an index in the team.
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
    id: u64,
    /// `None` for all workers in order.
    members: Option<Arc<[usize]>>,
    size: usize,
    index: usize,
}

impl Team {
    pub(super) fn everyone(w: &Worker) -> Self {
        Self { id: u64::MAX, members: None, size: w.size(), index: w.id() }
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
    pub fn sync(&self, w: &Worker) -> Result<()> {
        Exchange::new(w, self, Operation::Sync, 0).run(&mut ())?;
        conclude(w, ())
    }

    /// As [`Worker::split`], among this team's members.
    pub fn split(&self, w: &Worker, color: usize, key: usize) -> Result<Team> {
        let splits = w.seat().splits.get();
        let entries = self.collect(w, Operation::Split, None, &(color, key, splits))?;
        let entries = entries.expect("without a root, every member gets the values");
        w.seat().splits.set(splits.wrapping_add(1));
        let mut chosen: Vec<_> =
            (0..self.size).filter(|&index| entries[index].0 == color).collect();
        chosen.sort_by_key(|&index| entries[index].1);
        // No worker leads two teams with the same count of splits, so the id is unique.
        let id = (self.member(chosen[0]) as u64) << 32 | u64::from(entries[chosen[0]].2);
        let index = chosen.iter().position(|&index| index == self.index).expect("its own color");
        let members = Some(chosen.iter().map(|&index| self.member(index)).collect());
        conclude(w, Team { id, members, size: chosen.len(), index })
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn meeting(&self, operation: Operation) -> Meeting {
        Meeting { name: operation.name(), team: self.id, members: self.members.clone() }
    }

    pub(super) fn check_member(&self, w: &Worker) -> Result<()> {
        let owner = self.member(self.index);
        if owner == w.id() {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Usage,
            format!("{} cannot use the Team that worker {owner} got from split", w.name()),
        ))
    }
}
