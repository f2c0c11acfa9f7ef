//! The test harness, and the smaller programs that come with the library.
#![cfg(feature = "mpi")]

mod case_filter;
#[path = "../common/mod.rs"]
mod common;
mod examples;
mod harness;
mod net_lab;
