//! The limits that the kernel sets on this process's memory.

use std::fs;
use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

/// Returns the bytes that the calling thread may pin for an RDMA device, or `None` if there is no limit.
pub(crate) fn locked_memory_limit() -> Option<usize> {
    let limit = getrlimit(Resource::Memlock).current?;
    // The capability counts only in the first user namespace, which maps every id to itself.
    let is_exempt = rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    (!is_exempt).then_some(limit as usize)
}

/// The memory of the host, in bytes.
pub(crate) struct HostSizes {
    pub memory: usize,
    pub swap: usize,
    pub free_swap: usize,
}

pub(crate) fn host_sizes() -> HostSizes {
    let info = rustix::system::sysinfo();
    let [memory, swap, free_swap] = [info.totalram, info.totalswap, info.freeswap]
        .map(|units| units as usize * info.mem_unit as usize);
    HostSizes { memory, swap, free_swap }
}

/// Returns the bytes that the host can give without swapping.
#[cfg(feature = "cuda")]
pub(crate) fn available_host_memory() -> Option<usize> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<usize>().ok()? << 10)
}

/// Whether the kernel promises no more memory than it has. It then refuses a shared page only when that
/// is first touched, with SIGBUS.
pub(crate) fn has_strict_overcommit() -> bool {
    fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"))
}

/// The size of a transparent huge page, and at least 2 MiB. It is 512 MiB with base pages of 64 KiB.
pub(crate) fn huge_page_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let text = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0).max(2 << 20)
    });
    *BYTES
}

/// The size of the address space. Some kernels for AArch64 give 39 bits, and not 47 or 48.
pub(crate) fn address_space_bytes() -> usize {
    // SAFETY: the call has no preconditions. Those bytes lie on the first stack, at the top.
    (unsafe { libc::getauxval(libc::AT_RANDOM) } as usize).next_power_of_two()
}
