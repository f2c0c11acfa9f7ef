//! Where and how eagerly the calling thread runs.

use std::io;
use std::thread::{self, JoinHandle};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::error::{Error, Result};
use crate::log::report;

pub(crate) fn allowed_cpus() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Keeps the calling thread on `cpus`. An empty list changes nothing.
pub(crate) fn pin(cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    if !cpus.is_empty()
        && let Err(error) = sched_setaffinity(None, &set)
    {
        report!(
            warn,
            "cannot pin a thread to CPUs {cpus:?} ({error}). RANKWIRE_PIN=off stops trying."
        );
    }
}

/// Pins a thread that belongs to the program, until dropped.
pub(crate) struct BorrowedThread {
    original: Vec<usize>,
}

impl BorrowedThread {
    /// A thread that the program has placed elsewhere stays there.
    pub fn pin(cpus: &[usize]) -> Self {
        let mut original = allowed_cpus().unwrap_or_default();
        if cpus.is_empty() || !cpus.iter().all(|cpu| original.contains(cpu)) {
            original.clear();
        } else {
            pin(cpus);
        }
        Self { original }
    }
}

impl Drop for BorrowedThread {
    fn drop(&mut self) {
        pin(&self.original);
    }
}

/// Starts a thread of the runtime's own on `cpus`, one that runs briefly but must run promptly.
pub(crate) fn spawn_prompt(
    name: &str,
    cpus: &[usize],
    main: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let cpus = cpus.to_vec();
    spawn(name, move || {
        pin(&cpus);
        ask_for_short_slices();
        main();
    })
}

/// Starts a thread with a main thread's usual stack, since it may run the program's code.
pub(crate) fn spawn(name: &str, main: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let mut builder = thread::Builder::new().name(name.to_owned());
    if std::env::var_os("RUST_MIN_STACK").is_none() {
        builder = builder.stack_size(8 << 20);
    }
    builder.spawn(crate::log::inherit(main)).map_err(|error| {
        Error::startup(format!(
            "cannot start the thread {name}: {error}. Raise ulimit -u, or use fewer workers."
        ))
    })
}

/// From Linux 6.12, a thread with a short slice preempts a computing one as soon as it wakes.
/// Older kernels ignore the request.
fn ask_for_short_slices() {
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
