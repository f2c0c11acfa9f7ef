//! What the threads of one rank share, and what happens when one of them fails.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::config::Settings;
use crate::error::{BoxError, Error, ErrorKind, Panic, panic_message};
use crate::exec::RankExtensions;
use crate::lane::ThreadFlags;
use crate::log::report;
use crate::metrics::{ProgramSpans, ThreadMetrics};
use crate::platform::bootstrap::Abort;
use crate::protocol::hosts::Hosts;
use crate::protocol::quiescence::Tally;
use crate::sys::sync::lock;
use crate::transport::{Fabric, LocalRank};

/// What the threads of one rank share.
pub(crate) struct Rank {
    pub local: Arc<LocalRank>,
    pub fabric: Arc<Fabric>,
    pub settings: Settings,
    /// The hosts that the ranks run on, whether or not they share memory there.
    pub hosts: Arc<Hosts>,
    /// A number that tells the runtimes of one process apart.
    pub serial: u64,
    /// A random number that all ranks share. It tells this job's handles from another's.
    pub job: u64,
    /// Each thread's flags, by its index.
    pub flags: Vec<Arc<ThreadFlags>>,
    /// Each thread's metrics, by its index.
    pub metrics: Vec<Arc<ThreadMetrics>>,
    /// True once a worker has made a client. Relaxed: a body sets it, and the others need to see it
    /// only after their next collective with that worker.
    pub(super) has_clients: AtomicBool,
    /// The state of the layers above.
    pub extensions: RankExtensions,
    /// The timeline's zero, if one is kept. It is about the same moment on all ranks.
    pub timeline_start: Option<Instant>,
    /// The program's own spans, if a timeline is kept.
    pub program_spans: Option<Arc<ProgramSpans>>,
    /// `None` in a job of one rank, which returns its failure instead.
    abort: Option<Abort>,
    /// The panic that failed the job.
    panic: Mutex<Option<Panic>>,
}

impl Rank {
    fn next_serial() -> u64 {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        // Relaxed: only uniqueness matters.
        SERIALS.fetch_add(1, Ordering::Relaxed)
    }

    pub fn new(
        fabric: Arc<Fabric>,
        settings: Settings,
        hosts: Arc<Hosts>,
        job: u64,
        timeline_start: Option<Instant>,
        abort: Option<Abort>,
    ) -> Arc<Self> {
        let local = fabric.local.clone();
        let indices = 0..local.shape.threads_per_rank();
        Arc::new(Self {
            flags: indices.clone().map(|_| Arc::new(ThreadFlags::new())).collect(),
            metrics: indices.map(|_| ThreadMetrics::new(local.dense_lanes())).collect(),
            has_clients: AtomicBool::new(false),
            extensions: RankExtensions::default(),
            timeline_start,
            program_spans: timeline_start.map(|_| ProgramSpans::start()),
            serial: Self::next_serial(),
            job,
            local,
            fabric,
            settings,
            hosts,
            abort,
            panic: Mutex::default(),
        })
    }

    /// The counts that the worker `index` adds to a wave. Worker 0 adds those of the service thread
    /// and of the shared worker.
    pub fn tally(&self, index: usize) -> Tally {
        let (own, shape) = (self.flags[index].tally(), self.local.shape);
        let others = &self.flags[shape.workers..=shape.shared_index()];
        if index == 0 { others.iter().fold(own, |sum, flags| sum.plus(flags.tally())) } else { own }
    }

    #[inline]
    pub fn has_clients(&self) -> bool {
        self.has_clients.load(Ordering::Relaxed)
    }

    /// Makes the later calls of clients belong to an epoch that a worker has reached.
    #[inline]
    pub fn raise_clients_epoch(&self, epoch: u64) {
        if self.has_clients() {
            self.flags[self.local.shape.shared_index()].raise_epoch(epoch);
        }
    }

    /// Ends the job because the thread `id` met an error that nobody can handle.
    #[cold]
    pub fn fail(&self, id: usize, cause: BoxError) {
        let context = format_args!("{} failed", self.local.shape.name(id));
        let error = Error::wrap(ErrorKind::Failed, context, cause);
        // The caller gets the error only once the other workers stop, which may take long.
        if self.stop(&error) && self.local.shape.workers > 1 {
            report!(error, "{error:?}");
        }
    }

    /// Ends the job because the thread `id` panicked.
    #[cold]
    pub fn crash(&self, id: usize, panic: Panic) {
        let message = format!("{} panicked: {}", self.local.shape.name(id), panic_message(&panic));
        let mut kept = lock(&self.panic);
        if self.stop(&Error::new(ErrorKind::Failed, message)) {
            *kept = Some(panic);
        } else {
            // Its `Drop` is the program's code, and could unwind through the middle of a poll.
            std::mem::forget(panic);
        }
    }

    /// The panic that ended a job of one rank, to be continued on the caller's thread.
    pub fn take_panic(&self) -> Option<Panic> {
        lock(&self.panic).take()
    }

    /// Aborts a job of several ranks, or fails a job of one. Returns true if this is the failure that
    /// the caller of the runtime will get.
    pub fn stop(&self, error: &Error) -> bool {
        self.abort.iter().for_each(|abort| abort(error));
        self.local.fail(error.clone()) && !self.aborts()
    }

    /// Whether a failure aborts the job. Otherwise it is returned.
    pub fn aborts(&self) -> bool {
        self.abort.is_some()
    }
}

/// Ends the process of a failed job of one rank, when its workers cannot be made to return.
#[cold]
pub(crate) fn exit_with(error: &Error) -> ! {
    announce_abort(error);
    std::process::exit(1)
}

/// Prints why the job ends. It is one write, so that the lines of several ranks do not mix, and does
/// not take the lock of standard error, which a waiting worker may hold.
pub(crate) fn announce_abort(error: &Error) {
    let line = format!("rankwire: aborting the job: {error:?}\n");
    let _ = rustix::io::write(std::io::stderr(), line.as_bytes());
}
