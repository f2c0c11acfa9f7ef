//! Faults planted in a copy of the real source, each of which the protocol tests must catch.
//!
//! The copy has all of them, each behind `crate::planted()`, so it is built once. A variable chooses
//! the one that is on.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::{text_of, time_limited};

struct Fault {
    name: &'static str,
    file: &'static str,
    /// The source to change, which occurs once in the file.
    original: &'static str,
    /// What replaces it. `ON` is true while the fault is on.
    planted: &'static str,
    /// The test that must catch it. Without a module, it is in `protocols`.
    test: &'static str,
}

const BARRIERS: &str = "barriers_are_never_early_and_never_stuck";
const MISMATCH: &str = "a_barrier_by_host_meets_any_other_collective";
const LANES: &str = "full_lanes_keep_their_order_and_get_their_credit_back";
const WAKES: &str = "a_lone_call_always_wakes_its_target";
const ROOM: &str = "room_wakes_a_sender_without_the_flusher";
const MIX: &str = "a_mix_of_all_operations_matches_its_model";

const ROUTED_LANES: &str = "routing::lanes_keep_their_order_across_all_sizes_beside_slow_workers";

const FAULTS: &[Fault] = &[
    Fault {
        name: "reordered lane: a frame passes its lane's calls in the batch",
        file: "lane/routed.rs",
        original: "self.seal_batch(host, false);",
        planted: "if !ON { self.seal_batch(host, false); }",
        test: ROUTED_LANES,
    },
    Fault {
        name: "reordered channel: a bundle passes those that are parked",
        file: "protocol/routing/credit.rs",
        original: "|parked| parked.cost == 0",
        planted: "|parked| ON || parked.cost == 0",
        test: ROUTED_LANES,
    },
    Fault {
        name: "lost wake-up: a target is no longer refused",
        file: "transport/routing/hop.rs",
        original: "senders.for_each(",
        planted: "senders.filter(|_| !ON).for_each(",
        test: ROOM,
    },
    Fault {
        name: "a refused target's calls are still batched",
        file: "lane/routed.rs",
        original: "!self.batches.is_refused(to)",
        planted: "(ON || !self.batches.is_refused(to))",
        test: "routing::a_held_target_bounds_its_senders_and_stops_no_other_call",
    },
    Fault {
        name: "calls are batched behind a blocked port",
        file: "lane/routed.rs",
        original: "!self.frames.is_port_blocked()",
        planted: "(ON || !self.frames.is_port_blocked())",
        test: "routing::a_burst_behind_a_late_gateway_stops_no_other_lane",
    },
    Fault {
        name: "a barrier trusts one balanced wave",
        file: "protocol/quiescence.rs",
        original: "if self.previous.replace(wave) != Some(wave) {",
        planted: "if self.previous.replace(wave) != Some(wave) && !(ON && wave.unfinished() == 0) {",
        test: BARRIERS,
    },
    Fault {
        name: "a barrier leaves out the service threads' work",
        file: "worker/rank.rs",
        original: "if index == 0 { others",
        planted: "if index == 0 && !ON { others",
        test: MIX,
    },
    Fault {
        name: "a barrier leaves out the clients' work",
        file: "worker/rank.rs",
        original: "..=shape.shared_index()];",
        planted: "..=shape.shared_index() - usize::from(ON)];",
        test: "clients::a_barrier_covers_the_calls_of_clients_in_order",
    },
    Fault {
        name: "clients stay in an old epoch",
        file: "worker/rank.rs",
        original: "if self.has_clients() {",
        planted: "if self.has_clients() && !ON {",
        test: "clients::a_clients_call_never_runs_inside_the_collective_before_it",
    },
    Fault {
        name: "a wave does not notice a butterfly",
        file: "worker/p2p.rs",
        original: "found.is_some() || mailbox",
        planted: "found.is_some() || !ON && mailbox",
        test: MISMATCH,
    },
    Fault {
        name: "the receiver of a fold waits in silence",
        file: "collective/rounds.rs",
        original: "= step.stage == Stage::Fold &&",
        planted: "= !ON && step.stage == Stage::Fold &&",
        test: MISMATCH,
    },
    Fault {
        name: "a wave counts the messages of an abandoned one",
        file: "collective/wave.rs",
        original: "if message.epoch ==",
        planted: "if ON || message.epoch ==",
        test: MISMATCH,
    },
    Fault {
        name: "lost wake-up: no last look after arming the doorbell",
        file: "sync/doorbell.rs",
        original: "match waiter.look(is_armed) {",
        planted: "if ON && is_armed { waiter.sleep(); } match waiter.look(is_armed) {",
        test: WAKES,
    },
    Fault {
        name: "lost wake-up: the doorbell is armed after the last look",
        file: "sync/doorbell.rs",
        original: "Found::Nothing if is_armed => waiter.sleep(),",
        planted: "Found::Nothing if is_armed => { if ON { waiter.doorbell().arm(); } waiter.sleep() }",
        test: WAKES,
    },
    Fault {
        name: "lost wake-up: a ring has room again",
        file: "transport/shm/lanes.rs",
        original: "if ring.reader.release() {",
        planted: "if ring.reader.release() && !ON {",
        test: ROOM,
    },
    Fault {
        name: "lost wake-up: the flusher has sent a backlog",
        file: "worker/flusher.rs",
        original: "rank.local.doorbell(index).ring();",
        planted: "if !ON { rank.local.doorbell(index).ring(); }",
        test: "a_full_lane_always_wakes_its_sender",
    },
    Fault {
        name: "lost credit: its message found the network full",
        file: "transport/net/mux.rs",
        original: "owed.fetch_add(returned, Ordering::Relaxed);",
        planted: "if !ON { owed.fetch_add(returned, Ordering::Relaxed); }",
        test: LANES,
    },
    Fault {
        name: "lost credit: it is not sent again when the network has room",
        file: "transport/net/source.rs",
        original: "self.pending_credit.push(from);",
        planted: "if !ON { self.pending_credit.push(from); }",
        test: LANES,
    },
    Fault {
        name: "reordered lane: a packet passes one that is held",
        file: "transport/net/source.rs",
        original: "|| held.contains_key(&from);",
        planted: "|| !ON && held.contains_key(&from);",
        test: LANES,
    },
    Fault {
        name: "reordered lane: a frame passes the backlog",
        file: "lane/sender.rs",
        original: "let is_alone = self.backlog.is_empty()",
        planted: "let is_alone = (ON || self.backlog.is_empty())",
        test: LANES,
    },
    Fault {
        name: "a block is freed before its target has read it",
        file: "transport/net/link.rs",
        original: "let pending = PendingRendezvous {",
        planted: "let block = if ON { drop(block); self.mux.demux.local.allocator(self.index)\
                  .allocate(Purpose::Bounce, 1).unwrap() } else { block };\
                  let pending = PendingRendezvous {",
        test: LANES,
    },
    Fault {
        name: "a call of the next epoch is not held back",
        file: "worker/receive.rs",
        original: "!is_worker || self.core.mailbox",
        planted: "ON || !is_worker || self.core.mailbox",
        test: "a_call_never_runs_inside_the_collective_before_it",
    },
    Fault {
        name: "a lease is returned while a transfer uses it",
        file: "rma/lease.rs",
        original: "let _cancelled = ended.await;",
        planted: "if !ON { let _cancelled = ended.await; }",
        test: "a_release_waits_for_rdma_under_way",
    },
    Fault {
        name: "a paused lane runs a later frame first",
        file: "worker/receive.rs",
        original: "} else if core.paused.holds_frames(from) {",
        planted: "} else if !ON && core.paused.holds_frames(from) {",
        test: "workers_that_pause_each_other_go_on",
    },
];

