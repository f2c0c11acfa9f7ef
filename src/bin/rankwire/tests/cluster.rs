//! The command on clusters: under Slurm, and over the verbs of the RDMA lab.

#[path = "../../../../tests/common/launch.rs"]
mod launch;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output};

use launch::{text_of, time_limited};
use serde_json::{Value, json};

const RANKWIRE: &str = env!("CARGO_BIN_EXE_rankwire");
const LAUNCH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../launch");

/// A `script` in one of the labs, which finds the command in `BINARY`.
fn in_lab(lab: &str, script: &str) -> Command {
    let mut command = time_limited(400, Path::new(LAUNCH).join(lab));
    command.args(["--nodes", "2", "--", "bash", "-ec", script]);
    command.env("BINARY", RANKWIRE).env("LAUNCH", LAUNCH);
    command
}

/// Returns the output of a script that succeeds, or `None`, with a notice, if its lab cannot start.
fn succeed(command: &mut Command) -> Option<Output> {
    let output = command.output().unwrap();
    if output.status.code() == Some(125) && std::env::var("CI").as_deref() != Ok("true") {
        // Straight to the terminal: the test harness hides what a passing test prints.
        let notice = format!("\nSKIPPED, since the lab cannot start: {}\n", text_of(&output));
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
        return None;
    }
    assert!(output.status.success(), "{}", text_of(&output));
    Some(output)
}

fn lines_of(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn slurm_runs_the_benchmark_script_and_the_check() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        sbatch --wait --output=bench --error=info "$LAUNCH/bench-slurm" barrier --rounds 1 --json ||
            { cat info; exit 1; }
        check() { srun --mpi=pmix --nodes=2 "$BINARY" check --rounds 1; }
        check
        ! check"#;
    let mut command = in_lab("slurm-in-lab", script);
    let Some(output) = succeed(command.current_dir(&folder).env("RANKWIRE_PIN", "off")) else {
        return;
    };
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(read("info").contains("rank 1 on node1"), "{}", read("info"));
    let job = &lines_of(&read("bench"))[0]["job"];
    assert_eq!([&job["hosts"], &job["workers"]], [2, 1]);

    // The second check must leave the report of the first.
    assert!(text_of(&output).contains("Name another with --report"));
    let report = lines_of(&read("rankwire-check.jsonl"));
    assert_eq!(report[1]["info"]["ranks"][1]["host"], "node1");
    assert_eq!(report.iter().filter(|line| line["wrong"] == 0).count(), 8);
    assert!(report.iter().any(|line| line["workload"] == "all-to-all" && line["ratio"].is_f64()));
    assert_eq!(report.last(), Some(&json!({"passed": true, "error": null})));
}

#[test]
fn a_check_that_cannot_start_says_why_in_its_report() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = launch::mpirun_within(100);
    command.args(["-n", "2", RANKWIRE, "check", "--report", "r"]).current_dir(&folder);
    assert!(!command.env("RANKWIRE_MTU", "1500").output().unwrap().status.success());
    let last = lines_of(&fs::read_to_string(folder.path().join("r")).unwrap()).pop().unwrap();
    assert!(
        last["passed"] == false && last["error"].as_str().unwrap().contains("RANKWIRE_MTU=1500")
    );
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
#[test]
fn info_shows_each_ranks_port_and_what_it_pins() {
    let Some(output) = succeed(&mut in_lab("rdma-lab", r#"mpirun -n 2 "$BINARY" info"#)) else {
        return;
    };
    let text = text_of(&output);
    for words in [
        "rxe1 port 1: active, 10 Gb/s, MTU 4096",
        "uses     rxe1 port 1, GID 1",
        "10 Gb/s, MTU 4096, traffic class 106, service level 0",
        "pins     up to 10.1 MiB",
        "verbs to ranks 0: a call takes up to",
        "an incast takes up to",
        "no problems",
    ] {
        assert!(text.contains(words), "{text}\nlacks {words:?}");
    }
}
