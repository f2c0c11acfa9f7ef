//! Calls and collectives: one body of cases, run over every transport.

mod all_forms;
mod bounds;
mod clients;
mod collectives;
#[path = "../common/mod.rs"]
mod common;
mod delivery;
mod epochs;
mod errors;
mod futures_and_tasks;
mod nonblocking;
mod pressure;
mod services;
mod slices;
mod waits;

use std::panic::{AssertUnwindSafe, catch_unwind};

use common::suite::{Case, run_cases};
use common::with_time_limit;
use rankwire::{Config, ErrorKind, Routing};

/// Each needs at least four workers, and two in each rank.
const ALL: &[&[Case]] = &[
    delivery::CASES,
    pressure::CASES,
    errors::CASES,
    futures_and_tasks::CASES,
    services::CASES,
    collectives::CASES,
    slices::CASES,
    nonblocking::CASES,
    epochs::CASES,
    waits::CASES,
    clients::CASES,
];

#[test]
fn standalone() {
    with_time_limit(|| run_cases(Config::new().standalone().workers(4), ALL));
}

#[test]
fn bounds_in_one_rank() {
    with_time_limit(|| run_cases(bounds::config().standalone().workers(4), &[bounds::CASES]));
}

#[test]
fn routed_in_one_rank() {
    let routed = |config: Config| config.standalone().workers(4).routing(Routing::All);
    with_time_limit(move || run_cases(routed(Config::new().lane_bytes(4096)), ALL));
    with_time_limit(move || run_cases(routed(bounds::config()), &[bounds::CASES]));
}

#[test]
fn calls_to_many_from_a_task_have_the_spill_limit() {
    with_time_limit(|| {
        let config = bounds::config().standalone().workers(2);
        let outcome = rankwire::run(config, bounds::a_task_floods_all_workers);
        common::assert_error(outcome, ErrorKind::Failed, &["calls to many", "from worker 0"]);
        Ok(())
    });
}

#[test]
fn a_wrong_team_of_other_members_in_one_rank() {
    for workers in [4, 5, 6, 8] {
        with_time_limit(move || {
            let body = collectives::a_wrong_team_of_other_members_gives_no_wrong_sum;
            let outcome = rankwire::run(Config::new().standalone().workers(workers), body);
            common::assert_error(outcome, ErrorKind::Mismatch, &["no later collective can run"]);
            Ok(())
        });
    }
}

#[test]
fn collectives_for_one_to_nine_workers() {
    for workers in 1..=9 {
        with_time_limit(move || {
            run_cases(Config::new().standalone().workers(workers), &[collectives::FOR_ANY_SIZE])
        });
    }
}

#[test]
fn a_caught_panic_in_a_large_reduction_gives_no_wrong_sum_later() {
    with_time_limit(|| {
        let outcome = rankwire::run(Config::new().standalone().workers(2), |w| {
            let reduce = |f: fn(u8, u8) -> u8| w.reduce_slice(0, &mut [1; 100_000], f);
            let first = catch_unwind(AssertUnwindSafe(|| reduce(|_, _| panic!("no sum"))));
            assert_eq!(first.is_err(), w.id() == 0);
            Ok(reduce(|a, b| a + b)?)
        });
        common::assert_error(outcome, ErrorKind::Failed, &["panicked in reduce_slice"]);
        Ok(())
    });
}

#[test]
fn bytes_for_each_of_5_8_and_64_members() {
    for workers in [5, 8, 64] {
        with_time_limit(move || {
            run_cases(Config::new().standalone().workers(workers), &[slices::TRAFFIC])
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
    fn on_hosts_over_tcp() {
        common::suite::on_hosts_over_tcp(ALL, &Config::new());
    }

    #[test]
    fn routed_on_hosts_over_tcp() {
        common::suite::on_hosts_over_tcp(ALL, &Config::new().routing(Routing::On));
    }

    #[test]
    fn routed_bounds_over_mpi() {
        let config = bounds::config().transport(Transport::Mpi).routing(Routing::On);
        job(2, 2).main(|| run_cases(config, &[bounds::CASES]));
    }

    #[test]
    fn bounds_over_shm_and_mpi() {
        for transport in [Transport::Shm, Transport::Mpi] {
            let config = bounds::config().transport(transport);
            with_default_and_smallest_lanes(&job(2, 2), &[bounds::CASES], &config);
        }
    }

    #[test]
    fn resident_memory_over_shm_and_mpi() {
        for transport in [Transport::Shm, Transport::Mpi] {
            for case in bounds::RESIDENT {
                job(2, 1).main(|| run_cases(Config::new().transport(transport), &[&[*case]]));
            }
            job(3, 1).main(|| run_cases(Config::new().transport(transport), &[slices::RESIDENT]));
        }
    }

    #[test]
    fn resident_memory_of_many_workers() {
        job(1, 64).run(bounds::small_calls_to_many_cost_no_memory_for_each_pair);
    }

    #[test]
    fn a_wrong_team_of_other_members_over_shm_and_mpi() {
        for transport in ["shm", "mpi"] {
            job(3, 2)
                .env("RANKWIRE_TRANSPORT", transport)
                .expect_failure()
                .expect_output("failed: worker")
                .expect_output("no later collective can run")
                .run(collectives::a_wrong_team_of_other_members_gives_no_wrong_sum);
        }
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
    fn arrays_for_one_to_seventeen_members_over_shm_and_mpi() {
        for transport in [Transport::Shm, Transport::Mpi] {
            job(6, 3)
                .main(|| run_cases(Config::new().transport(transport), &[slices::FOR_EIGHTEEN]));
        }
    }

    #[test]
    fn gigabytes_over_shm_and_mpi() {
        for transport in [Transport::Shm, Transport::Mpi] {
            job(2, 2)
                .main(|| run_cases(Config::new().transport(transport), &[pressure::GIGABYTES]));
        }
        // A transport sees only pieces, whatever the array.
        job(2, 1).main(|| run_cases(Config::new(), &[slices::GIGABYTES]));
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
            job.main(|| run_cases(bounds::config().transport(Transport::Verbs), &[bounds::CASES]));
        });
    }

    #[test]
    fn arrays_for_up_to_seventeen_members() {
        in_lab("--nodes 2", || {
            let config = Config::new().transport(Transport::Verbs);
            job(3, 6).main(|| run_cases(config, &[slices::FOR_EIGHTEEN]));
        });
    }

    #[test]
    fn over_all_three_transports_at_once() {
        on_three_transports(ALL, delivery::ADDRESSING);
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
                                ErrorKind::Config,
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
