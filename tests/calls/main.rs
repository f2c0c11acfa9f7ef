//! One body of cases, run over every transport. `CASE=word` runs only those with that word in
//! their names.

mod collectives;
#[path = "../common/mod.rs"]
mod common;
mod delivery;
mod errors;
mod futures_and_tasks;
mod pressure;
mod services;

use std::time::{Duration, Instant};

use common::{Outcome, with_time_limit};
use rankwire::{Config, Runtime, Worker};

type Case = (&'static str, fn(&Worker) -> Outcome);

macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: &[crate::Case] = &[$((stringify!($case), $case)),*];
    };
}
use cases;

/// Each needs at least four workers, and two in each rank.
const ALL: &[&[Case]] = &[
    delivery::CASES,
    pressure::CASES,
    errors::CASES,
    futures_and_tasks::CASES,
    services::CASES,
    collectives::CASES,
];

fn run_cases(config: Config, cases: &[&[Case]]) -> Outcome {
    let filter = std::env::var("CASE").unwrap_or_default();
    // With no timer to end a sleep, a lost wake-up is a hang.
    let mut runtime = Runtime::init(config.stall_time(Duration::from_secs(3600)))?;
    for (name, case) in cases.concat().into_iter().filter(|(name, _)| name.contains(&filter)) {
        let start = Instant::now();
        let ids = runtime.run(|w| {
            if w.id() == 0 {
                println!("{name} ...");
            }
            case(w).map(|()| w.id())
        })?;
        if ids[0] == 0 {
            println!("    passed in {:.1?}", start.elapsed());
        }
    }
    Ok(runtime.finish()?)
}

/// `full` on a real host, and less in the lab, which is some hundred times slower.
fn scaled(full: usize, in_lab: usize) -> usize {
    if common::is_in_lab() { in_lab } else { full }
}

/// A worker at the far end, in another rank if there are several.
fn far(w: &Worker) -> usize {
    w.size() - 1 - w.id()
}

/// Computes, outside the runtime, until `done`.
fn compute_until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(
            start.elapsed() < Duration::from_secs(40),
            "what the worker computes for never happened"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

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
    use rankwire::testing::Job;

    use super::*;

    pub fn job(ranks: usize, workers: usize) -> Job {
        Job::new(ranks).workers(workers).time_limit(Duration::from_secs(300))
    }

    pub fn with_default_and_smallest_lanes(job: &Job, config: &Config) {
        job.clone().main(|| run_cases(config.clone(), ALL));
        job.clone().main(|| run_cases(config.clone().lane_bytes(4096), ALL));
    }

    #[test]
    fn over_shm() {
        with_default_and_smallest_lanes(&job(3, 2), &Config::new().transport(Transport::Shm));
    }

    #[test]
    fn over_mpi() {
        with_default_and_smallest_lanes(&job(3, 2), &Config::new().transport(Transport::Mpi));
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
    use rankwire::{CompletionQueues, Idle, Transport};

    use super::ranks::{job, with_default_and_smallest_lanes};
    use super::*;
    use crate::common::in_lab;

    #[test]
    fn over_verbs() {
        in_lab("--nodes 2 --numa 2", || {
            let job =
                job(2, 2).env("RANKWIRE_LOG", "info").expect_output("reaches ranks [1] over verbs");
            with_default_and_smallest_lanes(&job, &Config::new().transport(Transport::Verbs));
        });
    }

    /// Ranks 0 and 3 share node0, and node2 has no device.
    #[test]
    fn over_all_three_transports_at_once() {
        in_lab("--nodes 3", || {
            if std::env::var_os("RANKWIRE_TEST_JOB").is_none() {
                let removed = std::process::Command::new("on-node")
                    .args(["node2", "rm /dev/infiniband/uverbs2"])
                    .status();
                assert!(removed.unwrap().success());
            }
            job(4, 2)
                .env("RANKWIRE_LOG", "info")
                .expect_output("rank 0 on node0 reaches ranks [1] over verbs, [2] over MPI")
                .expect_output(
                    "fall back from verbs to MPI: rank 2 on node2: there is no RDMA device",
                )
                .main(|| run_cases(Config::new(), ALL));
        });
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
