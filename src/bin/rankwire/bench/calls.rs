//! Small calls, beside the same bytes over plain MPI.

use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, Destination, Source};
use rankwire::{State, Worker};

use super::mpi_side::{Body, MpiSide, Role, ends};
use super::{Bench, Figure, Outcome, check, messages};

pub fn roundtrip(bench: &Bench<'_>) -> Outcome {
    let (w, last) = (bench.w, bench.last());
    let ours = |count| {
        if bench.is_first() {
            let total = (0..count)
                .try_fold(0, |value, _| w.call(last, |_, value: u64| value + 1, value).wait())?;
            check("roundtrip", total, count)?;
        }
        Ok(w.barrier()?)
    };
    bench.compare_with_mpi("roundtrip", Figure::Nanoseconds, ours, MpiSide::Roundtrip)
}

pub fn mpi_roundtrip(world: &SimpleCommunicator, body: Body<'_>) -> Outcome {
    let (role, other) = ends(world);
    let peer = world.process_at_rank(other);
    body(&mut |count| {
        let mut value = 0u64;
        if role == Role::First {
            for _ in 0..count {
                peer.send(&value);
                peer.receive_into(&mut value);
            }
            check("MPI's roundtrip", value, count)?;
        } else if role == Role::Last {
            for _ in 0..count {
                peer.receive_into(&mut value);
                peer.send(&(value + 1));
            }
        }
        Ok(())
    })
}

pub fn rate(bench: &Bench<'_>) -> Outcome {
    let (w, last) = (bench.w, bench.last());
    let sum = w.state(0u64)?;
    let ours = |count| {
        if bench.is_first() {
            stream(w, sum, last, count);
        }
        w.barrier()?;
        if bench.is_last() {
            check("rate", sum.with(w, std::mem::take), sum_below(count))
        } else {
            Ok(())
        }
    };
    bench.compare_with_mpi("rate", Figure::MillionsPerSecond, ours, MpiSide::Rate)
}

/// Sends numbers from the first rank to the last, which sums them.
pub fn mpi_rate(world: &SimpleCommunicator, body: Body<'_>) -> Outcome {
    let (role, other) = ends(world);
    let peer = world.process_at_rank(other);
    body(&mut |count| {
        if role == Role::First {
            messages::stream(world, &[], &[other as usize], count);
            peer.receive::<u8>();
        } else if role == Role::Last {
            let sum = messages::stream(world, &[0], &[], count);
            peer.send(&0u8);
            check("MPI's rate", sum, sum_below(count))?;
        }
        Ok(())
    })
}

pub fn sum_below(count: u64) -> u64 {
    count * (count - 1) / 2
}

#[inline(never)]
fn stream(w: &Worker, sum: State<u64>, to: usize, count: u64) {
    for value in 0..count {
        sum.send(w, to, |_, sum, value: u64| *sum += value, value);
    }
}
