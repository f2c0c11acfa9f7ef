//! Small calls, beside the same bytes over plain MPI.

use rankwire::mpi::traits::{Communicator, Destination, Source};
use rankwire::{State, Worker};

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
    let theirs = |count| {
        let mut value = 0u64;
        if bench.is_first() {
            let peer = bench.world.process_at_rank(last as i32);
            for _ in 0..count {
                peer.send(&value);
                peer.receive_into(&mut value);
            }
            check("MPI's roundtrip", value, count)?;
        } else if bench.is_last() {
            let peer = bench.world.process_at_rank(0);
            for _ in 0..count {
                peer.receive_into(&mut value);
                peer.send(&(value + 1));
            }
        }
        Ok(())
    };
    bench.compare("roundtrip", Figure::Nanoseconds, ours, ("MPI", theirs))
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
    bench.compare("rate", Figure::MillionsPerSecond, ours, ("MPI", |count| mpi_rate(bench, count)))
}

/// Sends `count` numbers from the first rank to the last, which sums them.
pub fn mpi_rate(bench: &Bench<'_>, count: u64) -> Outcome {
    if !bench.speaks_mpi() {
        return Ok(());
    }
    let last = bench.w.ranks() - 1;
    if bench.is_first() {
        messages::stream(&bench.world, &[], &[last], count);
        bench.world.process_at_rank(last as i32).receive::<u8>();
    } else if bench.w.rank() == last {
        let sum = messages::stream(&bench.world, &[0], &[], count);
        bench.world.process_at_rank(0).send(&0u8);
        check("MPI's rate", sum, sum_below(count))?;
    }
    Ok(())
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
