//! Replies and calls to many stay bounded, and deadlock nothing.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::channel::oneshot;
use rankwire::{BoxError, Buffer, Config, Reply, State, Targets, View, Worker};

use crate::common::suite::{compute_until, far, scaled};
use crate::common::{Outcome, status_field};

crate::cases![
    a_target_stops_making_replies_that_are_not_taken,
    large_replies_in_both_directions_keep_the_order_of_calls,
    a_paused_lane_delivers_replies_and_holds_its_sender_back,
    a_sender_that_reads_nothing_finds_a_paused_lane_full,
    suspended_handlers_may_await_a_later_call,
    all_send_to_all_while_some_compute,
];

/// The smallest spill limit, which makes the budget for replies 256 KiB.
pub fn config() -> Config {
    Config::new().spill_limit(1 << 20)
}

// These measure a whole process, so each needs a job of its own. They run with default settings.
#[cfg_attr(not(feature = "mpi"), expect(dead_code))]
crate::cases![
    RESIDENT:
    three_thousand_large_replies_each_way,
    large_results_of_calls_to_many,
    results_of_gets_are_not_kept,
];

const REPLY_BYTES: usize = 100_000;

type Count = State<Arc<AtomicUsize>>;

fn add_one(w: &Worker, count: Count) {
    count.with(w, |count| count.fetch_add(1, SeqCst));
}

/// Returns a count once it has stopped growing. It runs no calls.
fn settled(count: &AtomicUsize) -> usize {
    compute_until(|| count.load(SeqCst) > 0);
    let mut before = 0;
    while std::mem::replace(&mut before, count.load(SeqCst)) != before {
        std::thread::sleep(Duration::from_millis(50));
    }
    before
}

/// Worker 0 calls its neighbour, whose count it can read without taking any reply.
fn a_target_stops_making_replies_that_are_not_taken(w: &Worker) -> Outcome {
    fn make(w: &Worker, made: Count) -> Vec<u8> {
        add_one(w, made);
        vec![1; REPLY_BYTES]
    }
    fn make_buffer(w: &Worker, made: Count) -> Buffer<u8> {
        w.buffer_from(&make(w, made)).unwrap()
    }
    async fn make_later(w: &Worker, made: Count) -> Result<Vec<u8>, BoxError> {
        w.spawn(async |_| ()).await?;
        Ok(make(w, made))
    }
    fn check<R: AsRef<[u8]> + 'static>(w: &Worker, call: impl Fn(Count) -> Reply<R>) -> Outcome {
        const CALLS: usize = 100;
        let made = w.rank_state(|| AtomicUsize::new(0))?;
        if w.id() == 0 {
            // A borrow never runs calls, so no reply is taken while these are made.
            let (replies, count) = made
                .with(w, |count| (Vec::from_iter((0..CALLS).map(|_| call(made))), count.clone()));
            w.flush();
            let unread = settled(&count);
            assert!(unread < CALLS / 4, "{unread} replies were made");
            for reply in replies {
                assert!(reply.wait()?.as_ref() == [1; REPLY_BYTES]);
            }
        }
        Ok(w.barrier()?)
    }
    check(w, |made| w.call(1, make, made))?;
    check(w, |made| w.call(1, make_buffer, made))?;
    check(w, |made| w.call_async(1, make_later, made))?;
    check(w, |made| w.call(w.service_of(0), make, made))
}

