//! Stall reports, the summary, the log and the timeline.

use std::path::Path;
use std::time::Duration;

use rankwire::testing::Job;
use rankwire::{Config, ErrorKind, Runtime, Worker};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tracing::Level;

use crate::common::events::{Log, logged};
use crate::common::suite::compute_until;
use crate::common::{assert_error, launcher_rank};

fn stalling(ranks: usize) -> Job {
    Job::new(ranks).env("RANKWIRE_STALL_TIME", "100ms")
}

#[test]
fn a_stall_report_names_who_waits_for_what_and_the_lanes_that_differ() {
    fn stuck_handler(_: &Worker, (): ()) {
        loop {
            std::thread::park();
        }
    }
    let lines = [
        "not entered barrier: workers 0, 3",
        "waiting for a reply from the service thread of rank 1",
        "running faults::reports::a_stall_report_names_who_waits_for_what_and_the_lanes_that_differ::stuck_handler for worker 0 (rank 0)",
        "in the program's own code",
        "workers 1-2: waiting in barrier",
        "lane from worker 0 (rank 0) to worker 3 (rank 1): 5 calls sent, 0 run",
    ];
    for transport in ["shm", "mpi"] {
        let job = stalling(2).workers(2).env("RANKWIRE_TRANSPORT", transport);
        job.expect_failure().expect_output("the report is whole").main(|| {
            let log = Log::default();
            log.during(Level::WARN, || {
                rankwire::run(Config::new(), |w| {
                    match w.id() {
                        0 => {
                            (0..5).for_each(|_| w.send(3, |_, ()| (), ()));
                            let _never = w.call(w.service_of(1), stuck_handler, ());
                            let log = log.clone();
                            std::thread::spawn(move || log.exit_once_it_has(&lines));
                            _never.wait()?;
                        }
                        3 => compute_until(|| false),
                        _ => w.barrier()?,
                    }
                    Ok(())
                })
            })?;
            Ok(())
        });
    }
}

#[test]
fn a_stall_report_names_a_rank_that_is_stopped() {
    stalling(2).main(|| {
        let log = Log::default();
        log.during(Level::WARN, || {
            rankwire::run(Config::new(), |w| {
                let other = Pid::from_raw(w.all_gather(std::process::id() as i32)?[1]).unwrap();
                if w.id() == 0 {
                    kill_process(other, Signal::STOP)?;
                    w.wait_until(|| log.text().contains("no answer from rank 1"))?;
                    kill_process(other, Signal::CONT)?;
                }
                Ok(())
            })
        })?;
        Ok(())
    });
}

#[test]
fn a_rank_that_never_starts_the_runtime_is_no_silent_hang() {
    stalling(2).expect_failure().expect_output("the report is whole").main(|| {
        let _mpi = rankwire::mpi::initialize();
        if launcher_rank() == 1 {
            compute_until(|| false);
        }
        let log = Log::default();
        let watched = log.clone();
        std::thread::spawn(move || watched.exit_once_it_has(&["for the other ranks to start"]));
        Ok(log.during(Level::WARN, || Runtime::init(Config::new())).map(drop)?)
    });
}

fn counted(_: &Worker, _: u64) {}

fn send_a_hundred(w: &Worker) -> crate::common::Outcome {
    (0..100 * w.id() as u64).for_each(|n| w.send(0, counted, n));
    Ok(w.barrier()?)
}

#[test]
fn the_summary_adds_up_the_counters_of_all_ranks() {
    let row = format!("  {:<24} {:>15} {:>22} {:>22}", "calls sent", 300, "0 (0)", "200 (2)");
    Job::new(3).env("RANKWIRE_SUMMARY", "on").expect_output(&row).run(|w| {
        send_a_hundred(w)?;
        let stats = w.stats();
        let expected = [(0, 300), (100, 0), (200, 0)][w.id()];
        assert_eq!((stats.calls_sent, stats.calls_run), expected);
        Ok(())
    });
}

#[test]
fn spans_carry_rank_and_worker_to_the_variable_or_to_the_programs_subscriber() {
    let span = "collective{rank=1 worker=3 name=\"barrier\"}";
    Job::new(2).workers(2).env("RANKWIRE_LOG", "debug").expect_output(span).run(send_a_hundred);
    Job::new(2).workers(2).env("RANKWIRE_LOG", "off").main(|| {
        let (result, log) = logged(Level::TRACE, || rankwire::run(Config::new(), send_a_hundred));
        let expected = ["reports::counted", span][launcher_rank()];
        assert!(log.contains(expected), "{log}");
        Ok(result.map(drop)?)
    });
}

#[test]
fn the_timeline_has_every_worker_of_every_rank() {
    let path =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("timeline-{}", std::process::id()));
    Job::new(2).workers(2).env("RANKWIRE_TIMELINE", path.to_str().unwrap()).main(|| {
        let _mpi = rankwire::mpi::initialize();
        let nowhere = Runtime::init(Config::new().timeline("/no/such/folder/file"));
        assert_error(nowhere, ErrorKind::Config, &["RANKWIRE_TIMELINE=/no/such/folder/file"]);
        rankwire::run(Config::new(), |w| {
            std::thread::sleep(Duration::from_millis(20));
            send_a_hundred(w)
        })?;
        Ok(())
    });
    let file: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    std::fs::remove_file(path).unwrap();
    let named = |name: &'static str| {
        let events = file["traceEvents"].as_array().unwrap().iter();
        events.filter(move |event| event["name"].as_str().unwrap().ends_with(name))
    };
    let place = |event: &Value| [&event["pid"], &event["tid"]].map(|id| id.as_u64().unwrap());
    for name in ["body", "barrier"] {
        let places = named(name).filter(|event| event["name"] == name).map(place);
        assert_eq!(Vec::from_iter(places), [[0, 1], [0, 2], [1, 3], [1, 4]], "{name}");
    }
    assert!(named("body").any(|event| event["dur"].as_f64().unwrap() >= 20_000.0));
    assert_eq!(
        named("::counted").map(|event| event["args"]["calls"].as_u64().unwrap()).sum::<u64>(),
        600
    );
}
