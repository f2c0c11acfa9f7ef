//! The report, for people.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwire::internals::{LimitsInfo, PortInfo, Setting, Size, Thread};

use super::{Rank, Report};

/// The most ranks that are described, and the most entries in any list.
const MAX_RANKS: usize = 8;
const MAX_ENTRIES: usize = 16;

pub fn write(Report { version, ranks, problems }: &Report) -> String {
    let mut lines = vec![format!("rankwire {version}")];
    let kinds = kinds(ranks);
    for alike in kinds.iter().take(MAX_RANKS) {
        let rank = alike[0];
        let others = match alike.len() - 1 {
            0 => String::new(),
            more => format!(", and {more} more with such hardware, limits and settings"),
        };
        lines.push(format!("\nrank {} on {}{others}", rank.rank, rank.system.host));
        for (label, entries) in describe(rank, &ranks[0]) {
            let labels = [label].into_iter().chain(std::iter::repeat(""));
            let entries = labels.zip(shorten(entries));
            lines.extend(entries.map(|(label, entry)| format!("  {label:<9}{entry}")));
        }
    }
    let hidden: usize = kinds.iter().skip(MAX_RANKS).map(Vec::len).sum();
    lines.extend((hidden > 0).then(|| format!("\nand {hidden} other ranks: --json has all")));
    if ranks.len() > MAX_RANKS {
        let all = ranks.iter().flat_map(|rank| rank.paths.iter().map(move |path| (rank, path)));
        lines.extend(all.max_by_key(|(_, path)| path.round_trip_ns).map(|(from, path)| {
            let time = Duration::from_nanos(path.round_trip_ns);
            format!(
                "\nthe slowest call, from rank {} to rank {}, takes {time:.1?}",
                from.rank, path.to
            )
        }));
    }
    let batches =
        if ranks[0].routed { "each host: the job is routed" } else { "each pair of threads" };
    lines
        .extend((!ranks[0].paths.is_empty()).then(|| format!("\ncalls are batched for {batches}")));
    lines.push("\nsettings of rank 0".to_owned());
    lines.extend(ranks[0].system.settings.iter().map(|one| format!("  {}", setting(one))));
    lines.push(if problems.is_empty() { "\nno problems" } else { "\nproblems" }.to_owned());
    let of = |fatal, severity| {
        let found = problems.iter().filter(|problem| problem.fatal == fatal);
        shorten(found.map(|problem| format!("{severity}: {}", problem.message)).collect())
    };
    lines.extend(
        [of(true, "error"), of(false, "warning")].concat().iter().map(|one| format!("  {one}")),
    );
    lines.join("\n") + "\n"
}

/// Groups the ranks of a large job that differ only in where they are. In a small job, each stands alone.
fn kinds(ranks: &[Rank]) -> Vec<Vec<&Rank>> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for rank @ Rank { system, .. } in ranks {
        let ports = system.ports.iter().map(|port| (&port.device, port.active, port.mtu_bytes));
        let kind = (
            (ranks.len() <= MAX_RANKS).then_some(rank.rank),
            system.zones.iter().map(|zone| zone.cpus.len()).sum::<usize>(),
            (Vec::from_iter(ports), system.gpus.len(), limits(&system.limits)),
            Vec::from_iter(system.settings.iter().map(|setting| &setting.value)),
        );
        kinds.entry(kind).or_default().push(rank);
    }
    let mut kinds = Vec::from_iter(kinds.into_values());
    kinds.sort_by_key(|alike| alike[0].rank);
    kinds
}

fn shorten(mut entries: Vec<String>) -> Vec<String> {
    if entries.len() > MAX_ENTRIES {
        let more = entries.drain(MAX_ENTRIES - 1..).len();
        entries.push(format!("and {more} more: --json has all"));
    }
    entries
}

