//! Running a test as real processes, under `mpirun`.
#![allow(clippy::test_attr_in_doctest)]

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::config::TEST_JOB_VARIABLE;
use crate::error::with_causes;
use crate::sys::mapping::memory_file;
use crate::{BoxError, Config, Worker};

/// The line that each rank prints first, so that a job that ran no test cannot pass.
const STARTED: &str = "[rank started]";
/// How long `mpirun` gets to end its ranks.
const TERMINATION_GRACE: Duration = Duration::from_secs(5);

/// The variables that let Open MPI start as root, and start more ranks than there are cores. Tests run
/// side by side, so ranks are not bound. A variable that is already set wins.
const LAUNCHER_DEFAULTS: [(&str, &str); 6] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
];

thread_local! {
    /// How many jobs the running test has come to.
    static JOBS: Cell<usize> = const { Cell::new(0) };
}

/// A job for a test to run. If it does not go as expected, the test panics with the ranks' output.
///
/// ```no_run
/// use rankwire::testing::Job;
///
/// #[test]
/// fn every_worker_is_counted() {
///     Job::new(3).workers(2).run(|w| {
///         assert_eq!(w.all_reduce(1, |a, b| a + b)?, 6);
///         Ok(())
///     });
/// }
/// # fn main() {}
/// ```
///
/// The test starts its own executable under `mpirun`, which must be on the `PATH`, with only itself
/// selected. So each rank runs the test function again, up to the job. A test may have several
/// jobs, as long as it comes to them in the same order every time.
#[derive(Clone, Debug)]
#[must_use = "a job does nothing until `run` or `main`"]
pub struct Job {
    ranks: usize,
    time_limit: Duration,
    variables: Vec<String>,
    launcher_arguments: Vec<String>,
    expected_output: Vec<String>,
    expects_failure: bool,
}

