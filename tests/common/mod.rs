//! What several test files use: the labs, and programs with a time limit.
#![allow(dead_code)]

pub mod events;
mod launch;
pub mod package;
pub mod strict;
pub mod suite;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, thread};

#[allow(unused_imports)]
pub use launch::{text_of, time_limited};

pub type Outcome<T = ()> = Result<T, rankwire::BoxError>;

const IN_LAB: &str = "TEST_IN_RDMA_LAB";
const IN_NET_LAB: &str = "TEST_IN_NET_LAB";
/// What `rdma-lab` and `net-lab` exit with when the lab itself fails.
const LAB_FAILED: i32 = 125;

/// Whether this process runs in the RDMA lab.
pub fn is_in_lab() -> bool {
    env::var_os(IN_LAB).is_some()
}

pub fn is_in_net_lab() -> bool {
    env::var_os(IN_NET_LAB).is_some()
}

/// Whether this process is a rank of a `Job`, and not the test that starts it.
pub fn is_a_rank() -> bool {
    env::var_os("RANKWIRE_TEST_JOB").is_some()
}

pub struct Rerun(Output);

/// Runs the calling test again, as the last arguments of `wrapper`.
pub fn rerun_under(mut wrapper: Command) -> Rerun {
    let test = thread::current().name().expect("a test's thread has its name").to_owned();
    wrapper.arg(env::current_exe().unwrap());
    Rerun(wrapper.args(["--exact", &test, "--include-ignored", "--nocapture"]).output().unwrap())
}

impl Rerun {
    pub fn assert_passed(&self) {
        let text = text_of(&self.0);
        assert!(self.0.status.success(), "the test ended with {}:\n{text}", self.0.status);
        assert!(text.contains("1 passed"), "the test did not run:\n{text}");
        print!("{text}");
    }
}

#[cfg(feature = "mpi")]
pub fn is_open_mpi() -> bool {
    rankwire::mpi::environment::library_version().unwrap().contains("Open MPI")
}

/// Straight to the terminal: the test harness hides what a passing test prints.
pub fn skip(why: &str) {
    let notice = format!("\nSKIPPED {}: {why}\n", thread::current().name().unwrap_or_default());
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}

/// Boots the RDMA lab with these options, runs the calling test again inside it, and there runs `body`.
pub fn in_lab(options: &str, body: impl FnOnce()) {
    if is_in_lab() {
        return body();
    }
    // Building the strict layer would be slow in the lab.
    std::sync::LazyLock::force(&strict::LIBRARY);
    let mut lab = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("launch/rdma-lab"));
    lab.args(options.split_whitespace()).arg("--").env(IN_LAB, "1");
    // Many tests lose packets or panic on purpose, and in the lab a backtrace takes seconds.
    lab.env("RANKWIRE_ACK_TIMEOUT", "500ms").env("RUST_BACKTRACE", "0");
    rerun_in_lab(lab, "VERBS WERE NOT TESTED");
}

/// Starts `net-lab` with these options, runs the calling test again inside it, and there runs `body`.
pub fn in_net_lab(options: &str, body: impl FnOnce()) {
    if is_in_net_lab() {
        return body();
    }
    let mut lab = time_limited(600, Path::new(env!("CARGO_MANIFEST_DIR")).join("launch/net-lab"));
    lab.args(options.split_whitespace()).arg("--").env(IN_NET_LAB, "1");
    rerun_in_lab(lab, "TCP BETWEEN HOSTS WAS NOT TESTED");
}

/// Runs the calling test again under `lab`. `consequence` is for the notice if that cannot start.
pub fn rerun_in_lab(lab: Command, consequence: &str) {
    let rerun = rerun_under(lab);
    if !is_skipped(&rerun.0, consequence) {
        rerun.assert_passed();
    }
}

/// Returns true, and says so, if `output` is that of a lab that could not start. With `CI=true` no
/// test is skipped.
pub fn is_skipped(output: &Output, consequence: &str) -> bool {
    let is_skipped =
        output.status.code() == Some(LAB_FAILED) && env::var("CI").as_deref() != Ok("true");
    if is_skipped {
        skip(&format!("{consequence}, because the lab cannot start:\n{}", text_of(output)));
    }
    is_skipped
}

pub fn shell(commands: &str) {
    let status = Command::new("/bin/sh").args(["-ec", commands]).status().unwrap();
    assert!(status.success(), "{commands}");
}

/// `cargo test` builds the examples beside the tests, unless it is told to build one test only.
pub fn example(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
    assert!(path.exists(), "{} is missing: run `cargo build --examples` first", path.display());
    path
}

pub fn mpirun() -> Command {
    launch::mpirun_within(120)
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

/// The messages of [`layered_error`] and of its causes.
pub const LAYERS: &str = "setting up: reading the mesh: no such file";

/// An error with two causes, none of which its own message quotes.
pub fn layered_error() -> rankwire::BoxError {
    #[derive(Debug)]
    struct Layer(&'static str, Option<Box<Layer>>);
    impl std::fmt::Display for Layer {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str(self.0)
        }
    }
    impl std::error::Error for Layer {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            self.1.as_deref().map(|cause| cause as _)
        }
    }
    LAYERS.rsplit(": ").fold(None, |cause, text| Some(Box::new(Layer(text, cause)))).unwrap()
}
