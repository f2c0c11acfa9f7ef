//! The life of a job: start-up, runs, shutdown.

mod bootstrap;
mod connect;
mod job;
#[cfg(feature = "mpi")]
mod launcher;
mod openmp;
mod peers;
mod placement;
mod report;
mod simulation;
mod startup;
mod threads;
#[cfg(feature = "mpi")]
mod watchdog;

pub use job::{Runtime, fallible, run};
pub(crate) use placement::Binding;
pub(crate) use simulation::{Faults, Scenario};
