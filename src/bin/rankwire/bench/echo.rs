//! One large buffer that goes from the first rank to the last, and comes back.

use std::cell::RefCell;

use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, Destination, Source};
use rankwire::{Buffer, Worker};

use super::mpi_side::{Body, MpiSide, Role, ends};
use super::{Bench, Figure, Outcome, check};

const WORDS: usize = (4 << 20) / 8;

/// One word in every 64 KiB. The target adds one to each, so they count the round trips.
fn stamps(words: &mut [u64]) -> impl Iterator<Item = &mut u64> {
    words.iter_mut().step_by(8192)
}

fn advance(words: &mut [u64]) {
    stamps(words).for_each(|stamp| *stamp += 1);
}

/// Checks that every stamp is `trips`, and sets it back to zero.
fn verify(what: &str, words: &mut [u64], trips: u64) -> Outcome {
    check(what, words.len() as u64, WORDS as u64)?;
    stamps(words).try_for_each(|stamp| check(what, std::mem::take(stamp), trips))
}

/// Returns words that are all written, so that none lies in the kernel's shared page of zeros.
fn payload() -> Vec<u64> {
    let mut words = vec![1; WORDS];
    stamps(&mut words).for_each(|stamp| *stamp = 0);
    words
}

pub fn echo(bench: &Bench<'_>) -> Outcome {
    let (w, last) = (bench.w, bench.last());
    let buffer = RefCell::new(w.buffer_from(&payload())?);
    let ours = |count| {
        if bench.is_first() {
            let answer = |_: &Worker, mut words: Buffer<u64>| {
                advance(&mut words);
                words
            };
            let mut words = (0..count)
                .try_fold(buffer.take(), |words, _| w.call(last, answer, words).wait())?;
            verify("echo", &mut words, count)?;
            buffer.replace(words);
        }
        Ok(w.barrier()?)
    };
    bench.compare_with_mpi("echo", Figure::Nanoseconds, ours, MpiSide::Echo)
}

pub fn mpi_echo(world: &SimpleCommunicator, body: Body<'_>) -> Outcome {
    let (role, other) = ends(world);
    let (peer, words) = (world.process_at_rank(other), &mut payload()[..]);
    body(&mut |count| {
        if role == Role::First {
            for _ in 0..count {
                peer.send(words);
                peer.receive_into(words);
            }
            verify("MPI's echo", words, count)?;
        } else if role == Role::Last {
            for _ in 0..count {
                peer.receive_into(words);
                advance(words);
                peer.send(words);
            }
        }
        Ok(())
    })
}
