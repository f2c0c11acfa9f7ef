//! Where and how eagerly the calling thread runs.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, getppid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::config::Size;
use crate::error::{Error, Result, panic_message};
use crate::log::report;

pub(crate) fn allowed_cpus() -> io::Result<Vec<usize>> {
    cpus_of(None)
}

/// The CPUs of the process that started this one.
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

/// As [`try_pin`], and a failure is a warning.
fn pin(cpus: &[usize]) {
    if let Err(error) = try_pin(cpus) {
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
    /// Keeps the thread to those of `cpus` that the program allows it. If there are none, it stays
    /// where it is.
    pub fn pin(cpus: &[usize]) -> Self {
        let mut original = allowed_cpus().unwrap_or_default();
        let common: Vec<_> = cpus.iter().copied().filter(|cpu| original.contains(cpu)).collect();
        if common.is_empty() {
            original.clear();
        }
        pin(&common);
        Self { original }
    }
}

impl Drop for BorrowedThread {
    fn drop(&mut self) {
        pin(&self.original);
    }
}

/// Starts a thread of the runtime's own on `cpus`, one that runs briefly but must run promptly.
///
/// If it panics, `fail_job` gets the words "the thread NAME panicked: MESSAGE". Without the thread,
/// the job would hang.
pub(crate) fn spawn_prompt(
    name: &'static str,
    cpus: &[usize],
    stack_bytes: usize,
    main: impl FnOnce() + Send + 'static,
    fail_job: impl FnOnce(String) + Send + 'static,
) -> Result<JoinHandle<()>> {
    let cpus = cpus.to_vec();
    spawn(name, stack_bytes, move || {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            pin(&cpus);
            ask_for_short_slices();
            main();
        }));
        if let Err(panic) = outcome {
            fail_job(format!("the thread {name} panicked: {}", panic_message(&panic)));
        }
    })
}

/// Starts a thread that logs as the calling one does.
pub(crate) fn spawn(
    name: &str,
    stack_bytes: usize,
    main: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let builder = thread::Builder::new().name(name.to_owned()).stack_size(stack_bytes);
    builder.spawn(crate::log::inherit(main)).map_err(|error| {
        Error::startup(format!(
            "cannot start the thread {name} with a stack of {}: {error}. Raise ulimit -u and \
             ulimit -v, use fewer workers, or lower RANKWIRE_STACK_BYTES.",
            Size(stack_bytes),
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
