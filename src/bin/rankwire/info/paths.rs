//! Trying the paths from a rank to the others: with small calls, with full-size messages, and with an
//! incast, in which several ranks send to one at once.

use std::time::{Duration, Instant};

use rankwire::{Reply, Worker};
use serde::{Deserialize, Serialize};

use crate::Outcome;

const CALLS_PER_PATH: usize = 11;
/// The most ranks in a job in which each calls all others.
const MAX_FULL_RANKS: usize = 64;
const CALL_LIMIT: Duration = Duration::from_secs(30);
/// A payload that nearly fills a verbs message, and one that is read by RDMA.
const MESSAGE_BYTES: usize = 16_000;
const LARGE_BYTES: usize = 1 << 20;
/// The messages that each sender of an incast has in flight.
const INCAST_MESSAGES: usize = 16;
/// The turns that the targets of incasts take. In a wider job, several have one turn.
const INCAST_TURNS: usize = 8;

#[derive(Default, Serialize, Deserialize)]
pub struct Path {
    pub to: usize,
    pub transport: String,
    pub round_trip_ns: u64,
    /// The time of a call with 1 MiB.
    pub large_ns: u64,
    /// The time of this path's part of an incast.
    pub incast_ns: u64,
}

/// How far ahead of a rank those lie that it calls: all in a small job, and the powers of two in a
/// large one. Every rank is still called, from near and from far.
pub fn steps(ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks).filter(move |step| ranks <= MAX_FULL_RANKS || step.count_ones() <= 1)
}

/// Tries the paths that `steps` chooses, on a rank's first worker. Collective.
pub fn try_all(w: &Worker, transports: &[String]) -> Outcome<Vec<Path>> {
    let mut paths = Vec::new();
    for step in steps(w.ranks()).filter(|_| w.index() == 0) {
        let to = (w.rank() + step) % w.ranks();
        let times = (0..CALLS_PER_PATH).map(|_| time_calls(w, to, 1, 0));
        let mut times = times.collect::<Outcome<Vec<_>>>()?;
        times.sort_unstable();
        time_calls(w, to, 1, MESSAGE_BYTES)?;
        paths.push(Path {
            to,
            transport: transports[to].clone(),
            round_trip_ns: times[CALLS_PER_PATH / 2],
            // The first call also takes and registers memory.
            large_ns: time_calls(w, to, 1, LARGE_BYTES)?.min(time_calls(w, to, 1, LARGE_BYTES)?),
            incast_ns: 0,
        });
    }
    for turn in 0..INCAST_TURNS.min(w.ranks()) {
        w.barrier()?;
        for path in paths.iter_mut().filter(|path| path.to % INCAST_TURNS == turn) {
            path.incast_ns = time_calls(w, path.to, INCAST_MESSAGES, MESSAGE_BYTES)?;
        }
    }
    paths.sort_by_key(|path| path.to);
    Ok(paths)
}

/// Makes `count` calls with `bytes` each at once, checks the answers, and returns the nanoseconds.
fn time_calls(w: &Worker, to: usize, count: usize, bytes: usize) -> Outcome<u64> {
    fn payload(words: usize) -> impl Iterator<Item = u64> {
        (0..words as u64).map(|nth| !nth)
    }
    let inspect = |w: &Worker, got: Vec<u64>| {
        let wrong_bits = got.iter().zip(payload(got.len())).fold(0, |bits, (a, b)| bits | (a ^ b));
        (w.rank(), wrong_bits, 8 * got.len())
    };
    let payloads = vec![Vec::from_iter(payload(bytes / 8)); count];
    let start = Instant::now();
    let call = |payload| w.call(to * w.workers(), inspect, payload).timeout(CALL_LIMIT);
    for answer in Vec::from_iter(payloads.into_iter().map(call)).into_iter().map(Reply::wait) {
        if answer? != (to, 0, bytes) {
            return Err(format!("{bytes} bytes did not reach rank {to} intact").into());
        }
    }
    Ok(start.elapsed().as_nanos() as u64)
}
