//! [`Config`], the builder with which a program changes settings.

use std::path::Path;
use std::time::Duration;

use super::options::{CompletionQueues, Connect, Idle, Routing, Transport};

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
    /// True if only the variables that ask for reports count, so that a simulation replays anywhere.
    pub(super) is_simulated: bool,
    /// The values that were set in code. They are kept as text, so that they pass the same checks
    /// as variables.
    pub(super) overrides: Vec<(&'static str, String)>,
}

impl Config {
    /// Starts from the defaults, as changed by the `RANKWIRE_*` variables.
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

    /// Sets the number of workers in each rank (`RANKWIRE_WORKERS`, default 1).
    pub fn workers(self, n: usize) -> Self {
        self.set("workers", n)
    }

    /// Sets what carries all calls between ranks (`RANKWIRE_TRANSPORT`, default `auto`).
    pub fn transport(self, transport: Transport) -> Self {
        self.set("transport", format!("{transport:?}"))
    }

    /// Sets which calls are batched for each host (`RANKWIRE_ROUTING`, default `auto`). Programs
    /// behave the same either way.
    pub fn routing(self, routing: Routing) -> Self {
        self.set("routing", format!("{routing:?}"))
    }

    /// Sets the bytes in flight from one thread to another before the sender waits
    /// (`RANKWIRE_LANE_BYTES`, from 4 KiB up; the default shrinks as the job grows).
    pub fn lane_bytes(self, bytes: usize) -> Self {
        self.set("lane_bytes", bytes)
    }

    /// Sets the bytes that one thread's handlers may queue behind full lanes before the job is
    /// ended (`RANKWIRE_SPILL_LIMIT`, default 1 GiB).
    pub fn spill_limit(self, bytes: usize) -> Self {
        self.set("spill_limit", bytes)
    }

    /// Sets the bytes that each rank may reserve for [`Buffer`](crate::Buffer)s, rounded up to 2
    /// MiB (`RANKWIRE_MEMORY_LIMIT`, default the host's memory).
    pub fn memory_limit(self, bytes: usize) -> Self {
        self.set("memory_limit", bytes)
    }

    /// Sets the stack size of each worker, service thread and helper that the runtime starts
    /// (`RANKWIRE_STACK_BYTES`, from 256 KiB). By default it is the largest of the calling
    /// thread's, `ulimit -s`, `RUST_MIN_STACK` and 8 MiB, where `unlimited` counts as 1 GiB.
    ///
    /// Worker 0 runs on the calling thread and keeps that thread's stack, as does every worker under
    /// [`attach`](crate::Runtime::attach). Start-up warns if the calling thread's is smaller.
    pub fn stack_bytes(self, bytes: usize) -> Self {
        self.set("stack_bytes", bytes)
    }

    /// Sets how long a batch may wait for more calls (`RANKWIRE_FLUSH_INTERVAL`, default 1 ms).
    pub fn flush_interval(self, interval: Duration) -> Self {
        self.set("flush_interval", nanoseconds(interval))
    }

    /// Sets how long a waiting thread polls before it sleeps (`RANKWIRE_SPIN_TIME`, default 100
    /// µs).
    pub fn spin_time(self, time: Duration) -> Self {
        self.set("spin_time", nanoseconds(time))
    }

    /// Sets how long a wait may make no progress before a stall report is logged
    /// (`RANKWIRE_STALL_TIME`, default one minute).
    pub fn stall_time(self, time: Duration) -> Self {
        self.set("stall_time", nanoseconds(time))
    }

    /// Sets how long a job may stall before it is aborted, after a last stall report
    /// (`RANKWIRE_STALL_LIMIT`, default off). A long computation that other workers wait for counts
    /// as a stall, so choose a time well above the longest.
    pub fn stall_limit(self, time: Duration) -> Self {
        self.set("stall_limit", nanoseconds(time))
    }

    /// Sets whether rank 0 prints a table of all ranks' [`Stats`](crate::Stats) to standard error
    /// when the runtime finishes (`RANKWIRE_SUMMARY`, default off). Rank 0's setting counts.
    pub fn summary(self, summary: bool) -> Self {
        self.set("summary", summary)
    }

