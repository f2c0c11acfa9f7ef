//! A rank's part in a job: starting it, running bodies on its workers, and finishing it.

use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, panic, thread};

#[cfg(feature = "mpi")]
use mpi::topology::{Communicator, SimpleCommunicator};

#[cfg(feature = "mpi")]
use super::bootstrap::MpiBootstrap;
use super::bootstrap::SingleRank;
use super::connect::Network;
use super::placement::Placement;
use super::report::summary;
use super::report::timeline::{self, TimelineFile};
use super::startup::{self, Connected};
use super::threads::BackgroundThreads;
#[cfg(feature = "mpi")]
use super::watchdog::Watchdog;
use crate::collective::{Operation, quiesce};
use crate::config::Config;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::log::{Origin, report};
use crate::metrics::SpanKind;
use crate::platform::blocking_pool::BlockingPool;
use crate::platform::bootstrap::Bootstrap;
use crate::platform::scoped_pool::ScopedPool;
use crate::platform::simulation;
#[cfg(feature = "mpi")]
use crate::sys::mpi::Comm;
use crate::sys::sched::BorrowedThread;
use crate::sys::sync::lock;
use crate::transport::Fabric;
use crate::worker::{Rank, SharedWorker, StateCleanup, Worker, WorkerSlot};

/// Starts the job, runs `body` on every worker of this rank, and ends the job. Returns the
/// workers' results, by index.
///
/// It is [`Runtime::init`], [`Runtime::run`] and [`Runtime::finish`].
pub fn run<T: Send>(
    config: Config,
    body: impl Fn(&Worker) -> Result<T, BoxError> + Sync,
) -> Result<Vec<T>> {
    let mut runtime = Runtime::init(config)?;
    let results = runtime.run(body)?;
    runtime.finish()?;
    Ok(results)
}

/// Makes a body of a function with another type of error, such as one that uses `anyhow::bail!`. A body
/// that only uses `?` does not need it.
///
/// ```
/// use rankwire::{Config, Worker, fallible};
///
/// fn body(w: &Worker) -> anyhow::Result<()> {
///     anyhow::ensure!(w.size() > 1, "it takes two");
///     Ok(w.barrier()?)
/// }
///
/// let error = rankwire::run(Config::new().standalone(), fallible(body)).unwrap_err();
/// assert!(error.to_string().ends_with("it takes two"));
/// ```
pub fn fallible<T, E: Into<BoxError>>(
    body: impl Fn(&Worker) -> Result<T, E>,
) -> impl Fn(&Worker) -> Result<T, BoxError> {
    move |w| body(w).map_err(Into::into)
}

/// One rank's part in a job.
///
/// Starting, running and finishing are collective: all ranks do them in the same order. A runtime
/// stays on the thread that made it. Dropping it finishes it, or during a panic aborts the job.
///
/// ```
/// use rankwire::{Config, Runtime};
///
/// let mut runtime = Runtime::init(Config::new().standalone().workers(2))?;
/// let names = runtime.run(|w| Ok(w.state(format!("worker {}", w.id()))?))?[0];
/// let lengths = runtime.run(|w| Ok(names.with(w, |name| name.len())))?;
/// assert_eq!(lengths, [8, 8]);
/// runtime.finish()?;
/// # Ok::<(), rankwire::Error>(())
/// ```
pub struct Runtime {
    /// The job, until it has finished.
    job: Option<RunningJob>,
    /// Makes the runtime Sync but not Send: MPI must be finalised on the thread that initialised it.
    _not_send: PhantomData<MutexGuard<'static, ()>>,
}

/// What a rank holds from start-up until its job finishes.
struct RunningJob {
    bootstrap: Box<dyn Bootstrap>,
    rank: Arc<Rank>,
    placement: Placement,
    /// The slot of each worker. It is `None` while a thread runs as that worker, and after a failure.
    slots: Vec<Mutex<Option<WorkerSlot>>>,
    background: BackgroundThreads,
    /// The threads of all workers but the first, which runs on the calling thread.
    worker_threads: Mutex<ScopedPool>,
    helpers: Arc<BlockingPool>,
    cleanup: Arc<StateCleanup>,
    timeline: Option<TimelineFile>,
}

impl Runtime {
    /// Joins the job that `mpirun` started. Without `mpirun`, the job has one rank.
    ///
    /// It initialises MPI unless the program has, and then [`finish`](Self::finish) finalises it.
    /// If any rank cannot start, all return the same error.
    pub fn init(config: Config) -> Result<Self> {
        simulation::refuse("a runtime of the body's own")?;
        #[cfg(feature = "mpi")]
        if !config.is_standalone() {
            crate::sys::singleton::prepare_mpi();
            let _watchdog = Watchdog::at_start(&config);
            return Self::start_with_mpi(Comm::world()?, &config);
        }
        Self::start(Box::new(SingleRank), Vec::new(), &config)
    }

