//! The table of counters that `RANKWIRE_SUMMARY` asks for.

use std::fmt::Write;

use crate::platform::bootstrap::Bootstrap;
use crate::worker::{Rank, Stats};

/// A row's name, and the function that reads its counter.
type Row = (&'static str, fn(&Stats) -> u64);

/// The rows that add up the workers, the service thread and the clients.
const THREAD_ROWS: &[Row] = &[
    ("calls sent", |stats| stats.calls_sent),
    ("calls run", |stats| stats.calls_run),
    ("batches sent", |stats| stats.batches_sent),
    ("bytes copied", |stats| stats.bytes_copied),
    ("bytes moved", |stats| stats.bytes_moved),
    ("bytes by RDMA", |stats| stats.bytes_by_rdma),
    ("lane waits", |stats| stats.lane_waits),
];

/// The rows that add up only the workers. A service thread sleeps nearly always, which would hide
/// their share.
const WORKER_ROWS: &[Row] = &[
    ("worker sleeps", |stats| stats.sleeps),
    ("worker ms asleep", |stats| stats.time_asleep.as_millis() as u64),
];

/// The rows that all threads of a rank report alike.
const RANK_ROWS: &[Row] = &[
    ("bytes reserved", |stats| stats.memory_reserved),
    ("work requests", |stats| stats.work_requests),
    ("send completions", |stats| stats.send_completions),
    ("registrations", |stats| stats.registrations),
];

/// Gathers the counters of all ranks, and prints the table to rank 0's standard error. Collective.
pub(crate) fn print(bootstrap: &dyn Bootstrap, rank: &Rank) {
    let workers = rank.settings.workers;
    let threads: Vec<_> =
        (0..rank.local.shape.callers_per_rank()).map(|index| rank.stats(index)).collect();
    let rows = [(THREAD_ROWS, threads.len()), (WORKER_ROWS, workers), (RANK_ROWS, 1)]
        .into_iter()
        .flat_map(|(rows, summed)| rows.iter().map(move |row| (row, summed)));
    let mine = rows.clone().map(|((_, read), summed)| threads[..summed].iter().map(read).sum());
    let all: Vec<Vec<u64>> = bootstrap.all_gather(mine.collect());
    if bootstrap.rank() != 0 {
        return;
    }
    let heading = format!("rankwire: {} x {workers} workers", bootstrap.ranks());
    let mut table =
        format!("{heading:<26} {:>15} {:>22} {:>22}\n", "total", "least (rank)", "most (rank)");
    for (nth, ((name, _), _)) in rows.enumerate() {
        let values = || all.iter().map(|of_rank| of_rank[nth]).zip(0..);
        let [min, max] = [values().min(), values().max()]
            .map(|end| end.map_or(String::new(), |(value, rank)| format!("{value} ({rank})")));
        let total: u64 = values().map(|(value, _)| value).sum();
        let _ = writeln!(table, "  {name:<24} {total:>15} {min:>22} {max:>22}");
    }
    eprint!("{table}");
}
