//! Calls and collectives: one body of cases, run over every transport.

mod collectives;
#[path = "../common/mod.rs"]
mod common;
mod delivery;
mod errors;
mod futures_and_tasks;
mod pressure;
mod services;

use common::suite::{Case, run_cases};
use common::with_time_limit;
use rankwire::Config;

/// Each needs at least four workers, and two in each rank.
const ALL: &[&[Case]] = &[
    delivery::CASES,
    pressure::CASES,
    errors::CASES,
    futures_and_tasks::CASES,
    services::CASES,
    collectives::CASES,
];

#[test]
fn standalone() {
    with_time_limit(|| run_cases(Config::new().standalone().workers(4), ALL));
}

#[test]
fn collectives_for_one_to_nine_workers() {
    for workers in 1..=9 {
        with_time_limit(move || {
            run_cases(Config::new().standalone().workers(workers), &[collectives::FOR_ANY_SIZE])
        });
    }
}

#[cfg(feature = "mpi")]
mod ranks {
    use rankwire::Transport;

    use super::*;
    use crate::common::suite::{job, with_default_and_smallest_lanes};

    #[test]
    fn over_shm() {
        with_default_and_smallest_lanes(&job(3, 2), ALL, &Config::new().transport(Transport::Shm));
    }

    #[test]
    fn over_mpi() {
        with_default_and_smallest_lanes(&job(3, 2), ALL, &Config::new().transport(Transport::Mpi));
    }

    #[test]
    fn collectives_for_one_to_nine_ranks() {
        for ranks in 1..=9 {
            let transport = if ranks % 2 == 0 { Transport::Mpi } else { Transport::Shm };
            job(ranks, 1).main(|| {
                run_cases(Config::new().transport(transport), &[collectives::FOR_ANY_SIZE])
            });
        }
    }

    #[test]
    fn gigabytes_over_shm_and_mpi() {
        for transport in [Transport::Shm, Transport::Mpi] {
            job(2, 2)
                .main(|| run_cases(Config::new().transport(transport), &[pressure::GIGABYTES]));
        }
    }
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod lab {
    use std::time::Duration;

    use rankwire::{CompletionQueues, Idle, Runtime, Transport};

    use super::*;
    use crate::common::in_lab;
    use crate::common::suite::{job, on_three_transports, with_default_and_smallest_lanes};

    #[test]
    fn over_verbs() {
        in_lab("--nodes 2 --numa 2", || {
            let job =
                job(2, 2).env("RANKWIRE_LOG", "info").expect_output("reaches ranks [1] over verbs");
            with_default_and_smallest_lanes(&job, ALL, &Config::new().transport(Transport::Verbs));
        });
    }

    #[test]
    fn over_all_three_transports_at_once() {
        on_three_transports(ALL);
    }

    #[test]
    fn with_every_combination_of_verbs_settings() {
        in_lab("--nodes 2 --cpus 4", || {
            job(2, 4).main(|| {
                let _mpi = rankwire::mpi::initialize();
                let idle_policies =
                    [Idle::Events, Idle::Sleep(Duration::from_micros(500)), Idle::Spin];
                let sharings = [CompletionQueues::Shared, CompletionQueues::PerQueuePair];
                for (idle, sharing) in idle_policies
                    .into_iter()
                    .flat_map(|idle| sharings.map(|sharing| (idle, sharing)))
                {
                    for (queue_pairs, threads) in [(1, 1), (1, 2), (2, 1), (2, 2)] {
                        let config = Config::new()
                            .idle(idle)
                            .completion_queues(sharing)
                            .queue_pairs(queue_pairs)
                            .service_threads(threads);
                        if idle == Idle::Spin {
                            common::assert_error(
                                Runtime::init(config.clone()),
                                rankwire::ErrorKind::Config,
                                &["RANKWIRE_IDLE=spin needs a CPU"],
                            );
                        }
                        let config = if idle == Idle::Spin { config.workers(2) } else { config };
                        run_cases(config, &[delivery::ADDRESSING])?;
                    }
                }
                Ok(())
            });
        });
    }
}