    /// Makes a job of the ranks of `comm`, inside a program that owns MPI.
    ///
    /// The runtime works on a duplicate, so the program sees none of its messages, and it leaves MPI
    /// initialised. Any thread level will do, except that the MPI transport needs `Multiple`.
    #[cfg(feature = "mpi")]
    pub fn with_communicator(comm: &impl Communicator, config: Config) -> Result<Self> {
        simulation::refuse("MPI")?;
        if config.is_standalone() {
            let message = "Config::standalone makes a job without MPI: use it with Runtime::init";
            return Err(Error::new(ErrorKind::Config, message));
        }
        let _watchdog = Watchdog::at_start(&config);
        Self::start_with_mpi(Comm::duplicate(comm), &config)
    }

    #[cfg(feature = "mpi")]
    fn start_with_mpi(comm: Comm, config: &Config) -> Result<Self> {
        let comm = Arc::new(comm);
        let bootstrap = Box::new(MpiBootstrap::new(comm.clone()));
        let runtime = Self::start(bootstrap, super::connect::networks(comm), config)?;
        if SimpleCommunicator::world().size() == 1 {
            super::launcher::warn_of_lone_rank();
        }
        Ok(runtime)
    }

    /// Connects the ranks of `bootstrap` over `networks`, and starts this rank's threads. Collective.
    pub(super) fn start(
        bootstrap: Box<dyn Bootstrap>,
        networks: Vec<Network>,
        config: &Config,
    ) -> Result<Self> {
        let _named = Origin::thread(bootstrap.rank(), None);
        let started = startup::connect(&*bootstrap, networks, config).and_then(|connected| {
            let cleanup = Arc::new(StateCleanup::new(connected.rank.clone()));
            let threads = bootstrap
                .agree(start_threads(&connected, &cleanup))
                .inspect_err(|_| connected.rank.fabric.stop_networks())?;
            Ok((connected, cleanup, threads))
        });
        match started {
            Ok((connected, cleanup, (background, slots, worker_threads))) => {
                let Connected { rank, placement, timeline, helpers, .. } = connected;
                let slots = slots.into_iter().map(|slot| Mutex::new(Some(slot))).collect();
                let job = RunningJob {
                    bootstrap,
                    rank,
                    placement,
                    slots,
                    background,
                    worker_threads: Mutex::new(worker_threads),
                    helpers,
                    cleanup,
                    timeline,
                };
                Ok(Self { job: Some(job), _not_send: PhantomData })
            }
            // All ranks fail together, so none is left waiting in this collective.
            Err(error) => {
                bootstrap.close();
                Err(error)
            }
        }
    }

    /// The number of workers in each rank.
    pub fn workers(&self) -> usize {
        self.job().slots.len()
    }

    /// Runs `body` on every worker of this rank, and returns their results by index. Worker 0 runs
    /// on the calling thread. Each body ends with a [`barrier`](Worker::barrier).
    ///
    /// It may be repeated, and each [`State`](crate::State) survives. If a body returns an error or
    /// panics, a job of several ranks is aborted. In a job of one, the other workers stop at their
    /// next wait, and the error is returned or the panic continues here.
    pub fn run<T: Send>(
        &mut self,
        body: impl Fn(&Worker) -> Result<T, BoxError> + Sync,
    ) -> Result<Vec<T>> {
        self.job().on_every_worker(Operation::EndOfBody, body)
    }

    /// Runs `body` as the worker `index`, on the calling thread: for programs with threads of their
    /// own. Together, one `attach` for each index does what one [`run`](Self::run) does.
    ///
    /// A state stays with the thread that made it, so it survives if the same thread comes back
    /// with the same index. Only that thread can drop it, so [`finish`](Self::finish) does not: the
    /// thread does when it ends, or when it next becomes a worker after `finish`. To free a state
    /// sooner, take it with [`into_inner`](crate::State::into_inner) in the last `attach`.
    pub fn attach<T>(
        &self,
        index: usize,
        body: impl FnOnce(&Worker) -> Result<T, BoxError>,
    ) -> Result<T> {
        let job = self.job();
        assert!(
            index < self.workers(),
            "there is no worker {index} in a rank: each has {}",
            self.workers()
        );
        let result = job.run_worker(index, Operation::EndOfBody, body);
        job.resume_panic();
        result
    }

    /// Waits for all ranks and all calls, then drops the states and frees everything. States that
    /// other threads made under [`attach`](Self::attach) stay with those threads.
    ///
    /// If the `Drop` of a state panics, a job of several ranks is aborted. In a job of one, the other
    /// states are dropped, and then the panic continues here.
    pub fn finish(mut self) -> Result<()> {
        self.job.take().map_or(Ok(()), RunningJob::finish)
    }

    pub(crate) fn fabric(&self) -> &Fabric {
        &self.job().rank.fabric
    }

    pub(crate) fn placement(&self) -> &Placement {
        &self.job().placement
    }

    fn job(&self) -> &RunningJob {
        self.job.as_ref().expect("only finishing takes it")
    }
}

