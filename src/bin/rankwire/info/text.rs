//! The report, for people.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwire::internals::{LimitsInfo, PortInUse, PortInfo, Setting, Size, Thread};

use super::paths::Path;
use super::{Rank, Report};

/// The most ranks, and kinds of hosts, that are described, and the most entries in any list.
const MAX_RANKS: usize = 8;
const MAX_ENTRIES: usize = 16;

/// What is timed on each path: its name, and its nanoseconds.
type Trial = (&'static str, fn(&Path) -> u64);

const TRIALS: [Trial; 3] = [
    ("a call", |path| path.round_trip_ns),
    ("1 MiB", |path| path.large_ns),
    ("an incast", |path| path.incast_ns),
];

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
        lines.extend(hosts(ranks));
        lines.extend(TRIALS.iter().filter_map(|trial| slowest(ranks, trial)));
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
        let ports =
            system.ports.iter().map(|it| (&it.device, it.active, it.mtu_bytes, it.megabits));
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

/// Groups the hosts whose ranks use the same ports and transports, and describes the first of each group.
fn hosts(ranks: &[Rank]) -> Vec<String> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    ranks.iter().for_each(|rank| hosts.entry(&rank.system.host).or_default().push(rank));
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for on_host in hosts.into_values() {
        let uses = Vec::from_iter(on_host.iter().map(|rank| uplink(rank)));
        groups.entry(uses).or_default().push(on_host);
    }
    let mut groups = Vec::from_iter(groups);
    groups.iter_mut().for_each(|(_, alike)| alike.sort_by_key(|on_host| on_host[0].rank));
    groups.sort_by_key(|(_, alike)| alike[0][0].rank);

    let mut lines = Vec::new();
    for (uses, alike) in groups.iter().take(MAX_RANKS) {
        let names = Vec::from_iter(alike.iter().take(3).map(|on_host| &*on_host[0].system.host));
        let more =
            (alike.len() > 3).then(|| format!(", and {} more hosts like them", alike.len() - 3));
        lines.push(format!("\n{}{}", names.join(", "), more.unwrap_or_default()));
        let mut users = BTreeMap::<_, Vec<_>>::new();
        uses.iter()
            .zip(&alike[0])
            .for_each(|(it, rank)| users.entry(it).or_default().push(rank.rank));
        let entries =
            users.iter().map(|(uplink, ranks)| format!("ranks {}: {uplink}", ranges(ranks)));
        lines.extend(shorten(entries.collect()).iter().map(|entry| format!("  {entry}")));
    }
    let hidden: usize = groups.iter().skip(MAX_RANKS).map(|(_, alike)| alike.len()).sum();
    lines.extend((hidden > 0).then(|| format!("\nand {hidden} other hosts: --json has all")));
    lines.push(String::new());
    lines
}

/// How a rank reaches other hosts. A rank with a port may also reach some over MPI.
fn uplink(rank: &Rank) -> String {
    match &rank.nic {
        Some(nic) => format!("verbs on {} port {}, {}", nic.device, nic.port, attributes(nic)),
        None => {
            let transports = BTreeSet::from_iter(rank.paths.iter().map(|path| &*path.transport));
            transports.first().unwrap_or(&"no path").to_string()
        }
    }
}

