//! Replies as futures, deadlines, callbacks, async handlers, local tasks and countdowns.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use futures::stream::FuturesUnordered;
use rankwire::{BoxError, ErrorKind, State, View, Worker};

use crate::common::suite::{compute_until, far, scaled};
use crate::common::{Outcome, assert_error};
use crate::errors::quiet_panic;

crate::cases![
    combinators_and_wakers_from_other_threads,
    a_late_reply_completes_no_newer_call,
    a_worker_calls_itself_and_is_called_back,
    async_handlers_start_in_order_and_keep_their_caller,
    an_async_handlers_error_or_panic_is_the_callers,
    a_barrier_waits_for_callbacks_and_tasks,
    a_countdown_carries_the_first_error,
    a_countdown_tells_sent_from_has_run,
];

fn combinators_and_wakers_from_other_threads(w: &Worker) -> Outcome {
    let replies: FuturesUnordered<_> =
        (0..w.size()).map(|to| w.call(to, |w, ()| w.id(), ())).collect();
    let mut ids = w.block_on(replies.map(Result::unwrap).collect::<Vec<_>>())?;
    ids.sort_unstable();
    assert!(ids.into_iter().eq(0..w.size()));
    assert_eq!(futures::executor::block_on(w.call(far(w), |_, n: u8| n + 1, 1))?, 2);

    // The pauses let the worker fall asleep, so only the waker can end its wait.
    let (to_body, in_body) = oneshot::channel();
    let (to_task, in_task) = mpsc::unbounded();
    let thread = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(20));
        to_body.send(7).unwrap();
        for number in 1..=3 {
            std::thread::sleep(Duration::from_millis(5));
            to_task.unbounded_send(number).unwrap();
        }
    });
    let task = w.spawn(async |_| in_task.collect::<Vec<u32>>().await);
    assert_eq!(w.block_on(in_body)??, 7);
    assert_eq!(task.wait()?, [1, 2, 3]);
    thread.join().unwrap();

    let flag = Arc::new(AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(20));
            flag.store(true, Ordering::SeqCst);
        });
        Ok(w.wait_until(|| flag.load(Ordering::SeqCst))?)
    })
}

fn a_late_reply_completes_no_newer_call(w: &Worker) -> Outcome {
    type Latches = State<Vec<oneshot::Sender<()>>>;
    async fn held(w: &Worker, (latches, value): (Latches, u32)) -> Result<u32, BoxError> {
        let (release, released) = oneshot::channel();
        latches.with(w, |latches| latches.push(release));
        released.await?;
        Ok(value)
    }

    let latches: Latches = w.state(Vec::new())?;
    let timed = w.call_async(far(w), held, (latches, 1)).timeout(Duration::from_millis(10));
    assert_error(timed.wait(), ErrorKind::Timeout, &[&format!("worker {}", far(w))]);
    drop(w.call_async(far(w), held, (latches, 2)));
    let timed_out = Rc::new(Cell::new(false));
    let flag = timed_out.clone();
    w.call_async(far(w), held, (latches, 3)).timeout(Duration::ZERO).then(move |_, result| {
        assert_error(result, ErrorKind::Timeout, &[]);
        flag.set(true);
    });
    w.wait_until(|| timed_out.get())?;

    // The late replies come first, while newer calls wait for theirs.
    let newer =
        [4, 5, 6].map(|value| w.call_async(far(w), held, (latches, value)).timeout(Duration::MAX));
    latches.send(
        w,
        far(w),
        |_, latches, ()| latches.drain(..).for_each(|release| release.send(()).unwrap()),
        (),
    );
    assert_eq!(newer.map(|reply| reply.wait().unwrap()), [4, 5, 6]);
    assert_eq!(w.call(far(w), |_, ()| 7, ()).timeout(Duration::from_secs(600)).wait()?, 7);
    Ok(())
}

fn a_worker_calls_itself_and_is_called_back(w: &Worker) -> Outcome {
    async fn bounce(w: &Worker, hops: u32) -> Result<u32, BoxError> {
        Ok(if hops == 0 { 0 } else { 1 + w.call_async(w.caller(), bounce, hops - 1).await? })
    }

    assert_eq!(w.call(w.id(), |w, ()| (w.id(), w.caller()), ()).wait()?, (w.id(), w.id()));
    let hops = scaled(200, 10) as u32;
    for to in [w.id(), far(w), w.service_of(w.ranks() - 1)] {
        assert_eq!(w.call_async(to, bounce, hops).wait()?, hops);
    }
    Ok(())
}

