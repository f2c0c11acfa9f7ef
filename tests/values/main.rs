//! A value arrives as it was sent, or gives an error that names its type: one body of cases, run
//! over every transport.

mod accepted;
mod collectives;
#[path = "../common/mod.rs"]
mod common;
mod deep;
mod generated;
mod paths;
mod refused;
mod self_describing;

use common::suite::{Case, run_cases};
use common::with_time_limit;
use rankwire::Config;

const CALLS: &[&[Case]] =
    &[accepted::CASES, refused::CASES, paths::CASES, deep::CASES, self_describing::CASES];

fn run_standalone(cases: &'static [&[Case]]) {
    with_time_limit(|| run_cases(Config::new().standalone().workers(3), cases));
}

#[test]
fn standalone() {
    run_standalone(CALLS);
}

#[test]
fn collectives_standalone() {
    run_standalone(&[collectives::CASES]);
}

#[cfg(feature = "mpi")]
mod ranks {
    use rankwire::Transport;

    use super::*;
    use crate::common::suite::job;

    #[test]
    fn over_shm() {
        job(2, 2).main(|| run_cases(Config::new().transport(Transport::Shm), CALLS));
    }

    #[test]
    fn over_mpi() {
        job(2, 2).main(|| run_cases(Config::new().transport(Transport::Mpi), CALLS));
    }

    #[test]
    fn collectives_over_shm_and_mpi() {
        for transport in [Transport::Shm, Transport::Mpi] {
            job(2, 2).main(|| run_cases(Config::new().transport(transport), &[collectives::CASES]));
        }
    }
}
