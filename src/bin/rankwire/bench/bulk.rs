//! Large payloads, and the buffers that hold them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::hint::black_box;

use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, Destination, Source};
use rankwire::{Buffer, Reply, View, Worker};

use super::mpi_side::{Body, MpiSide, Role, ends};
use super::{Bench, Figure, Outcome, check};

const PAYLOADS: usize = 64;
const BYTES: usize = 1 << 20;
const WORDS: usize = BYTES / 8;

/// Every side runs this very code on what it receives. It reads four streams at once, since one
/// cannot keep a core's memory requests in flight, and the loop would then be all that is measured.
#[inline(never)]
pub fn sum_of(words: &[u64]) -> u64 {
    let len = words.len() / 4;
    let quarters: [_; 4] = std::array::from_fn(|nth| &words[nth * len..][..len]);
    (0..len).map(|at| quarters.iter().map(|quarter| quarter[at]).sum::<u64>()).sum()
}

/// Only the sender has any.
fn payloads(is_sender: bool) -> Vec<Vec<u64>> {
    (0..if is_sender { PAYLOADS } else { 0 }).map(|nth| vec![nth as u64; WORDS]).collect()
}

/// The sum of all payloads, sent so many times.
fn expected(passes: u64) -> u64 {
    passes * (WORDS * PAYLOADS * (PAYLOADS - 1) / 2) as u64
}

/// Each operation sends all the payloads once, so that none is still in a cache from its last turn.
pub fn bandwidth(bench: &Bench<'_>) -> Outcome {
    let (w, last) = (bench.w, bench.last());
    let payloads = payloads(bench.is_first());
    let sum = w.state(0u64)?;
    let conclude = |passes| {
        w.barrier()?;
        if bench.is_last() {
            check("bandwidth", sum.with(w, std::mem::take), expected(passes))
        } else {
            Ok(())
        }
    };

    let views = |passes| {
        for payload in (0..passes).flat_map(|_| &payloads) {
            sum.send(w, last, |_, sum, ((), words)| *sum += sum_of(words), View((), &payload[..]));
        }
        conclude(passes)
    };

    // A buffer moves, so the target sends it back for its next turn.
    let buffers = RefCell::new(
        payloads.iter().map(|payload| w.buffer_from(payload)).collect::<Result<Vec<_>, _>>()?,
    );
    let lend = |buffer| {
        let add = |_: &Worker, sum: &mut u64, buffer: Buffer<u64>| {
            *sum += sum_of(&buffer);
            buffer
        };
        sum.call(w, last, add, buffer)
    };
    let moves = |passes| {
        let mut away: VecDeque<Reply<_>> = buffers.take().into_iter().map(lend).collect();
        for _ in 0..(passes - 1) * away.len() as u64 {
            let back = away.pop_front().expect("it stays as long").wait()?;
            away.push_back(lend(back));
        }
        buffers.replace(away.into_iter().map(Reply::wait).collect::<Result<_, _>>()?);
        conclude(passes)
    };

    let figure = Figure::GigabytesPerSecond(PAYLOADS * BYTES);
    bench.compare_with_mpi("bandwidth View", figure, views, MpiSide::Bandwidth)?;
    bench.compare_with_mpi("bandwidth Buffer", figure, moves, MpiSide::Bandwidth)
}

pub fn mpi_bandwidth(world: &SimpleCommunicator, body: Body<'_>) -> Outcome {
    let (role, other) = ends(world);
    let peer = world.process_at_rank(other);
    let (payloads, mut landing) = (payloads(role == Role::First), vec![0u64; WORDS]);
    body(&mut |passes| {
        if role == Role::First {
            (0..passes).flat_map(|_| &payloads).for_each(|payload| peer.send(&payload[..]));
            peer.receive::<u8>();
        } else if role == Role::Last {
            let mut sum = 0;
            for _ in 0..passes * PAYLOADS as u64 {
                peer.receive_into(&mut landing[..]);
                sum += sum_of(&landing);
            }
            peer.send(&0u8);
            check("MPI's bandwidth", sum, expected(passes))?;
        }
        Ok(())
    })
}

/// Neither side fills the memory.
pub fn allocate(bench: &Bench<'_>) -> Outcome {
    const SIZE: usize = 4096;
    let ours = |count| {
        Ok((0..count).try_for_each(|_| {
            black_box(bench.w.buffer_unfilled::<u8>(black_box(SIZE))).map(drop)
        })?)
    };
    let theirs = |count| {
        (0..count).for_each(|_| drop(black_box(Vec::<u8>::with_capacity(black_box(SIZE)))));
        Ok(())
    };
    bench.compare("allocate", Figure::Nanoseconds, ours, ("system", theirs))
}
