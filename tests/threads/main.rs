//! rankwire beside other threads and other crates: rayon, tokio, OpenMP, `anyhow` and `tracing`.

mod anyhow_errors;
mod barriers;
#[path = "../common/mod.rs"]
mod common;
mod misuse;
#[cfg(feature = "mpi")]
mod pinning;
mod pools;
mod spans;

use common::suite::{Case, run_cases};
use common::with_time_limit;
use rankwire::Config;

const ALL: &[&[Case]] = &[pools::CASES, barriers::CASES, anyhow_errors::CASES];

#[test]
fn standalone() {
    with_time_limit(|| run_cases(Config::new().standalone().workers(3), ALL));
}

#[cfg(feature = "mpi")]
#[test]
fn over_shm_and_mpi() {
    use rankwire::{Routing, Transport};

    let job = common::suite::job(3, 2);
    job.clone().main(|| run_cases(Config::new().lane_bytes(4096), ALL));
    job.main(|| run_cases(Config::new().transport(Transport::Mpi).routing(Routing::On), ALL));
}
