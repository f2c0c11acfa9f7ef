//! The work that verbs take in the lab, by counters: requests, copies and registrations.

use rankwire::internals::parts::messages_copied;
use rankwire::{Buffer, Worker};

use crate::common::Outcome;
use crate::common::suite::SPARES;

pub fn count_the_work(w: &Worker) -> Outcome {
    const CALLS: u64 = 2_000_000;
    let sum = w.state(0)?;
    let stream = |calls| {
        let before = w.stats();
        (0..calls * (1 - w.id() as u64))
            .for_each(|n| sum.send(w, 1, |_, sum, n: u64| *sum += n, n));
        w.flush();
        before
    };
    let (before, after) = (stream(1), w.stats());
    let lone = [
        after.work_requests - before.work_requests,
        after.inline_requests - before.inline_requests,
    ];
    assert!(w.id() == 1 || lone == [1, 1], "a lone call took {lone:?}");

    let bulk =
        || w.call(1 - w.id(), |_, words: Buffer<u64>| words, w.buffer(50_000)?).wait().map(drop);
    (0..3).try_for_each(|_| bulk())?;
    w.barrier()?;
    let before = stream(CALLS);
    w.barrier()?;
    let after = w.stats();
    let mut work = [
        after.work_requests - before.work_requests,
        after.send_completions - before.send_completions,
    ];
    w.all_reduce_slice(&mut work, |a, b| a + b)?;
    let [requests, completions] = work.map(|count| count as f64 * 1000.0 / CALLS as f64);
    println!("1,000 calls took {requests} work requests and {completions} send completions");
    assert!(requests <= 2.0 && completions <= 1.0);
    // A call is copied into its frame, and that into a request or its buffer. A third copy would be here.
    let mut messages = [after.messages_sent, messages_copied(w)];
    w.all_reduce_slice(&mut messages, |a, b| a + b)?;
    println!("of {} messages, {} were copied on receipt", messages[0], messages[1]);
    assert!(messages[0] > 2 * SPARES && messages[1] == 0);
    (0..10).try_for_each(|_| bulk())?;
    assert_eq!(w.stats().registrations, before.registrations);
    Ok(())
}
