//! Calls through a `Client`, beside a worker's own.
//!
//! The client's thread is that of `offload`, which has the core of its worker while that sleeps.

use rankwire::{State, Worker};

use super::{Bench, Figure, Outcome, check};

const PEER: &str = "a worker";

pub fn client(bench: &Bench<'_>) -> Outcome {
    let (w, last) = (bench.w, bench.last());
    let client = w.client()?;
    let on_first = |work: &dyn Fn() -> Outcome| {
        bench.is_first().then(work).transpose()?;
        Ok(w.barrier()?)
    };

    let add_one = |_: &Worker, value: u64| value + 1;
    let ours = |count| {
        let trips = || (0..count).try_fold(0, |value, _| client.call(last, add_one, value).wait());
        on_first(&|| check("a client's roundtrip", w.offload(trips)??, count))
    };
    let theirs = |count| {
        let trips = || (0..count).try_fold(0, |value, _| w.call(last, add_one, value).wait());
        on_first(&|| check("roundtrip", trips()?, count))
    };
    bench.compare("client roundtrip", Figure::Nanoseconds, ours, (PEER, theirs))?;

    let sum = w.state(0u64)?;
    let add = |_: &Worker, sum: &mut u64, one: u64| *sum += one;
    let ours = |count| {
        let stream = || (0..count).try_for_each(|_| sum.send_from(&client, last, add, 1));
        on_first(&|| Ok(w.offload(stream)??))?;
        check_sum(bench, sum, count)
    };
    let theirs = |count| {
        on_first(&|| {
            (0..count).for_each(|_| sum.send(w, last, add, 1));
            Ok(())
        })?;
        check_sum(bench, sum, count)
    };
    bench.compare("client rate", Figure::MillionsPerSecond, ours, (PEER, theirs))
}

fn check_sum(bench: &Bench<'_>, sum: State<u64>, count: u64) -> Outcome {
    check("client rate", sum.with(bench.w, std::mem::take), if bench.is_last() { count } else { 0 })
}
