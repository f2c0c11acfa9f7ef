//! What many workers on one host cost, measured in jobs of their own inside the first rank.

use std::time::Instant;

use rankwire::{Config, Runtime};

use super::{Bench, Measurement, Outcome, check, own_mebibytes};

const MANY: usize = 64;
/// Enough for every lane's ring to go round twice.
const CALLS_PER_LANE: u64 = 1 << 14;
const POLLS: u32 = 100_000;

pub fn scale(bench: &Bench<'_>) -> Outcome {
    if bench.is_first() {
        let rounds = bench.rounds;
        let measured = std::thread::spawn(move || measure(rounds)).join();
        measured
            .map_err(|_| "the scale benchmark panicked")??
            .into_iter()
            .for_each(|one| bench.record(one));
    }
    Ok(bench.w.barrier()?)
}

fn measure(rounds: u32) -> Outcome<[Measurement; 2]> {
    let start = |workers| Runtime::init(Config::new().standalone().workers(workers));
    let before = own_mebibytes("VmRSS")?;
    let mut many = start(MANY)?;
    all_call_all(&mut many, CALLS_PER_LANE)?;
    let memory = (own_mebibytes("VmRSS")? - before) / MANY as f64;

    let mut two = start(2)?;
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        for (runtime, samples) in [&mut many, &mut two].into_iter().zip(&mut samples) {
            all_call_all(runtime, 1)?;
            samples.push(idle_poll(runtime)?);
        }
    }
    Ok([
        Measurement::alone("memory of one of 64 workers", "MiB", vec![memory]),
        Measurement::paired("idle poll with 64 workers", "ns", "2 workers", samples),
    ])
}

fn all_call_all(runtime: &mut Runtime, calls: u64) -> Outcome {
    runtime.run(|w| {
        let count = w.state(0)?;
        for _ in 0..calls {
            (0..w.size()).for_each(|to| count.send(w, to, |_, count, one: u64| *count += one, 1));
        }
        check("scale", count.into_inner(w)?, calls * w.size() as u64)
    })?;
    Ok(())
}

/// Nanoseconds, on worker 0, once the others have fallen asleep in the closing barrier.
fn idle_poll(runtime: &mut Runtime) -> Outcome<f64> {
    let times = runtime.run(|w| {
        if w.id() != 0 {
            return Ok(0.0);
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
        let start = Instant::now();
        (0..POLLS).for_each(|_| w.poll());
        Ok(start.elapsed().as_nanos() as f64 / f64::from(POLLS))
    })?;
    Ok(times[0])
}
