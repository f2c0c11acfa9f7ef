//! What MPI's registration caches get to see. UCX and Open MPI learn that pages are gone by hooking
//! libc's `munmap` and `madvise`. This program defines both, and so sees the same calls.
#![allow(unsafe_code)]

mod common;

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rankwire::{Config, Worker};

/// A cache of one registration, which any overlapping release makes invalid.
struct Entry {
    address: AtomicUsize,
    is_valid: AtomicBool,
}

/// One for each test, since they may share a process.
static CACHE: [Entry; 3] =
    [const { Entry { address: AtomicUsize::new(0), is_valid: AtomicBool::new(false) } }; 3];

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

fn invalidate(start: *mut c_void, len: usize) {
    for entry in &CACHE {
        if entry.address.load(SeqCst).wrapping_sub(start.addr()) < len {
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
    let config = || Config::new().memory_limit(LIMIT);
    #[cfg(feature = "mpi")]
    common::suite::job(2, 1).main(|| Ok(rankwire::run(config(), reuse_an_address).map(drop)?));
    common::with_time_limit(move || {
        Ok(rankwire::run(config().standalone(), reuse_an_address).map(drop)?)
    });
}

#[test]
fn the_cache_sees_a_runtimes_memory_go() {
    common::with_time_limit(|| {
        let last = rankwire::run(Config::new().standalone(), |w| Ok(w.buffer::<u8>(1 << 20)?))?;
        let address = last[0].as_ptr();
        CACHE[1].register(&last[0]);
        assert!(CACHE[1].hits(address));
        drop(last);
        assert!(!CACHE[1].hits(address));
        Ok(())
    });
}

/// The pages of shared memory go in all processes, but only one of them makes the call.
#[cfg(feature = "mpi")]
#[test]
fn the_cache_sees_the_pages_of_another_ranks_buffer_go() {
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
                let hit = w.call(1, use_with_mpi, w.buffer_from(&vec![7u8; 1 << 20])?).wait()?;
                assert_eq!(hit, has_old_pages);
            }
            w.barrier()?;
        }
        Ok(())
    });
}