/// Every kind of argument is in a frame that pauses, before and behind replies with buffers.
fn large_replies_in_both_directions_keep_the_order_of_calls(w: &Worker) -> Outcome {
    fn step(next: &mut u64, number: u64, words: &[u64]) {
        assert_eq!(number, *next);
        assert!(words.iter().all(|&word| word == number));
        *next += 1;
    }
    let (next, calls, to) = (w.state(0u64)?, scaled(600, 40) as u64, far(w));
    let (answered, mut random) = (Rc::new(Cell::new(0)), fastrand::Rng::with_seed(w.id() as u64));
    let mut asked = 0;
    for number in 0..calls {
        let words = vec![number; [1, 3, 600, 6000][random.usize(..4)]];
        let answered = answered.clone();
        let check = move |reply: &[u64]| {
            assert!(reply == [number; REPLY_BYTES / 8]);
            answered.set(answered.get() + 1);
        };
        match random.u8(..4) {
            0 => {
                let note =
                    |_: &Worker, next: &mut u64, (n, words): (u64, &[u64])| step(next, n, words);
                next.send(w, to, note, View(number, &words[..]));
                continue;
            }
            1 => {
                let answer = |_: &Worker, next: &mut u64, words: Buffer<u64>| {
                    step(next, words[0], &words);
                    vec![words[0]; REPLY_BYTES / 8]
                };
                next.call(w, to, answer, w.buffer_from(&words)?)
                    .then(move |_, reply| check(&reply.unwrap()));
            }
            _ => {
                let answer = |w: &Worker, next: &mut u64, (n, words): (u64, &[u64])| {
                    step(next, n, words);
                    w.buffer_from(&[n; REPLY_BYTES / 8]).unwrap()
                };
                next.call(w, to, answer, View(number, &words[..1]))
                    .then(move |_, reply| check(&reply.unwrap()));
            }
        }
        asked += 1;
    }
    // The letters of a collective lie behind all those calls.
    w.all_reduce((), |(), ()| ())?;
    assert_eq!((next.into_inner(w)?, answered.get()), (calls, asked));
    Ok(())
}

/// Worker 1 pauses the lane from worker 0, whose handler takes no reply until it is let go.
fn a_paused_lane_delivers_replies_and_holds_its_sender_back(w: &Worker) -> Outcome {
    const CALLS: usize = 100;
    fn large(_: &Worker, ran: &mut usize, (): ()) -> Vec<u8> {
        *ran += 1;
        vec![0; REPLY_BYTES]
    }
    fn call_back(w: &Worker, ran: State<usize>) -> u8 {
        (0..CALLS).for_each(|_| drop(ran.call(w, 1, large, ())));
        7
    }
    fn block(w: &Worker, released: Count) {
        let released = released.with(w, |released| released.clone());
        w.flush();
        compute_until(|| released.load(SeqCst) > 0);
    }

    let (ran, released) = (w.state(0)?, w.rank_state(|| AtomicUsize::new(0))?);
    if w.id() == 1 {
        // Both are in one batch, so the reply follows the calls, and worker 0 then reads no more.
        let reply = w.call(0, call_back, ran);
        w.send(0, block, released);
        assert_eq!(reply.wait()?, 7);
        let before = ran.with(w, |ran| *ran);
        add_one(w, released);
        assert!(before < CALLS / 4, "{before} calls ran before the reply");
    }
    w.barrier()?;

    // A body floods a paused lane. What waits at the target is soon past the spill limit, unless the
    // body waits too.
    if w.id() == 0 {
        for _ in 0..scaled(30, 2) {
            (0..CALLS).for_each(|_| drop(ran.call(w, 1, large, ())));
            (0..1000).for_each(|_| w.send(1, |_, _| (), View((), &[0u8; 1000][..])));
        }
    }
    w.all_reduce((), |(), ()| ())?;
    assert_eq!(ran.into_inner(w)?, if w.id() == 1 { (1 + scaled(30, 2)) * CALLS } else { 0 });
    Ok(())
}

/// Inside the borrow it never hears of the throttle. It pauses, so that its target keeps up.
fn a_sender_that_reads_nothing_finds_a_paused_lane_full(w: &Worker) -> Outcome {
    const CALLS: usize = 400;
    let (heard, data) = (w.state(0)?, [0u8; 10_000]);
    if w.id() == 0 {
        let try_send = || {
            std::thread::sleep(Duration::from_millis(1));
            heard.try_send(w, 1, |_, heard, _| *heard += 1, View((), &data[..])).is_ok()
        };
        let (mut sent, mut refused) = (0, 0);
        heard.with(w, |_| {
            (0..30).for_each(|_| drop(w.call(1, |_, ()| vec![0u8; REPLY_BYTES], ())));
            while sent < CALLS && refused < 200 {
                (sent, refused) = if try_send() { (sent + 1, 0) } else { (sent, refused + 1) };
            }
        });
        assert!(sent < CALLS, "the lane never filled");
        assert_eq!(heard.call(w, 1, |_, heard, ()| *heard, ()).wait()?, sent);
    }
    Ok(w.barrier()?)
}

