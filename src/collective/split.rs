//! Splitting a team into smaller ones.

use std::sync::Arc;

use super::channel::Channel;
use super::guard::check_deferred;
use super::history::history;
use super::movement::all_gather;
use super::operation::Operation;
use super::team::{Team, TeamId};
use crate::error::Result;
use crate::worker::Worker;

impl Team {
    /// As [`Worker::split`], among this team's members.
    #[track_caller]
    pub fn split(&self, w: &Worker, color: usize, key: usize) -> Result<Team> {
        let splits = history(w).splits.get();
        let channel = Channel::new(w, self, Operation::Split);
        let entries = channel.block_on(|channel| all_gather(channel, (color, key, splits)))?;
        history(w).splits.set(splits.wrapping_add(1));
        let mut chosen: Vec<_> =
            (0..self.size()).filter(|&index| entries[index].0 == color).collect();
        chosen.sort_by_key(|&index| entries[index].1);
        let index = chosen.iter().position(|&index| index == self.index()).expect("its own color");
        let members: Arc<[_]> = chosen.iter().map(|&index| self.member(index)).collect();
        // No worker takes part in two splits with the same count, so the id is unique.
        let lowest = chosen.iter().min_by_key(|&&index| self.member(index)).expect("it has one");
        let id = TeamId::new(&members, w.size(), entries[*lowest].2);
        check_deferred(w, self.subteam(w, id, members, index))
    }
}
