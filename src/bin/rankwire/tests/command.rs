//! The command, as its users run it. No test here judges a time.

#[path = "../../../../tests/common/launch.rs"]
mod launch;

use std::path::Path;
use std::process::Output;

use launch::{mpirun_within, text_of, time_limited};
use serde_json::{Value, json};

const RANKWIRE: &str = env!("CARGO_BIN_EXE_rankwire");

/// `variables` and `arguments` are lists of words.
fn run(ranks: usize, variables: &str, arguments: &str) -> Output {
    let mut command = mpirun_within(200);
    command.args(["-n", &ranks.to_string(), "env"]).args(variables.split_whitespace());
    command.arg(RANKWIRE).args(arguments.split_whitespace()).output().unwrap()
}

fn lines_of(output: &Output) -> Vec<Value> {
    let lines = str::from_utf8(&output.stdout).unwrap().lines();
    lines.map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[track_caller]
fn assert_ends(output: &Output, well: bool, words: &[&str]) {
    let text = text_of(output);
    assert!(output.status.success() == well, "{}:\n{text}", output.status);
    assert!(words.iter().all(|word| text.contains(word)), "{text}\nlacks one of {words:?}");
}

#[test]
fn info_runs_without_mpirun() {
    let output =
        time_limited(60, RANKWIRE).arg("info").env("RANKWIRE_WROKERS", "2").output().unwrap();
    let words = ["rank 0 on", "has CPUs", "locked memory", "shm to ranks 0", "RANKWIRE_SPIN_TIME"];
    assert_ends(&output, true, &words);
    assert_ends(&output, true, &["warning: RANKWIRE_WROKERS", "Did you mean RANKWIRE_WORKERS?"]);
}

#[test]
fn info_calls_every_rank_and_gives_each_setting_its_origin() {
    let output = run(3, "RANKWIRE_TRANSPORT=mpi", "info --json");
    assert_ends(&output, true, &[]);
    let [report] = &lines_of(&output)[..] else { panic!("{}", text_of(&output)) };
    assert_eq!(report["ranks"].as_array().unwrap().len(), 3);
    let rank = &report["ranks"][1];
    let paths = rank["paths"].as_array().unwrap();
    let transports: Vec<_> = paths.iter().map(|path| &path["transport"]).collect();
    assert_eq!(transports, ["mpi", "shm", "mpi"]);
    assert!(paths.iter().all(|path| path["round_trip_ns"].as_u64().unwrap() > 0));
    for setting in [
        json!({"name": "RANKWIRE_TRANSPORT", "value": "mpi", "origin": "variable"}),
        json!({"name": "RANKWIRE_WORKERS", "value": "1", "origin": "default"}),
    ] {
        assert!(rank["settings"].as_array().unwrap().contains(&setting), "{rank}");
    }
}

#[test]
fn info_still_reports_when_a_job_cannot_start() {
    let output = run(2, "RANKWIRE_WORKERS=many", "info --json");
    assert_ends(&output, false, &["a job cannot start here"]);
    let report = &lines_of(&output)[0];
    assert_eq!(report["problems"][0]["fatal"], true);
    assert!(report["problems"][0]["message"].as_str().unwrap().contains("RANKWIRE_WORKERS"));
    assert!(report["ranks"][1]["host"].is_string());
}

#[test]
fn every_workload_passes_its_own_check_and_is_plotted() {
    let plot = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench.svg");
    let output = run(2, "", &format!("bench --rounds 1 --json --plot {}", plot.display()));
    assert_ends(&output, true, &[]);
    let lines = lines_of(&output);
    let compared = "roundtrip rate alternation histogram gather barrier many-to-one all-to-all \
                    sweep bandwidth echo put get atomic allocate multicast queue scale";
    for workload in compared.split(' ') {
        let is_compared = |line: &&Value| line["workload"] == workload && line["peer"].is_object();
        let line = lines.iter().find(is_compared).expect(workload);
        for figure in ["/rankwire/median", "/rankwire/p99", "/peer/median", "/ratio"] {
            assert!(line.pointer(figure).and_then(Value::as_f64) > Some(0.0), "{figure} of {line}");
        }
        assert_eq!((&line["job"]["ranks"], &line["job"]["transport"]), (&json!(2), &json!("shm")));
        assert_eq!(line["job"]["settings"]["RANKWIRE_SPIN_TIME"], "100us");
    }
    let plot = std::fs::read_to_string(plot).unwrap();
    assert!(plot.starts_with("<svg") && plot.contains("histogram"));
}

#[test]
fn workloads_run_on_any_number_of_ranks_and_workers() {
    let workloads = "bench rate histogram gather barrier many-to-one all-to-all --rounds 1";
    let words = ["ranks 3, workers 2, hosts 1", "p99", "ratio", "all-to-all"];
    assert_ends(&run(3, "RANKWIRE_WORKERS=2", workloads), true, &words);
}

#[test]
fn bench_refuses_what_it_cannot_measure() {
    assert_ends(&run(1, "", "bench"), false, &["needs two ranks"]);
    assert_ends(&run(2, "", "bench rate --plot /no/such/a.svg"), false, &["/no/such/a.svg"]);
    let output = run(2, "CUDA_VISIBLE_DEVICES=", "bench gpu --json");
    assert_ends(&output, false, &["needs a real GPU"]);
    assert!(output.stdout.is_empty());
}
