//! The settings whose value is one of a few choices.

use std::time::Duration;

/// What carries the calls between ranks.
///
/// ```
/// let config = rankwire::Config::new().transport(rankwire::Transport::Mpi);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// For each pair of ranks, the first of the other transports that works.
    Auto,
    /// Shared memory. All ranks must be on one host.
    Shm,
    /// RDMA verbs, over InfiniBand or RoCE.
    Verbs,
    /// MPI messages.
    Mpi,
}

/// How queue pairs are given completion queues.
///
/// ```
/// let config = rankwire::Config::new().completion_queues(rankwire::CompletionQueues::PerQueuePair);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompletionQueues {
    /// One completion queue for all the queue pairs of a poller.
    Shared,
    /// One completion queue for each queue pair.
    PerQueuePair,
}

/// What a poller, one of the [`service_threads`](crate::Config::service_threads), does when its
/// completion queues are empty.
///
/// ```
/// let config = rankwire::Config::new().idle(rankwire::Idle::Spin);
/// ```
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

/// Which calls are batched for each host, and not for each pair of threads.
///
/// ```
/// let config = rankwire::Config::new().routing(rankwire::Routing::On);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Routing {
    /// As the job's shape suggests.
    Auto,
    /// None.
    Off,
    /// Those between hosts, and those inside a host of more than 128 workers.
    On,
    /// All, even those inside a small host.
    All,
}

/// When a rank makes its queue pairs to another.
///
/// ```
/// let config = rankwire::Config::new().connect(rankwire::Connect::FirstUse);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Connect {
    /// At start in a small job, and on first use in a large one.
    Auto,
    /// At start, to every other rank.
    Start,
    /// When the first message between the two is sent.
    FirstUse,
}
