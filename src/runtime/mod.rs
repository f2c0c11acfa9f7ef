//! The life of a job: start-up, runs, shutdown.

mod openmp;
#[cfg(feature = "mpi")]
mod paths;
mod placement;
#[cfg(feature = "mpi")]
mod rdma;
mod startup;
mod summary;
#[expect(missing_docs, reason = "only `internals` shows it")]
pub mod survey;
mod threads;
mod timeline;
#[cfg(feature = "mpi")]
mod vigil;
mod world;

use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, panic, thread};

use placement::Placement;
use threads::Threads;
use world::World;

use crate::collective::Operation;
use crate::config::Config;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::log::{Origin, report};
use crate::platform::blocking_pool::BlockingPool;
use crate::platform::scoped_pool::ScopedPool;
#[cfg(feature = "mpi")]
use crate::sys::mpi::Comm;
use crate::sys::sched::BorrowedThread;
use crate::sys::sync::lock;
use crate::worker::{Rank, Seat, StateCleanup, Stretch, Worker};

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
    /// `None` once finished.
    live: Option<Live>,
    /// Sync but not Send: MPI must be finalised on the thread that initialised it.
    _home: PhantomData<MutexGuard<'static, ()>>,
}

struct Live {
    world: World,
    rank: Arc<Rank>,
    placement: Placement,
    /// Empty while a thread occupies it, and after a failure.
    seats: Vec<Mutex<Option<Seat>>>,
    threads: Threads,
    crew: ScopedPool,
    helpers: Arc<BlockingPool>,
    cleanup: Arc<StateCleanup>,
    timeline: Option<timeline::Destination>,
}

impl Runtime {
    /// Joins the job that `mpirun` started. Without `mpirun`, the job has one rank.
    ///
    /// It initialises MPI unless the program has, and then [`finish`](Self::finish) finalises it.
    /// If any rank cannot start, all return the same error.
    pub fn init(config: Config) -> Result<Self> {
        #[cfg(feature = "mpi")]
        if !config.is_standalone() {
            crate::sys::singleton::prepare_mpi();
            let _vigil = vigil::Vigil::at_start(&config);
            return Self::start(World::of(Comm::world()?), &config);
        }
        Self::start(World::alone(), &config)
    }

    /// Makes a job of the ranks of `comm`, inside a program that owns MPI.
    ///
    /// The runtime works on a duplicate, so the program sees none of its messages, and it leaves MPI
    /// initialised. Any thread level will do, except that the MPI transport needs `Multiple`.
    #[cfg(feature = "mpi")]
    pub fn with_communicator(
        comm: &impl mpi::topology::Communicator,
        config: Config,
    ) -> Result<Self> {
        if config.is_standalone() {
            let message = "Config::standalone makes a job without MPI: use it with Runtime::init";
            return Err(Error::new(ErrorKind::Config, message));
        }
        let _vigil = vigil::Vigil::at_start(&config);
        Self::start(World::of(Comm::duplicate(comm)), &config)
    }

    fn start(world: World, config: &Config) -> Result<Self> {
        let _named = Origin::thread(world.rank, None);
        let started = startup::connect(&world, config).and_then(|connected| {
            let cleanup = Arc::new(StateCleanup::new(connected.rank.clone()));
            let own_threads = Threads::start(&connected, &cleanup).and_then(|(threads, seats)| {
                let mut crew = ScopedPool::default();
                for index in 1..seats.len() {
                    crew.add(&format!("rankwire-{index}"), connected.stack_bytes)?;
                }
                Ok((threads, seats, crew))
            });
            let own_threads =
                world.agree(own_threads).inspect_err(|_| connected.rank.fabric.stop_networks())?;
            Ok((connected, cleanup, own_threads))
        });
        match started {
            Ok((connected, cleanup, (threads, seats, crew))) => {
                let startup::Connected { rank, placement, timeline, helpers, .. } = connected;
                let seats = seats.into_iter().map(|seat| Mutex::new(Some(seat))).collect();
                let live = Live {
                    world,
                    rank,
                    placement,
                    seats,
                    threads,
                    crew,
                    helpers,
                    cleanup,
                    timeline,
                };
                Ok(Self { live: Some(live), _home: PhantomData })
            }
            // All ranks are here together, so none waits for another.
            Err(error) => {
                world.close();
                Err(error)
            }
        }
    }

