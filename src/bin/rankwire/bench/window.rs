//! MPI's one-sided calls, which rsmpi does not wrap. Each waits for its access to complete.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;

use rankwire::mpi::ffi;
use rankwire::mpi::raw::AsRaw;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::Communicator;

/// Words on every rank, all locked for shared access. MPI's default handler makes errors fatal.
pub struct Window {
    raw: ffi::MPI_Win,
    words: usize,
    target: c_int,
}

impl Window {
    /// Collective. The words start as zeros, and all accesses go to the last rank.
    pub fn new(world: &SimpleCommunicator, words: usize) -> Self {
        let (mut base, mut raw) = (std::ptr::null_mut::<u64>(), MaybeUninit::uninit());
        // SAFETY: MPI writes both outputs, and `base` then points to `words` words.
        let raw = unsafe {
            let bytes = 8 * words as ffi::MPI_Aint;
            ffi::MPI_Win_allocate(
                bytes,
                8,
                ffi::RSMPI_INFO_NULL,
                world.as_raw(),
                (&raw mut base).cast(),
                raw.as_mut_ptr(),
            );
            base.write_bytes(0, words);
            ffi::MPI_Barrier(world.as_raw());
            ffi::MPI_Win_lock_all(0, raw.assume_init());
            raw.assume_init()
        };
        Self { raw, words, target: world.size() - 1 }
    }

    pub fn put(&self, words: &[u64]) {
        let count = self.count(words);
        // SAFETY: the words fit the window, and the flush ends MPI's use of them.
        unsafe {
            let word = ffi::RSMPI_UINT64_T;
            ffi::MPI_Put(words.as_ptr().cast(), count, word, self.target, 0, count, word, self.raw);
            ffi::MPI_Win_flush(self.target, self.raw);
        }
    }

    pub fn get(&self, words: &mut [u64]) {
        let count = self.count(words);
        // SAFETY: as for `put`.
        unsafe {
            let word = ffi::RSMPI_UINT64_T;
            ffi::MPI_Get(
                words.as_mut_ptr().cast(),
                count,
                word,
                self.target,
                0,
                count,
                word,
                self.raw,
            );
            ffi::MPI_Win_flush(self.target, self.raw);
        }
    }

    pub fn fetch_add(&self, value: u64) -> u64 {
        let mut before = 0u64;
        self.count(&[value]);
        // SAFETY: as for `put`.
        unsafe {
            let (word, sum) = (ffi::RSMPI_UINT64_T, ffi::RSMPI_SUM);
            ffi::MPI_Fetch_and_op(
                (&raw const value).cast(),
                (&raw mut before).cast(),
                word,
                self.target,
                0,
                sum,
                self.raw,
            );
            ffi::MPI_Win_flush(self.target, self.raw);
        }
        before
    }

    fn count(&self, words: &[u64]) -> c_int {
        assert!(words.len() <= self.words);
        words.len() as c_int
    }

    /// Collective, so not left to a drop on one rank's error path.
    pub fn free(mut self) {
        // SAFETY: the window is locked, and no access is under way.
        unsafe {
            ffi::MPI_Win_unlock_all(self.raw);
            ffi::MPI_Win_free(&mut self.raw);
        }
    }
}
