//! Random calls among all workers: how fast they are, and how full they keep the network's messages.

use std::time::Instant;

use rankwire::{State, Worker};

use super::{Bench, Measurement, Outcome, check};

/// The calls of each worker in a step, which ends with a barrier.
const CALLS_PER_STEP: usize = 2000;
const STEPS_PER_ROUND: usize = 10;
/// The calls of all workers together in a round of the stream, which has one barrier.
const STREAM_CALLS: usize = 1 << 22;
/// Each worker draws so many targets beforehand, and goes through them again and again.
const TARGETS: usize = CALLS_PER_STEP * STEPS_PER_ROUND;

pub fn wide(bench: &Bench<'_>) -> Outcome {
    let (w, mut random) = (bench.w, fastrand::Rng::with_seed(bench.w.id() as u64));
    let targets = Vec::from_iter((0..TARGETS).map(|_| random.u32(..w.size() as u32)));
    let (count, rounds) = (w.state(0)?, bench.rounds as usize);
    let steps = || -> Outcome<f64> {
        let start = Instant::now();
        for step in targets.chunks(CALLS_PER_STEP) {
            call(w, count, step);
            w.barrier()?;
        }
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