    /// The number of workers in each rank.
    pub fn workers(&self) -> usize {
        self.live().seats.len()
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
        self.live().on_every_worker(Operation::EndOfBody, body)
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
        let live = self.live();
        assert!(
            index < self.workers(),
            "there is no worker {index} in a rank: each has {}",
            self.workers()
        );
        let result = live.occupy(index, Operation::EndOfBody, body);
        live.resume_panic();
        result
    }

    /// Waits for all ranks and all calls, then drops the states and frees everything. States that
    /// other threads made under [`attach`](Self::attach) stay with those threads.
    ///
    /// If the `Drop` of a state panics, a job of several ranks is aborted. In a job of one, the other
    /// states are dropped, and then the panic continues here.
    pub fn finish(mut self) -> Result<()> {
        self.live.take().map_or(Ok(()), Live::finish)
    }

    fn live(&self) -> &Live {
        self.live.as_ref().expect("only finishing takes it")
    }
}

impl Live {
    fn on_every_worker<T: Send>(
        &self,
        end: Operation,
        body: impl Fn(&Worker) -> Result<T, BoxError> + Sync,
    ) -> Result<Vec<T>> {
        let results: Vec<_> = self.seats.iter().map(|_| Mutex::new(None)).collect();
        self.crew.run(&|index| *lock(&results[index]) = Some(self.occupy(index, end, &body)));
        self.resume_panic();
        results.iter().map(|result| lock(result).take().expect("every worker ran")).collect()
    }

    fn occupy<T>(
        &self,
        index: usize,
        end: Operation,
        body: impl FnOnce(&Worker) -> Result<T, BoxError>,
    ) -> Result<T> {
        let Some(seat) = lock(&self.seats[index]).take() else {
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
        let (value, seat) = seat.occupy(&self.rank, |w| {
            let traced = (end == Operation::EndOfBody).then(|| w.trace(Stretch::Body));
            let value = body(w)?;
            drop(traced);
            w.quiesce(end, 0)?;
            w.take_deferred()?;
            Ok(value)
        })?;
        *lock(&self.seats[index]) = Some(seat);
        Ok(value)
    }

    fn resume_panic(&self) {
        if let Some(panic) = self.rank.take_panic().filter(|_| !thread::panicking()) {
            panic::resume_unwind(panic);
        }
    }

    fn finish(self) -> Result<()> {
        // As a collective of the workers, so that a rank that leaves early is noticed and named.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| match self.rank.local.failure() {
            Some(failure) if self.world.ranks == 1 => Err(failure.clone()),
            _ => self.on_every_worker(Operation::Finish, |_| Ok(())).map(drop),
        }));
        let Self { world, rank, seats, threads, crew, cleanup, timeline, .. } = self;
        let _named = Origin::thread(world.rank, None);
        #[cfg(feature = "mpi")]
        let _vigil = (world.ranks > 1).then(|| vigil::Vigil::at_end(&rank.settings));
        // The calling thread comes last, so that it is the one to drop each `rank_state`.
        crew.run(&|index| {
            if index != 0 {
                cleanup.drop_own_states();
            }
        });
        drop((crew, threads, seats));
        cleanup.drop_own_states();
        #[cfg(feature = "mpi")]
        if let Some((comm, networks)) = world.comm.as_ref().zip(rank.fabric.networks.as_ref()) {
            paths::drain(comm, networks);
        }
        rank.fabric.stop_networks();
        if rank.settings.summary {
            summary::print(&world, &rank);
        }
        let write = |start| timeline::write(&world, &rank, start, timeline);
        let written = rank.timeline_start.map_or(Ok(()), write);
        world.close();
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
        let Some(live) = self.live.take() else { return };
        let local = &live.rank.local;
        if thread::panicking() {
            live.rank
                .fail(local.shape.id(local.rank, 0), "its thread panicked between runs".into());
        }
        // An earlier failure has been returned to the program already.
        let known = local.failure().is_some();
        if let (Err(error), false) = (live.finish(), known) {
            report!(error, "{error}");
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let World { rank, ranks, .. } = &self.live().world;
        f.debug_struct("Runtime").field("rank", rank).field("ranks", ranks).finish_non_exhaustive()
    }
}
