//! The CPU affinity and the time slices of the calling thread.

use std::io;

use rustix::process::{Pid, getppid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::log::report;

pub(crate) fn allowed_cpus() -> io::Result<Vec<usize>> {
    cpus_of(None)
}

/// Returns the CPU that the calling thread runs on now.
pub(crate) fn current_cpu() -> usize {
    rustix::thread::sched_getcpu()
}

/// Returns the CPUs of the process that started this one.
pub(crate) fn parents_cpus() -> io::Result<Vec<usize>> {
    cpus_of(Some(getppid().ok_or(io::ErrorKind::NotFound)?))
}

fn cpus_of(thread: Option<Pid>) -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(thread)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Keeps the calling thread on `cpus`. An empty list changes nothing.
pub(crate) fn try_pin(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    if cpus.is_empty() { Ok(()) } else { Ok(sched_setaffinity(None, &set)?) }
}

/// Pins the calling thread as [`try_pin`] does, and logs a failure as a warning.
pub(crate) fn pin(cpus: &[usize]) {
    if let Err(error) = try_pin(cpus) {
        report!(
            warn,
            "cannot pin a thread to CPUs {cpus:?} ({error}). RANKWIRE_PIN=off stops trying."
        );
    }
}

/// A guard that pins one of the program's threads, and restores its affinity on drop.
pub(crate) struct BorrowedThread {
    original: Vec<usize>,
}

impl BorrowedThread {
    /// Keeps the thread to those of `cpus` that the program allows it. If there are none, it stays
    /// where it is.
    pub fn pin(cpus: &[usize]) -> Self {
        let allowed = allowed_cpus().unwrap_or_default();
        let common: Vec<_> = cpus.iter().copied().filter(|cpu| allowed.contains(cpu)).collect();
        Self::move_from(allowed, &common)
    }

    /// Puts the thread on `cpus`, whichever it had. An empty list changes nothing.
    pub fn move_to(cpus: &[usize]) -> Self {
        Self::move_from(allowed_cpus().unwrap_or_default(), cpus)
    }

    fn move_from(allowed: Vec<usize>, cpus: &[usize]) -> Self {
        pin(cpus);
        Self { original: if cpus.is_empty() { Vec::new() } else { allowed } }
    }
}

impl Drop for BorrowedThread {
    fn drop(&mut self) {
        pin(&self.original);
    }
}

/// Asks the scheduler for short time slices for the calling thread. From Linux 6.12, it then preempts
/// a computing thread as soon as it wakes. Older kernels ignore the request.
pub(crate) fn ask_for_short_slices() {
    // SAFETY: all-zero bytes are a valid `sched_attr`.
    let mut attr: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attr);
    // SAFETY: `attr` is as long as stated, and 0 names the calling thread.
    let read = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) };
    if read == 0 && attr.sched_policy == libc::SCHED_OTHER as u32 {
        attr.sched_runtime = 100_000;
        attr.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
        // SAFETY: `attr` was filled in by the kernel, its size field included.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0) };
    }
}
