//! Small calls and barriers among all workers, beside MPI among all ranks.

use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives};
use rankwire::{State, Worker};
use serde::{Deserialize, Serialize};

use super::calls::sum_below;
use super::harness::Side;
use super::mpi_side::{Body, MpiSide};
use super::{Bench, Figure, Outcome, check, messages};

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Pattern {
    ManyToOne,
    AllToAll,
}

impl Pattern {
    /// Whether the first of two workers, or of two ranks, sends to the second.
    fn sends(self, from: usize, to: usize) -> bool {
        match self {
            Self::ManyToOne => from != 0 && to == 0,
            Self::AllToAll => from != to,
        }
    }
}

pub fn barrier(bench: &Bench<'_>) -> Outcome {
    let ours = |count| Ok((0..count).try_for_each(|_| bench.w.barrier())?);
    bench.compare_with_mpi("barrier", Figure::Nanoseconds, ours, MpiSide::Barrier)
}

pub fn mpi_barrier(world: &SimpleCommunicator, body: Body<'_>) -> Outcome {
    body(&mut |count| {
        (0..count).for_each(|_| world.barrier());
        Ok(())
    })
}

pub fn alternation(bench: &Bench<'_>) -> Outcome {
    #[inline(never)]
    fn stream(w: &Worker, sums: State<[u64; 2]>, to: usize, pairs: u64) {
        for value in 0..pairs {
            sums.send(w, to, |_, sums, value: u64| sums[0] += value, value);
            sums.send(w, to, |_, sums, value: u64| sums[1] += 2 * value, value);
        }
    }
    let (w, sums) = (bench.w, bench.w.state([0; 2])?);
    let ours = |pairs| {
        if bench.is_first() {
            stream(w, sums, bench.last(), pairs);
        }
        w.barrier()?;
        let [once, twice] = sums.with(w, std::mem::take);
        let expected = if bench.is_last() { sum_below(pairs) } else { 0 };
        check("alternation", once, expected).and(check("alternation", twice, 2 * expected))
    };
    let (ours, theirs) = (Side { run: &ours, operations: 2 }, (MpiSide::Rate, 1));
    bench.record(bench.measure_with_mpi("alternation", Figure::MillionsPerSecond, ours, theirs)?);
    Ok(())
}

pub fn many_to_one(bench: &Bench<'_>) -> Outcome {
    compare(bench, "many-to-one", Pattern::ManyToOne)
}

pub fn all_to_all(bench: &Bench<'_>) -> Outcome {
    compare(bench, "all-to-all", Pattern::AllToAll)
}

/// A step is one message on every lane of the pattern, and the figure is the job's total.
fn compare(bench: &Bench<'_>, name: &str, pattern: Pattern) -> Outcome {
    #[inline(never)]
    fn stream(w: &Worker, sum: State<u64>, targets: &[usize], steps: u64) {
        for value in 0..steps {
            for &to in targets {
                sum.send(w, to, |_, sum, value: u64| *sum += value, value);
            }
        }
    }
    let (w, sum) = (bench.w, bench.w.state(0)?);
    let (workers, ranks) =
        (Peers::of(w.id(), w.size(), pattern), Peers::of(w.rank(), w.ranks(), pattern));
    let ours = |steps| {
        stream(w, sum, &workers.targets, steps);
        w.barrier()?;
        check(name, sum.with(w, std::mem::take), workers.sources.len() as u64 * sum_below(steps))
    };
    let ours = Side { run: &ours, operations: workers.lanes };
    let theirs = (MpiSide::Exchange(pattern), ranks.lanes);
    bench.record(bench.measure_with_mpi(name, Figure::MillionsPerSecond, ours, theirs)?);
    Ok(())
}

/// Sends and receives a window of messages for each peer at a time.
pub fn mpi_exchange(world: &SimpleCommunicator, pattern: Pattern, body: Body<'_>) -> Outcome {
    let Peers { sources, targets, .. } =
        Peers::of(world.rank() as usize, world.size() as usize, pattern);
    body(&mut |steps| {
        let sum = messages::stream(world, &sources, &targets, steps);
        world.barrier();
        check("MPI's messages", sum, sources.len() as u64 * sum_below(steps))
    })
}

struct Peers {
    sources: Vec<usize>,
    targets: Vec<usize>,
    /// In the whole job.
    lanes: usize,
}

impl Peers {
    fn of(me: usize, all: usize, pattern: Pattern) -> Self {
        let others = |from: usize| (from..from + all).map(move |other| other % all);
        Self {
            sources: others(me).filter(|&from| pattern.sends(from, me)).collect(),
            targets: others(me).filter(|&to| pattern.sends(me, to)).collect(),
            lanes: (0..all)
                .map(|from| others(from).filter(|&to| pattern.sends(from, to)).count())
                .sum(),
        }
    }
}
