//! The command, as its users run it. No test here sets an upper bound on a time.

#[path = "../../../../tests/common/launch.rs"]
mod launch;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output};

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
    for time in ["round_trip_ns", "large_ns", "incast_ns"] {
        assert!(paths.iter().all(|path| path[time].as_u64().unwrap() > 0), "{time}");
    }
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
    let output =
        run(2, "", &format!("bench --rounds 1 --max-bytes 65536 --json --plot {}", plot.display()));
    assert_ends(&output, true, &[]);
    let lines = lines_of(&output);
    let compared = "roundtrip rate alternation histogram gather barrier many-to-one all-to-all wide \
                    sweep bandwidth echo put get atomic allocate multicast collectives queue scale client";
    for workload in compared.split(' ') {
        let is_compared = |line: &&Value| line["workload"] == workload && line["peer"].is_object();
        let line = lines.iter().find(is_compared).expect(workload);
        for figure in ["/rankwire/median", "/rankwire/p99", "/peer/median", "/ratio"] {
            assert!(line.pointer(figure).and_then(Value::as_f64) > Some(0.0), "{figure} of {line}");
        }
        assert_eq!((&line["job"]["ranks"], &line["job"]["transport"]), (&json!(2), &json!("shm")));
        assert_eq!(line["job"]["settings"]["RANKWIRE_SPIN_TIME"], "100us");
        assert_eq!(line["job"]["peer_thread_level"], "MPI_THREAD_SINGLE");
    }
    let plot = std::fs::read_to_string(plot).unwrap();
    assert!(plot.starts_with("<svg") && plot.contains("histogram"));
}

