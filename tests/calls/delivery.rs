//! Once, in order, on the thread named.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rankwire::{Ref, State, View, Worker};

use crate::common::Outcome;
use crate::common::suite::{compute_until, far, scaled};

crate::cases![
    each_thread_runs_its_own_calls,
    every_kind_of_argument,
    sizes_around_each_threshold_keep_their_order,
    random_trees_are_counted_exactly_at_every_barrier,
    a_call_after_a_barrier_misses_the_old_phase,
    a_batch_leaves_while_its_sender_computes,
    pauses_around_the_spin_limit_lose_no_wake_up,
    handlers_run_only_inside_the_runtime_and_never_nested,
    states_come_and_go_across_the_wrap,
];

#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), expect(dead_code))]
crate::cases![ADDRESSING: each_thread_runs_its_own_calls];

fn each_thread_runs_its_own_calls(w: &Worker) -> Outcome {
    assert_eq!(
        (w.id(), w.size(), w.caller()),
        (w.rank() * w.workers() + w.index(), w.ranks() * w.workers(), w.id())
    );
    let thread = w.state(std::thread::current().id())?;
    let identify = |w: &Worker, thread: &mut _, padding: Vec<u8>| {
        (w.id(), w.caller(), *thread == std::thread::current().id(), padding.len())
    };
    for padding in [0, 3000] {
        let replies: Vec<_> =
            (0..w.size()).map(|to| thread.call(w, to, identify, vec![0u8; padding])).collect();
        for (to, reply) in replies.into_iter().enumerate() {
            assert_eq!(reply.wait()?, (to, w.id(), true, padding));
        }
    }
    for rank in 0..w.ranks() {
        let service = w.service_of(rank);
        assert!(service >= w.size() && w.rank_of(service) == rank);
        assert_eq!(w.call(service, |w, ()| (w.id(), w.rank()), ()).wait()?, (service, rank));
    }
    Ok(())
}

fn every_kind_of_argument(w: &Worker) -> Outcome {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(64))]
    struct Line([u8; 64]);

    fn named(_: &Worker, (a, b): (u8, String)) -> String {
        b.repeat(a.into())
    }

    fn generic<T: rankwire::Wire>(w: &Worker, value: T) -> rankwire::Result<T> {
        w.call(far(w), |_, value: T| value, value).wait()
    }

    let to = far(w);
    assert_eq!(w.call(to, named, (2, "ab".to_owned())).wait()?, "abab");
    assert_eq!((generic(w, Some(-1.5f32))?, generic(w, vec![(); 3])?), (Some(-1.5), vec![(); 3]));
    assert_eq!(
        w.call(to, |_, words: Vec<String>| words.concat(), Ref(&vec!["a".to_owned(); 3])).wait()?,
        "aaa"
    );
    assert_eq!(
        w.call(to, |_, (n, text): (u8, &str)| text.repeat(n.into()), View(2u8, "é")).wait()?,
        "éé"
    );
    assert_eq!(
        w.call(to, |_, ((), units): ((), &[()])| units.len(), View((), &[(); 7][..])).wait()?,
        7
    );
    // The head's length moves the payload through every misalignment.
    for head in (0..9).map(|len| "x".repeat(len)) {
        let words = w.call(
            to,
            |_, (_, words): (String, &[u64])| words.to_vec(),
            View(head.clone(), &[1u64, 2, 3][..]),
        );
        let inspect = |_: &Worker, (_, lines): (String, &[Line])| {
            (lines.as_ptr().addr() % 64, lines[1].0[63])
        };
        let lines = w.call(to, inspect, View(head, &[Line([1; 64]), Line([2; 64])][..]));
        assert_eq!((words.wait()?, lines.wait()?), (vec![1, 2, 3], (0, 2)));
    }
    let count = w.state(0)?;
    (0..40_000).for_each(|_| count.send(w, to, |_, count, ()| *count += 1, ()));
    assert_eq!(count.into_inner(w)?, 40_000);
    Ok(())
}

fn sizes_around_each_threshold_keep_their_order(w: &Worker) -> Outcome {
    fn pattern(len: usize) -> Vec<u8> {
        (0..len).map(|i| (i ^ i >> 8 ^ len) as u8).collect()
    }
    fn accept(next: &mut usize, number: usize, bytes: &[u8]) {
        assert!(
            number == *next && bytes == pattern(bytes.len()),
            "call {number} of {} bytes came as {next}",
            bytes.len()
        );
        *next += 1;
    }

    // A cache line, inline sends, and the batches and packets of each transport at both lane
    // sizes. The sweep below each one covers every length of header.
    let thresholds: &[usize] =
        &[64, 220, 512, 960, 1024, 2048, 4096, 15_360, 16_384, 32_768, 65_536];
    let around = |&threshold: &usize| {
        (threshold - 64..=threshold + 1).step_by(if threshold > 4096 { scaled(1, 13) } else { 1 })
    };
    let sizes: Vec<_> =
        thresholds.iter().flat_map(around).chain([scaled(5 << 20, 300_000), 0]).collect();
    let next = w.state(0usize)?;
    if w.id() == 0 {
        let mut replies = Vec::new();
        for (nth, &len) in sizes.iter().enumerate() {
            next.send(
                w,
                far(w),
                |_, next, (number, bytes)| accept(next, number, bytes),
                View(2 * nth, &pattern(len)[..]),
            );
            // Alone in its frame, a call meets each threshold exactly.
            w.flush();
            let echo = |_: &Worker, next: &mut usize, (number, bytes): (usize, Vec<u8>)| {
                accept(next, number, &bytes);
                bytes
            };
            replies.push(next.call(w, far(w), echo, (2 * nth + 1, pattern(len))));
            w.flush();
        }
        for (reply, &len) in replies.into_iter().zip(&sizes) {
            assert!(reply.wait()? == pattern(len), "the reply of {len} bytes");
        }
    }
    assert_eq!(next.into_inner(w)?, if far(w) == 0 { 2 * sizes.len() } else { 0 });
    Ok(())
}

