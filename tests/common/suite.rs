//! Runs a list of cases in one job, since starting one is slow in the lab. `CASE=word` runs only
//! those with that word in their names, and fails if the test binary has none.

use std::time::{Duration, Instant};

use rankwire::{Config, Runtime, Worker};
#[cfg(feature = "mpi")]
use rankwire::{Connect, Routing, mpi::Threading, testing::Job};

use super::Outcome;

pub type Case = (&'static str, fn(&Worker) -> Outcome);

/// The receive buffers that the threads of a rank can hold in a small job over verbs.
pub const SPARES: u64 = 256;

/// A list that `cases!` has declared. The linker gathers those of the whole test binary.
pub struct Declared(pub &'static [Case]);

inventory::collect!(Declared);

/// Declares a list of cases, named `CASES` unless it starts with `NAME:`.
#[macro_export]
macro_rules! cases {
    ($list:ident: $($case:ident),* $(,)?) => {
        pub const $list: &[$crate::common::suite::Case] = &[$((stringify!($case), $case)),*];
        inventory::submit!($crate::common::suite::Declared($list));
    };
    ($($case:ident),* $(,)?) => {
        $crate::cases![CASES: $($case),*];
    };
}

/// The word in `CASE`. One job may have no case with it, since another test of the binary may.
fn case_filter() -> String {
    let word = std::env::var("CASE").unwrap_or_default();
    let all = inventory::iter::<Declared>().flat_map(|list| list.0);
    let names = Vec::from_iter(all.map(|(name, _)| name));
    assert!(
        names.iter().any(|name| name.contains(&word)),
        "CASE={word} matches no case of this test binary. It has: {names:#?}"
    );
    word
}

pub fn run_cases(config: Config, cases: &[&[Case]]) -> Outcome {
    let filter = case_filter();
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
pub fn scaled(full: usize, in_lab: usize) -> usize {
    if super::is_in_lab() { in_lab } else { full }
}

/// A worker at the far end, in another rank if there are several.
pub fn far(w: &Worker) -> usize {
    w.size() - 1 - w.id()
}

/// Computes, outside the runtime, until `done`.
pub fn compute_until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(
            start.elapsed() < Duration::from_secs(40),
            "what the worker computes for never happened"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[cfg(feature = "mpi")]
pub fn job(ranks: usize, workers: usize) -> Job {
    let job = Job::new(ranks).workers(workers).time_limit(Duration::from_secs(300));
    match super::strict::chosen_profile().filter(|_| super::is_in_lab()) {
        Some(profile) => super::strict::under(&profile, job),
        None => job,
    }
}

#[cfg(feature = "mpi")]
pub fn with_default_and_smallest_lanes(job: &Job, cases: &[&[Case]], config: &Config) {
    job.clone().main(|| run_cases(config.clone(), cases));
    job.clone().main(|| run_cases(config.clone().lane_bytes(4096), cases));
}

/// Runs `cases` with routing and with queue pairs made on first use, and then the `direct` ones with
/// neither. Ranks 0 and 3 share node0, and node2 has no device.
#[cfg(feature = "mpi")]
pub fn on_three_transports(cases: &[&[Case]], direct: &[Case]) {
    super::in_lab("--nodes 3", || {
        if !super::is_a_rank() {
            let removed = std::process::Command::new("on-node")
                .args(["node2", "rm /dev/infiniband/uverbs2"])
                .status();
            assert!(removed.unwrap().success());
        }
        job(4, 2)
            .env("RANKWIRE_LOG", "info")
            .expect_output("rank 0 on node0 reaches ranks [1] over verbs, [2] over MPI")
            .expect_output("fall back from verbs to MPI: rank 2 on node2: there is no RDMA device")
            .main(|| {
                let _mpi = rankwire::mpi::initialize_with_threading(Threading::Multiple);
                run_cases(Config::new().routing(Routing::On).connect(Connect::FirstUse), cases)?;
                run_cases(Config::new(), &[direct])
            });
    });
}

/// Three hosts of `net-lab`, with the default transport. Ranks 0 and 3 share node0.
#[cfg(feature = "mpi")]
pub fn on_hosts_over_tcp(cases: &[&[Case]], config: &Config) {
    super::in_net_lab("--nodes 3", || {
        let paths = [(0, 0, "1, 2"), (1, 1, "0, 2, 3"), (2, 2, "0, 1, 3"), (3, 0, "1, 2")];
        let job = paths.into_iter().fold(job(4, 2), |job, (rank, node, others)| {
            job.expect_output(&format!(
                "rank {rank} on node{node} reaches ranks [] over verbs, [{others}] over MPI, \
                 and the rest through shared memory"
            ))
        });
        // The hosts share their CPUs, so pinned ranks would all take the same ones.
        let job = job.env("RANKWIRE_LOG", "info").env("RANKWIRE_PIN", "off");
        // With no other component to choose, MPI can only use TCP.
        job.env("OMPI_MCA_btl", "self,tcp").main(|| run_cases(config.clone(), cases));
    });
}
