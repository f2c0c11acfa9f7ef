//! Releasing a region while a copy into it stands still, as it does under a debugger.
#![cfg(feature = "mpi")]
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::Duration;

use crate::common::suite::{compute_until, job};

const LEN: usize = 1 << 16;

static SOURCE: AtomicPtr<libc::c_void> = AtomicPtr::new(ptr::null_mut());
static STOPPED: AtomicBool = AtomicBool::new(false);
static MAY_GO_ON: AtomicBool = AtomicBool::new(false);

extern "C" fn stop_the_reader(_: i32) {
    STOPPED.store(true, SeqCst);
    while !MAY_GO_ON.load(SeqCst) {
        std::thread::sleep(Duration::from_millis(1));
    }
    // SAFETY: it is the range that `zeros_that_stop_their_reader` mapped.
    unsafe { libc::mprotect(SOURCE.load(SeqCst), LEN, libc::PROT_READ) };
}

/// The first thread that reads them sets `STOPPED`, and waits for `MAY_GO_ON`.
fn zeros_that_stop_their_reader() -> &'static [u8] {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the range is new and never unmapped, and the handler lets each read of it succeed.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), LEN, libc::PROT_NONE, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        SOURCE.store(start, SeqCst);
        libc::signal(libc::SIGSEGV, stop_the_reader as extern "C" fn(i32) as usize);
        std::slice::from_raw_parts(start.cast(), LEN)
    }
}

#[test]
fn a_release_that_waits_for_a_copy_holds_up_no_other_service_call() {
    job(1, 2).run(|w| {
        let mine = w.expose(w.buffer_from(&[1u8; LEN])?)?;
        let region = w.broadcast(0, Some(mine.region()))?;
        if w.id() == 1 {
            return Ok(region.put(w, 0, zeros_that_stop_their_reader()).wait()?);
        }
        compute_until(|| STOPPED.load(SeqCst));
        let released = mine.release(w);
        // The release's task has certainly begun by the second call.
        let answered = (0..2).try_for_each(|_| {
            w.call(w.service_of(0), |_, ()| (), ()).timeout(Duration::from_secs(20)).wait()
        });
        MAY_GO_ON.store(true, SeqCst);
        answered?;
        assert_eq!(*released.wait()?, [0; LEN]);
        Ok(())
    });
}
