//! Moving packets between threads: through shared memory inside a host, and over a network between
//! hosts.
//!
//! The layers above see a [`Fabric`], which gives each thread a [`Link`] for each lane out and an
//! [`Inbox`] for the lanes in. To add a network, implement [`net::Driver`] and [`net::Provider`], and
//! list the provider in `runtime::connect`.

mod fabric;
mod layout;
mod link;
mod local;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
#[cfg_attr(
    not(any(feature = "verbs", feature = "verbs-dlopen")),
    allow(
        dead_code,
        unused_imports,
        reason = "parts of it serve only drivers that this build lacks"
    )
)]
pub(crate) mod net;
mod routing;
pub(crate) mod shm;
pub(crate) mod simulated;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) mod verbs;

pub(crate) use fabric::{Fabric, Inbox};
pub(crate) use layout::HostLayout;
pub(crate) use link::{IdlePoll, Link, Sink, Source, ZeroCopy};
pub(crate) use local::{LocalRank, neighbours};
pub(crate) use net::{AccessClient, DirectAccess, Direction, Operation, RemoteMemory};
pub(crate) use routing::{Port, RoutedSink, Router, RouterScratch, run_router_thread};
