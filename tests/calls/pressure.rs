//! Floods, full lanes and very large calls.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rankwire::{State, View, Worker};

use crate::common::suite::{compute_until, far, scaled};
use crate::common::{Outcome, status_field};

crate::cases![
    all_flood_and_each_handler_sends_two_more,
    a_paused_worker_holds_back_its_senders_but_not_its_neighbours,
    try_send_gives_the_argument_back,
    a_flood_outlives_the_body_that_sent_it,
    every_call_of_that_flood_ran_once,
];

#[cfg_attr(not(feature = "mpi"), expect(dead_code))]
crate::cases![
    GIGABYTES:
    ten_gigabytes_are_offered_to_a_paused_worker,
    calls_and_replies_over_two_gibibytes,
];

fn ten_gigabytes_are_offered_to_a_paused_worker(w: &Worker) -> Outcome {
    offer_to_a_paused_worker(w, 10_000_000_000, Duration::from_secs(5))
}

fn all_flood_and_each_handler_sends_two_more(w: &Worker) -> Outcome {
    struct Flood {
        own: State<Flood>,
        /// For each lane, the number of its next call.
        sent: Vec<u32>,
        received: Vec<u32>,
        stack: (usize, usize),
    }
    fn send(w: &Worker, flood: &mut Flood, to: usize, depth: u8) {
        flood.own.send(w, to, receive, (flood.sent[to], depth));
        flood.sent[to] += 1;
    }
    fn receive(w: &Worker, flood: &mut Flood, (number, depth): (u32, u8)) {
        assert_eq!(number, flood.received[w.caller()]);
        flood.received[w.caller()] += 1;
        let here = std::ptr::from_ref(std::hint::black_box(&number)).addr();
        flood.stack = (flood.stack.0.min(here), flood.stack.1.max(here));
        for child in (0..2).filter(|_| depth > 0) {
            send(w, flood, (number as usize + child) % w.size(), depth - 1);
        }
    }

    let roots = scaled(30_000, 600);
    let zeros = vec![0; w.size()];
    let flood = w.state_cyclic(|own| Flood {
        own,
        sent: zeros.clone(),
        received: zeros,
        stack: (usize::MAX, 0),
    })?;
    for root in 0..roots {
        let to = root % w.size();
        let number = flood.with(w, |flood| {
            flood.sent[to] += 1;
            flood.sent[to] - 1
        });
        flood.send(w, to, receive, (number, 4));
    }
    let Flood { received, stack, .. } = flood.into_inner(w)?;
    assert!(
        stack.1 - stack.0 < 16 << 10,
        "handlers ran {} bytes of stack apart",
        stack.1 - stack.0
    );
    assert_eq!(
        w.all_reduce(received.iter().sum::<u32>() as usize, |a, b| a + b)?,
        w.size() * roots * 31
    );
    Ok(())
}

fn a_paused_worker_holds_back_its_senders_but_not_its_neighbours(w: &Worker) -> Outcome {
    offer_to_a_paused_worker(w, scaled(300 << 20, 2 << 20), Duration::from_millis(300))
}