impl Job {
    /// A job of so many ranks, with a time limit of one minute.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            time_limit: Duration::from_secs(60),
            variables: Vec::new(),
            launcher_arguments: Vec::new(),
            expected_output: Vec::new(),
            expects_failure: false,
        }
    }

    /// Sets `RANKWIRE_WORKERS` for the ranks.
    pub fn workers(self, n: usize) -> Self {
        self.env("RANKWIRE_WORKERS", &n.to_string())
    }

    /// Sets a variable for the ranks, on every host.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push(format!("{name}={value}"));
        self
    }

    /// Adds arguments for `mpirun`, such as `["--bind-to", "core"]`.
    pub fn mpirun_args(mut self, arguments: &[&str]) -> Self {
        self.launcher_arguments.extend(arguments.iter().map(|&argument| argument.to_owned()));
        self
    }

    /// Sets the time after which the job is ended and the test fails.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// Requires the ranks to print `text`, to standard output or standard error.
    pub fn expect_output(mut self, text: &str) -> Self {
        self.expected_output.push(text.to_owned());
        self
    }

    /// Requires the job to end with a status other than zero, within its time limit.
    pub fn expect_failure(mut self) -> Self {
        self.expects_failure = true;
        self
    }

    /// Runs `body` on every worker, as [`run`](crate::run) does with `Config::new()`.
    #[track_caller]
    pub fn run(self, body: impl Fn(&Worker) -> Result<(), BoxError> + Sync) {
        self.main(|| Ok(crate::run(Config::new(), body).map(drop)?));
    }

    /// Runs `main` as the whole program of each rank, for a test that starts the runtime itself.
    #[track_caller]
    pub fn main(self, main: impl FnOnce() -> Result<(), BoxError>) {
        let number = JOBS.replace(JOBS.get() + 1).to_string();
        match env::var(TEST_JOB_VARIABLE) {
            Ok(wanted) if wanted == number => run_as_rank(main),
            Ok(_) => {}
            Err(_) => self.launch(&number),
        }
    }

    /// Runs the test's job `number` under `mpirun`, and panics unless it goes as expected.
    #[track_caller]
    fn launch(self, number: &str) {
        let (status, output) = match self.launch_and_wait(number) {
            Ok(outcome) => outcome,
            Err(error) => panic!("cannot run mpirun: {error}. Is MPI installed, and on the PATH?"),
        };
        let started = output.matches(STARTED).count();
        let missing = self.expected_output.iter().find(|&text| !output.contains(text));
        let failure = match (status, missing) {
            (None, _) => format!("passed its time limit of {:?}", self.time_limit),
            (Some(status), _) if status.success() && self.expects_failure => {
                "succeeded, but should have failed".to_owned()
            }
            (Some(status), _) if !status.success() && !self.expects_failure => {
                format!("failed ({status})")
            }
            (Some(status), _) if started == 0 || status.success() && started != self.ranks => {
                format!("reached this test's job on {started} ranks")
            }
            (_, Some(text)) => format!("did not print {text:?}"),
            (_, None) => return print!("{output}"),
        };
        panic!(
            "the job of {} ranks with {:?} {failure}. Its output:\n{output}",
            self.ranks, self.variables
        );
    }

    /// Runs `mpirun`, and returns its exit status and output. The status is `None` if the time ran out.
    fn launch_and_wait(&self, number: &str) -> io::Result<(Option<ExitStatus>, String)> {
        let test = thread::current().name().filter(|&name| name != "main").map(str::to_owned);
        let test =
            test.expect("a Job must be started on the thread of a #[test], whose name it needs");
        let mut log = File::from(memory_file(0)?);
        rustix::fs::fcntl_setfl(&log, rustix::fs::OFlags::APPEND)?;
        // An Open MPI job that ends removes the folder in which another may be about to make its own.
        let folder = tempfile::TempDir::with_prefix("ompi-")?;
        let own_folder = ("OMPI_MCA_orte_tmpdir_base", folder.path().as_os_str());
        let defaults = LAUNCHER_DEFAULTS.map(|(name, value)| (name, value.as_ref()));
        let defaults = defaults.into_iter().chain([own_folder]);
        let mut mpirun = Command::new("mpirun")
            .envs(defaults.filter(|(name, _)| env::var_os(name).is_none()))
            .args(&self.launcher_arguments)
            .args(["-n", &self.ranks.to_string(), "env", &format!("{TEST_JOB_VARIABLE}={number}")])
            .args(&self.variables)
            .arg(env::current_exe()?)
            .args(["--exact", &test, "--include-ignored", "--nocapture", "--quiet"])
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .spawn()?;
        let status = wait_for(&mut mpirun, self.time_limit)?;
        if status.is_none() {
            kill_process(Pid::from_child(&mpirun), Signal::TERM)?;
            if wait_for(&mut mpirun, TERMINATION_GRACE)?.is_none() {
                mpirun.kill()?;
                mpirun.wait()?;
            }
        }
        let mut output = Vec::new();
        log.rewind()?;
        log.read_to_end(&mut output)?;
        Ok((status, String::from_utf8_lossy(&output).into_owned()))
    }
}

/// Waits for `child` to exit. Returns `None` if it still runs after `limit`.
fn wait_for(child: &mut Child, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    loop {
        match child.try_wait()? {
            None if start.elapsed() < limit => thread::sleep(Duration::from_millis(20)),
            status => return Ok(status),
        }
    }
}

/// Runs `main` as one rank, and exits: the rest of the test belongs to the process that started the
/// job.
fn run_as_rank(main: impl FnOnce() -> Result<(), BoxError>) -> ! {
    println!("{STARTED}");
    let code = match panic::catch_unwind(panic::AssertUnwindSafe(main)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => {
            let _ = io::stderr().write_all(format!("Error: {}\n", with_causes(&*error)).as_bytes());
            1
        }
        Err(_) => 101,
    };
    process::exit(code)
}
