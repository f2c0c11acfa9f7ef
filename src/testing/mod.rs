//! Runs the body of a `#[test]` on several ranks.
//!
//! A [`Simulation`] runs it on a whole cluster inside the test's process, once for each of many seeds,
//! and looks for schedules under which it fails. A `Job` runs it once, as real processes under
//! `mpirun`, and needs the feature `mpi`. For one rank,
//! [`Config::standalone`](crate::Config::standalone) is quicker than both.

#[cfg(feature = "mpi")]
mod job;
mod simulation;

#[cfg(feature = "mpi")]
pub use job::Job;
pub use simulation::{Outcome, Simulation};
