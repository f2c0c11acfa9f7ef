//! The script of the GPU bundle, around made-up programs. `launch/gpu-bundle --check` runs real ones.

use std::fs;

use tempfile::TempDir;

use crate::common::{text_of, time_limited};

/// Runs the script beside these shell programs. Returns its status, and its output and report.
fn run(programs: &[(&str, &str)], glibc: &str) -> (Option<i32>, String) {
    let folder = TempDir::with_prefix("a bundle").unwrap();
    let usual = [
        ("bin/mpirun", r#"shift 2; exec "$@""#),
        ("bin/rankwire", r#"echo "rankwire ran $1""#),
        ("bin/nvidia-smi", "echo a made-up GPU"),
        ("bin/compute-sanitizer", "true"),
        ("examples/loader", "true"),
        ("tests/gpu", r#"echo "SKIPPED: with TEST_GPU=$TEST_GPU""#),
    ];
    for (name, commands) in usual.iter().chain(programs) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // Another process writes it. Other tests' children could inherit a descriptor of this one,
        // and a file that is open for writing cannot be run.
        let mut write = time_limited(60, "sh");
        write.args(["-c", r##"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""##]);
        assert!(write.arg(path).arg(commands).status().unwrap().success());
    }
    let script = include_str!("../../launch/gpu-bundle-run");
    for (name, text) in [("run", script), ("glibc", glibc), ("version", "test")] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = time_limited(60, "sh");
    let output = command.args(["run", "--time-limit", "3"]).current_dir(&folder).output().unwrap();
    let report = fs::read_to_string(folder.path().join("rankwire-gpu-report.txt"));
    (output.status.code(), text_of(&output) + &report.unwrap_or_default())
}

#[test]
fn its_report_tells_each_steps_end_and_its_status_any_failure() {
    let expect = |programs: &[_], glibc, status, phrases: &[&str]| {
        let (code, text) = run(programs, glibc);
        assert!(
            code == Some(status) && phrases.iter().all(|it| text.contains(it)),
            "{code:?}\n{text}"
        );
    };
    let phrases =
        ["a made-up GPU", "TEST_GPU=real", "1 notices of SKIPPED", "passed   compute-sanitizer"];
    expect(&[], "2.17", 0, &phrases);
    expect(
        &[
            ("examples/loader", "exec sleep 50"),
            ("tests/gpu", "echo its last words; exit 101"),
            ("bin/compute-sanitizer", "echo Error: Device not supported; exit 1"),
        ],
        "2.17",
        1,
        &[
            "FAILED   loader: it passed its time limit of 3 s",
            "rankwire ran bench",
            "its last words",
            "FAILED   tests, with status 101",
            "SKIPPED  compute-sanitizer",
        ],
    );
    expect(&[], "2.999", 2, &["needs glibc 2.999", "older system"]);
}
