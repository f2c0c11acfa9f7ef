//! The collectives on arrays of `f32`, beside MPI's.

mod case;
mod mpi;
mod ours;

pub use case::Case;
pub use mpi::mpi_collective;
pub use ours::collectives;
