//! Service threads, helper threads, and calls to many.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use rankwire::{ErrorKind, Targets, View, Worker};

use crate::common::suite::{compute_until, scaled};
use crate::common::{Outcome, assert_error};
use crate::errors::quiet_panic;

crate::cases![
    service_threads_answer_while_workers_compute,
    a_rank_state_is_made_once_and_can_be_taken_back,
    helper_threads_may_block,
    calls_to_many_reach_each_target_once,
    calls_to_many_keep_their_order,
    a_computing_worker_holds_back_send_all_but_delays_no_other_target,
];

fn service_threads_answer_while_workers_compute(w: &Worker) -> Outcome {
    let pings = w.rank_state(|| AtomicUsize::new(0))?;
    let own = pings.with(w, |pings| pings.clone());
    w.barrier()?;
    if w.id() == 0 {
        for (rank, expected) in (0..w.ranks()).flat_map(|rank| (0..3).map(move |nth| (rank, nth))) {
            assert_eq!(
                pings
                    .call(
                        w,
                        w.service_of(rank),
                        |_, pings, ()| pings.fetch_add(1, Ordering::SeqCst),
                        ()
                    )
                    .wait()?,
                expected
            );
        }
    }
    compute_until(|| own.load(Ordering::SeqCst) == 3);
    Ok(())
}

fn a_rank_state_is_made_once_and_can_be_taken_back(w: &Worker) -> Outcome {
    let maker = w.rank_state(|| w.id())?;
    let mine = maker.into_inner(w)?;
    assert_eq!(*mine, w.rank() * w.workers());
    assert_eq!(w.all_reduce(Arc::strong_count(&mine), usize::max)?, w.workers());
    assert_error(maker.call(w, w.service_of(0), |_, _, ()| (), ()).wait(), ErrorKind::State, &[]);
    Ok(())
}

fn helper_threads_may_block(w: &Worker) -> Outcome {
    // No call can return until one from every worker is blocked in it.
    let gate = w.rank_state(|| Barrier::new(w.size()))?;
    let led = gate.call_helper(w, w.ranks() - 1, |gate, ()| gate.wait().is_leader(), ()).wait()?;
    assert_eq!(w.all_reduce(usize::from(led), |a, b| a + b)?, 1);
    assert_error(
        w.call_helper(0, |()| -> u8 { quiet_panic("disk on fire") }, ()).wait(),
        ErrorKind::Handler,
        &["disk on fire"],
    );
    Ok(())
}

fn calls_to_many_reach_each_target_once(w: &Worker) -> Outcome {
    let choices = [
        (Targets::Workers, (0..w.size()).collect::<Vec<_>>()),
        (Targets::WorkerOfEachRank(1), (0..w.ranks()).map(|rank| rank * w.workers() + 1).collect()),
        (Targets::Services, (0..w.ranks()).map(|rank| w.service_of(rank)).collect()),
    ];
    let payload = vec![1u64; scaled(20_000, 600)];
    for (targets, ids) in choices {
        let sum = |w: &Worker, (head, words): (u8, &[u64])| {
            (w.id(), w.caller(), words.iter().sum::<u64>() + u64::from(head))
        };
        let expected: Vec<_> =
            ids.iter().map(|&id| (id, w.id(), payload.len() as u64 + 5)).collect();
        assert_eq!(w.call_all(targets, sum, View(5u8, &payload[..])).wait()?, expected);
        assert_eq!(w.call_all(targets, |_, ()| (), ()).wait()?.len(), ids.len());
    }
    let last_fails = |w: &Worker, ()| {
        if w.id() == w.size() - 1 {
            quiet_panic("not me")
        }
    };
    assert_error(
        w.call_all(Targets::Workers, last_fails, ()).wait(),
        ErrorKind::Handler,
        &[&format!("worker {}", w.size() - 1), "not me"],
    );

    let names = w.state(w.id().to_string())?;
    assert_eq!(
        names.call_all(w, Targets::Workers, |_, name, ()| name.clone(), ()).wait()?,
        w.all_gather(w.id().to_string())?
    );
    names.send_all(w, Targets::Services, |_, _, ()| unreachable!("they have no such state"), ());
    assert_error(w.barrier(), ErrorKind::State, &["rank_state"]);
    Ok(())
}

fn calls_to_many_keep_their_order(w: &Worker) -> Outcome {
    let next = w.state(vec![0usize; w.size()])?;
    let expect = |w: &Worker, next: &mut Vec<usize>, number: usize| {
        assert_eq!(next[w.caller()], number);
        next[w.caller()] += 1;
    };
    let count = scaled(2000, 30);
    for number in 0..count {
        match number % 3 {
            0 => drop(next.call_all(w, Targets::Workers, expect, number)),
            _ => next.send_all(w, Targets::Workers, expect, number),
        }
    }
    assert_eq!(next.into_inner(w)?, vec![count; w.size()]);
    Ok(())
}

fn a_computing_worker_holds_back_send_all_but_delays_no_other_target(w: &Worker) -> Outcome {
    const CALLS: usize = 600;
    let (last, heard) = (w.size() - 1, w.state(0usize)?);
    let released = w.rank_state(|| AtomicUsize::new(0))?;
    let sent = w.rank_state(|| AtomicUsize::new(0))?;
    let (flag, counter) = (released.with(w, |a| a.clone()), sent.with(w, |a| a.clone()));
    w.barrier()?;
    if w.id() == 0 {
        for _ in 0..CALLS {
            heard.send_all(w, Targets::Workers, |_, heard, ()| *heard += 1, ());
            counter.fetch_add(1, Ordering::SeqCst);
        }
    } else if w.id() == last {
        compute_until(|| flag.load(Ordering::SeqCst) == 1);
    } else if w.id() == last - 1 {
        w.wait_until(|| heard.with(w, |heard| *heard >= 200))?;
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert!(
            sent.call(w, w.service_of(0), |_, sent, ()| sent.load(Ordering::SeqCst), ()).wait()?
                < CALLS
        );
        flag.store(1, Ordering::SeqCst);
    }
    assert_eq!(heard.into_inner(w)?, CALLS);
    Ok(())
}
