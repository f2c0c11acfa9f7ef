//! Faults, awkward hosts, and what a job says about itself.
#![cfg(feature = "mpi")]

#[path = "../common/allocator.rs"]
mod allocator;
#[path = "../common/mod.rs"]
mod common;
mod damage;
mod failures;
mod hosts;
mod inside_mpi;
mod mpi_transport;
mod reports;
mod soak;
mod stacks;
mod stalls;
mod startup;
mod threads;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod verbs;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod verbs_counts;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod verbs_first_use;
