//! Whole jobs: how they start, fail and end, and the programs that come with the library.
#![cfg(feature = "mpi")]

#[path = "../common/mod.rs"]
mod common;
mod examples;
mod failures;
mod harness;
mod inside_mpi;
mod startup;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod verbs;
