//! Owned, safe wrappers around Linux, hwloc, MPI and libibverbs.
#![allow(unsafe_code)]

pub(crate) mod adaptive_copy;
pub(crate) mod build_id;
pub(crate) mod cgroup;
pub(crate) mod copy;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(feature = "mpi")]
pub(crate) mod fd_passing;
pub(crate) mod fresh_pages;
pub(crate) mod limits;
pub(crate) mod mapping;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
pub(crate) mod process;
pub(crate) mod sched;
#[cfg(feature = "mpi")]
pub(crate) mod singleton;
pub(crate) mod stack;
pub(crate) mod sync;
mod target;
pub(crate) mod topology;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) mod verbs;
