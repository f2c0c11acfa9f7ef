//! A seed decides a whole run, and a failure says how to replay it.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, fs};

use rankwire::testing::Simulation;
use rankwire::{BoxError, Worker};

use crate::common::{text_of, time_limited};
use crate::failures::panic_of;
use crate::mix;

fn cluster() -> Simulation {
    Simulation::new(3).workers(2)
}

/// Returns the fingerprint of one program under the schedule of `seed`, with what the program itself
/// saw: each worker's counters, in the order in which the workers ended.
fn trace_of(seed: u64) -> (u64, Vec<String>) {
    let seen = Mutex::new(Vec::new());
    let outcome = cluster().run_seed(seed, |w| {
        mix::body(w, 1)?;
        seen.lock().unwrap().push(format!("worker {}: {:?}", w.id(), w.stats()));
        Ok(())
    });
    assert!(outcome.error().is_none(), "{outcome:?}");
    (outcome.fingerprint(), seen.into_inner().unwrap())
}

#[test]
fn one_seed_gives_the_same_trace_twice_and_different_seeds_differ() {
    let traces = Vec::from_iter((0..8).map(trace_of));
    assert_eq!(traces, Vec::from_iter((0..8).map(trace_of)));
    let (fingerprints, seen): (BTreeSet<_>, BTreeSet<_>) = traces.into_iter().unzip();
    assert_eq!((fingerprints.len(), seen.len()), (8, 8));
}

/// The race of the manual's page: it assumes an order between two lanes.
fn publish_and_read(w: &Worker) -> Result<(), BoxError> {
    let (value, is_ready, owner) = (w.state(0)?, w.state(false)?, w.size() - 1);
    if w.id() == 0 {
        value.send(w, owner, |_, value, ()| *value = 42, ());
        is_ready.send(w, 1, |_, is_ready, ()| *is_ready = true, ());
    }
    if w.id() == 1 {
        w.wait_until(|| is_ready.with(w, |is_ready| *is_ready))?;
        assert_eq!(value.call(w, owner, |_, value, ()| *value, ()).wait()?, 42);
    }
    Ok(())
}

#[test]
fn the_race_needs_three_ranks() {
    Simulation::new(2).seeds(0..50).run(publish_and_read);
    #[cfg(feature = "mpi")]
    rankwire::testing::Job::new(2).run(|w| (0..1000).try_for_each(|_| publish_and_read(w)));
    let message = panic_of(|| Simulation::new(3).run(publish_and_read));
    assert!(message.contains("worker 1 (rank 1) panicked: assertion"), "{message}");
}

#[test]
#[ignore = "it fails, for the tests that run it"]
fn child_with_a_race() {
    Simulation::new(3).run(|w| mix::body(w, 2).and_then(|()| publish_and_read(w)));
}

/// Runs `child_with_a_race` in another process, and returns its output.
fn run_child(variables: &[(&str, &str)]) -> String {
    let mut child = time_limited(120, env::current_exe().unwrap());
    child.args(["--ignored", "--exact", "replay::child_with_a_race"]).env_remove("RANKWIRE_SEED");
    let output = child.envs(variables.iter().copied()).output().unwrap();
    assert!(!output.status.success(), "{}", text_of(&output));
    text_of(&output)
}

#[test]
fn the_printed_variable_replays_a_failure_with_its_log_and_timeline() {
    let headline = |output: &str| {
        let line = output.lines().find(|line| line.starts_with("seed "));
        line.unwrap_or_else(|| panic!("no seed is named:\n{output}")).to_owned()
    };
    let first = run_child(&[]);
    let command = first.lines().find_map(|line| line.strip_prefix("To replay it: ")).unwrap();
    let (seed, rest) = command.strip_prefix("RANKWIRE_SEED=").unwrap().split_once(' ').unwrap();
    assert_eq!(rest, "cargo test replay::child_with_a_race");
    assert!(!first.contains("went differently"), "{first}");

    let folder = tempfile::tempdir().unwrap();
    let timeline = folder.path().join("timeline.json");
    let replayed = run_child(&[
        ("RANKWIRE_SEED", seed),
        ("RANKWIRE_LOG", "trace"),
        ("RANKWIRE_TIMELINE", timeline.to_str().unwrap()),
        // These would change a real job.
        ("RANKWIRE_WORKERS", "2"),
        ("RANKWIRE_MEMORY_LIMIT", "2M"),
    ]);
    // The line has the virtual time of the failure, to the nanosecond.
    assert_eq!(headline(&replayed), headline(&first));
    assert!(replayed.contains("handler{rank=2 worker=2 name="), "{replayed}");
    let timeline: serde_json::Value = serde_json::from_slice(&fs::read(timeline).unwrap()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let has_race =
        |event: &&serde_json::Value| event["name"].to_string().contains("publish_and_read");
    let ranks = BTreeSet::from_iter(events.iter().filter(has_race).map(|it| it["pid"].as_u64()));
    assert!(ranks.contains(&Some(1)) && ranks.contains(&Some(2)), "{ranks:?}");
}

#[test]
fn a_bad_seed_variable_is_refused() {
    for text in ["seven", "-1", "5..5", "1..", "1,2"] {
        let output = run_child(&[("RANKWIRE_SEED", text)]);
        assert!(output.contains(&format!("RANKWIRE_SEED={text} is not valid")), "{output}");
    }
}

#[test]
fn a_failure_that_does_not_replay_says_so() {
    let runs = AtomicU64::new(0);
    let message = panic_of(|| {
        Simulation::new(1).run(|w| {
            (0..=runs.fetch_add(1, Relaxed)).try_for_each(|_| w.barrier())?;
            Err("no luck".into())
        })
    });
    assert!(message.contains("no luck") && message.contains("went differently"), "{message}");
}