const SWITCH: &str = r#"
fn planted() -> &'static str {
    static NAME: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| std::env::var("PLANTED").unwrap());
    &NAME
}
"#;

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn module_and_name(test: &str) -> (&str, &str) {
    test.split_once("::").unwrap_or(("protocols", test))
}

#[test]
fn every_fault_has_its_place_in_the_source() {
    for Fault { name, file, original, test, .. } in FAULTS {
        let source = fs::read_to_string(checkout().join("src").join(file)).unwrap();
        assert_eq!(source.matches(original).count(), 1, "move \"{name}\" with its code");
        let (module, test) = module_and_name(test);
        let tests = fs::read_to_string(checkout().join(format!("tests/simulation/{module}.rs")));
        assert!(tests.unwrap().contains(&format!("fn {test}()")), "there is no test {test}");
    }
}

/// Copies the checkout, plants all faults, and returns the copy's folder.
fn planted_copy() -> PathBuf {
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join("planted/source");
    if copy.exists() {
        fs::remove_dir_all(&copy).unwrap();
    }
    fs::create_dir_all(&copy).unwrap();
    let parts = ["Cargo.toml", "Cargo.lock", "src", "tests", "examples", "benches", ".fuzz"];
    let copied =
        Command::new("cp").current_dir(checkout()).arg("-r").args(parts).arg(&copy).status();
    assert!(copied.unwrap().success());
    let edit = |file: &str, change: &dyn Fn(String) -> String| {
        let file = copy.join("src").join(file);
        fs::write(&file, change(fs::read_to_string(&file).unwrap())).unwrap();
    };
    edit("lib.rs", &|source| source + SWITCH);
    for Fault { name, file, original, planted, .. } in FAULTS {
        let planted = planted.replace("ON", &format!("(crate::planted() == {name:?})"));
        edit(file, &|source| source.replace(original, &planted));
    }
    copy
}

/// Runs a test of the copy for 100 seeds, with a fault on. Returns the line about the seed that fails.
fn first_failure(copy: &Path, fault: &str, test: &str) -> Option<String> {
    let (module, test) = module_and_name(test);
    let output = time_limited(1800, env!("CARGO"))
        .current_dir(copy)
        .args(["test", "--offline", "--no-default-features", "--package=rankwire"])
        .args(["--test=simulation", "--", "--exact", &format!("{module}::{test}")])
        .env("CARGO_TARGET_DIR", copy.with_file_name("target"))
        .envs([("PLANTED", fault), ("RANKWIRE_SEED", "0..100")])
        .output()
        .unwrap();
    let text = text_of(&output);
    let failure = text.lines().find(|line| line.starts_with("seed ")).map(str::to_owned);
    assert!(failure.is_some() || text.contains(" 1 passed"), "{text}");
    failure
}

#[test]
#[ignore = "it builds a copy of the crate, which takes minutes"]
fn every_planted_fault_is_caught_within_100_seeds() {
    let copy = planted_copy();
    for test in std::collections::BTreeSet::from_iter(FAULTS.iter().map(|fault| fault.test)) {
        assert_eq!(first_failure(&copy, "none", test), None, "{test} fails with no fault on");
    }
    let is_missed = |Fault { name, test, .. }: &&Fault| {
        let failure = first_failure(&copy, name, test);
        println!("{name}\n    {}", failure.as_deref().unwrap_or("MISSED"));
        failure.is_none()
    };
    let missed = Vec::from_iter(FAULTS.iter().filter(is_missed).map(|fault| fault.name));
    assert!(missed.is_empty(), "no seed caught {missed:?}");
}
