//! What several test files use: the lab, and programs with a time limit.
#![allow(dead_code)]

pub mod suite;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, thread};

pub type Outcome<T = ()> = Result<T, rankwire::BoxError>;

const IN_LAB: &str = "TEST_IN_RDMA_LAB";
/// What `rdma-lab` exits with when the lab itself fails.
const LAB_FAILED: i32 = 125;

pub fn is_in_lab() -> bool {
    env::var_os(IN_LAB).is_some()
}

/// Boots the lab with these options, runs the calling test again inside it, and there runs `body`.
pub fn in_lab(options: &str, body: impl FnOnce()) {
    if is_in_lab() {
        return body();
    }
    let test = thread::current().name().expect("a test's thread has its name").to_owned();
    let output = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("launch/rdma-lab"))
        .args(options.split_whitespace())
        .arg("--")
        .arg(env::current_exe().unwrap())
        .args(["--exact", &test, "--include-ignored", "--nocapture"])
        .env(IN_LAB, "1")
        .output()
        .unwrap();
    let text = text_of(&output);
    if output.status.code() == Some(LAB_FAILED) && env::var("CI").as_deref() != Ok("true") {
        // Straight to the terminal: the test harness hides what a passing test prints.
        let notice = format!(
            "\nSKIPPED {test}: VERBS WERE NOT TESTED, because the lab cannot start:\n{text}\n"
        );
        return std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    assert!(output.status.success(), "the lab ended with {}:\n{text}", output.status);
    assert!(text.contains("1 passed"), "the lab did not run the test:\n{text}");
    print!("{text}");
}

pub fn text_of(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

/// `cargo test` builds the examples beside the tests, unless it is told to build one test only.
pub fn example(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
    assert!(path.exists(), "{} is missing: run `cargo build --examples` first", path.display());
    path
}

/// `mpirun`, with a time limit.
pub fn mpirun() -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "120", "mpirun"]).stdin(Stdio::null());
    for allowance in [
        "OMPI_ALLOW_RUN_AS_ROOT",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM",
        "OMPI_MCA_rmaps_base_oversubscribe",
    ] {
        command.env(allowance, "1");
    }
    command
}

/// This process's rank, before MPI has started.
pub fn launcher_rank() -> usize {
    let rank = env::var("OMPI_COMM_WORLD_RANK").or_else(|_| env::var("PMI_RANK"));
    rank.expect("the process was started by mpirun").parse().unwrap()
}

/// A figure of `/proc/self/status`, such as `VmRSS`.
pub fn status_field(name: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Asserts that `result` is an error of this kind whose message has all of `words`.
#[track_caller]
pub fn assert_error<T>(result: rankwire::Result<T>, kind: rankwire::ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("expected an error of the kind {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{error:?} lacks one of {words:?}"
    );
}

/// Fails a test of this process that hangs.
pub fn with_time_limit(body: impl FnOnce() -> Outcome + Send + 'static) {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(body()));
    receiver
        .recv_timeout(std::time::Duration::from_secs(120))
        .expect("the test hung or panicked")
        .unwrap();
}
