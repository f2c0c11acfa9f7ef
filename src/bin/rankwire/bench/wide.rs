//! Random calls among all workers: how fast they are, and how full they keep the network's messages.

use std::cell::Cell;
use std::time::Instant;

use rankwire::mpi::collective::SystemOperation;
use rankwire::mpi::datatype::{Partition, PartitionMut};
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives};
use rankwire::{State, Worker};

use super::harness::Side;
use super::mpi_side::{Body, MpiSide};
use super::{Bench, Figure, Measurement, Outcome, check};

/// The calls of each worker in a step, which ends with a barrier.
const CALLS_PER_STEP: usize = 2000;
const STEPS_PER_ROUND: usize = 10;
/// The calls of all workers together in a round of the stream, which has one barrier.
const STREAM_CALLS: usize = 1 << 22;
/// Each worker draws so many targets beforehand, and goes through them again and again.
const TARGETS: usize = CALLS_PER_STEP * STEPS_PER_ROUND;

fn draw_targets(id: usize, size: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(id as u64);
    (0..TARGETS).map(|_| random.u32(..size as u32)).collect()
}

pub fn wide(bench: &Bench<'_>) -> Outcome {
    let (w, targets) = (bench.w, draw_targets(bench.w.id(), bench.w.size()));
    let (count, rounds) = (w.state(0)?, bench.rounds as usize);
    let steps = || -> Outcome<f64> {
        let start = Instant::now();
        round_of_steps(w, count, &targets)?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / STEPS_PER_ROUND as f64)
    };
    steps()?;
    let before = traffic(w)?;
    let times = (0..rounds).map(|_| steps()).collect::<Outcome<_>>()?;
    let after = traffic(w)?;
    let [messages, requests] = [0, 1].map(|nth| (after[nth] - before[nth]) as f64);

    let passes = STREAM_CALLS.div_ceil(TARGETS * w.size());
    let stream = |_| -> Outcome<f64> {
        let start = Instant::now();
        (0..passes).for_each(|_| call(w, count, &targets));
        w.barrier()?;
        Ok((passes * TARGETS) as f64 / start.elapsed().as_secs_f64() / 1e6)
    };
    w.barrier()?;
    let rates = (0..rounds).map(stream).collect::<Outcome<_>>()?;

    let is_remote = |&&to: &&u32| w.host_of(to as usize) != w.host_of(w.id());
    let mine = (count.into_inner(w)?, targets.iter().filter(is_remote).count() * rounds);
    let (run, remote_calls) = w.all_reduce(mine, |a, b| (a.0 + b.0, a.1 + b.1))?;
    check("wide", run, (w.size() * TARGETS * (1 + rounds + rounds * passes)) as u64)?;

    let worker_steps = (w.size() * rounds * STEPS_PER_ROUND) as f64;
    let record = |name, unit, value| bench.record(Measurement::alone(name, unit, vec![value]));
    bench.record(Measurement::alone("wide step", "us", times));
    bench.record(Measurement::alone("random calls of one worker", "M/s", rates));
    if w.hosts() > 1 {
        record("messages for each worker and step", "messages", messages / worker_steps);
        record("calls for each message", "calls", remote_calls as f64 / messages);
    }
    if requests > 0.0 {
        record("work requests for each worker and step", "requests", requests / worker_steps);
    }
    // MPI's side has a rank for each worker.
    if w.workers() == 1 { compare_steps(bench, &targets) } else { Ok(()) }
}

/// Both sides check their counts after the last round, since in a wide job an all-reduce would be a
/// large part of a round's time.
fn compare_steps(bench: &Bench<'_>, targets: &[u32]) -> Outcome {
    let (w, count, all_rounds) = (bench.w, bench.w.state(0)?, Cell::new(0));
    let run = &|rounds| {
        all_rounds.update(|all| all + rounds);
        (0..rounds).try_for_each(|_| round_of_steps(w, count, targets))
    };
    let ours = Side { run, operations: STEPS_PER_ROUND };
    let (name, theirs) = ("wide step beside Alltoallv", (MpiSide::Wide, STEPS_PER_ROUND));
    let measurement = bench.measure_with_mpi(name, Figure::Nanoseconds, ours, theirs)?;
    let run = w.all_reduce(count.into_inner(w)?, |a, b| a + b)?;
    check("wide", run, all_rounds.get() * (w.size() * TARGETS) as u64)?;
    bench.record(measurement);
    Ok(())
}

/// The steps as an MPI program does them: it sorts its values by target, and exchanges first their
/// counts and then the values.
pub fn mpi_steps(world: &SimpleCommunicator, body: Body<'_>) -> Outcome {
    let size = world.size() as usize;
    let targets = draw_targets(world.rank() as usize, size);
    let starts_of = |counts: &[i32]| {
        Vec::from_iter(
            counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))),
        )
    };
    let (mut sorted, mut received) = (vec![0u64; CALLS_PER_STEP], Vec::new());
    let (mut all_rounds, mut sum, mut total) = (0, 0u64, 0u64);
    body(&mut |rounds| {
        all_rounds += rounds;
        for step in (0..rounds).flat_map(|_| targets.chunks(CALLS_PER_STEP)) {
            let (mut sent, mut coming) = (vec![0; size], vec![0; size]);
            step.iter().for_each(|&to| sent[to as usize] += 1);
            let starts = starts_of(&sent);
            let mut next = starts.clone();
            for &to in step {
                sorted[next[to as usize] as usize] = 1;
                next[to as usize] += 1;
            }
            world.all_to_all_into(&sent[..], &mut coming[..]);
            received.resize(coming.iter().sum::<i32>() as usize, 0u64);
            world.all_to_all_varcount_into(
                &Partition::new(&sorted[..], &sent[..], starts),
                &mut PartitionMut::new(&mut received[..], &coming[..], starts_of(&coming)),
            );
            sum += received.iter().sum::<u64>();
        }
        Ok(())
    })?;
    world.all_reduce_into(&sum, &mut total, SystemOperation::sum());
    check("MPI's steps", total, all_rounds * (size * TARGETS) as u64)
}

fn round_of_steps(w: &Worker, count: State<u64>, targets: &[u32]) -> Outcome {
    for step in targets.chunks(CALLS_PER_STEP) {
        call(w, count, step);
        w.barrier()?;
    }
    Ok(())
}

#[inline(never)]
fn call(w: &Worker, count: State<u64>, targets: &[u32]) {
    for &to in targets {
        count.send(w, to as usize, |_, count, one: u64| *count += one, 1);
    }
}

/// The network messages and the work requests of the whole job so far.
fn traffic(w: &Worker) -> Outcome<[u64; 2]> {
    let mut mine = [w.stats().messages_sent, 0];
    if w.index() == 0 {
        let of_service = |w: &Worker, ()| w.stats().messages_sent;
        mine[0] += w.call(w.service_of(w.rank()), of_service, ()).wait()?;
        mine[1] = w.stats().work_requests;
    }
    Ok(w.all_reduce(mine, |a, b| [a[0] + b[0], a[1] + b[1]])?)
}