/// The target computes meanwhile, and the task's own lane never fills.
pub fn a_task_floods_all_workers(w: &Worker) -> Outcome {
    if w.id() == 1 {
        std::thread::sleep(Duration::from_secs(1));
        return Ok(());
    }
    let flood = w.spawn(async |w| {
        for _ in 0..100 {
            w.send_all(Targets::WorkerOfEachRank(1), |_, _| (), View((), &[0u8; 100_000][..]));
            w.call(w.service_of(0), |_, ()| (), ()).await?;
        }
        Ok::<_, rankwire::Error>(())
    });
    Ok(flood.wait()??)
}

fn suspended_handlers_may_await_a_later_call(w: &Worker) -> Outcome {
    type Latches = State<Vec<oneshot::Sender<()>>>;
    async fn held(w: &Worker, latches: Latches) -> Result<Vec<u8>, BoxError> {
        let (release, released) = oneshot::channel();
        latches.with(w, |latches| latches.push(release));
        released.await?;
        Ok(vec![0; REPLY_BYTES / 10])
    }
    let (latches, all): (Latches, _) = (w.state(Vec::new())?, w.countdown());
    for _ in 0..scaled(600, 60) {
        all.add(w.call_async(far(w), held, latches));
        all.add(w.call(far(w), |_, ()| vec![0u8; REPLY_BYTES / 10], ()));
    }
    latches.send(w, far(w), |_, all, ()| all.drain(..).for_each(|one| one.send(()).unwrap()), ());
    Ok(all.finished().wait()?)
}

fn all_send_to_all_while_some_compute(w: &Worker) -> Outcome {
    let (heard, data) = (w.state(0)?, vec![1u8; scaled(300_000, 20_000)]);
    if w.id() % 2 == 1 {
        std::thread::sleep(Duration::from_millis(200));
    }
    let calls = scaled(20, 4);
    for _ in 0..calls {
        let hear = |_: &Worker, heard: &mut usize, ((), data): ((), &[u8])| *heard += data.len();
        heard.send_all(w, Targets::Workers, hear, View((), &data[..]));
    }
    assert_eq!(heard.into_inner(w)?, w.size() * calls * data.len());
    Ok(())
}

/// Asserts that the rank's peak memory grows by less than so many MiB during `work`.
fn within(w: &Worker, mib: u64, work: impl FnOnce() -> Outcome) -> Outcome {
    let before = status_field("VmRSS");
    w.barrier()?;
    work()?;
    w.barrier()?;
    let grown = status_field("VmHWM").saturating_sub(before) >> 10;
    assert!(grown < mib, "the rank grew by {grown} MiB");
    Ok(())
}

fn three_thousand_large_replies_each_way(w: &Worker) -> Outcome {
    within(w, 300, || {
        let all = w.countdown();
        (0..3000u32).for_each(|i| all.add(w.call(far(w), |_, _: u32| vec![1u8; 1 << 20], i)));
        Ok(all.finished().wait()?)
    })
}

fn large_results_of_calls_to_many(w: &Worker) -> Outcome {
    within(w, 300, || {
        let all = w.countdown();
        for _ in (0..400).filter(|_| w.id() == 0) {
            all.add(w.call_all(Targets::Workers, |_, ()| vec![1u8; 1 << 20], ()));
        }
        // The results pile up while this worker is away.
        w.flush();
        std::thread::sleep(Duration::from_millis(500));
        Ok(all.finished().wait()?)
    })
}

fn results_of_gets_are_not_kept(w: &Worker) -> Outcome {
    let mine = w.expose(w.buffer::<u8>(1 << 20)?)?;
    let (region, all) = (w.all_gather(mine.region())?[far(w)], w.countdown());
    within(w, 100, || {
        (0..400).for_each(|_| all.add(region.get(w, ..)));
        (0..400)
            .for_each(|_| region.get(w, ..).then(|_, got| assert_eq!(got.unwrap().len(), 1 << 20)));
        Ok(all.finished().wait()?)
    })
}

/// Small calls to many, from all workers at once, while half of them compute.
#[cfg(feature = "mpi")]
pub fn small_calls_to_many_cost_no_memory_for_each_pair(w: &Worker) -> Outcome {
    let heard = w.state(0)?;
    within(w, 60, || {
        if w.id() % 2 == 1 {
            std::thread::sleep(Duration::from_secs(1));
        }
        (0..250)
            .for_each(|_| heard.send_all(w, Targets::Workers, |_, heard, n: u64| *heard += n, 1));
        Ok(())
    })?;
    assert_eq!(heard.into_inner(w)?, 250 * w.size() as u64);
    Ok(())
}
