//! Typed remote calls between the threads of an `mpirun` job: over shared memory inside a host, and
//! over RDMA verbs or MPI between hosts.
//!
//! ```
//! use rankwire::Config;
//!
//! # let config = Config::new().standalone().workers(3);
//! # /*
//! let config = Config::new();
//! # */
//! rankwire::run(config, |w| {
//!     let next = (w.id() + 1) % w.size();
//!     assert_eq!(w.call(next, |_, (a, b): (u64, u64)| a + b, (1, 2)).wait()?, 3);
//!
//!     let table = w.state(vec![0u64; 1000])?;
//!     table.send(w, next, |_, table, i: usize| table[i] += 1, 7);
//!     w.barrier()?;
//!
//!     let total = w.all_reduce(table.with(w, |table| table[7]), |a, b| a + b)?;
//!     assert_eq!(total, w.size() as u64);
//!     Ok(())
//! })?;
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! [`run`] and [`Runtime`] start a job, as [`Config`] says. A [`Worker`] makes calls and enters
//! collectives, or starts [`Nonblocking`] ones.
//! A [`State`] names data that each worker owns, and a [`Reply`] is a result to come.
//! A [`Buffer`] moves bulk data without a copy, and a [`Region`] gives one-sided access to one. A
//! [`Group`] sends one large message to many ranks. Threads that are not workers, such as rayon's and
//! tokio's, make calls through a [`Client`]. The module [`checkpoint`] saves [`containers`] for a later
//! job, and [`testing`] runs a test as a job of several ranks, or as a simulated cluster.

mod call;
pub mod checkpoint;
mod collective;
mod config;
pub mod containers;
mod error;
mod exec;
pub mod gpu;
#[cfg(feature = "cuda")]
mod gpu_transfer;
#[doc(hidden)]
pub mod internals;
mod lane;
mod log;
mod memory;
mod metrics;
mod multicast;
mod platform;
pub mod pod_vec;
mod protocol;
pub mod queue;
mod rma;
mod runtime;
mod self_describing;
mod sync;
mod sys;
pub mod testing;
mod transport;
mod units;
mod watch;
mod worker;

/// For [`Pod`](bytemuck::Pod), the plain data that views and slices hold.
pub use bytemuck;
pub use call::{
    Arg, CapturesNothing, Client, ClientReply, Countdown, Parcel, Payload, Ref, Reply, State,
    Targets, Value, View, Wire,
};
pub use collective::{Nonblocking, Team};
pub use config::{CompletionQueues, Config, Connect, Idle, Routing, Transport};
pub use error::{BoxError, Error, ErrorKind, Result};
pub use memory::Buffer;
pub use metrics::timeline_layer;
/// The MPI bindings that [`Runtime::with_communicator`] takes.
#[cfg(feature = "mpi")]
pub use mpi;
pub use multicast::{Group, GroupConfig};
pub use protocol::multicast::Schedule;
pub use rma::{Atomic, Exposed, Region};
pub use runtime::{Runtime, fallible, run};
pub use self_describing::SelfDescribing;
pub use worker::{Stats, Worker};

/// Compiles and runs the README's program.
#[cfg(all(doctest, feature = "mpi"))]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(all(doctest, feature = "mpi"))]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../docs/simulation.md")]
struct SimulationPage;
