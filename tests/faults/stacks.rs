//! The stacks of the threads that run the program's code.

use std::hint::black_box;

use rankwire::testing::Job;
use rankwire::{Config, Worker};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::{Outcome, skip, status_field};

const MIB: u64 = 1 << 20;

/// Uses `bytes` of stack below the address `top`.
#[inline(never)]
fn descend(top: usize, bytes: usize) {
    let mut frame = [0u8; 4096];
    if top - black_box(&mut frame).as_ptr().addr() < bytes {
        descend(top, bytes);
    }
    black_box(&mut frame);
}

fn use_20_mib() {
    let top = 0u8;
    descend(std::ptr::from_ref(black_box(&top)).addr(), 20 << 20);
}

/// Uses 20 MiB of stack on worker 1, on the service thread and on a helper.
fn go_deep(w: &Worker) -> Outcome {
    if w.id() == 1 {
        use_20_mib();
        w.call(w.service_of(0), |_, ()| use_20_mib(), ()).wait()?;
        w.call_helper(0, |()| use_20_mib(), ()).wait()?;
    }
    Ok(())
}

fn run_deep() -> Outcome {
    Ok(rankwire::run(Config::new(), go_deep).map(drop)?)
}

fn job() -> Job {
    Job::new(1).workers(2)
}

fn limit(resource: Resource, bytes: Option<u64>) -> Outcome {
    Ok(setrlimit(resource, Rlimit { current: bytes, ..getrlimit(resource) })?)
}

fn may_be_unlimited() -> bool {
    let is_strict =
        std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode[0] == b'2');
    let is_free = getrlimit(Resource::Stack).maximum.is_none()
        && [Resource::As, Resource::Data].iter().all(|&limit| getrlimit(limit).current.is_none());
    if is_strict || !is_free {
        skip("LARGE STACKS WERE NOT TESTED, because this host limits stacks or address space");
    }
    is_free && !is_strict
}

#[test]
fn all_threads_follow_ulimit() {
    if may_be_unlimited() {
        for bytes in [None, Some(32 * MIB)] {
            job().main(|| limit(Resource::Stack, bytes).and_then(|()| run_deep()));
        }
    }
}

#[test]
fn all_threads_follow_a_calling_thread_with_a_large_stack() {
    if may_be_unlimited() {
        job().main(|| {
            std::thread::Builder::new().stack_size(32 << 20).spawn(run_deep)?.join().unwrap()
        });
    }
}

#[test]
fn the_setting_sizes_all_but_worker_0_and_says_so() {
    job().env("RANKWIRE_STACK_BYTES", "32M").expect_output("but worker 0 runs on").run(go_deep);
    job()
        .env("RANKWIRE_STACK_BYTES", "1M")
        .env("RUST_MIN_STACK", "33554432")
        // In an MPI that is linked with UCX, that would take the signal before Rust does.
        .env("UCX_ERROR_SIGNALS", "")
        .expect_failure()
        .expect_output("overflowed its stack")
        .run(go_deep);
}

#[test]
fn rust_min_stack_still_counts() {
    job()
        .env("RUST_MIN_STACK", "33554432")
        .main(|| std::thread::Builder::new().stack_size(2 << 20).spawn(run_deep)?.join().unwrap());
}

#[test]
fn unlimited_stacks_leave_a_limited_address_space_to_the_program() {
    if may_be_unlimited() {
        Job::new(1).main(|| {
            limit(Resource::Stack, None)?;
            limit(Resource::As, Some((status_field("VmSize") << 10) + 4096 * MIB))?;
            let config = Config::new().standalone().workers(8).memory_limit(64 << 20);
            Ok(rankwire::run(config, |w| Ok(w.barrier()?)).map(drop)?)
        });
    }
}
