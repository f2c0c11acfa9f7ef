//! The report, for people.

use std::time::Duration;

use rankwire::internals::{LimitsInfo, PortInfo, Setting, Size, Thread};

use super::{Rank, Report};

pub fn write(Report { version, ranks, problems }: &Report) -> String {
    let mut lines = vec![format!("rankwire {version}")];
    for rank in ranks {
        lines.push(format!("\nrank {} on {}", rank.rank, rank.system.host));
        for (label, entries) in describe(rank, &ranks[0]) {
            let labels = [label].into_iter().chain(std::iter::repeat(""));
            lines.extend(labels.zip(entries).map(|(label, entry)| format!("  {label:<9}{entry}")));
        }
    }
    lines.push("\nsettings of rank 0".to_owned());
    lines.extend(ranks[0].system.settings.iter().map(|one| format!("  {}", setting(one))));
    lines.push(if problems.is_empty() { "\nno problems" } else { "\nproblems" }.to_owned());
    for problem in problems {
        let severity = if problem.fatal { "error" } else { "warning" };
        lines.push(format!("  {severity}: {}", problem.message));
    }
    lines.join("\n") + "\n"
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