/// Worker 0 floods the last worker, which pauses until its neighbour has answered worker 1.
fn offer_to_a_paused_worker(w: &Worker, bytes: usize, pause: Duration) -> Outcome {
    const CHUNK: usize = 10_000;
    let last = w.size() - 1;
    let received = w.state(0usize)?;
    let offered = w.rank_state(|| AtomicU64::new(0))?;
    let released = w.rank_state(|| AtomicU64::new(0))?;
    let (counter, flag) = (offered.with(w, |a| a.clone()), released.with(w, |a| a.clone()));
    w.barrier()?;
    let before = status_field("VmRSS");
    if w.id() == 0 {
        for _ in 0..bytes / CHUNK {
            received.send(
                w,
                last,
                |_, received, ((), chunk): ((), &[u8])| *received += chunk.len(),
                View((), &[7u8; CHUNK][..]),
            );
            counter.fetch_add(CHUNK as u64, Ordering::SeqCst);
        }
    } else if w.id() == 1 {
        std::thread::sleep(pause);
        assert_eq!(w.call(last - 1, |w, ()| w.id(), ()).wait()?, last - 1);
        assert_eq!(w.call(0, |w, ()| w.id(), ()).wait()?, 0, "a waiting sender serves");
        assert!(counter.load(Ordering::SeqCst) < 1 << 20, "the sender was not held back");
        released.send(
            w,
            w.service_of(w.ranks() - 1),
            |_, flag, ()| flag.store(1, Ordering::SeqCst),
            (),
        );
    } else if w.id() == last {
        compute_until(|| flag.load(Ordering::SeqCst) == 1);
    }
    assert_eq!(received.into_inner(w)?, if w.id() == last { bytes / CHUNK * CHUNK } else { 0 });
    // Alone in a job's process, the runtime is all that could have grown.
    let grown = status_field("VmRSS").saturating_sub(before);
    assert!(w.ranks() == 1 || grown < 32 << 10, "the rank grew by {grown} KiB");
    Ok(())
}

fn try_send_gives_the_argument_back(w: &Worker) -> Outcome {
    let seen = w.state(0u32)?;
    let expect = |_: &Worker, seen: &mut u32, number: u32| {
        assert_eq!(number, *seen);
        *seen += 1;
    };
    // It runs no handlers, so a worker's lane to itself must fill.
    let accepted = (0..1 << 24)
        .find_map(|number| seen.try_send(w, w.id(), expect, number).err())
        .expect("a full lane");
    assert_eq!(
        w.try_send(w.id(), |_, _: String| unreachable!(), "kept".to_owned()),
        Err("kept".to_owned())
    );
    while seen.try_send(w, w.id(), expect, accepted).is_err() {
        w.poll();
    }
    assert_eq!(seen.into_inner(w)?, accepted + 1);
    Ok(())
}

thread_local! {
    static FLOOD_SUM: std::cell::Cell<Option<usize>> = const { std::cell::Cell::new(None) };
}

fn flood_size() -> usize {
    scaled(1_000_000, 50_000)
}

fn a_flood_outlives_the_body_that_sent_it(w: &Worker) -> Outcome {
    FLOOD_SUM.set(Some(0));
    if w.id() >= w.size() / 2 {
        std::thread::sleep(Duration::from_millis(100));
    }
    for number in 0..flood_size() {
        w.send(
            far(w),
            |_, number: usize| FLOOD_SUM.set(FLOOD_SUM.get().map(|sum| sum + number)),
            number,
        );
    }
    Ok(())
}

fn every_call_of_that_flood_ran_once(_: &Worker) -> Outcome {
    assert_eq!(FLOOD_SUM.take(), Some((0..flood_size()).sum()));
    Ok(())
}

fn calls_and_replies_over_two_gibibytes(w: &Worker) -> Outcome {
    const WORDS: u64 = (1 << 28) + 1;
    fn is_intact(words: &[u64]) -> bool {
        words.iter().copied().eq(0..WORDS)
    }

    let log = w.state(Vec::new())?;
    if w.id() == 0 {
        let note = |_: &Worker, log: &mut Vec<u8>, number: u8| log.push(number);
        log.send(w, far(w), note, 1);
        let echo = |_: &Worker, log: &mut Vec<u8>, words: Vec<u64>| {
            log.push(if is_intact(&words) { 2 } else { 0 });
            words
        };
        let reply = log.call(w, far(w), echo, (0..WORDS).collect::<Vec<_>>());
        // Its reply queues behind the large one.
        let small = log.call(w, far(w), note, 3);
        assert!(is_intact(&reply.wait()?));
        small.wait()?;
    }
    assert_eq!(log.into_inner(w)?, if far(w) == 0 { vec![1, 2, 3] } else { vec![] });
    Ok(())
}
