//! Running a test as a simulated cluster, for a range of seeds.

use std::ops::Range;
use std::time::Duration;
use std::{env, thread};

use crate::config::SEED_VARIABLE;
use crate::platform::simulation::{self, Trace};
use crate::runtime::{Faults, Scenario};
use crate::{BoxError, Config, Error, Result, Worker};

/// A cluster that runs inside the calling process, with no MPI and no network, on a virtual clock.
///
/// It runs the real runtime, one thread at a time. A seed decides which threads are slow, which
/// messages are late, how small the lanes are, and whether the network has RDMA. The same seed gives
/// the same run, so a failure can be replayed.
///
/// ```
/// use rankwire::testing::Simulation;
///
/// Simulation::new(3).workers(2).seeds(0..20).run(|w| {
///     assert_eq!(w.all_reduce(1, |a, b| a + b)?, 6);
///     Ok(())
/// });
/// ```
///
/// # Limits
///
/// - All ranks share the process, and so each `static`.
/// - A GPU, a [`Queue`](crate::queue::Queue) or a [`Runtime`](crate::Runtime) of the body's own is an
///   error of the kind [`Usage`](crate::ErrorKind::Usage). The body must not call MPI.
/// - The program's own code takes no virtual time. Its own clocks, threads and random numbers, and the
///   order of its `HashMap`s, are not simulated, and can keep a seed from replaying. A worker
///   that waits for a waker on such a thread is not woken, which shows as a deadlock.
/// - A worker that polls a million times, while no call runs anywhere, counts as deadlocked.
/// - No other worker runs while one is in the program's own code. So it must not wait there for
///   another, and a body must not hold a lock that others take while it sends or waits.
#[derive(Clone, Debug)]
#[must_use = "a simulation does nothing until `run`"]
pub struct Simulation {
    ranks: usize,
    hosts: Option<usize>,
    is_round_robin: bool,
    workers: Option<usize>,
    seeds: Range<u64>,
    config: Config,
    faults: Faults,
    time_limit: Duration,
    expected_error: Option<String>,
}

/// How the simulation of one seed went.
///
/// ```
/// let cluster = rankwire::testing::Simulation::new(3);
/// let [first, again] = [(); 2].map(|()| cluster.run_seed(7, |w| Ok(w.barrier()?)));
/// assert!(first.error().is_none() && first.fingerprint() == again.fingerprint());
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Outcome {
    trace: Trace,
    result: Result<()>,
}

impl Outcome {
    /// The job's first failure, if it had one.
    pub fn error(&self) -> Option<&Error> {
        self.result.as_ref().err()
    }

    /// A hash of the trace: which thread took each step, and when. It is the same whenever one
    /// executable runs one seed.
    pub fn fingerprint(&self) -> u64 {
        self.trace.fingerprint
    }

    /// The virtual time from start-up until the bodies had ended, or the job failed.
    pub fn elapsed(&self) -> Duration {
        self.trace.end
    }
}

