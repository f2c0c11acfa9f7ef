//! One simulated job: the choices that its seed makes, and the life of its ranks.

use std::fmt;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use fastrand::Rng;

use super::bootstrap::{Meeting, SimulatedBootstrap};
use super::connect::simulated_networks;
use super::job::Runtime;
use crate::config::{Config, Routing, Settings, Transport};
use crate::error::{BoxError, Error, ErrorKind, Result, panic_message};
use crate::log;
use crate::platform::scoped_pool::ScopedPool;
use crate::platform::simulation::{self, Limits, Process, SimulatedThread, Trace};
use crate::sys::stack;
use crate::transport::simulated::SimulatedNetwork;
use crate::units::Size;
use crate::worker::Worker;

/// The virtual time without progress that counts as a deadlock, unless the program sets another.
const STALL_LIMIT: Duration = Duration::from_secs(120);
/// A sleeper looks for work after the stall time, which would hide a lost wake-up if it came first.
const STALL_TIME: Duration = Duration::from_secs(24 * 3600);

/// The most threads with lanes in a simulation. Each pair takes about 100 bytes even if it is silent,
/// and Linux's default limit on mappings allows few more stacks.
const MAX_THREADS: usize = 8192;

type Body<'a> = &'a (dyn Fn(&Worker) -> Result<(), BoxError> + Sync);

/// The faults that a test asks for. Their times count from the start of the first body.
#[derive(Clone, Debug, Default)]
pub(crate) struct Faults {
    /// The pairs of hosts that lose their link, and when.
    pub cuts: Vec<([usize; 2], Duration)>,
    /// The ranks that are stopped, and for what time.
    pub stops: Vec<(usize, Range<Duration>)>,
}

/// A job to simulate, with all that its seed has chosen.
pub(crate) struct Scenario {
    seed: u64,
    /// The source of the scheduler's and the network's choices.
    random: Rng,
    /// The host of each rank.
    hosts: Vec<usize>,
    has_rdma: bool,
    config: Config,
    settings: Settings,
}

impl Scenario {
    /// Chooses, by `seed`, what `hosts`, `is_round_robin` and `config` leave open.
    pub fn new(
        seed: u64,
        ranks: usize,
        hosts: Option<usize>,
        is_round_robin: bool,
        config: &Config,
    ) -> Result<Self> {
        // A program that has set the number of hosts may rely on their blocks.
        let is_round_robin = is_round_robin || hosts.is_none() && seed % 2 == 1;
        // Neighbouring seeds start their generators in neighbouring states, which a fork scrambles.
        let mut random = Rng::with_seed(seed).fork();
        let hosts = hosts.unwrap_or(random.usize(1..=ranks));
        let mut defaults = Config::new()
            .stall_time(STALL_TIME)
            .stall_limit(STALL_LIMIT)
            .routing(
                [Routing::Auto, Routing::On, Routing::Auto, Routing::All][seed as usize / 4 % 4],
            )
            .flush_interval(Duration::from_micros([50, 1000][random.usize(..2)]))
            .spin_time(Duration::from_micros([0, 0, 1, 4][random.usize(..4)]));
        if let Some(bytes) = [Some(4 << 10), Some(4 << 10), Some(16 << 10), None][random.usize(..4)]
        {
            defaults = defaults.lane_bytes(bytes);
        }
        let config = config.for_simulation(defaults);
        let settings = Settings::load(&config, false)?;
        let workers = settings.workers;
        if ranks.saturating_mul(workers + 2) > MAX_THREADS {
            let message = format!(
                "a Simulation can have {MAX_THREADS} threads, and {ranks} ranks of {workers} workers \
                 have more, counting two for each rank. Use fewer."
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
        let has_rdma = match (settings.transport, random.bool()) {
            (Transport::Verbs, _) => true,
            (Transport::Mpi, _) => false,
            (Transport::Auto | Transport::Shm, drawn) => drawn,
        };
        let host_of = |rank| if is_round_robin { rank % hosts } else { rank * hosts / ranks };
        let hosts = (0..ranks).map(host_of).collect();
        Ok(Self { seed, random, hosts, has_rdma, config, settings })
    }

    /// Runs `body` on every worker. The result is the job's first failure, if it had one.
    pub fn run(
        &self,
        faults: &Faults,
        time_limit: Duration,
        body: Body<'_>,
    ) -> (Trace, Result<()>) {
        let limits = Limits {
            threads: self.hosts.len() * (self.settings.workers + 3),
            horizon: self.settings.stall_limit.unwrap_or_default().max(STALL_LIMIT),
            real_time: time_limit,
        };
        let (for_threads, for_network) = {
            let mut random = self.random.clone();
            (random.fork(), random.fork())
        };
        let time = || simulation::current().map(|me| me.elapsed()).unwrap_or_default();
        let _log = tracing::dispatcher::set_default(&log::for_simulation(self.settings.log, time));
        simulation::run(self.seed, for_threads, &limits, || {
            let job = SimulatedJob {
                scenario: self,
                faults,
                body,
                meeting: Meeting::new(self.hosts.clone()),
                network: SimulatedNetwork::new(
                    for_network,
                    self.hosts.clone(),
                    self.settings.workers,
                    self.has_rdma,
                ),
                started: Once::new(),
                running: self.hosts.len().into(),
                live: self.hosts.len().into(),
            };
            fail_on_error(|| job.run());
        })
    }
}

/// Says what the seed has chosen: "3 ranks of 2 workers on 2 hosts, with RDMA, and lanes of 4 KiB".
impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |n: usize, noun| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
        let hosts = self.hosts.iter().max().map_or(0, |last| last + 1);
        let (ranks, workers) =
            (count(self.hosts.len(), "rank"), count(self.settings.workers, "worker"));
        write!(f, "{ranks} of {workers} on {}", count(hosts, "host"))?;
        if !self.hosts.is_sorted() {
            f.write_str(", dealt round-robin")?;
        }
        if hosts > 1 {
            f.write_str(if self.has_rdma { ", with RDMA" } else { ", without RDMA" })?;
        }
        if matches!(self.settings.routing, Routing::On | Routing::All) {
            write!(f, ", with Routing::{:?}", self.settings.routing)?;
        }
        self.settings
            .lane_bytes
            .map_or(Ok(()), |bytes| write!(f, ", with lanes of {}", Size(bytes)))
    }
}

