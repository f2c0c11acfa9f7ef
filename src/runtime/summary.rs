//! The table of counters that `RANKWIRE_SUMMARY` asks for.

use std::fmt::Write;

use super::world::World;
use crate::worker::{Rank, Stats};

type Row = (&'static str, fn(&Stats) -> u64);

const OF_THREADS: &[Row] = &[
    ("calls sent", |stats| stats.calls_sent),
    ("calls run", |stats| stats.calls_run),
    ("batches sent", |stats| stats.batches_sent),
    ("bytes copied", |stats| stats.bytes_copied),
    ("bytes moved", |stats| stats.bytes_moved),
    ("bytes by RDMA", |stats| stats.bytes_by_rdma),
    ("lane waits", |stats| stats.lane_waits),
];

/// A service thread sleeps nearly always, which would hide the workers' share.
const OF_WORKERS: &[Row] = &[
    ("worker sleeps", |stats| stats.sleeps),
    ("worker ms asleep", |stats| stats.time_asleep.as_millis() as u64),
];

const OF_RANKS: &[Row] = &[
    ("bytes reserved", |stats| stats.memory_reserved),
    ("work requests", |stats| stats.work_requests),
    ("send completions", |stats| stats.send_completions),
    ("registrations", |stats| stats.registrations),
];

/// Collective. Rank 0 prints it to standard error.
pub(super) fn print(world: &World, rank: &Rank) {
    let workers = rank.settings.workers;
    let threads: Vec<_> = (0..=workers).map(|index| rank.stats(index)).collect();
    let rows = [(OF_THREADS, workers + 1), (OF_WORKERS, workers), (OF_RANKS, 1)]
        .into_iter()
        .flat_map(|(rows, summed)| rows.iter().map(move |row| (row, summed)));
    let mine = rows.clone().map(|((_, read), summed)| threads[..summed].iter().map(read).sum());
    let all: Vec<Vec<u64>> = world.all_gather(mine.collect());
    if world.rank != 0 {
        return;
    }
    let heading = format!("rankwire: {} x {workers} workers", world.ranks);
    let mut table =
        format!("{heading:<26} {:>15} {:>22} {:>22}\n", "total", "least (rank)", "most (rank)");
    for (nth, ((name, _), _)) in rows.enumerate() {
        let values = || all.iter().map(|of_rank| of_rank[nth]).zip(0..);
        let [least, most] = [values().min(), values().max()]
            .map(|end| end.map_or(String::new(), |(value, rank)| format!("{value} ({rank})")));
        let total: u64 = values().map(|(value, _)| value).sum();
        let _ = writeln!(table, "  {name:<24} {total:>15} {least:>22} {most:>22}");
    }
    eprint!("{table}");
}