fn async_handlers_start_in_order_and_keep_their_caller(w: &Worker) -> Outcome {
    let started = w.state(Vec::new())?;
    let suspends = async |w: &Worker, (started, number): (State<Vec<u32>>, u32)| {
        started.with(w, |started| started.push(number));
        w.call(w.service_of(0), |_, ()| (), ()).await?;
        Ok(w.caller())
    };
    let mut replies = Vec::new();
    for number in (0..20).step_by(2) {
        replies.push(w.call_async(far(w), suspends, (started, number)));
        started.send(w, far(w), |_, started, number: u32| started.push(number), number + 1);
    }
    assert_eq!(w.block_on(futures::future::try_join_all(replies))??, [w.id(); 10]);
    assert!(started.into_inner(w)?.into_iter().eq(0..20));
    Ok(())
}

fn an_async_handlers_error_or_panic_is_the_callers(w: &Worker) -> Outcome {
    let goes_wrong = async |w: &Worker, how: u8| -> Result<(), BoxError> {
        w.call(w.id(), |_, ()| (), ()).await?;
        match how {
            0 => Err("no such key".into()),
            1 => quiet_panic("lost my place"),
            _ => Ok(w.call(w.id(), |_, ()| quiet_panic("deeper down"), ()).await?),
        }
    };
    let target = format!("worker {}", far(w));
    for (how, message) in ["no such key", "lost my place", "deeper down"].into_iter().enumerate() {
        assert_error(
            w.call_async(far(w), goes_wrong, how as u8).wait(),
            ErrorKind::Handler,
            &[&target, message],
        );
    }
    Ok(())
}

fn a_barrier_waits_for_callbacks_and_tasks(w: &Worker) -> Outcome {
    fn chain(w: &Worker, done: State<u32>, left: u32) {
        w.call(far(w), |_, n: u32| n - 1, left).then(move |w, left| {
            assert_eq!(w.caller(), far(w));
            match left.unwrap() {
                0 => done.with(w, |done| *done += 1),
                left => chain(w, done, left),
            }
        });
    }

    let done = w.state(0)?;
    chain(w, done, 10);
    drop(w.spawn(async move |w| {
        w.call_helper(0, |()| std::thread::sleep(Duration::from_millis(50)), ()).await.unwrap();
        done.send(w, far(w), |_, done, ()| *done += 10, ());
    }));
    let ready = w.call(w.id(), |_, ()| 100, ());
    w.call(w.id(), |_, ()| (), ()).wait()?;
    ready.then(move |w, value| done.with(w, |done| *done += value.unwrap()));
    w.barrier()?;
    assert_eq!(done.with(w, |done| *done), 111);
    Ok(())
}

fn a_countdown_carries_the_first_error(w: &Worker) -> Outcome {
    let countdown = w.countdown();
    countdown.finished().wait()?;
    let picky = |_: &Worker, number: usize| match number {
        3 => quiet_panic("three"),
        7 => quiet_panic("seven"),
        _ => number,
    };
    (0..10).for_each(|number| countdown.add(w.call(far(w), picky, number)));
    assert_error(countdown.finished().wait(), ErrorKind::Handler, &["three"]);
    assert_eq!(countdown.pending(), 0);

    let ran = w.state(0)?;
    (0..w.size()).for_each(|to| countdown.add(ran.call(w, to, |_, ran, ()| *ran += 1, ())));
    countdown.add(w.spawn(async |_| ()));
    let (clone, called) = (countdown.clone(), Rc::new(Cell::new(false)));
    let flag = called.clone();
    countdown.finished().then(move |_, result| flag.set(result.is_ok() && clone.pending() == 0));
    w.block_on(countdown.finished())??;
    assert_eq!(ran.into_inner(w)?, w.size());
    assert!(called.get());
    Ok(())
}

fn a_countdown_tells_sent_from_has_run(w: &Worker) -> Outcome {
    let go = w.rank_state(|| AtomicBool::new(false))?;
    w.barrier()?;
    if w.id() == 0 {
        let countdown = w.countdown();
        countdown.add(w.call(far(w), |_, ()| (), ()));
        countdown.sent().wait()?;
        assert_eq!(countdown.pending(), 1, "the target is computing");

        // A task never waits for a lane, so some of these calls stay behind a full one.
        let inside = countdown.clone();
        let fill =
            move |w: &Worker| inside.add(w.call(far(w), |_, _| (), View((), &[0u8; 10_000][..])));
        w.spawn(async move |w| (0..40).for_each(|_| fill(w))).wait()?;
        assert_error(
            countdown.sent().timeout(Duration::from_millis(50)).wait(),
            ErrorKind::Timeout,
            &[],
        );

        go.send(w, w.service_of(w.ranks() - 1), |_, go, ()| go.store(true, Ordering::SeqCst), ());
        countdown.sent().wait()?;
        countdown.finished().wait()?;
    } else if far(w) == 0 {
        let go = go.with(w, |go| go.clone());
        compute_until(|| go.load(Ordering::SeqCst));
    }
    Ok(())
}
