//! The bootstrap of simulated ranks, which are threads of one process.

use std::any::Any;
use std::sync::{Arc, Mutex};

use super::shared_memory;
use crate::error::Result;
use crate::platform::bootstrap::{Abort, Bootstrap};
use crate::platform::parking::Condvar;
use crate::platform::simulation;
use crate::sys::mapping::Mapping;
use crate::sys::sync::lock;

/// One rank's part in a collective.
type Part = Box<dyn Any + Send + Sync>;

/// Where the ranks of a simulation meet for each collective.
pub(crate) struct Meeting {
    /// The host of each rank.
    hosts: Vec<usize>,
    round: Mutex<Round>,
    completed: Condvar,
}

/// The collective that ranks are entering.
#[derive(Default)]
struct Round {
    number: u64,
    /// The parts so far, each with its rank.
    parts: Vec<(usize, Part)>,
    /// The parts of the collective before, by rank. They stay until all ranks have entered this one.
    last: Arc<[Part]>,
}

impl Meeting {
    pub fn new(hosts: Vec<usize>) -> Arc<Self> {
        Arc::new(Self { hosts, round: Mutex::default(), completed: Condvar::default() })
    }
}

pub(crate) struct SimulatedBootstrap {
    pub meeting: Arc<Meeting>,
    pub rank: usize,
}

impl SimulatedBootstrap {
    /// Waits for all ranks, and returns what `read` makes of the part of each, by rank.
    fn exchange<T: Any + Send + Sync, R>(&self, mine: T, read: impl FnMut(&T) -> R) -> Vec<R> {
        let Meeting { round, completed, .. } = &*self.meeting;
        let number = {
            let round = &mut *lock(round);
            round.parts.push((self.rank, Box::new(mine)));
            let number = round.number;
            if round.parts.len() == self.ranks() {
                round.parts.sort_by_key(|(rank, _)| *rank);
                round.last = round.parts.drain(..).map(|(_, part)| part).collect();
                round.number += 1;
                completed.notify_all();
            }
            number
        };
        let parts = completed.wait_for(round, |it| (it.number > number).then(|| it.last.clone()));
        let typed =
            parts.iter().map(|part| part.downcast_ref().expect("all are in one collective"));
        typed.map(read).collect()
    }
}

impl Bootstrap for SimulatedBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.meeting.hosts.len()
    }

    fn first_on_host(&self) -> usize {
        let hosts = &self.meeting.hosts;
        hosts.iter().position(|&host| host == hosts[self.rank]).expect("a rank is on its own host")
    }

    fn all_gather_bytes(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        self.exchange(mine.to_vec(), Vec::clone)
    }

    fn all_to_all_bytes(&self, to_each: &[Vec<u8>]) -> Vec<Vec<u8>> {
        self.exchange(to_each.to_vec(), |parts| parts[self.rank].clone())
    }

    fn sum_into(&self, mine: &[u64], sums: &mut [u64]) {
        sums.fill(0);
        self.exchange(mine.to_vec(), |values| {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        });
    }

    fn stream_to_first(
        &self,
        parts: &mut dyn Iterator<Item = Vec<u8>>,
        take: &mut dyn FnMut(&[u8]),
    ) {
        self.exchange(Vec::from_iter(parts), |parts| {
            parts.iter().filter(|_| self.rank == 0).for_each(|part| take(part));
        });
    }

    /// The neighbours get the very same mappings, so a futex has one address for all of them.
    fn map_shared(&self, neighbours: &[usize], sizes: [usize; 2]) -> Result<[Arc<Mapping>; 2]> {
        let mine = (self.rank == neighbours[0]).then(|| shared_memory::map(None, sizes));
        let mut all = self.exchange(<dyn Bootstrap>::agree(self, mine.transpose())?, Option::clone);
        Ok(all.swap_remove(neighbours[0]).expect("the first neighbour made them"))
    }

    fn aborter(&self) -> Option<Abort> {
        Some(Box::new(|error| drop(simulation::current().inspect(|me| me.fail(error.clone())))))
    }

    fn close(self: Box<Self>) {}
}