#[test]
fn workloads_run_on_any_number_of_ranks_and_workers() {
    let workloads = "bench rate histogram gather barrier many-to-one all-to-all --rounds 1";
    let collectives = run(3, "", "bench collectives --rounds 1 --max-bytes 8");
    assert_ends(&collectives, true, &["all_to_all_uneven 8 bytes"]);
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

/// A job of ranks over the MPI transport with these `arguments`, and of `peers` peer-only ranks.
fn run_with_peers(ranks: usize, arguments: &str, peers: usize) -> Output {
    let mut command = mpirun_within(200);
    command.args(["-n", &ranks.to_string(), "env", "RANKWIRE_TRANSPORT=mpi", "RANKWIRE_WORKERS=2"]);
    command.args([RANKWIRE, "bench"]).args(arguments.split_whitespace());
    command
        .args([":", "-n", &peers.to_string(), RANKWIRE, "bench", "--peer-only"])
        .output()
        .unwrap()
}

#[test]
fn the_table_names_the_peers_thread_level() {
    let output = run(2, "RANKWIRE_TRANSPORT=mpi", "bench rate --rounds 1");
    assert_ends(&output, true, &["over mpi", "at MPI_THREAD_MULTIPLE"]);
    let output = run_with_peers(3, "rate --rounds 1", 3);
    assert_ends(&output, true, &["ranks 3,", "over mpi", "at MPI_THREAD_SINGLE"]);
}

#[test]
fn peer_only_ranks_run_every_side_of_mpi() {
    let workloads = "roundtrip rate sweep bandwidth echo put get atomic multicast barrier all-to-all collectives";
    let output = run_with_peers(2, &format!("{workloads} --rounds 1 --max-bytes 8 --json"), 2);
    assert_ends(&output, true, &[]);
    let lines = lines_of(&output);
    for workload in workloads.split(' ') {
        let line = lines.iter().find(|line| line["workload"] == workload).expect(workload);
        assert!(line["peer"]["median"].as_f64() > Some(0.0), "{line}");
        assert_eq!((&line["job"]["ranks"], &line["job"]["transport"]), (&json!(2), &json!("mpi")));
        assert_eq!(line["job"]["peer_thread_level"], "MPI_THREAD_SINGLE");
    }
}

#[test]
fn a_job_with_peer_only_ranks_ends_on_an_error() {
    assert_ends(&run_with_peers(2, "rate", 1), false, &["1 ranks have --peer-only and 2 do not"]);
    assert_ends(&run_with_peers(1, "rate", 1), false, &["needs two ranks"]);
    assert_ends(&run_with_peers(2, "rate --plot /no/such/a.svg", 2), false, &["/no/such/a.svg"]);
}

fn merge(folder: &Path, arguments: &[&str]) -> Output {
    let mut command = time_limited(60, RANKWIRE);
    command.current_dir(folder).args(["bench", "--merge"]).args(arguments).output().unwrap()
}

/// A line of `--json`, with the fields that `--merge` reads.
fn measured(name: &str, bytes: Option<usize>, unit: &str, ours: f64, theirs: f64) -> String {
    let job = json!({"ranks": 2, "hosts": 1, "transport": "shm", "cpu": "a CPU", "mpi": "an MPI"});
    let line = json!({
        "name": name, "bytes": bytes, "unit": unit, "ratio": ours / theirs, "job": job,
        "rankwire": {"median": ours}, "peer": {"name": "MPI", "median": theirs},
    });
    format!("{line}\n")
}

/// The lines of a table, with one space between their words.
fn rows_of(output: &Output) -> Vec<String> {
    text_of(output).lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

#[test]
fn merging_gives_our_time_over_the_peers_for_times_and_for_rates() {
    let folder = tempfile::tempdir().unwrap();
    let job = |ours| {
        measured("trip", None, "ns", ours, 10.0)
            + &measured("flow of", Some(4096), "GB/s", ours, 10.0)
    };
    std::fs::write(folder.path().join("near.json"), [40.0, 5.0, 20.0].map(job).concat()).unwrap();
    let far = [0.02, 0.04].map(|ours| measured("trip", None, "ns", ours, 10.0));
    std::fs::write(folder.path().join("<b>&.json"), far.concat()).unwrap();
    let output = merge(folder.path(), &["near.json", "<b>&.json", "--plot", "all.svg"]);
    assert_ends(&output, true, &["near: ranks 2, hosts 1, over shm"]);
    let expected = [
        "trip ns near 3 20.00 MPI 10.00 2.00 0.50-4.00",
        "trip ns <b>& 2 0.030 MPI 10.00 0.0030 0.0020-0.0040",
        "flow of 4 KiB GB/s near 3 20.00 MPI 10.00 0.50 0.25-2.00",
    ];
    assert_eq!(rows_of(&output)[4..], expected);
    let plot = std::fs::read_to_string(folder.path().join("all.svg")).unwrap();
    for text in
        ["near: 2 ranks", "&lt;b&gt;&amp;: 2 ranks", "trip / MPI", "0.0030", "flow of", "4 KiB"]
    {
        assert!(plot.contains(text), "{plot}\nlacks {text}");
    }
}

#[test]
fn merging_refuses_what_is_no_result() {
    let folder = tempfile::tempdir().unwrap();
    assert_ends(&merge(folder.path(), &["a.json"]), false, &["cannot merge a.json"]);
    for (text, words) in [
        (String::new(), "no measurements"),
        (measured("trip", None, "ns", 1.0, 1.0) + "ranks 2, workers 1", "line 2"),
        (measured("trip", None, "ns", 0.0, 1.0), "impossible"),
    ] {
        std::fs::write(folder.path().join("a.json"), text).unwrap();
        assert_ends(&merge(folder.path(), &["a.json"]), false, &["a.json", words, "--json"]);
    }
}

fn settings(arguments: &str) -> Command {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../benches/settings");
    let mut command = time_limited(200, script);
    command.args(["--binary", RANKWIRE, "--rounds", "1"]).args(arguments.split_whitespace());
    command
}

#[test]
fn the_script_runs_three_settings_beside_mpi_at_its_fastest_level() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = settings("--rate 1gbit --plot all.svg 2 echo");
    let output = command.current_dir(&folder).output().unwrap();
    assert_ends(&output, true, &[]);
    let mut expected = vec![("host", 1, "shm"), ("fabric", 1, "mpi"), ("tcp", 2, "mpi")];
    if text_of(&output).contains("SKIPPED tcp") && std::env::var("CI").as_deref() != Ok("true") {
        // Straight to the terminal: the test harness hides what a passing test prints.
        std::io::stderr().write_all(&output.stderr).unwrap();
        expected.pop();
    }
    let plot = std::fs::read_to_string(folder.path().join("all.svg")).unwrap();
    let rows = rows_of(&output);
    let after = |start: String| rows.iter().find_map(|row| row.strip_prefix(&start)).expect(&start);
    for (setting, hosts, transport) in expected {
        let job = after(format!("{setting}: ranks 2, hosts {hosts}, over {transport};"));
        assert!(job.ends_with("at MPI_THREAD_SINGLE"), "{job}");
        let ours = after(format!("echo ns {setting} 2 ")).split(' ').next().unwrap();
        // 4 MiB take 33 ms each way at that rate.
        assert!(setting != "tcp" || ours.parse::<f64>().unwrap() > 60e6, "{ours} ns");
        assert!(plot.contains(&format!("{setting}: 2 ranks")));
    }
}

#[test]
fn the_script_skips_tcp_if_the_lab_cannot_start() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/bin/false", folder.path().join("unshare")).unwrap();
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    let output = settings("--only host,tcp 1 echo").env("PATH", path).output().unwrap();
    assert_ends(&output, true, &["SKIPPED tcp", "user namespaces", "host: ranks 2"]);
}

#[test]
fn the_script_refuses_bad_arguments() {
    for (arguments, words) in [
        ("0", "jobs must be a positive number"),
        ("--only lan", "--only needs a list"),
        ("--rate fast", "--rate needs a rate"),
        ("--binary /no/such", "cargo build --release"),
        ("--plot /no/such/a.svg", "cannot write /no/such/a.svg"),
        ("ecko", "invalid value 'ecko'"),
    ] {
        assert_ends(&settings(arguments).output().unwrap(), false, &[words]);
    }
}
