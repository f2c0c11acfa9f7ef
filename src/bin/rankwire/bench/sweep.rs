//! Payloads of many sizes between the first and the last rank. The target sums every word.

use std::time::Instant;

use rankwire::View;
use rankwire::mpi::request::scope;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

use super::harness::Side;
use super::mpi_side::{Body, MpiSide, Role, Round, ends};
use super::{Bench, Figure, Measurement, Outcome, check};

const SIZES: [usize; 7] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20];

#[inline(never)]
fn sum_of(words: &[u64]) -> u64 {
    words.iter().sum()
}

fn payload(words: usize) -> Vec<u64> {
    vec![3; words]
}

/// How many payloads a step of a stream has: up to 64, within 4 MiB. MPI sends them all at once.
fn window(payload: &[u64]) -> usize {
    ((4 << 20) / size_of_val(payload)).min(64)
}

pub fn sweep(bench: &Bench<'_>) -> Outcome {
    for kind in [round_trips, stream] {
        for bytes in SIZES {
            bench.record(Measurement { bytes: Some(bytes), ..kind(bench, &payload(bytes / 8))? });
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
    let (ours, theirs) = (Side { run: &ours, operations: 1 }, MpiSide::RoundTripsOf(payload.len()));
    bench.measure_with_mpi("round trip of", Figure::Nanoseconds, ours, (theirs, 1))
}

pub fn mpi_round_trips(world: &SimpleCommunicator, words: usize, body: Body<'_>) -> Outcome {
    let (role, other) = ends(world);
    let (peer, payload) = (world.process_at_rank(other), &mut payload(words)[..]);
    let expected = sum_of(payload);
    body(&mut |count| {
        if role == Role::First {
            for _ in 0..count {
                peer.send(payload);
                check("MPI's sweep", peer.receive().0, expected)?;
            }
        } else if role == Role::Last {
            for _ in 0..count {
                payload[0] = 0;
                peer.receive_into(payload);
                peer.send(&sum_of(payload));
            }
        }
        Ok(())
    })
}

fn stream(bench: &Bench<'_>, payload: &[u64]) -> Outcome<Measurement> {
    let (w, last, window) = (bench.w, bench.last(), window(payload));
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
    let (ours, theirs) =
        (Side { run: &ours, operations: window }, MpiSide::StreamOf(payload.len()));
    let figure = Figure::GigabytesPerSecond(size_of_val(payload));
    bench.measure_with_mpi("stream of", figure, ours, (theirs, window))
}

pub fn mpi_stream(world: &SimpleCommunicator, words: usize, body: Body<'_>) -> Outcome {
    let (role, other) = ends(world);
    let (peer, payload) = (world.process_at_rank(other), &payload(words)[..]);
    let window = window(payload);
    let (landing, sum) = (&mut vec![0; window * words][..], window as u64 * sum_of(payload));
    body(&mut |steps| {
        if role == Role::First {
            for _ in 0..steps {
                scope(|scope| {
                    let sends: Vec<_> =
                        (0..window).map(|_| peer.immediate_send(scope, payload)).collect();
                    sends.into_iter().for_each(|send| send.wait_without_status());
                });
            }
            peer.receive::<u8>();
        } else if role == Role::Last {
            let mut total = 0;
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
            check("MPI's stream", total, steps * sum)?;
        }
        Ok(())
    })
}

/// The tail of `roundtrip`, which an average hides. Each sample includes a reading of the clock.
pub fn single_round_trips(bench: &Bench<'_>) -> Outcome {
    const PER_ROUND: usize = 1000;
    let (w, last) = (bench.w, bench.last());
    let mut samples = [Vec::new(), Vec::new()];
    bench.ranks.with_side(MpiSide::Roundtrip, |time| {
        for _ in 0..bench.rounds {
            bench.world.barrier();
            let mut start = Instant::now();
            for value in 0..if bench.is_first() { PER_ROUND as u64 } else { 0 } {
                let reply = w.call(last, |_, value: u64| value + 1, value).wait()?;
                check("a round trip", reply, value + 1)?;
                let before = std::mem::replace(&mut start, Instant::now());
                samples[0].push((start - before).as_nanos() as f64);
            }
            w.barrier()?;
            let seconds = time(Round { samples: PER_ROUND, steps: 1 })?;
            samples[1].extend(seconds.iter().map(|seconds| (1e9 * seconds).round()));
        }
        Ok(())
    })?;
    if bench.is_first() {
        bench.record(Measurement::paired("roundtrip, each timed", "ns", "MPI", samples));
    }
    Ok(())
}
