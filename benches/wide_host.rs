//! Simulates one host of a wide job, without threads, on the real batching and routing code:
//! `cargo run --release -p rankwire-benches --example wide-host -- HOSTS RANKS WORKERS`.
//!
//! `RANKS` is the number on each host, and `WORKERS` the number in each rank.

use std::time::Instant;

use rankwire::BoxError;
use rankwire::internals::WideHost;

/// The calls of a worker in one flush interval of 1 ms: 16 million a second.
const CALLS_PER_INTERVAL: usize = 16_000;
const INTERVALS: usize = 20;
/// The worker that runs no calls while memory is measured.
const HELD: usize = 1;

fn main() -> Result<(), BoxError> {
    let numbers: Result<Vec<usize>, _> =
        std::env::args().skip(1).map(|text| text.parse()).collect();
    let Ok(&[hosts @ (2..), ranks @ (1..), workers @ (1..)]) = numbers.as_deref() else {
        return Err("usage: wide-host HOSTS RANKS WORKERS, with at least two hosts".into());
    };
    let (per_host, size, before) = (ranks * workers, hosts * ranks * workers, resident("VmRSS")?);
    let mut host = WideHost::new(hosts, ranks, workers)?;
    let memory = |when| -> Result<(), BoxError> {
        let each = (resident("VmHWM")? - before) / per_host as f64;
        println!("{each:.2} MiB for each of {size} workers, at the peak {when}");
        Ok(())
    };

    let mut sent = 0;
    for from in 0..per_host {
        for to in (0..size).filter(|&to| to != from) {
            while !host.try_send(from, to) {
                interval(&mut host, per_host, Some(HELD), |_, _| ());
            }
        }
        sent += size - 1;
        interval(&mut host, per_host, Some(HELD), |_, _| ());
    }
    let mut accepted = 1;
    while std::mem::take(&mut accepted) > 0 {
        interval(&mut host, per_host, Some(HELD), |host, from| {
            let calls =
                (0..CALLS_PER_INTERVAL).take_while(|_| host.try_send(from, per_host + HELD));
            accepted += calls.count();
        });
        sent += accepted;
    }
    memory("after all have called all, and have filled their lanes to a held target")?;
    drain(&mut host, per_host, sent)?;

    let (mut random, mut remote) = (fastrand::Rng::with_seed(1), 0);
    let (messages, start, before) = (host.messages, Instant::now(), sent);
    for _ in 0..INTERVALS {
        interval(&mut host, per_host, None, |host, from| {
            for to in (0..CALLS_PER_INTERVAL).map(|_| random.usize(..size)) {
                let is_sent = host.try_send(from, to);
                sent += usize::from(is_sent);
                remote += usize::from(is_sent && to >= per_host);
            }
        });
    }
    drain(&mut host, per_host, sent)?;
    let offered = INTERVALS * per_host * CALLS_PER_INTERVAL;
    println!(
        "{:.0} calls in a network message, at 16 million a second each; {} of {offered} found a full lane",
        remote as f64 / (host.messages - messages) as f64,
        offered - (sent - before),
    );
    let nanoseconds = start.elapsed().as_nanos() as f64 / (sent - before) as f64;
    println!("{nanoseconds:.0} ns for each call, with one core doing the work of the whole host");
    memory("after that")
}

/// Passes one flush interval, in which each worker has a turn at `send`, and then flushes and polls.
/// Returns the number of calls that have run so far.
fn interval(
    host: &mut WideHost,
    workers: usize,
    held: Option<usize>,
    mut send: impl FnMut(&WideHost, usize),
) -> usize {
    let mut run = 0;
    for worker in 0..workers {
        send(host, worker);
        host.flush_on_time(worker);
        host.route(worker + 1 == workers);
        run += if Some(worker) == held { 0 } else { host.poll(worker) as usize };
    }
    run
}

/// Passes intervals until `sent` calls have run.
fn drain(host: &mut WideHost, workers: usize, sent: usize) -> Result<(), BoxError> {
    let is_drained = (0..1000).any(|_| interval(host, workers, None, |_, _| ()) == sent);
    if is_drained { Ok(()) } else { Err(format!("not all {sent} calls have run").into()) }
}

/// A figure of `/proc/self/status`, in MiB.
fn resident(field: &str) -> Result<f64, BoxError> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    Ok(value.ok_or("no such field")?.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
