//! What real devices, fabrics and hosts do to a job. Devices are played by the strict layer in the RDMA
//! lab, whose guest also has control groups of its own.
//!
//! One job goes through many cases, since starting one is slow. `CASE=word` runs only those with that
//! word in their names.
#![cfg(any(feature = "verbs", feature = "verbs-dlopen"))]

#[path = "../common/mod.rs"]
mod common;
mod counts;
mod devices;
mod fabric;
mod harness;
mod hosts;
mod layer;
mod profiles;
mod registration_cache;
mod slurm;

use common::{in_lab, strict};
use harness::{job, run_rows};

#[test]
fn devices_and_fabrics() {
    in_lab("--nodes 3 --numa 2", || {
        run_rows(strict::under("broadcom", job(2)), &[devices::ON_TWO_HOSTS, fabric::ON_TWO_HOSTS]);
        run_rows(strict::under("broadcom", job(6)), &[devices::ON_SIX_RANKS, fabric::ON_SIX_RANKS]);
        run_rows(job(4), &[counts::ON_FOUR_RANKS]);
    });
}

#[test]
fn hosts_and_containers() {
    in_lab("", || run_rows(job(2), &[hosts::ON_TWO_RANKS]));
}