fn slowest(ranks: &[Rank], (name, time): &Trial) -> Option<String> {
    let all = ranks.iter().flat_map(|rank| rank.paths.iter().map(move |path| (rank.rank, path)));
    let (from, path) = all.max_by_key(|(_, path)| time(path))?;
    let time = Duration::from_nanos(time(path));
    Some(format!("{name} takes longest from rank {from} to rank {}: {time:.1?}", path.to))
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
    let gpus = system.gpus.iter().map(|gpu| {
        let zone = gpu.zone.map(|zone| format!(", zone {zone}")).unwrap_or_default();
        format!("{}: {}, {}{zone}", gpu.ordinal, gpu.name, Size(gpu.memory_bytes))
    });
    let settings = system.settings.iter().zip(&first.system.settings);
    let differing =
        settings.filter(|(own, first)| own.value != first.value).map(|(own, _)| setting(own));
    vec![
        ("zones", zones.collect()),
        ("threads", rank.threads.iter().map(thread).collect()),
        ("RDMA", or_none(ports(&system.ports))),
        (
            "uses",
            rank.nic.iter().flat_map(|nic| [nic.description.clone(), attributes(nic)]).collect(),
        ),
        ("pins", rank.nic.iter().map(pinned).collect()),
        ("GPUs", gpus.chain(system.gpu_fault.iter().map(|why| format!("none: {why}"))).collect()),
        ("limits", limits(&system.limits)),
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

pub fn speed(megabits: u32) -> String {
    match megabits {
        0 => "unknown speed".to_owned(),
        _ => format!("{} Gb/s", f64::from(megabits) / 1000.0),
    }
}

/// Describes the ports, with their details if there is room.
fn ports(ports: &[PortInfo]) -> Vec<String> {
    let described = Vec::from_iter(ports.iter().map(port));
    match described.concat() {
        all if all.len() <= MAX_ENTRIES => all,
        _ => described.into_iter().map(|mut lines| lines.swap_remove(0)).collect(),
    }
}

fn port(port: &PortInfo) -> Vec<String> {
    let PortInfo { device, port, active, megabits, defect, zone, mtu_bytes, gids, .. } = port;
    let state = if *active { "active" } else { "down" };
    let (speed, zone) = (speed(*megabits), zone.map_or("unknown".to_owned(), |it| it.to_string()));
    let gids = gids.iter().map(|gid| format!("  GID {} {} ({})", gid.index, gid.address, gid.kind));
    [format!("{device} port {port}: {state}, {speed}, MTU {mtu_bytes}, zone {zone}")]
        .into_iter()
        .chain(defect.iter().map(|defect| format!("  it {defect}")))
        .chain(gids.filter(|_| defect.is_none()))
        .collect()
}

fn attributes(nic: &PortInUse) -> String {
    let PortInUse { megabits, mtu_bytes, traffic_class, service_level, .. } = nic;
    let speed = speed(*megabits);
    format!(
        "{speed}, MTU {mtu_bytes}, traffic class {traffic_class}, service level {service_level}"
    )
}

fn pinned(nic: &PortInUse) -> String {
    format!("up to {} of queues and messages, and the program's buffers", Size(nic.pinned_bytes))
}

fn limits(limits: &LimitsInfo) -> Vec<String> {
    let bytes = |limit: Option<u64>| limit.map(|bytes| Size(bytes as usize).to_string());
    let count = |limit: Option<u64>| limit.map(|count| count.to_string());
    let of_process = [
        ("locked memory", bytes(limits.locked_memory_bytes.filter(|_| !limits.may_lock_more))),
        ("address space", bytes(limits.address_space_bytes)),
        ("open files", count(limits.open_files)),
        ("threads", count(limits.threads)),
    ]
    .map(|(name, limit)| format!("{name} {}", limit.as_deref().unwrap_or("unlimited")));
    let shared = [
        Some(format!("the host has {}", Size(limits.host_memory_bytes))),
        limits.strict_overcommit.then(|| "with strict overcommit".to_owned()),
        limits.cgroup_memory_bytes.map(|bytes| format!("the control group {}", Size(bytes))),
        limits.cgroup_cpus.map(|cpus| format!("a quota of {cpus} CPUs")),
    ];
    vec![of_process.join(", "), Vec::from_iter(shared.into_iter().flatten()).join(", ")]
}

fn paths(rank: &Rank, transport: &str) -> Option<String> {
    let paths = Vec::from_iter(rank.paths.iter().filter(|path| path.transport == transport));
    let longest = |(name, time): &Trial| {
        let longest = Duration::from_nanos(paths.iter().map(|path| time(path)).max()?);
        Some(format!("{name} takes up to {longest:.1?}"))
    };
    let times = TRIALS.iter().map(longest).collect::<Option<Vec<_>>>()?.join(", ");
    let targets = ranges(&Vec::from_iter(paths.iter().map(|path| path.to)));
    Some(format!("{transport} to ranks {targets}: {times}"))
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
    use rankwire::internals::{SystemInfo, system_info};

    use super::*;
    use crate::info::Problem;
    use crate::info::paths::steps;

    #[test]
    fn a_wide_job_gets_few_calls_and_a_short_report_that_shows_the_odd_rank_and_host() {
        const RANKS: usize = 3000;
        let system = serde_json::to_string(&system_info(&Config::new(), false)).unwrap();
        let rank = |rank| {
            let path = |step| Path {
                to: (rank + step) % RANKS,
                transport: "mpi".into(),
                ..Path::default()
            };
            let (mut system, paths): (SystemInfo, _) =
                (serde_json::from_str(&system).unwrap(), steps(RANKS).map(path).collect());
            system.host = format!("node{}", rank / 8);
            let (device, megabits) = (format!("mlx5_{}", rank % 8 / 2), 400_000);
            let nic = Some(PortInUse { device, port: 1, megabits, ..PortInUse::default() });
            Rank { rank, system, threads: vec![], port_in_use: None, nic, paths, routed: true }
        };
        let problem = |nth| Problem { fatal: nth == 2000, message: format!("problem {nth}") };
        let (ranks, problems) = ((0..RANKS).map(rank).collect(), (0..RANKS).map(problem).collect());
        let mut report = Report { version: "0", ranks, problems };
        report.ranks[1234].system.limits.open_files = Some(1234);
        report.ranks[800..808].iter_mut().for_each(|rank| rank.nic = None);
        let text = write(&report);
        assert_eq!(report.ranks[0].paths.len(), 13);
        assert!(text.lines().count() < 120, "{text}");
        for words in [
            "and 2998 more with",
            "\nrank 1234 on",
            "error: problem 2000",
            "is routed",
            "\nnode0, node1, node2, and 371 more hosts like them\n",
            "  ranks 6-7: verbs on mlx5_3 port 1, 400 Gb/s",
            "\nnode100\n  ranks 800-807: mpi\n",
        ] {
            assert!(text.contains(words), "{text}\nlacks {words:?}");
        }
    }
}
