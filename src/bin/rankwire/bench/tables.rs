//! Random access to a cyclic table through an `Array`, beside the same work written by hand on a
//! `State`, and beside MPI's message rate.

use rankwire::containers::{Array, Layout};
use rankwire::{State, View, Worker};

use super::mpi_side::MpiSide;
use super::{Bench, Figure, Outcome, check};

const CELLS: usize = 200_000;
/// Each worker draws so many indices beforehand, and goes through them again and again.
const INDICES: usize = 1 << 20;
/// The indices of one stretch, and so the length of the local array that `gather` fills.
const STRETCH: usize = 1 << 16;
/// The indices that the hand-written `gather` asks for at once.
const BATCH: usize = 4096;

pub fn histogram(bench: &Bench<'_>) -> Outcome {
    let (w, indices) = (bench.w, Indices::draw(bench.w));
    let array = Array::new(w, CELLS, Layout::Cyclic, |_| 0)?;
    let state = w.state(vec![0; array.local_indices(w).len()])?;
    // Each increment adds its cell's index to this sum.
    let empty = |cells: &mut [u64]| {
        let counts = cells.iter_mut().map(std::mem::take);
        counts.zip(array.local_indices(w)).map(|(count, index)| count * index as u64).sum()
    };
    let verify = |got: u64, expected: u64| {
        let (got, expected) = w.all_reduce((got, expected), |a, b| (a.0 + b.0, a.1 + b.1))?;
        check("histogram", got, expected)
    };
    let ours = |count| {
        indices.stretches(w, count).for_each(|stretch| increment(w, array, stretch));
        w.barrier()?;
        verify(array.with_local(w, empty), indices.sum(w, count))
    };
    let by_hand = |count| {
        indices.stretches(w, count).for_each(|stretch| increment_by_hand(w, state, stretch));
        w.barrier()?;
        verify(state.with(w, |cells| empty(cells)), indices.sum(w, count))
    };
    compare_with_both(bench, "histogram", ours, by_hand)?;
    array.into_local(w)?;
    Ok(state.into_inner(w).map(drop)?)
}

#[inline(never)]
fn increment(w: &Worker, array: Array<u64>, indices: &[usize]) {
    for &index in indices {
        array.update(w, index, |_, _, cell, ()| *cell += 1, ());
    }
}

#[inline(never)]
fn increment_by_hand(w: &Worker, state: State<Vec<u64>>, indices: &[usize]) {
    let size = w.size();
    for &index in indices {
        state.send(w, index % size, |_, cells, offset: usize| cells[offset] += 1, index / size);
    }
}

pub fn gather(bench: &Bench<'_>) -> Outcome {
    let (w, indices) = (bench.w, Indices::draw(bench.w));
    let array = Array::new(w, CELLS, Layout::Cyclic, |index| index as u64)?;
    let state = w.state(array.with_local(w, |cells| cells.to_vec()))?;
    let run = |count, fetch: &dyn Fn(&[usize]) -> rankwire::Result<Vec<u64>>| {
        for stretch in indices.stretches(w, count) {
            // Each cell holds its own index.
            let values = fetch(stretch)?;
            let wrong_bits = (values.iter().zip(stretch))
                .fold(0, |bits, (&value, &index)| bits | (value ^ index as u64));
            check("the length of a gather", values.len() as u64, stretch.len() as u64)?;
            check("the wrong bits of a gather", wrong_bits, 0)?;
        }
        Ok(w.barrier()?)
    };
    let ours = |count| run(count, &|stretch| array.get_many(w, stretch.iter().copied()));
    let by_hand = |count| run(count, &|stretch| gather_by_hand(w, state, stretch));
    compare_with_both(bench, "gather", ours, by_hand)?;
    array.into_local(w)?;
    Ok(state.into_inner(w).map(drop)?)
}

/// Asks for each batch before it waits for the one before.
fn gather_by_hand(
    w: &Worker,
    state: State<Vec<u64>>,
    indices: &[usize],
) -> rankwire::Result<Vec<u64>> {
    let size = w.size();
    let read = |_: &Worker, cells: &mut Vec<u64>, ((), offsets): ((), &[usize])| {
        offsets.iter().map(|&offset| cells[offset]).collect::<Vec<u64>>()
    };
    let mut offsets = vec![Vec::new(); size];
    let mut ask = |batch: &[usize]| {
        let place = |&index: &usize| {
            offsets[index % size].push(index / size);
            (index % size) as u32
        };
        let owners: Vec<u32> = batch.iter().map(place).collect();
        let call = |owner: usize| state.call(w, owner, read, View((), &offsets[owner][..]));
        let replies: Vec<_> = (0..size).map(call).collect();
        offsets.iter_mut().for_each(Vec::clear);
        (owners, replies)
    };
    let mut values = Vec::with_capacity(indices.len());
    let mut batches = indices.chunks(BATCH);
    let mut next = batches.next().map(&mut ask);
    while let Some((owners, replies)) = std::mem::replace(&mut next, batches.next().map(&mut ask)) {
        let shares = replies.into_iter().map(|reply| Ok(reply.wait()?.into_iter()));
        let mut shares = shares.collect::<rankwire::Result<Vec<_>>>()?;
        values.extend(owners.iter().map(|&owner| shares[owner as usize].next().unwrap_or(0)));
    }
    Ok(values)
}

fn compare_with_both(
    bench: &Bench<'_>,
    name: &str,
    ours: impl Fn(u64) -> Outcome,
    by_hand: impl Fn(u64) -> Outcome,
) -> Outcome {
    bench.compare(&format!("{name} time"), Figure::Nanoseconds, &ours, ("State", by_hand))?;
    bench.compare_with_mpi(name, Figure::MillionsPerSecond, &ours, MpiSide::Rate)
}

/// This worker's random indices.
struct Indices {
    all: Vec<usize>,
    /// Of each stretch, so that checking costs a timed round next to nothing.
    sums: Vec<u64>,
}

impl Indices {
    fn draw(w: &Worker) -> Self {
        let mut random = fastrand::Rng::with_seed(w.id() as u64);
        let all: Vec<_> = (0..INDICES).map(|_| random.usize(..CELLS)).collect();
        Self { sums: all.chunks(STRETCH).map(sum_of).collect(), all }
    }

    /// This worker's share of `count` operations.
    fn stretches(&self, w: &Worker, count: u64) -> impl Iterator<Item = &[usize]> {
        let share = (count as usize + w.id()) / w.size();
        let stretches = self.all.chunks(STRETCH).cycle().zip((0..share).step_by(STRETCH));
        stretches.map(move |(stretch, done)| &stretch[..STRETCH.min(share - done)])
    }

    fn sum(&self, w: &Worker, count: u64) -> u64 {
        let stretches = self.stretches(w, count).zip(self.sums.iter().cycle());
        stretches
            .map(|(part, &whole)| if part.len() == STRETCH { whole } else { sum_of(part) })
            .sum()
    }
}

fn sum_of(indices: &[usize]) -> u64 {
    indices.iter().sum::<usize>() as u64
}
