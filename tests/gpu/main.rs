//! Budgets, pools, and pool buffers in calls. They run against a stand-in driver or, with
//! `TEST_GPU=real`, on this machine's GPUs.
#![cfg(feature = "cuda")]

#[cfg(feature = "mpi")]
mod assignment;
mod budgets;
mod bundle;
mod capture;
#[path = "../common/mod.rs"]
mod common;
mod doc_examples;
mod driver;
mod faults;
mod loading;
mod messages;
mod pools;
mod processes;

use common::suite::run_cases;
use rankwire::Config;

#[test]
fn messages_in_one_rank() {
    driver::with_gpu(|_| run_cases(Config::new().standalone().workers(4), &[messages::CASES]));
}

#[cfg(feature = "mpi")]
mod ranks {
    use super::*;
    use crate::common::suite::job;

    fn over(transport: &str, workers: usize, config: Config) {
        let _turn = driver::turn();
        job(2, workers).env("RANKWIRE_TRANSPORT", transport).main(|| {
            driver::load();
            run_cases(config, &[messages::CASES, messages::BETWEEN_RANKS])
                .map(|()| driver::expect_clean_end())
        });
    }

    #[test]
    fn messages_over_shm() {
        over("shm", 2, Config::new());
    }

    #[test]
    fn a_failed_wait_between_ranks_of_a_host() {
        let _turn = driver::turn();
        job(2, 1).env("RANKWIRE_TRANSPORT", "shm").main(|| {
            driver::load();
            run_cases(Config::new(), &[messages::INSIDE_A_HOST])
        });
    }

    #[test]
    fn messages_to_pools_that_no_collective_made() {
        let _turn = driver::turn();
        for transport in ["shm", "mpi"] {
            job(2, 2).env("RANKWIRE_TRANSPORT", transport).main(|| {
                driver::load();
                run_cases(Config::new(), &[messages::WITHOUT_COLLECTIVE_POOLS])
            });
        }
    }

    #[test]
    fn messages_over_mpi_with_the_smallest_lanes() {
        over("mpi", 2, Config::new().lane_bytes(4096));
    }

    #[test]
    fn routed_messages_over_mpi() {
        over("mpi", 2, Config::new().routing(rankwire::Routing::All));
    }

    #[test]
    #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
    fn messages_over_verbs() {
        common::in_lab("--nodes 2", || over("verbs", 1, Config::new()));
    }
}
