//! The implementations of [`Bootstrap`](crate::platform::bootstrap::Bootstrap).

#[cfg(feature = "mpi")]
mod mpi;
mod shared_memory;
mod simulated;
mod single;

#[cfg(feature = "mpi")]
pub(super) use mpi::MpiBootstrap;
pub(super) use simulated::{Meeting, SimulatedBootstrap};
pub(super) use single::SingleRank;
