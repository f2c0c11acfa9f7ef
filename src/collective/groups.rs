//! Making a multicast group.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytemuck::Pod;

use super::channel::Channel;
use super::guard::check_deferred;
use super::history::history;
use super::operation::Operation;
use super::rounds::Rounds;
use super::team::Team;
use crate::error::Result;
use crate::multicast::{Group, GroupConfig};
use crate::worker::Worker;

impl Worker {
    /// Collective. Makes a multicast [`Group`] of some ranks. All workers pass the same
    /// configuration, those of other ranks too. Groups may overlap, and run at once.
    #[track_caller]
    pub fn group<T: Pod>(&self, config: GroupConfig) -> Result<Group<T>> {
        let everyone = Team::everyone(self);
        let channel = Channel::new(self, &everyone, Operation::NewGroup);
        let mut hasher = DefaultHasher::new();
        config.hash(&mut hasher);
        let detail = hasher.finish();
        Rounds::new(channel, detail).with_type::<T>().block_on(&mut ())?;

        let id = history(self).groups.get();
        let group = Group::new(self, config.validate(id, self.ranks())?);
        history(self).groups.set(id + 1);
        if self.index() == 0 && group.members().contains(&self.rank()) {
            group.join(self)?;
        }
        Rounds::new(channel, detail).with_type::<T>().block_on(&mut ())?;
        check_deferred(self, group)
    }
}