fn random_trees_are_counted_exactly_at_every_barrier(w: &Worker) -> Outcome {
    fn children(seed: u64, depth: u32) -> impl Iterator<Item = u64> {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..if depth == 0 { 0 } else { random.u8(..4) }).map(move |_| random.u64(..))
    }
    fn size(seed: u64, depth: u32) -> u64 {
        1 + children(seed, depth).map(|child| size(child, depth - 1)).sum::<u64>()
    }
    fn grow(w: &Worker, (nodes, seed, depth): (State<u64>, u64, u32)) {
        if w.id() >= w.size() {
            // A detour through a service thread, which the barrier must see through.
            return w.send(seed as usize % w.size(), grow, (nodes, seed, depth));
        }
        nodes.with(w, |nodes| *nodes += 1);
        for child in children(seed, depth) {
            w.send(
                (child >> 32) as usize % (w.size() + w.ranks()),
                grow,
                (nodes, child, depth - 1),
            );
        }
    }

    let nodes = w.state(0u64)?;
    for round in 0..scaled(150, 5) {
        let seed = |id: usize| (round * 1000 + id) as u64;
        w.send(far(w), grow, (nodes, seed(w.id()), 6));
        w.barrier()?;
        let here = nodes.with(w, std::mem::take);
        assert_eq!(
            w.all_reduce(here, |a, b| a + b)?,
            (0..w.size()).map(|id| size(seed(id), 6)).sum::<u64>()
        );
    }
    Ok(())
}

fn a_call_after_a_barrier_misses_the_old_phase(w: &Worker) -> Outcome {
    let phase = w.state(0usize)?;
    for round in 1..=scaled(500, 15) {
        w.barrier()?;
        phase.with(w, |phase| *phase = round);
        for to in 0..w.size() {
            phase.send(w, to, |_, phase, round: usize| assert_eq!(*phase, round), round);
        }
        let through_service = |w: &Worker, (phase, round): (State<usize>, usize)| {
            phase.send(
                w,
                round % w.size(),
                |_, phase, round: usize| assert_eq!(*phase, round),
                round,
            );
        };
        w.send(w.service_of(round % w.ranks()), through_service, (phase, round));
        w.flush();
    }
    Ok(())
}

fn a_batch_leaves_while_its_sender_computes(w: &Worker) -> Outcome {
    let ran = w.rank_state(|| AtomicBool::new(false))?;
    // After the pause the flusher has gone to sleep, and the send must wake it.
    for pause in [0, 0, 100] {
        if w.id() == 0 {
            let flag = ran.with(w, |flag| flag.clone());
            std::thread::sleep(Duration::from_millis(pause));
            let report = |w: &Worker, ran: State<std::sync::Arc<AtomicBool>>| {
                ran.send(w, w.service_of(0), |_, flag, ()| flag.store(true, Ordering::SeqCst), ());
            };
            w.send(far(w), report, ran);
            compute_until(|| flag.swap(false, Ordering::SeqCst));
        }
        w.barrier()?;
    }
    Ok(())
}

fn pauses_around_the_spin_limit_lose_no_wake_up(w: &Worker) -> Outcome {
    fn pause(nanoseconds: u64) {
        let start = Instant::now();
        while start.elapsed() < Duration::from_nanos(nanoseconds) {}
    }

    if w.id() == 0 {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..scaled(3000, 100) {
            pause(random.u64(80_000..130_000));
            let nanoseconds = random.u64(80_000..130_000);
            let slow_echo = |_: &Worker, nanoseconds: u64| {
                pause(nanoseconds);
                nanoseconds
            };
            assert_eq!(w.call(far(w), slow_echo, nanoseconds).wait()?, nanoseconds);
        }
    }
    Ok(())
}

fn handlers_run_only_inside_the_runtime_and_never_nested(w: &Worker) -> Outcome {
    let log = w.state(Vec::new())?;
    let note =
        |w: &Worker, (log, text): (State<Vec<String>>, String)| log.with(w, |log| log.push(text));
    log.with(w, |entries| {
        w.send(w.id(), note, (log, "after the borrow".to_owned()));
        w.flush();
        w.poll();
        entries.push("borrow".to_owned());
    });
    std::thread::sleep(Duration::from_millis(5));
    assert_eq!(log.with(w, |log| log.len()), 1);
    let outer = move |w: &Worker, log: State<Vec<String>>| {
        w.send(w.id(), note, (log, "inner".to_owned()));
        w.flush();
        w.poll();
        note(w, (log, "outer".to_owned()));
    };
    w.send(w.id(), outer, log);
    while log.with(w, |log| log.len()) < 4 {
        w.poll();
        std::thread::yield_now();
    }
    assert_eq!(log.into_inner(w)?, ["borrow", "after the borrow", "outer", "inner"]);
    Ok(())
}

fn states_come_and_go_across_the_wrap(w: &Worker) -> Outcome {
    struct Ring {
        own: State<Ring>,
        visits: usize,
    }
    fn pass(w: &Worker, ring: &mut Ring, hops: usize) {
        ring.visits += 1;
        if hops > 1 {
            ring.own.send(w, (w.id() + 1) % w.size(), pass, hops - 1);
        }
    }

    for _ in 0..5 {
        let ring = w.state_cyclic(|own| Ring { own, visits: 0 })?;
        ring.send(w, w.id(), pass, w.size());
        assert_eq!(ring.into_inner(w)?.visits, w.size());
    }
    Ok(())
}
