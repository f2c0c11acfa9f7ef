//! Payloads of many sizes between the first and the last rank. The target sums every word.

use std::cell::RefCell;
use std::time::Instant;

use rankwire::View;
use rankwire::mpi::request::scope;
use rankwire::mpi::traits::{Communicator, Destination, Source};

use super::harness::Side;
use super::{Bench, Figure, Measurement, Outcome, check};

const SIZES: [usize; 7] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20];

#[inline(never)]
fn sum_of(words: &[u64]) -> u64 {
    words.iter().sum()
}

pub fn sweep(bench: &Bench<'_>) -> Outcome {
    for kind in [round_trips, stream] {
        for bytes in SIZES {
            bench.record(Measurement { bytes: Some(bytes), ..kind(bench, &vec![3; bytes / 8])? });
        }
    }
    Ok(())
}

fn round_trips(bench: &Bench<'_>, payload: &[u64]) -> Outcome<Measurement> {
    let (w, last, expected) = (bench.w, bench.last(), sum_of(payload));
    let ours = |count| {
        for _ in 0..if bench.is_first() { count } else { 0 } {
            let sum = w.call(last, |_, ((), words)| sum_of(words), View((), payload)).wait()?;
            check("sweep", sum, expected)?;
        }
        Ok(w.barrier()?)
    };
    let landing = RefCell::new(payload.to_vec());
    let theirs = |count| {
        let landing = &mut landing.borrow_mut()[..];
        if bench.is_first() {
            let peer = bench.world.process_at_rank(last as i32);
            for _ in 0..count {
                peer.send(payload);
                check("MPI's sweep", peer.receive().0, expected)?;
            }
        } else if bench.is_last() {
            let peer = bench.world.process_at_rank(0);
            for _ in 0..count {
                landing[0] = 0;
                peer.receive_into(landing);
                peer.send(&sum_of(landing));
            }
        }
        Ok(())
    };
    let sides = [Side { run: &ours, operations: 1 }, Side { run: &theirs, operations: 1 }];
    bench.measure("round trip of", "MPI", Figure::Nanoseconds, sides)
}

/// MPI sends windows of up to 64 messages, within 4 MiB.
fn stream(bench: &Bench<'_>, payload: &[u64]) -> Outcome<Measurement> {
    let (w, last, bytes) = (bench.w, bench.last(), size_of_val(payload));
    let window = ((4 << 20) / bytes).min(64);
    let expected =
        |steps| if bench.is_last() { steps * window as u64 * sum_of(payload) } else { 0 };
    let total = w.state(0)?;
    let ours = |steps| {
        for _ in 0..if bench.is_first() { steps * window as u64 } else { 0 } {
            total.send(w, last, |_, total, ((), words)| *total += sum_of(words), View((), payload));
        }
        w.barrier()?;
        check("stream", total.with(w, std::mem::take), expected(steps))
    };
    let landing = RefCell::new(vec![0; window * payload.len()]);
    let theirs = |steps| {
        let (landing, mut total) = (&mut landing.borrow_mut()[..], 0);
        if bench.is_first() {
            let peer = bench.world.process_at_rank(last as i32);
            for _ in 0..steps {
                scope(|scope| {
                    let sends: Vec<_> =
                        (0..window).map(|_| peer.immediate_send(scope, payload)).collect();
                    sends.into_iter().for_each(|send| send.wait_without_status());
                });
            }
            peer.receive::<u8>();
        } else if bench.is_last() {
            let peer = bench.world.process_at_rank(0);
            for _ in 0..steps {
                scope(|scope| {
                    let places = landing.chunks_mut(payload.len());
                    let receives: Vec<_> =
                        places.map(|place| peer.immediate_receive_into(scope, place)).collect();
                    receives.into_iter().for_each(|receive| receive.wait_without_status());
                });
                total += sum_of(landing);
            }
            peer.send(&0u8);
        }
        check("MPI's stream", total, expected(steps))
    };
    let sides =
        [Side { run: &ours, operations: window }, Side { run: &theirs, operations: window }];
    bench.measure("stream of", "MPI", Figure::GigabytesPerSecond(bytes), sides)
}

/// The tail of `roundtrip`, which an average hides. Each sample includes a reading of the clock.
pub fn single_round_trips(bench: &Bench<'_>) -> Outcome {
    const PER_ROUND: u64 = 1000;
    let (w, last) = (bench.w, bench.last());
    let mut samples = [Vec::new(), Vec::new()];
    let mut time_each = |side: usize, add_one: &dyn Fn(u64) -> Outcome<u64>| -> Outcome {
        let mut start = Instant::now();
        for value in 0..if bench.is_first() { PER_ROUND } else { 0 } {
            check("a round trip", add_one(value)?, value + 1)?;
            let before = std::mem::replace(&mut start, Instant::now());
            samples[side].push((start - before).as_nanos() as f64);
        }
        Ok(())
    };
    let peer = bench.world.process_at_rank(if bench.is_first() { last as i32 } else { 0 });
    for _ in 0..bench.rounds {
        time_each(0, &|value| Ok(w.call(last, |_, value: u64| value + 1, value).wait()?))?;
        w.barrier()?;
        time_each(1, &|mut value| {
            peer.send(&value);
            peer.receive_into(&mut value);
            Ok(value)
        })?;
        for _ in 0..if bench.is_last() { PER_ROUND } else { 0 } {
            peer.send(&(peer.receive::<u64>().0 + 1));
        }
    }
    if bench.is_first() {
        bench.record(Measurement::paired("roundtrip, each timed", "ns", "MPI", samples));
    }
    Ok(())
}
