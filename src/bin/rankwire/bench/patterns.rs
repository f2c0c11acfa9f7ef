//! Small calls and barriers among all workers, beside MPI among all ranks.

use rankwire::mpi::traits::CommunicatorCollectives;
use rankwire::{State, Worker};

use super::calls::{mpi_rate, sum_below};
use super::harness::Side;
use super::{Bench, Figure, Outcome, check, messages};

/// Whether the first of two workers, or of two ranks, sends to the second.
type Pattern = fn(usize, usize) -> bool;

pub fn barrier(bench: &Bench<'_>) -> Outcome {
    let ours = |count| Ok((0..count).try_for_each(|_| bench.w.barrier())?);
    let theirs = |count| {
        (0..count).filter(|_| bench.speaks_mpi()).for_each(|_| bench.world.barrier());
        Ok(())
    };
    bench.compare("barrier", Figure::Nanoseconds, ours, ("MPI", theirs))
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
    let theirs = |count| mpi_rate(bench, count);
    let sides = [Side { run: &ours, operations: 2 }, Side { run: &theirs, operations: 1 }];
    bench.record(bench.measure("alternation", "MPI", Figure::MillionsPerSecond, sides)?);
    Ok(())
}

pub fn many_to_one(bench: &Bench<'_>) -> Outcome {
    compare(bench, "many-to-one", |from, to| from != 0 && to == 0)
}

pub fn all_to_all(bench: &Bench<'_>) -> Outcome {
    compare(bench, "all-to-all", |from, to| from != to)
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
    let theirs = |steps| if bench.speaks_mpi() { ranks.exchange(bench, steps) } else { Ok(()) };
    let sides = [
        Side { run: &ours, operations: workers.lanes },
        Side { run: &theirs, operations: ranks.lanes },
    ];
    bench.record(bench.measure(name, "MPI", Figure::MillionsPerSecond, sides)?);
    Ok(())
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
            sources: others(me).filter(|&from| pattern(from, me)).collect(),
            targets: others(me).filter(|&to| pattern(me, to)).collect(),
            lanes: (0..all).map(|from| others(from).filter(|&to| pattern(from, to)).count()).sum(),
        }
    }

    /// MPI's side: a window of messages to and from each peer at a time.
    fn exchange(&self, bench: &Bench<'_>, steps: u64) -> Outcome {
        let sum = messages::stream(&bench.world, &self.sources, &self.targets, steps);
        bench.world.barrier();
        check("MPI's messages", sum, self.sources.len() as u64 * sum_below(steps))
    }
}
