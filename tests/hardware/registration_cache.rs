//! What MPI's registration caches get to see. UCX and Open MPI learn that pages are gone by hooking
//! libc's `munmap` and `madvise`. This program defines both, and so sees the same calls.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rankwire::{Config, Worker};

use crate::common;

/// A cache of one registration, which any overlapping release makes invalid.
struct Entry {
    address: AtomicUsize,
    is_valid: AtomicBool,
    is_in_use: AtomicBool,
}

/// One for each test, since they may share a process.
static CACHE: [Entry; 4] = [const {
    Entry {
        address: AtomicUsize::new(0),
        is_valid: AtomicBool::new(false),
        is_in_use: AtomicBool::new(false),
    }
}; _];

impl Entry {
    fn register(&self, bytes: &[u8]) {
        self.address.store(bytes.as_ptr().addr(), SeqCst);
        self.is_valid.store(true, SeqCst);
    }

    /// Whether MPI would use the pages that it has pinned earlier.
    fn hits(&self, bytes: *const u8) -> bool {
        assert_eq!(bytes.addr(), self.address.load(SeqCst), "the test needs the same address");
        self.is_valid.load(SeqCst)
    }
}

/// Each registration has at least a page. Open MPI aborts if a release begins with one that is in
/// use, and here that one stays valid.
fn invalidate(start: *mut c_void, len: usize) {
    for entry in &CACHE {
        let address = entry.address.load(SeqCst);
        let is_refused = address == start.addr() && entry.is_in_use.load(SeqCst);
        if address < start.addr() + len && start.addr() < address + 4096 && !is_refused {
            entry.is_valid.store(false, SeqCst);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: *mut c_void, len: usize) -> c_int {
    invalidate(start, len);
    // SAFETY: it is the call that the caller asked for.
    unsafe { libc::syscall(libc::SYS_munmap, start, len) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    if matches!(advice, libc::MADV_DONTNEED | libc::MADV_REMOVE) {
        invalidate(start, len);
    }
    // SAFETY: it is the call that the caller asked for.
    unsafe { libc::syscall(libc::SYS_madvise, start, len, advice) as c_int }
}

/// Runs `test` with UCX's own hooks off. An MPI that is linked with UCX, as Debian's MPICH is, has
/// them overwrite the two above as it loads.
fn with_our_hooks(test: impl FnOnce()) {
    if std::env::var("UCX_MEM_EVENTS").as_deref() == Ok("no") {
        return test();
    }
    let mut rerun = common::time_limited(300, "env");
    rerun.arg("UCX_MEM_EVENTS=no");
    common::rerun_under(rerun).assert_passed();
}

const LIMIT: usize = 8 << 20;

/// Makes the rank give back the pages of all its free buffers.
fn give_back(w: &Worker) {
    assert!(w.buffer_unfilled::<u8>(2 * LIMIT).is_err());
    assert_eq!(w.stats().memory_reserved, 0);
}

fn reuse_an_address(w: &Worker) -> common::Outcome {
    CACHE[0].register(&w.buffer(1 << 20)?);
    assert!(CACHE[0].hits(w.buffer(1 << 20)?.as_ptr()));
    give_back(w);
    assert!(!CACHE[0].hits(w.buffer(1 << 20)?.as_ptr()));
    Ok(())
}

#[test]
fn the_cache_sees_a_free_buffers_pages_go() {
    with_our_hooks(|| {
        let config = || Config::new().memory_limit(LIMIT);
        #[cfg(feature = "mpi")]
        common::suite::job(2, 1).main(|| Ok(rankwire::run(config(), reuse_an_address).map(drop)?));
        common::with_time_limit(move || {
            Ok(rankwire::run(config().standalone(), reuse_an_address).map(drop)?)
        });
    });
}

/// The registration of an earlier, larger buffer serves a transfer of a live one.
#[test]
fn the_cache_gives_up_a_registration_that_a_neighbour_uses() {
    with_our_hooks(|| {
        let body = |w: &Worker| {
            CACHE[3].register(&w.buffer(LIMIT)?);
            let (first, _second) = (w.buffer::<u8>(LIMIT / 2)?, w.buffer::<u8>(LIMIT / 2)?);
            let address = first.as_ptr();
            assert!(CACHE[3].hits(address));
            CACHE[3].is_in_use.store(true, SeqCst);
            drop(first);
            assert!(w.buffer_unfilled::<u8>(2 * LIMIT).is_err());
            assert!(!CACHE[3].hits(address));
            Ok(())
        };
        common::with_time_limit(move || {
            Ok(rankwire::run(Config::new().memory_limit(LIMIT).standalone(), body).map(drop)?)
        });
    });
}

#[test]
fn the_cache_sees_a_runtimes_memory_go() {
    with_our_hooks(|| {
        common::with_time_limit(|| {
            let last = rankwire::run(Config::new().standalone(), |w| Ok(w.buffer::<u8>(1 << 20)?))?;
            let address = last[0].as_ptr();
            CACHE[1].register(&last[0]);
            assert!(CACHE[1].hits(address));
            drop(last);
            assert!(!CACHE[1].hits(address));
            Ok(())
        });
    });
}

/// The pages of shared memory go in all processes, but only one of them makes the call.
#[cfg(feature = "mpi")]
#[test]
fn the_cache_sees_the_pages_of_another_ranks_buffer_go() {
    with_our_hooks(|| {
        let job = common::suite::job(2, 1).env("RANKWIRE_TRANSPORT", "shm");
        job.env("RANKWIRE_MEMORY_LIMIT", &LIMIT.to_string()).run(|w| {
            let use_with_mpi = |_: &Worker, buffer: rankwire::Buffer<u8>| {
                let is_first = CACHE[2].address.load(SeqCst) == 0;
                let hit = !is_first && CACHE[2].hits(buffer.as_ptr());
                CACHE[2].register(&buffer);
                assert!(buffer.iter().all(|&byte| byte == 7));
                hit
            };
            for has_old_pages in [false, true, false, true, true, false] {
                if w.id() == 0 {
                    if !has_old_pages {
                        give_back(w);
                    }
                    let hit =
                        w.call(1, use_with_mpi, w.buffer_from(&vec![7u8; 1 << 20])?).wait()?;
                    assert_eq!(hit, has_old_pages);
                }
                w.barrier()?;
            }
            Ok(())
        });
    });
}
