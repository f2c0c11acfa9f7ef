//! The limits of this process's control groups, by which Slurm and containers confine a job.
//!
//! A limit may lie on any group between the process's own and the root, and counts for all processes
//! below that group together.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::limits::{HostSizes, host_sizes};

/// The folder of one group, in the first or the second version of the kernel's interface.
struct Group {
    folder: PathBuf,
    is_v2: bool,
}

impl Group {
    /// The groups of a `controller` above a process, given the text of its `/proc/PID/cgroup`. In a
    /// container only the top ones may exist.
    fn all_above(root: &Path, membership: &str, controller: &str) -> Vec<Self> {
        let entries = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let v1 = entries.clone().find(|(names, _)| names.split(',').any(|it| it == controller));
        let (mount, path) = match v1 {
            Some((_, path)) => (root.join(controller), path),
            None => {
                (root.to_owned(), entries.clone().find(|it| it.0.is_empty()).map_or("", |it| it.1))
            }
        };
        let group = |path| Self { folder: mount.join(path), is_v2: v1.is_none() };
        Path::new(path.trim_start_matches('/')).ancestors().map(group).collect()
    }

    fn own(controller: &str) -> Vec<Self> {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::all_above(Path::new("/sys/fs/cgroup"), &membership, controller)
    }

    /// Reads a file, given its name in each version.
    fn text(&self, names: [&str; 2]) -> Option<String> {
        fs::read_to_string(self.folder.join(names[usize::from(self.is_v2)])).ok()
    }

    /// Reads the first word of a file as a number. No limit is `max` or -1, and so `None`.
    fn number(&self, names: [&str; 2]) -> Option<usize> {
        self.text(names)?.split_whitespace().next()?.parse().ok()
    }

    /// Reads a limit in bytes. The first version gives nearly 2^63 for none.
    fn limit(&self, names: [&str; 2]) -> Option<usize> {
        self.number(names).filter(|&bytes| bytes < 1 << 62)
    }

    fn memory_limit(&self) -> Option<usize> {
        self.limit(["memory.limit_in_bytes", "memory.max"])
    }

    fn unused_memory(&self) -> Option<usize> {
        let used = self.number(["memory.usage_in_bytes", "memory.current"])?;
        Some(self.memory_limit()?.saturating_sub(used))
    }

    /// The cached files, which the kernel drops before it kills. Shared memory is not among them.
    fn cache(&self) -> usize {
        let prefix = if self.is_v2 { "" } else { "total_" };
        let stat = self.text(["memory.stat"; 2]).unwrap_or_default();
        let lines = stat.lines().filter_map(|line| line.strip_prefix(prefix)?.split_once(' '));
        let cached =
            lines.filter(|it| ["active_file", "inactive_file", "slab_reclaimable"].contains(&it.0));
        cached.filter_map(|(_, bytes)| bytes.parse::<usize>().ok()).sum()
    }

    /// The swap space that the group may still take, if that is limited.
    fn unused_swap(&self) -> Option<usize> {
        let limit = self.limit(["memory.memsw.limit_in_bytes", "memory.swap.max"])?;
        let used = self.number(["memory.memsw.usage_in_bytes", "memory.swap.current"])?;
        // The first version counts memory and swap together.
        let memory = if self.is_v2 { 0 } else { self.unused_memory()? };
        Some(limit.saturating_sub(used).saturating_sub(memory))
    }

    fn cpu_quota(&self) -> Option<CpuQuota> {
        let quota = self.number(["cpu.cfs_quota_us", "cpu.max"])?;
        let period = self.text(["cpu.cfs_period_us", "cpu.max"])?;
        let period: f64 = period.split_whitespace().last()?.parse().ok()?;
        Some(CpuQuota {
            group: fs::metadata(&self.folder).ok()?.ino(),
            cpus: quota as f64 / period,
        })
    }
}

/// The groups above this process, if one of them allows less memory than the host has.
pub(crate) struct MemoryCgroup {
    groups: Vec<Group>,
    /// The lowest of their limits.
    pub limit: usize,
}

/// Whether memory may go to swap space.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Paging {
    Swappable,
    Pinned,
}

impl MemoryCgroup {
    pub fn own() -> Option<Self> {
        Self::of(Group::own("memory"), host_sizes().memory)
    }

    fn of(groups: Vec<Group>, host_memory: usize) -> Option<Self> {
        let limit = groups.iter().filter_map(Group::memory_limit).min()?;
        (limit < host_memory).then_some(Self { groups, limit })
    }

    /// The swap space that the process may still take.
    pub fn unused_swap(&self) -> usize {
        let HostSizes { free_swap, .. } = host_sizes();
        self.groups.iter().filter_map(Group::unused_swap).fold(free_swap, usize::min)
    }

    /// The bytes that the process can still take without being killed.
    pub fn room(&self, paging: Paging) -> usize {
        let of_group = |group: &Group| Some(group.unused_memory()? + group.cache());
        let memory = self.groups.iter().filter_map(of_group).fold(self.limit, usize::min);
        memory + if paging == Paging::Swappable { self.unused_swap() } else { 0 }
    }
}

/// The CPU time that the processes of a group may use together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CpuQuota {
    /// A number that is equal for the processes of one host that share the quota.
    pub group: u64,
    pub cpus: f64,
}

impl CpuQuota {
    /// The lowest quota above this process.
    pub fn own() -> Option<Self> {
        Self::of(&Group::own("cpu"))
    }

    fn of(groups: &[Group]) -> Option<Self> {
        groups.iter().filter_map(Group::cpu_quota).min_by(|a, b| a.cpus.total_cmp(&b.cpus))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the memory limit, what is left of it, and the CPU quota, in a tree of these `files`.
    fn read(membership: &str, files: &[(&str, &str)]) -> (usize, usize, Option<f64>) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let groups = |controller| Group::all_above(root.path(), membership, controller);
        assert!(MemoryCgroup::of(groups("memory"), 1000).is_none());
        let memory = MemoryCgroup::of(groups("memory"), 1 << 30).unwrap();
        let left = memory.room(Paging::Pinned);
        assert!(memory.groups.iter().all(|group| group.unused_swap().is_none()));
        (memory.limit, left, CpuQuota::of(&groups("cpu")).map(|quota| quota.cpus))
    }

    #[test]
    fn the_tightest_group_above_a_slurm_task_counts() {
        let files = [
            ("job/memory.max", "5000\n"),
            ("job/memory.current", "4900\n"),
            ("job/memory.stat", "anon 1\nshmem 4000\ninactive_file 20\nactive_file 3\n"),
            ("job/cpu.max", "150000 100000\n"),
            ("job/step/memory.max", "4000\n"),
            ("job/step/memory.current", "1000\n"),
            ("job/step/task/memory.max", "max\n"),
            ("job/step/task/cpu.max", "max 100000\n"),
        ];
        assert_eq!(read("0::/job/step/task\n", &files), (4000, 123, Some(1.5)));
    }

    #[test]
    fn a_container_with_the_first_version_sees_its_own_group_as_the_root() {
        let files = [
            ("memory/memory.limit_in_bytes", "5000\n"),
            ("memory/memory.usage_in_bytes", "4000\n"),
            ("memory/memory.memsw.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.memsw.usage_in_bytes", "4000\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
            ("cpu/cpu.cfs_quota_us", "-1\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
        ];
        let membership = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n";
        assert_eq!(read(membership, &files), (5000, 1050, None));
    }
}
