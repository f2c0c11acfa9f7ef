//! MPI's side of each comparison. It needs no runtime, so that other processes can run it too.

use std::time::Instant;

use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives};
use serde::{Deserialize, Serialize};

use super::collectives::{Case, mpi_collective};
use super::patterns::Pattern;
use super::{Outcome, bulk, calls, echo, multicast, one_sided, patterns, sweep, wide};

/// Does as many steps as it is told, on all ranks together.
pub type Steps<'a> = &'a mut dyn FnMut(u64) -> Outcome;

/// What to do with a side's steps. The side calls it between its set-up and its clean-up.
pub type Body<'a> = Box<dyn FnOnce(Steps<'_>) -> Outcome + 'a>;

/// As [`Steps`]. If they time themselves, they return their seconds.
pub type SelfTimedSteps<'a> = &'a mut dyn FnMut(u64) -> Outcome<Option<f64>>;

pub type SelfTimedBody<'a> = Box<dyn FnOnce(SelfTimedSteps<'_>) -> Outcome + 'a>;

/// A side, by name. A number is the payload's length in words.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum MpiSide {
    Roundtrip,
    Rate,
    Barrier,
    Exchange(Pattern),
    Wide,
    RoundTripsOf(usize),
    StreamOf(usize),
    Bandwidth,
    Echo,
    Put(usize),
    Get(usize),
    Atomic,
    Broadcast,
    Collective(Case),
}

impl MpiSide {
    /// Sets the side up, and gives its steps to `body`. Collective.
    pub fn run(self, world: &SimpleCommunicator, body: SelfTimedBody<'_>) -> Outcome {
        if let Self::Collective(case) = self {
            return mpi_collective(world, case, body);
        }
        let body: Body<'_> = Box::new(|run| body(&mut |steps| run(steps).map(|()| None)));
        match self {
            Self::Roundtrip => calls::mpi_roundtrip(world, body),
            Self::Rate => calls::mpi_rate(world, body),
            Self::Barrier => patterns::mpi_barrier(world, body),
            Self::Exchange(pattern) => patterns::mpi_exchange(world, pattern, body),
            Self::Wide => wide::mpi_steps(world, body),
            Self::RoundTripsOf(words) => sweep::mpi_round_trips(world, words, body),
            Self::StreamOf(words) => sweep::mpi_stream(world, words, body),
            Self::Bandwidth => bulk::mpi_bandwidth(world, body),
            Self::Echo => echo::mpi_echo(world, body),
            Self::Put(words) => one_sided::mpi_put(world, words, body),
            Self::Get(words) => one_sided::mpi_get(world, words, body),
            Self::Atomic => one_sided::mpi_atomic(world, body),
            Self::Broadcast => multicast::mpi_broadcast(world, body),
            Self::Collective(_) => unreachable!("it times itself"),
        }
    }
}

/// One turn of a side: so many samples in a row, each of so many steps.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Round {
    pub samples: usize,
    pub steps: u64,
}

impl Round {
    /// Returns the seconds that each sample took on this rank. Collective.
    pub fn time(self, world: &SimpleCommunicator, run: SelfTimedSteps<'_>) -> Outcome<Vec<f64>> {
        let mut seconds = Vec::with_capacity(self.samples);
        world.barrier();
        let mut start = Instant::now();
        for _ in 0..self.samples {
            let own = run(self.steps)?;
            let before = std::mem::replace(&mut start, Instant::now());
            seconds.push(own.unwrap_or((start - before).as_secs_f64()));
        }
        // A rank that has received everything may still owe an acknowledgement, which MPI sends
        // only from inside one of its calls.
        world.barrier();
        Ok(seconds)
    }
}

/// This rank's part in a workload between two ranks.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    First,
    Last,
    Neither,
}

/// Returns this rank's role, and the rank at the other end.
pub fn ends(world: &SimpleCommunicator) -> (Role, i32) {
    let last = world.size() - 1;
    match world.rank() {
        0 => (Role::First, last),
        rank if rank == last => (Role::Last, 0),
        _ => (Role::Neither, 0),
    }
}
