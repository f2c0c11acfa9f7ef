//! The collectives that return a `Reply`. `all_forms` checks their results.

use std::sync::Arc;

use rankwire::{ErrorKind, Worker};

use crate::common::suite::{compute_until, far, scaled};
use crate::common::{Outcome, assert_error};

crate::cases![
    a_large_one_finishes_while_all_workers_compute,
    tasks_start_and_await_them_and_a_barrier_waits,
    many_are_under_way_on_overlapping_teams,
    a_mismatch_fails_only_its_own_collective,
];

fn a_large_one_finishes_while_all_workers_compute(w: &Worker) -> Outcome {
    let mut values = w.buffer::<u32>(scaled(1 << 20, 20_000))?;
    values.fill(1);
    // The function is dropped when the collective has ended.
    let running = Arc::new(());
    let held = running.clone();
    let add = move |a, b| {
        let _ = &held;
        a + b
    };
    let sums = w.nonblocking().all_reduce_slice(values, add);
    compute_until(|| Arc::strong_count(&running) == 1);
    assert!(sums.wait()?.iter().all(|&sum| sum == w.size() as u32));
    Ok(())
}

fn tasks_start_and_await_them_and_a_barrier_waits(w: &Worker) -> Outcome {
    let (first, result) = (w.nonblocking().all_reduce(1, |a, b| a + b), w.state(Vec::new())?);
    drop(w.spawn(async move |w| {
        let size: usize = first.await.unwrap();
        let all = w.nonblocking().all_gather(size + w.id()).await.unwrap();
        result.with(w, |result| *result = all);
    }));
    assert!(result.into_inner(w)?.into_iter().eq(w.size()..2 * w.size()));

    let on_service = |w: &Worker, ()| {
        let error = async |w: &Worker| w.nonblocking().sync().await.unwrap_err().to_string();
        drop(w.spawn(async move |w| assert!(error(w).await.contains("are for workers"))));
    };
    w.send(w.service_of(w.rank()), on_service, ());
    Ok(())
}

/// Only each team's own order is the same on all its members.
fn many_are_under_way_on_overlapping_teams(w: &Worker) -> Outcome {
    let mut teams = [w.split(w.id() % 2, 0)?, w.split(w.id() / 2, 0)?, w.split(0, far(w))?];
    teams.rotate_left(w.id() % 3);
    let mut replies = Vec::new();
    for (team, nth) in
        teams.iter().flat_map(|team| (0..scaled(100, 18)).map(move |nth| (team, nth)))
    {
        let values = vec![nth; if nth % 17 == 0 { 5000 } else { 1 }];
        replies
            .push((team.nonblocking(w).all_reduce_slice(values, |a, b| a + b), nth * team.size()));
    }
    assert_eq!(w.all_reduce(1, |a, b| a + b)?, w.size());
    for (reply, expected) in replies.into_iter().rev() {
        assert!(reply.wait()?.iter().all(|&sum| sum == expected));
    }
    Ok(())
}

fn a_mismatch_fails_only_its_own_collective(w: &Worker) -> Outcome {
    let (later, add) = (w.nonblocking(), |a: usize, b| a + b);
    let before = later.all_reduce(1, add);
    let wrong = if far(w) == 0 { later.scan(1, add) } else { later.all_reduce(1, add) };
    let without_value = later.broadcast::<u8>(1, None);
    let after = later.all_reduce(2, add);
    assert_error(wrong.wait(), ErrorKind::Mismatch, &["scan", "all_reduce", "worker"]);
    assert_error(without_value.wait(), ErrorKind::Usage, &["worker 1", "passed None"]);
    assert_eq!((before.wait()?, after.wait()?), (w.size(), 2 * w.size()));
    Ok(())
}
