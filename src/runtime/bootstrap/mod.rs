//! The implementations of [`Bootstrap`](crate::platform::bootstrap::Bootstrap).

#[cfg(feature = "mpi")]
mod mpi;
mod single;

#[cfg(feature = "mpi")]
pub(super) use mpi::MpiBootstrap;
pub(super) use single::SingleRank;