/// Starts all of a rank's threads but the pollers. It also returns the workers' slots.
fn start_threads(
    connected: &Connected,
    cleanup: &Arc<StateCleanup>,
) -> Result<(BackgroundThreads, Vec<WorkerSlot>, ScopedPool)> {
    let (background, slots) = BackgroundThreads::start(connected, cleanup)?;
    let mut worker_threads = ScopedPool::default();
    for index in 1..slots.len() {
        worker_threads.add(&format!("rankwire-{index}"), connected.stack_bytes)?;
    }
    Ok((background, slots, worker_threads))
}

impl RunningJob {
    /// Calls `run_worker` for every worker, each on its own thread.
    fn on_every_worker<T: Send>(
        &self,
        end: Operation,
        body: impl Fn(&Worker) -> Result<T, BoxError> + Sync,
    ) -> Result<Vec<T>> {
        let results: Vec<_> = self.slots.iter().map(|_| Mutex::new(None)).collect();
        lock(&self.worker_threads)
            .run(&|index| *lock(&results[index]) = Some(self.run_worker(index, end, &body)));
        self.resume_panic();
        results.iter().map(|result| lock(result).take().expect("every worker ran")).collect()
    }

    /// Runs `body` as the worker `index` on the calling thread, and then the barrier `end`.
    fn run_worker<T>(
        &self,
        index: usize,
        end: Operation,
        body: impl FnOnce(&Worker) -> Result<T, BoxError>,
    ) -> Result<T> {
        let Some(slot) = lock(&self.slots[index]).take() else {
            let taken = || {
                Error::new(
                    ErrorKind::Usage,
                    format!("worker {index} of this rank is already attached"),
                )
            };
            return Err(self.rank.local.failure().cloned().unwrap_or_else(taken));
        };
        let _pinned = BorrowedThread::pin(&self.placement.workers[index].cpus);
        let _helpers = self.helpers.enter();
        let (value, slot) = slot.enter(&self.rank, |w| {
            let traced = (end == Operation::EndOfBody).then(|| w.trace(SpanKind::Body));
            let value = body(w)?;
            drop(traced);
            quiesce(w, end, 0)?;
            w.take_deferred()?;
            Ok(value)
        })?;
        *lock(&self.slots[index]) = Some(slot);
        Ok(value)
    }

    /// Continues a worker's panic on the calling thread, unless that thread is panicking already.
    fn resume_panic(&self) {
        if let Some(panic) = self.rank.take_panic().filter(|_| !thread::panicking()) {
            panic::resume_unwind(panic);
        }
    }

    fn finish(self) -> Result<()> {
        SharedWorker::of(&self.rank).refuse_calls();
        // Finishing is a collective of the workers, so that a rank that leaves early is noticed and
        // named.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| match self.rank.local.failure() {
            Some(failure) if self.bootstrap.ranks() == 1 => Err(failure.clone()),
            _ => self.on_every_worker(Operation::Finish, |_| Ok(())).map(drop),
        }));
        let Self { bootstrap, rank, slots, background, worker_threads, cleanup, timeline, .. } =
            self;
        let _named = Origin::thread(bootstrap.rank(), None);
        #[cfg(feature = "mpi")]
        let _watchdog = (bootstrap.ranks() > 1).then(|| Watchdog::at_end(&rank.settings));
        // The calling thread comes last, so that it is the one to drop each `rank_state`.
        lock(&worker_threads).run(&|index| {
            if index != 0 {
                cleanup.drop_own_states();
            }
        });
        drop((worker_threads, background, slots));
        cleanup.drop_own_states();
        rank.fabric.drain_networks(&*bootstrap);
        rank.fabric.stop_networks();
        if rank.settings.summary {
            summary::print(&*bootstrap, &rank);
        }
        let write = |start| timeline::write(&*bootstrap, &rank, start, timeline);
        let written = rank.timeline_start.map_or(Ok(()), write);
        bootstrap.close();
        let (outcome, panic) = match outcome {
            Ok(outcome) => (outcome, rank.take_panic().or_else(|| cleanup.take_panic())),
            Err(panic) => (Ok(()), Some(panic)),
        };
        // A second panic while the caller unwinds would abort the process.
        if let Some(panic) = panic.filter(|_| !thread::panicking()) {
            panic::resume_unwind(panic);
        }
        outcome.and(written)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let Some(job) = self.job.take() else { return };
        let local = &job.rank.local;
        if thread::panicking() {
            job.rank.fail(local.shape.id(local.rank, 0), "its thread panicked between runs".into());
        }
        // An earlier failure has been returned to the program already.
        let known = local.failure().is_some();
        if let (Err(error), false) = (job.finish(), known) {
            report!(error, "{error}");
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bootstrap = &self.job().bootstrap;
        let (rank, ranks) = (&bootstrap.rank(), &bootstrap.ranks());
        f.debug_struct("Runtime").field("rank", rank).field("ranks", ranks).finish_non_exhaustive()
    }
}
