//! How fast `testing::Simulation` is: seeds a second on small bodies, and the time and memory of a
//! large job.
//!
//! `cargo run --release -p rankwire-benches --example simulation [-- WORKLOAD...]`

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs};

use rankwire::testing::Simulation;
use rankwire::{BoxError, Worker};

type Body = fn(&Worker) -> Result<(), BoxError>;

/// Each workload's name, hosts, ranks, workers in a rank, seeds and body.
const WORKLOADS: [(&str, usize, usize, usize, u64, Body); 5] = [
    ("small", 2, 4, 2, 500, small),
    ("small-8-ranks", 4, 8, 1, 500, small),
    ("all-to-all", 32, 32, 32, 8, all_to_all),
    ("calls-to-all", 32, 32, 32, 8, calls_to_all),
    ("all-to-all-1024-ranks", 32, 1024, 1, 3, all_to_all),
];

/// A round trip, a call to every worker, a barrier and a sum.
fn small(w: &Worker) -> Result<(), BoxError> {
    assert_eq!(w.call((w.id() + 1) % w.size(), |_, n: usize| n + 1, 1usize).wait()?, 2);
    calls_to_all(w)?;
    assert_eq!(w.all_reduce(1, |a, b| a + b)?, w.size());
    Ok(())
}

fn all_to_all(w: &Worker) -> Result<(), BoxError> {
    let received = w.all_to_all(Vec::from_iter((0..w.size()).map(|to| (w.id(), to))))?;
    assert!(received.into_iter().eq((0..w.size()).map(|from| (from, w.id()))));
    Ok(w.barrier()?)
}

fn calls_to_all(w: &Worker) -> Result<(), BoxError> {
    let calls = w.state(0)?;
    (0..w.size()).for_each(|to| calls.send(w, to, |_, calls, ()| *calls += 1, ()));
    w.barrier()?;
    assert_eq!(calls.with(w, |calls| *calls), w.size());
    Ok(())
}

fn peak_mebibytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").expect("Linux has this file");
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    kibibytes.expect("it lists the peak") >> 10
}

fn measure(name: &str) -> bool {
    let Some(&(_, hosts, ranks, workers, seeds, body)) = WORKLOADS.iter().find(|it| it.0 == name)
    else {
        eprintln!("there is no workload {name}: choose from {:?}", WORKLOADS.map(|it| it.0));
        return false;
    };
    let cluster = Simulation::new(ranks).hosts(hosts).workers(workers);
    let time = |seed| {
        let start = Instant::now();
        cluster.clone().seeds(seed..seed + 1).time_limit(Duration::from_secs(600)).run(body);
        start.elapsed()
    };
    let times = Vec::from_iter((0..seeds).map(time));
    let rate = seeds as f64 / times.iter().sum::<Duration>().as_secs_f64();
    let (slowest, peak) = (times.iter().max().expect("there is a seed"), peak_mebibytes());
    println!(
        "{name:<22} {ranks:>4} x {workers:<2} on {hosts:>2} hosts {rate:>8.2} seeds/s, \
         slowest of {seeds:>3} {slowest:>8.1?}, peak {peak:>4} MiB"
    );
    true
}

fn main() -> ExitCode {
    let names = Vec::from_iter(env::args().skip(1));
    // Each workload gets a process of its own, and so its own peak of memory.
    let in_child = |name: &str| {
        let program = env::current_exe().expect("the program has a path");
        Command::new(program).arg(name).status().is_ok_and(|status| status.success())
    };
    let has_passed = match &names[..] {
        [name] => measure(name),
        [] => WORKLOADS.iter().all(|workload| in_child(workload.0)),
        names => names.iter().all(|name| in_child(name)),
    };
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