impl Simulation {
    /// A cluster of so many ranks, for the seeds 0 to 99.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            hosts: None,
            is_round_robin: false,
            workers: None,
            seeds: 0..100,
            config: Config::new(),
            faults: Faults::default(),
            time_limit: Duration::from_secs(60),
            expected_error: None,
        }
    }

    /// Sets the number of hosts, which get equal blocks of the ranks. By default each seed chooses it,
    /// and odd seeds deal the ranks [round-robin](Self::round_robin).
    pub fn hosts(mut self, n: usize) -> Self {
        self.hosts = Some(n);
        self
    }

    /// Deals the ranks to the hosts in turn, as `mpirun --map-by node` does, and not in blocks.
    ///
    /// ```
    /// rankwire::testing::Simulation::new(5).hosts(2).round_robin().seeds(0..2).run(|w| {
    ///     assert_eq!(w.host_of(w.id()), w.rank() % 2);
    ///     Ok(())
    /// });
    /// ```
    pub fn round_robin(mut self) -> Self {
        self.is_round_robin = true;
        self
    }

    /// Sets the number of workers in each rank (default 1).
    pub fn workers(mut self, n: usize) -> Self {
        self.workers = Some(n);
        self
    }

    /// Sets the seeds that [`run`](Self::run) tries. `RANKWIRE_SEED` overrules it, with one seed such
    /// as `7` or a range such as `0..5000`.
    pub fn seeds(mut self, seeds: Range<u64>) -> Self {
        self.seeds = seeds;
        self
    }

    /// Fixes the settings that `config` sets. The seed otherwise chooses the lane size, the flush
    /// interval and the spin time, and the stall limit is two virtual minutes.
    ///
    /// [`Transport::Verbs`](crate::Transport::Verbs) gives the network RDMA, and `Mpi` takes it away.
    /// Of the variables, only `RANKWIRE_LOG`, `RANKWIRE_SUMMARY` and `RANKWIRE_TIMELINE` count.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// Cuts the link between the hosts `a` and `b` for good, at that virtual time after the first
    /// body starts. It needs [`hosts`](Self::hosts). A rank that uses the link fails half a second later.
    pub fn cut_link(mut self, a: usize, b: usize, at: Duration) -> Self {
        self.faults.cuts.push(([a, b], at));
        self
    }

    /// Stops all threads of `rank` for a virtual time, as `SIGSTOP` would. It counts from the start of
    /// the first body, and may end at `Duration::MAX`.
    pub fn stop_rank(mut self, rank: usize, during: Range<Duration>) -> Self {
        self.faults.stops.push((rank, during));
        self
    }

    /// Sets the real time after which one seed fails (default one minute). If a thread then stays in
    /// the program's own code for as long again, the process ends.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// Requires the job to fail for every seed, with an error that contains `text`.
    pub fn expect_error(mut self, text: &str) -> Self {
        self.expected_error = Some(text.to_owned());
        self
    }

    /// The seed of the simulation that the calling thread is in, for a body that draws its own random
    /// numbers.
    pub fn current_seed() -> Option<u64> {
        simulation::current().map(|me| me.seed())
    }

    /// Runs `body` on every worker, once for each seed.
    ///
    /// # Panics
    /// At the first seed that does not go as expected, with the error and the way to replay it. That
    /// seed is run once more first, to check that it does replay.
    #[track_caller]
    pub fn run(self, body: impl Fn(&Worker) -> Result<(), BoxError> + Sync) {
        let chosen = chosen_seeds();
        let is_replay = chosen.as_ref().is_some_and(|seeds| seeds.end - seeds.start == 1);
        let seeds = chosen.unwrap_or(self.seeds.clone());
        assert!(!seeds.is_empty(), "a Simulation needs a seed, and {seeds:?} has none");
        for seed in seeds {
            let outcome = self.run_seed(seed, &body);
            let Some(failure) = self.judge(&outcome) else { continue };
            let is_repeatable = is_replay
                || outcome.trace.is_cut_short
                || self.run_seed(seed, &body).fingerprint() == outcome.fingerprint();
            let settings = "\nA simulation takes such settings from Simulation::config alone.";
            let settings = if failure.contains("RANKWIRE_") { settings } else { "" };
            panic!(
                "seed {seed} ({}), after {:?} of virtual time: {failure}{settings}\n\n{}",
                self.scenario(seed),
                outcome.elapsed(),
                how_to_replay(seed, is_repeatable),
            );
        }
    }

    /// Runs `body` on every worker for one seed, and returns how that went.
    ///
    /// # Panics
    /// If the cluster or its settings are not valid.
    #[track_caller]
    pub fn run_seed(
        &self,
        seed: u64,
        body: impl Fn(&Worker) -> Result<(), BoxError> + Sync,
    ) -> Outcome {
        let (trace, result) = self.scenario(seed).run(&self.faults, self.time_limit, &body);
        Outcome { trace, result }
    }

    /// Says how `outcome` differs from what is expected, if it does.
    fn judge(&self, outcome: &Outcome) -> Option<String> {
        match (outcome.error().map(|error| format!("{error:?}")), &self.expected_error) {
            (error, None) => error,
            (None, Some(text)) => Some(format!("the job succeeded, but should fail with {text:?}")),
            (Some(error), Some(text)) if error.contains(text) => None,
            (Some(error), Some(text)) => Some(format!("the error lacks {text:?}: {error}")),
        }
    }

    #[track_caller]
    fn scenario(&self, seed: u64) -> Scenario {
        let Self { ranks, hosts, faults, .. } = self;
        assert!(!simulation::is_active(), "a Simulation cannot run inside another");
        if cfg!(panic = "abort") {
            panic!("a Simulation ends its threads by unwinding: build it with panic = \"unwind\"");
        }
        assert!(*ranks > 0, "a Simulation needs at least one rank");
        if let Some(hosts) = hosts.filter(|hosts| !(1..=*ranks).contains(hosts)) {
            panic!("a Simulation of {ranks} ranks can have 1 to {ranks} hosts, not {hosts}");
        }
        for &([a, b], _) in &faults.cuts {
            let hosts = hosts.expect("Simulation::cut_link needs Simulation::hosts");
            assert!(a != b && a.max(b) < hosts, "{hosts} hosts have no link between {a} and {b}");
        }
        for (rank, _) in &faults.stops {
            assert!(rank < ranks, "there is no rank {rank} to stop: the job has {ranks}");
        }
        let config = self.workers.into_iter().fold(self.config.clone(), Config::workers);
        match Scenario::new(seed, *ranks, *hosts, self.is_round_robin, &config) {
            Ok(scenario) => scenario,
            Err(error) => panic!("{error}"),
        }
    }
}

/// Returns the seeds that the variable chooses, if it is set.
#[track_caller]
fn chosen_seeds() -> Option<Range<u64>> {
    let text = env::var_os(SEED_VARIABLE)?.to_string_lossy().trim().to_owned();
    let parse = || match text.split_once("..") {
        Some((start, end)) => Some(start.trim().parse().ok()?..end.trim().parse().ok()?),
        None => text.parse().ok().and_then(|seed: u64| Some(seed..seed.checked_add(1)?)),
    };
    match parse().filter(|seeds| !seeds.is_empty()) {
        // As in a shell, an empty variable counts as unset.
        None if !text.is_empty() => panic!(
            "{SEED_VARIABLE}={text} is not valid: expected a seed such as 7, or a range such as 0..5000"
        ),
        seeds => seeds,
    }
}

fn how_to_replay(seed: u64, is_repeatable: bool) -> String {
    let test = thread::current().name().filter(|&name| name != "main").map(str::to_owned);
    let command = test.map_or(String::new(), |test| format!(" cargo test {test}"));
    let caveat = "\nBut a second run of this seed went differently. The body depends on something that \
                  is not simulated: a static, a clock, a thread, or the order of a HashMap.";
    format!(
        "To replay it: {SEED_VARIABLE}={seed}{command}\n\
         Add RANKWIRE_LOG=trace for a log, or RANKWIRE_TIMELINE=FILE for a timeline.{}",
        if is_repeatable { "" } else { caveat },
    )
}