    /// Sets a file to which rank 0 writes a timeline of all ranks when the runtime finishes, for
    /// Perfetto (`RANKWIRE_TIMELINE`, default none). Rank 0's setting counts.
    pub fn timeline(self, path: impl AsRef<Path>) -> Self {
        self.set("timeline", path.as_ref().display())
    }

    /// Sets whether threads are pinned to CPUs (`RANKWIRE_PIN`, default on).
    pub fn pin(self, pin: bool) -> Self {
        self.set("pin", pin)
    }

    /// Sets the RDMA devices that the rank may use (`RANKWIRE_DEVICE`, default `all`): one such as
    /// `mlx5_0`, a list such as `mlx5_0:1,mlx5_2`, or a list to leave out, such as `^mlx5_4`.
    pub fn device(self, name: &str) -> Self {
        self.set("device", name)
    }

    /// Sets the device's port, from 1 (`RANKWIRE_PORT`, default an active one).
    pub fn port(self, port: u8) -> Self {
        self.set("port", port)
    }

    /// Sets the index in the port's GID table (`RANKWIRE_GID`, default the most routable entry).
    pub fn gid(self, index: u8) -> Self {
        self.set("gid", index)
    }

    /// Sets the InfiniBand partition, with or without its membership bit (`RANKWIRE_PKEY`, default
    /// the first of which the port is a full member).
    pub fn pkey(self, key: u16) -> Self {
        self.set("pkey", key)
    }

    /// Sets the largest packet, a power of two from 256 to 4,096 (`RANKWIRE_MTU`, default the
    /// largest that the ports and the switches pass).
    pub fn mtu(self, bytes: usize) -> Self {
        self.set("mtu", bytes)
    }

    /// Sets the traffic class, which on RoCE v2 is four times the DSCP plus the ECN bits
    /// (`RANKWIRE_TRAFFIC_CLASS`, default 106 on RoCE v2, and otherwise 0).
    pub fn traffic_class(self, class: u8) -> Self {
        self.set("traffic_class", class)
    }

    /// Sets the InfiniBand service level, or the VLAN priority on RoCE (`RANKWIRE_SERVICE_LEVEL`,
    /// 0 to 15, default 0).
    pub fn service_level(self, level: u8) -> Self {
        self.set("service_level", level)
    }

    /// Sets how long the device waits before it resends a packet (`RANKWIRE_ACK_TIMEOUT`, default
    /// 2 s). The device takes the nearest 4.096 µs × 2ⁿ.
    pub fn ack_timeout(self, time: Duration) -> Self {
        self.set("ack_timeout", nanoseconds(time))
    }

    /// Sets the number of queue pairs to each peer rank (`RANKWIRE_QUEUE_PAIRS`, default 1).
    pub fn queue_pairs(self, n: usize) -> Self {
        self.set("queue_pairs", n)
    }

    /// Sets the number of pollers in each rank: the threads that poll completion queues
    /// (`RANKWIRE_SERVICE_THREADS`, default 1).
    pub fn service_threads(self, n: usize) -> Self {
        self.set("service_threads", n)
    }

    /// Sets how completion queues are shared (`RANKWIRE_COMPLETION_QUEUES`, default `shared`).
    pub fn completion_queues(self, sharing: CompletionQueues) -> Self {
        self.set("completion_queues", format!("{sharing:?}"))
    }

    /// Sets when queue pairs are made (`RANKWIRE_CONNECT`, default `auto`).
    pub fn connect(self, when: Connect) -> Self {
        self.set("connect", format!("{when:?}"))
    }

    /// Sets what an idle poller does (`RANKWIRE_IDLE`, default `events`).
    pub fn idle(self, idle: Idle) -> Self {
        match idle {
            Idle::Sleep(time) => self.set("idle", nanoseconds(time)),
            _ => self.set("idle", format!("{idle:?}")),
        }
    }

    /// Sets how often the device resends an unacknowledged packet before the peer counts as lost
    /// (`RANKWIRE_RETRIES`, 0 to 7, default 6). Soft-RoCE takes 7 to mean for ever.
    pub fn retries(self, n: u8) -> Self {
        self.set("retries", n)
    }

    /// Makes the configuration of a simulation, which takes from `defaults` what this does not set.
    pub(crate) fn for_simulation(&self, defaults: Self) -> Self {
        let overrides = [&defaults.overrides[..], &self.overrides].concat();
        Self { standalone: false, is_simulated: true, overrides }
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
