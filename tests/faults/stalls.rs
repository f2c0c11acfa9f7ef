//! Stalls that no sleeping waiter would notice, and the limit that ends a stalled job.

use std::time::{Duration, Instant};

use rankwire::testing::Job;
use rankwire::{Config, ErrorKind, Targets, Worker};
use tracing::Level;

use crate::common::events::Log;
use crate::common::{Outcome, assert_error, with_time_limit};

const STALL_TIME: Duration = Duration::from_millis(100);

fn forever() -> ! {
    loop {
        std::thread::park();
    }
}

/// "file:line", for the line so far below the caller's.
#[track_caller]
fn site(lines_below: u32) -> String {
    format!("{}:{}", file!(), std::panic::Location::caller().line() + lines_below)
}

/// Runs a job that never ends, on both transports, until its reports have had all of `lines`.
fn reports(config: Config, lines: &[&str], body: fn(&Worker) -> Outcome) {
    for transport in ["shm", "mpi"] {
        let job =
            Job::new(3).env("RANKWIRE_TRANSPORT", transport).time_limit(Duration::from_secs(30));
        job.expect_failure().expect_output("the report is whole").main(|| {
            let log = Log::default();
            std::thread::scope(|scope| {
                scope.spawn(|| log.exit_once_it_has(lines));
                log.during(Level::WARN, || {
                    rankwire::run(config.clone().stall_time(STALL_TIME), body)
                })
            })?;
            Ok(())
        });
    }
}

fn heartbeat(w: &Worker) -> Outcome {
    w.call_all(Targets::Workers, |_, ()| (), ()).wait()?;
    let start = Instant::now();
    Ok(w.wait_until(|| start.elapsed() > STALL_TIME / 10)?)
}

#[test]
fn unrelated_calls_do_not_hide_a_wait() {
    let waiting = format!("workers 0-1: waiting in barrier at {}", site(3));
    reports(Config::new(), &["Calls still flow", "not entered barrier: worker 2", &waiting], |w| {
        if w.id() < 2 {
            w.barrier()?;
        }
        loop {
            heartbeat(w)?;
        }
    });
}

#[test]
fn workers_that_are_all_stuck_in_handlers_are_reported_with_the_line_that_sent_each() {
    let sent = format!("{{{{closure}}}} for worker 0 (rank 0), sent at {}", site(4));
    reports(Config::new(), &["no progress", "workers 0-2: running", &sent], |w| {
        // Worker 0 calls itself last.
        for to in (0..w.size()).rev().filter(|_| w.id() == 0) {
            w.send(to, |_, ()| forever(), ());
            w.flush();
        }
        loop {
            w.poll();
        }
    });
}

#[test]
fn stuck_async_handlers_tasks_and_callbacks_are_reported() {
    async fn stuck_later(w: &Worker, (): ()) -> Outcome {
        w.spawn(async |_| ()).await?;
        forever()
    }
    let sent = format!("stuck_later for worker 0 (rank 0), sent at {}", site(3));
    reports(Config::new(), &[&sent, "running a local task", "running a callback"], |w| {
        match w.id() {
            0 => drop(w.call_async(0, stuck_later, ())),
            1 => drop(w.spawn(async |_| forever())),
            _ => w.call(2, |_, ()| (), ()).then(|_, _| forever()),
        }
        Ok(w.wait_until(|| false)?)
    });
}

#[test]
fn workers_that_all_poll_are_reported() {
    reports(Config::new(), &["workers 0-2: polling"], |w| {
        loop {
            w.poll();
        }
    });
}

#[test]
fn a_wait_that_never_sleeps_is_reported() {
    let waiting = format!("waiting in all_reduce at {}", site(4));
    let config = Config::new().spin_time(Duration::from_secs(3600));
    reports(config, &["waiting for the condition of wait_until", &waiting], |w| {
        if w.id() > 0 {
            w.all_reduce(1, |a, b| a + b)?;
        }
        Ok(w.wait_until(|| false)?)
    });
}