/// What the ranks of a running simulation share.
struct SimulatedJob<'a> {
    scenario: &'a Scenario,
    faults: &'a Faults,
    body: Body<'a>,
    meeting: Arc<Meeting>,
    network: Arc<SimulatedNetwork>,
    /// Run by the first rank that has started.
    started: Once,
    /// The ranks whose bodies have not ended, and those that have not finished. Relaxed: passing the
    /// turn orders all of a simulation's threads.
    running: AtomicUsize,
    live: AtomicUsize,
}

impl SimulatedJob<'_> {
    /// Starts a thread for each rank, and runs the network on this one until all have finished.
    fn run(&self) -> Result<()> {
        let Scenario { hosts, settings, .. } = self.scenario;
        let mut ranks = ScopedPool::default();
        let stack_bytes = settings.stack_bytes.unwrap_or_else(stack::min_bytes);
        hosts.iter().try_for_each(|_| ranks.add("rankwire-0", stack_bytes))?;
        ranks.run(&|member| match member.checked_sub(1) {
            None => self.network.run(),
            Some(rank) => {
                fail_on_error(|| self.run_rank(rank));
                if self.live.fetch_sub(1, Ordering::Relaxed) == 1 {
                    self.network.close();
                    // A helper may outlive its rank.
                    simulation::current().inspect(|me| me.resume_ranks());
                }
            }
        });
        Ok(())
    }

    /// The main function of one rank.
    fn run_rank(&self, rank: usize) -> Result<()> {
        let Scenario { hosts, config, settings, .. } = self.scenario;
        let me = simulation::current().expect("a simulated thread started this one");
        me.enter_process(Process { rank, host: hosts[rank] });
        let bootstrap = Box::new(SimulatedBootstrap { meeting: self.meeting.clone(), rank });
        let networks = simulated_networks(self.network.clone(), settings.transport);
        let mut runtime = Runtime::start(bootstrap, networks, config)?;
        self.started.call_once(|| self.arm_faults(&me));
        let outcome = runtime.run(self.body);
        // Shutdown has more steps if it writes reports, which must not change the trace.
        if self.running.fetch_sub(1, Ordering::Relaxed) == 1 {
            me.end_trace();
        }
        // Even a failed job finishes, so that it writes its timeline.
        outcome.and(runtime.finish())
    }

    fn arm_faults(&self, me: &SimulatedThread) {
        self.faults.cuts.iter().for_each(|&(hosts, after)| self.network.cut(hosts, after));
        self.faults.stops.iter().for_each(|(rank, during)| me.stop_rank(*rank, during.clone()));
    }
}

/// Runs `main`, and fails the simulation if it returns an error or panics.
fn fail_on_error(main: impl FnOnce() -> Result<()>) {
    let outcome = panic::catch_unwind(AssertUnwindSafe(main))
        .unwrap_or_else(|panic| Err(Error::new(ErrorKind::Failed, panic_message(&panic))));
    if let (Err(error), Some(me)) = (outcome, simulation::current()) {
        me.fail(error);
    }
}
