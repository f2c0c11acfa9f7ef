//! Errors, deadlocks, cut links and stopped ranks.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use rankwire::testing::Simulation;
use rankwire::{BoxError, Config, ErrorKind, Transport, Worker};

const HOUR: Duration = Duration::from_secs(3600);

/// Returns the message of the panic that `test` must end with.
pub fn panic_of(test: impl FnOnce()) -> String {
    let panic = panic::catch_unwind(AssertUnwindSafe(test)).expect_err("it should have panicked");
    let text = panic.downcast_ref::<&str>().map(|&text| text.to_owned());
    text.unwrap_or_else(|| *panic.downcast().unwrap())
}

/// Requires some seeds to fail with an error of this kind that has all of `words`.
#[track_caller]
pub fn assert_fails(
    cluster: Simulation,
    kind: ErrorKind,
    words: &[&str],
    body: impl Fn(&Worker) -> Result<(), BoxError> + Sync,
) {
    for seed in 0..4 {
        let error = cluster.run_seed(seed, &body).error().cloned();
        crate::common::assert_error(error.map_or(Ok(()), Err), kind, words);
    }
}

fn ping(w: &Worker, to: usize) -> rankwire::Reply<()> {
    w.call(to, |_, ()| (), ())
}

#[test]
fn the_first_error_ends_workers_that_ignore_theirs() {
    let words = ["worker 3 (rank 1) failed: setting up"];
    assert_fails(Simulation::new(3).workers(2), ErrorKind::Failed, &words, |w| {
        loop {
            match w.id() {
                0 => drop(w.barrier()),
                1 => w.poll(),
                2 => w.send(0, |_, ()| (), ()),
                3 => return Err(crate::common::layered_error()),
                _ => _ = w.try_send(0, |_, ()| (), ()),
            }
        }
    });
}

#[test]
fn a_deadlock_gives_the_stall_report() {
    let words = [
        "stall report: a wait has made no progress",
        "not entered barrier: workers 1-2",
        "worker 1 (rank 1) on host0: waiting for the future of block_on",
        "worker 2 (rank 2) on host1: polling, with no call coming or going",
        "waiting in barrier at tests/simulation/failures.rs",
    ];
    assert_fails(Simulation::new(4).hosts(2), ErrorKind::Failed, &words, |w| match w.id() {
        1 => Ok(w.block_on(std::future::pending())?),
        2 => loop {
            w.poll();
        },
        _ => Ok(w.barrier()?),
    });
}

#[test]
fn a_job_of_one_worker_deadlocks_too() {
    let words = ["waiting for the condition of wait_until"];
    assert_fails(Simulation::new(1), ErrorKind::Failed, &words, |w| Ok(w.wait_until(|| false)?));
}

#[test]
fn a_cut_link_fails_the_job_and_names_the_peer() {
    for transport in [Transport::Verbs, Transport::Mpi] {
        let cluster = Simulation::new(3).hosts(3).config(Config::new().transport(transport));
        let cut = cluster.cut_link(2, 0, Duration::from_millis(50));
        let words = ["on host0", "on host2", "the link is cut"];
        assert_fails(cut, ErrorKind::Transport, &words, |w| {
            loop {
                let buffer = w.buffer_from(&[0u8; 100])?;
                w.call((w.id() + 1) % 3, |_, _: rankwire::Buffer<u8>| (), buffer).wait()?;
            }
        });
    }
}

#[test]
fn faults_that_come_after_the_job_do_no_harm() {
    // The idle helper lives until after that time.
    let late = Duration::from_millis(400);
    let cluster = Simulation::new(2).hosts(2).seeds(0..4).cut_link(0, 1, late);
    let cluster = cluster.stop_rank(1, late..Duration::MAX);
    cluster.run(|w| Ok(w.call_helper(1 - w.id(), |()| (), ()).wait()?));
}

#[test]
fn the_only_rank_may_be_stopped_for_long() {
    Simulation::new(1).seeds(0..4).stop_rank(0, Duration::ZERO..HOUR).run(|w| Ok(w.barrier()?));
}

#[test]
fn a_rank_that_stays_stopped_is_named() {
    let cluster = Simulation::new(3).stop_rank(1, Duration::ZERO..Duration::MAX);
    let words = ["no answer from rank 1: stopped"];
    assert_fails(cluster, ErrorKind::Failed, &words, |w| Ok(w.barrier()?));

    let alone = Simulation::new(1).stop_rank(0, Duration::ZERO..Duration::MAX);
    let words = ["no thread can run", "in rank 0, which is stopped"];
    assert_fails(alone, ErrorKind::Failed, &words, |w| Ok(w.barrier()?));
}

#[test]
fn an_hour_of_waiting_for_a_stopped_rank_is_virtual() {
    let config = Config::new().stall_limit(2 * HOUR);
    let cluster = Simulation::new(2).config(config).stop_rank(1, Duration::ZERO..HOUR);
    for seed in 0..4 {
        let outcome = cluster.run_seed(seed, |w| {
            if w.id() == 0 {
                let error = ping(w, 1).timeout(HOUR / 2).wait().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Timeout);
                ping(w, 1).timeout(HOUR).wait()?;
            }
            Ok(())
        });
        assert!(outcome.error().is_none(), "{outcome:?}");
        assert!((HOUR..HOUR + Duration::from_secs(1)).contains(&outcome.elapsed()), "{outcome:?}");
    }
}

#[test]
fn an_expected_error_must_come() {
    let cluster = Simulation::new(2).seeds(0..3).expect_error("no luck");
    cluster.clone().run(|_| Err("no luck".into()));
    assert!(panic_of(|| cluster.clone().run(|_| Ok(()))).contains("the job succeeded"));
    assert!(panic_of(|| cluster.run(|_| Err("other".into()))).contains("lacks \"no luck\""));
}