fn describe(rank: &Rank, first: &Rank) -> Vec<(&'static str, Vec<String>)> {
    let system = &rank.system;
    let zones =
        system.zones.iter().map(|zone| format!("{} has CPUs {}", zone.id, ranges(&zone.cpus)));
    let gpus = system
        .gpus
        .iter()
        .map(|gpu| format!("{}: {}, {}", gpu.ordinal, gpu.name, Size(gpu.memory_bytes)));
    let settings = system.settings.iter().zip(&first.system.settings);
    let differing =
        settings.filter(|(own, first)| own.value != first.value).map(|(own, _)| setting(own));
    vec![
        ("zones", zones.collect()),
        ("threads", rank.threads.iter().map(thread).collect()),
        ("RDMA", or_none(system.ports.iter().flat_map(port).collect())),
        ("uses", rank.port_in_use.iter().cloned().collect()),
        ("GPUs", gpus.chain(system.gpu_fault.iter().map(|why| format!("none: {why}"))).collect()),
        ("limits", vec![limits(&system.limits)]),
        (
            "paths",
            ["shm", "verbs", "mpi"].into_iter().filter_map(|over| paths(rank, over)).collect(),
        ),
        ("differs", differing.collect()),
    ]
}

fn or_none(entries: Vec<String>) -> Vec<String> {
    if entries.is_empty() { vec!["none".to_owned()] } else { entries }
}

fn setting(Setting { name, value, origin }: &Setting) -> String {
    format!("{name:<28}{value:<28} {origin}")
}

fn thread(Thread { name, cpus, zone }: &Thread) -> String {
    match zone {
        Some(zone) if !cpus.is_empty() => format!("{name} on CPUs {} in zone {zone}", ranges(cpus)),
        _ => format!("{name} is not pinned"),
    }
}

fn port(PortInfo { device, port, active, zone, mtu_bytes, gids }: &PortInfo) -> Vec<String> {
    let state = if *active { "active" } else { "down" };
    let zone = zone.map_or("unknown".to_owned(), |zone| zone.to_string());
    let gids = gids.iter().map(|gid| format!("  GID {} {} ({})", gid.index, gid.address, gid.kind));
    [format!("{device} port {port}: {state}, MTU {mtu_bytes}, zone {zone}")]
        .into_iter()
        .chain(gids)
        .collect()
}

fn limits(limits: &LimitsInfo) -> String {
    let bytes = |limit: Option<u64>| limit.map(|bytes| Size(bytes as usize).to_string());
    let count = |limit: Option<u64>| limit.map(|count| count.to_string());
    [
        ("locked memory", bytes(limits.locked_memory_bytes)),
        ("address space", bytes(limits.address_space_bytes)),
        ("open files", count(limits.open_files)),
        ("threads", count(limits.threads)),
    ]
    .map(|(name, limit)| format!("{name} {}", limit.as_deref().unwrap_or("unlimited")))
    .join(", ")
}

fn paths(rank: &Rank, transport: &str) -> Option<String> {
    let paths = || rank.paths.iter().filter(|path| path.transport == transport);
    let slowest = Duration::from_nanos(paths().map(|path| path.round_trip_ns).max()?);
    let targets = ranges(&paths().map(|path| path.to).collect::<Vec<_>>());
    Some(format!("{transport} to ranks {targets}: a call takes up to {slowest:.1?}"))
}

/// Such as "0-3,8".
fn ranges(numbers: &[usize]) -> String {
    let ranges = numbers.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use rankwire::Config;
    use rankwire::internals::system_info;

    use super::*;
    use crate::info::{Path, Problem, steps};

    #[test]
    fn a_wide_job_gets_few_calls_and_a_short_report_that_shows_the_odd_rank() {
        const RANKS: usize = 3000;
        let system = serde_json::to_string(&system_info(&Config::new(), false)).unwrap();
        let rank = |rank| {
            let path = |step| Path {
                to: (rank + step) % RANKS,
                transport: "mpi".into(),
                round_trip_ns: 9,
            };
            let (system, paths) =
                (serde_json::from_str(&system).unwrap(), steps(RANKS).map(path).collect());
            Rank { rank, system, threads: vec![], port_in_use: None, paths, routed: true }
        };
        let problem = |nth| Problem { fatal: nth == 2000, message: format!("problem {nth}") };
        let (ranks, problems) = ((0..RANKS).map(rank).collect(), (0..RANKS).map(problem).collect());
        let mut report = Report { version: "0", ranks, problems };
        report.ranks[1234].system.limits.locked_memory_bytes = Some(1234);
        let text = write(&report);
        assert_eq!(report.ranks[0].paths.len(), 13);
        assert!(text.lines().count() < 120, "{text}");
        for words in ["and 2998 more with", "\nrank 1234 on", "error: problem 2000", "is routed"] {
            assert!(text.contains(words), "{text}\nlacks {words:?}");
        }
    }
}
