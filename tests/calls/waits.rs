//! Waits end in time, serve calls, and lose nothing.

use std::time::Duration;

use rankwire::{ErrorKind, Region, Worker};

use crate::common::suite::{far, scaled};
use crate::common::{Outcome, assert_error};

crate::cases![
    a_stream_of_slow_calls_does_not_hold_a_timeout_a_poll_or_a_send,
    a_loop_of_finished_accesses_serves_calls,
    the_error_of_a_send_costs_no_other_result,
];

/// The stream ends only when its target says so. Each step may run a few batches of it.
fn a_stream_of_slow_calls_does_not_hold_a_timeout_a_poll_or_a_send(w: &Worker) -> Outcome {
    const BATCH: usize = 16;
    let (ran, stop) = (w.state(0usize)?, w.state(false)?);
    if w.id() == 0 {
        let count = || ran.with(w, |ran| *ran);
        let batches_during = |step: &dyn Fn()| {
            let before = count();
            step();
            (count() - before) / BATCH
        };
        w.wait_until(|| count() > 0)?;
        let timeout = || {
            let (_never, pending) = futures::channel::oneshot::channel::<()>();
            let result = w.spawn(async |_| _ = pending.await).timeout(Duration::ZERO).wait();
            assert_error(result, ErrorKind::Timeout, &[]);
        };
        let sends = || (0..2000u64).for_each(|n| w.send(w.service_of(0), |_, _: u64| (), n));
        let batches =
            [batches_during(&timeout), batches_during(&|| w.poll()), batches_during(&sends)];
        stop.send(w, far(w), |_, stop, ()| *stop = true, ());
        // The lab is so slow that the timed flush interrupts the sends many times.
        assert!(batches[0].max(batches[1]) <= 12 && batches[2] <= scaled(200, 2000), "{batches:?}");
    } else if far(w) == 0 {
        let slow = |_: &Worker, ran: &mut usize, _: [[u64; 32]; 4]| {
            std::thread::sleep(Duration::from_millis(1));
            *ran += 1;
        };
        for _ in (0..BATCH * scaled(400, 4000)).take_while(|_| !stop.with(w, |stop| *stop)) {
            ran.send(w, 0, slow, [[0; 32]; 4]);
        }
    }
    Ok(())
}

/// The holder of a lock calls a worker that spins on it.
fn a_loop_of_finished_accesses_serves_calls(w: &Worker) -> Outcome {
    async fn acquire(w: &Worker, lock: Region<u64>) -> rankwire::Result<()> {
        while lock.compare_swap(w, 0, 0, 1).await? != 0 {}
        Ok(())
    }
    type Spin = fn(&Worker, Region<u64>) -> rankwire::Result<()>;
    let spins: [Spin; 4] = [
        |w, lock| {
            while lock.compare_swap(w, 0, 0, 1).wait()? != 0 {}
            Ok(())
        },
        |w, lock| w.block_on(acquire(w, lock))?,
        |w, lock| w.spawn(async move |w| acquire(w, lock).await).wait()?,
        |w, lock| futures::executor::block_on(acquire(w, lock)),
    ];
    let mine = w.expose(w.buffer_from(&[1u64])?)?;
    let (lock, spinning) = (w.all_gather(mine.region())?[0], w.state(false)?);
    for spin in spins {
        w.barrier()?;
        if w.id() == 0 {
            w.wait_until(|| spinning.with(w, std::mem::take))?;
            w.call(1, |_, ()| (), ()).timeout(Duration::from_secs(30)).wait()?;
            lock.compare_swap(w, 0, 1, 0).wait()?;
        } else if w.id() == 1 {
            spinning.send(w, 0, |_, spinning, ()| *spinning = true, ());
            w.flush();
            spin(w, lock)?;
        }
    }
    Ok(w.barrier()?)
}

fn the_error_of_a_send_costs_no_other_result(w: &Worker) -> Outcome {
    let gone = w.state(())?;
    gone.into_inner(w)?;
    let fail_a_send = || gone.send(w, w.service_of(w.rank()), |_, (), ()| unreachable!(), ());

    fail_a_send();
    let exposed = w.expose(w.buffer_from(&[1, 2, 3])?)?;
    assert_eq!(*exposed.release(w).wait()?, [1, 2, 3]);
    assert_eq!(w.block_on(w.call(far(w), |_, n: u8| n, 4))??, 4);
    assert_eq!(futures::executor::block_on(w.call(far(w), |_, n: u8| n, 5))?, 5);
    assert_eq!(w.all_gather(6)?, vec![6; w.size()]);
    assert_error(w.barrier(), ErrorKind::State, &["one-way calls were dropped"]);

    // A wait that gives nothing still returns it at once.
    fail_a_send();
    let fence = w.call(w.service_of(w.rank()), |_, ()| (), ());
    assert_error(fence.wait(), ErrorKind::State, &["one-way calls were dropped"]);
    Ok(w.barrier()?)
}
