//! The test harness, and the smaller programs that come with the library.
#![cfg(feature = "mpi")]

#[path = "../common/mod.rs"]
mod common;
mod examples;
mod harness;