fn pass_on(w: &Worker, (): ()) {
    w.send((w.id() + 1) % w.size(), pass_on, ());
}

#[test]
fn a_barrier_that_an_endless_chain_of_calls_holds_is_reported() {
    let waiting = format!("waiting in barrier at {}", site(3));
    reports(Config::new(), &["Calls still flow", &waiting], |w| {
        pass_on(w, ());
        Ok(w.barrier()?)
    });
}

#[test]
fn while_calls_flow_reports_grow_rarer() {
    with_time_limit(|| {
        let log = Log::default();
        let lasted = || -> Vec<f64> {
            let text = log.text();
            let times = text.split("a wait has lasted ").skip(1);
            let seconds = |rest: &str| {
                let (number, unit) = rest.split_at(rest.find(['m', 's']).unwrap());
                number.parse::<f64>().unwrap() / if unit.starts_with('m') { 1000.0 } else { 1.0 }
            };
            times.map(seconds).collect()
        };
        let config = Config::new().standalone().workers(2).stall_time(STALL_TIME);
        log.during(Level::WARN, || {
            rankwire::run(config, |w| {
                while w.id() == 0 && lasted().len() < 4 {
                    heartbeat(w)?;
                }
                Ok(())
            })
        })?;
        // The figures are rounded to a tenth.
        assert!(lasted().windows(2).all(|pair| pair[1] > 1.8 * pair[0]), "{}", log.text());
        Ok(())
    });
}

#[test]
fn the_stall_limit_aborts_a_job_with_a_last_report() {
    let limited = |ranks| {
        Job::new(ranks).env("RANKWIRE_STALL_LIMIT", "2s").expect_failure().expect_output(
            "aborting the job: the job has stalled for longer than RANKWIRE_STALL_LIMIT",
        )
    };
    limited(2)
        .expect_output("not entered barrier: worker 1")
        .run(|w| if w.id() == 1 { forever() } else { Ok(w.barrier()?) });
    // Alone, it would return the error, but this worker never comes back.
    limited(1)
        .expect_output("running")
        .run(|w| Ok(w.call(0, |_, ()| -> u8 { forever() }, ()).wait().map(drop)?));

    with_time_limit(|| {
        let config = Config::new().standalone().workers(2).stall_limit(STALL_TIME);
        let outcome = rankwire::run(config, |w| Ok(w.wait_until(|| false)?));
        assert_error(outcome, ErrorKind::Failed, &["RANKWIRE_STALL_LIMIT", "wait_until"]);
        Ok(())
    });
}

#[test]
fn the_stall_limit_spares_a_long_wait_while_calls_flow() {
    with_time_limit(|| {
        let (start, limit) = (Instant::now(), Duration::from_secs(1));
        rankwire::run(Config::new().standalone().workers(2).stall_limit(limit), |w| {
            while w.id() == 0 && start.elapsed() < 3 * limit {
                heartbeat(w)?;
            }
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn the_stall_limit_spares_one_batch_of_slow_calls() {
    with_time_limit(|| {
        let limit = Duration::from_secs(1);
        rankwire::run(Config::new().standalone().workers(1).stall_limit(limit), |w| {
            let naps = w.state(0)?;
            let nap = |_: &Worker, naps: &mut u32, time: Duration| {
                std::thread::sleep(time);
                *naps += 1;
            };
            naps.with(w, |_| (0..60).for_each(|_| naps.send(w, 0, nap, limit / 20)));
            assert_eq!(naps.into_inner(w)?, 60);
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_wait_for_what_a_failed_send_would_have_done_ends_with_its_error() {
    with_time_limit(|| {
        rankwire::run(Config::new().standalone().stall_time(STALL_TIME), |w| {
            let gone = w.state(())?;
            gone.into_inner(w)?;
            gone.send(w, 0, |_, (), ()| (), ());
            assert_error(w.block_on(std::future::pending::<u8>()), ErrorKind::State, &["dropped"]);
            Ok(())
        })?;
        Ok(())
    });
}
