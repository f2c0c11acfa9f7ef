//! The containers against sequential models, and the examples that are built on the library.

mod array;
mod collectives;
#[path = "../common/mod.rs"]
mod common;
#[cfg(feature = "mpi")]
mod examples;
mod foreign;
mod map;
mod set;
mod visits;

use common::suite::{Case, run_cases};
use common::with_time_limit;
use rankwire::Config;

const ALL: &[&[Case]] = &[array::CASES, map::CASES, set::CASES, visits::CASES];

fn config() -> Config {
    Config::new().spill_limit(visits::SPILL_LIMIT)
}

#[test]
fn standalone() {
    for workers in [1, 3] {
        with_time_limit(move || run_cases(config().standalone().workers(workers), ALL));
    }
}

#[cfg(feature = "mpi")]
#[test]
fn over_shm_and_mpi() {
    use common::suite::job;
    use rankwire::Transport;

    job(2, 2).main(|| run_cases(config().transport(Transport::Shm), ALL));
    job(5, 2).main(|| run_cases(config().transport(Transport::Shm).lane_bytes(4096), ALL));
    job(2, 2).main(|| run_cases(config().transport(Transport::Mpi), ALL));
}

#[cfg(feature = "mpi")]
#[test]
fn on_hosts_over_tcp() {
    common::suite::on_hosts_over_tcp(ALL, &config());
}

#[cfg(feature = "mpi")]
#[test]
fn routed_on_hosts_over_tcp() {
    common::suite::on_hosts_over_tcp(ALL, &config().routing(rankwire::Routing::On));
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
#[test]
fn containers_and_examples_over_verbs() {
    common::in_lab("--nodes 2", || {
        let config = config().transport(rankwire::Transport::Verbs).routing(rankwire::Routing::On);
        common::suite::job(2, 2).main(|| run_cases(config, ALL));
        examples::run_small_inputs_over_verbs();
    });
}
