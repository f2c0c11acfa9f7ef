//! What a program can set, and the words for it.

mod settings;

use std::path::Path;
use std::time::Duration;

pub use settings::Setting;
pub(crate) use settings::Settings;
#[cfg(feature = "mpi")]
pub(crate) use settings::TEST_JOB_VARIABLE;

/// How to start a job.
///
/// Each setting takes its default, then its `RANKWIRE_*` variable, then what is set here. A bad
/// value is reported when the runtime starts.
///
/// ```
/// let config = rankwire::Config::new().standalone().workers(3);
/// assert_eq!(rankwire::run(config, |w| Ok(w.id()))?, [0, 1, 2]);
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    standalone: bool,
    /// Kept as text, so that code and variables pass through the same checks.
    overrides: Vec<(&'static str, String)>,
}

/// What carries the calls between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// For each pair of ranks, the first of the others that works.
    Auto,
    /// Shared memory. All ranks must be on one host.
    Shm,
    /// RDMA verbs, over InfiniBand or RoCE.
    Verbs,
    /// MPI messages.
    Mpi,
}

/// How queue pairs are given completion queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompletionQueues {
    /// One for all the queue pairs that a service thread polls.
    Shared,
    /// One for each queue pair.
    PerQueuePair,
}

/// What a service thread does when its completion queues are empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Polls again at once. It needs a CPU that no worker uses.
    Spin,
    /// Sleeps for this long.
    Sleep(Duration),
    /// Sleeps until the device raises a completion event.
    Events,
}

impl Config {
    /// The defaults, as changed by the `RANKWIRE_*` variables.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a job of one rank, without MPI or pinning, for unit tests and doc tests.
    ///
    /// A process may have several at once. An error from a body is returned to the caller, and a
    /// panic continues on the caller's thread.
    pub fn standalone(mut self) -> Self {
        self.standalone = true;
        self
    }

    /// Workers in each rank (`RANKWIRE_WORKERS`, default 1).
    pub fn workers(self, n: usize) -> Self {
        self.set("workers", n)
    }

    /// What carries all calls between ranks (`RANKWIRE_TRANSPORT`, default `auto`).
    pub fn transport(self, transport: Transport) -> Self {
        self.set("transport", format!("{transport:?}"))
    }

    /// Bytes in flight from one thread to another before the sender waits
    /// (`RANKWIRE_LANE_BYTES`, from 4 KiB up; the default shrinks as the job grows).
    pub fn lane_bytes(self, bytes: usize) -> Self {
        self.set("lane_bytes", bytes)
    }

    /// Bytes that one thread's handlers may queue behind full lanes before the job is ended
    /// (`RANKWIRE_SPILL_LIMIT`, default 1 GiB).
    pub fn spill_limit(self, bytes: usize) -> Self {
        self.set("spill_limit", bytes)
    }

    /// Bytes that each rank may reserve for [`Buffer`](crate::Buffer)s, rounded up to 2 MiB
    /// (`RANKWIRE_MEMORY_LIMIT`, default the host's memory).
    pub fn memory_limit(self, bytes: usize) -> Self {
        self.set("memory_limit", bytes)
    }

    /// The stack of each worker, service thread and helper that the runtime starts
    /// (`RANKWIRE_STACK_BYTES`, from 256 KiB). By default it is the largest of the calling thread's,
    /// `ulimit -s`, `RUST_MIN_STACK` and 8 MiB, where `unlimited` counts as 1 GiB.
    ///
    /// Worker 0 runs on the calling thread and keeps that thread's stack, as does every worker under
    /// [`attach`](crate::Runtime::attach). Start-up warns if the calling thread's is smaller.
    pub fn stack_bytes(self, bytes: usize) -> Self {
        self.set("stack_bytes", bytes)
    }

    /// How long a batch may wait for more calls (`RANKWIRE_FLUSH_INTERVAL`, default 1 ms).
    pub fn flush_interval(self, interval: Duration) -> Self {
        self.set("flush_interval", nanoseconds(interval))
    }

    /// How long a waiting thread polls before it sleeps (`RANKWIRE_SPIN_TIME`, default 100 µs).
    pub fn spin_time(self, time: Duration) -> Self {
        self.set("spin_time", nanoseconds(time))
    }

    /// How long a wait may make no progress before a stall report is logged
    /// (`RANKWIRE_STALL_TIME`, default one minute).
    pub fn stall_time(self, time: Duration) -> Self {
        self.set("stall_time", nanoseconds(time))
    }

    /// How long a job may stall before it is aborted, after a last stall report
    /// (`RANKWIRE_STALL_LIMIT`, default off). A long computation that other workers wait for counts
    /// as a stall, so choose a time well above the longest.
    pub fn stall_limit(self, time: Duration) -> Self {
        self.set("stall_limit", nanoseconds(time))
    }

    /// Whether rank 0 prints a table of all ranks' [`Stats`](crate::Stats) to standard error when
    /// the runtime finishes (`RANKWIRE_SUMMARY`, default off). Rank 0's setting counts.
    pub fn summary(self, summary: bool) -> Self {
        self.set("summary", summary)
    }

    /// A file to which rank 0 writes a timeline of all ranks when the runtime finishes, for Perfetto
    /// (`RANKWIRE_TIMELINE`, default none). Rank 0's setting counts.
    pub fn timeline(self, path: impl AsRef<Path>) -> Self {
        self.set("timeline", path.as_ref().display())
    }

    /// Whether threads are pinned to CPUs (`RANKWIRE_PIN`, default on).
    pub fn pin(self, pin: bool) -> Self {
        self.set("pin", pin)
    }

    /// The RDMA device, such as `mlx5_0` (`RANKWIRE_DEVICE`, default the nearest active one).
    pub fn device(self, name: &str) -> Self {
        self.set("device", name)
    }

    /// The device's port, from 1 (`RANKWIRE_PORT`, default an active one).
    pub fn port(self, port: u8) -> Self {
        self.set("port", port)
    }

    /// The index in the port's GID table (`RANKWIRE_GID`, default the most routable entry).
    pub fn gid(self, index: u8) -> Self {
        self.set("gid", index)
    }

    /// Queue pairs to each peer rank (`RANKWIRE_QUEUE_PAIRS`, default 1).
    pub fn queue_pairs(self, n: usize) -> Self {
        self.set("queue_pairs", n)
    }

    /// Threads in each rank that poll completion queues (`RANKWIRE_SERVICE_THREADS`, default 1).
    pub fn service_threads(self, n: usize) -> Self {
        self.set("service_threads", n)
    }

    /// How completion queues are shared (`RANKWIRE_COMPLETION_QUEUES`, default `shared`).
    pub fn completion_queues(self, sharing: CompletionQueues) -> Self {
        self.set("completion_queues", format!("{sharing:?}"))
    }

    /// What an idle service thread does (`RANKWIRE_IDLE`, default `events`).
    pub fn idle(self, idle: Idle) -> Self {
        match idle {
            Idle::Sleep(time) => self.set("idle", nanoseconds(time)),
            _ => self.set("idle", format!("{idle:?}")),
        }
    }

    /// How often the device resends an unacknowledged packet before the peer counts as lost
    /// (`RANKWIRE_RETRIES`, 0 to 7, default 6). Soft-RoCE takes 7 to mean for ever.
    pub fn retries(self, n: u8) -> Self {
        self.set("retries", n)
    }

    pub(crate) fn is_standalone(&self) -> bool {
        self.standalone
    }

    fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.overrides.push((name, value.to_string()));
        self
    }
}

fn nanoseconds(time: Duration) -> String {
    format!("{}ns", time.as_nanos())
}
