//! Streams of one-word MPI messages, as a C program sends them. The safe bindings keep a record of
//! each request, which would cost MPI a tenth of its rate.
#![expect(unsafe_code)]

use std::ptr;

use rankwire::mpi::ffi;
use rankwire::mpi::raw::AsRaw;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::Equivalence;

const WINDOW: usize = 64;

/// Sends `0..count` to each target, a window at a time, and sums as many words from each source.
pub fn stream(world: &SimpleCommunicator, sources: &[usize], targets: &[usize], count: u64) -> u64 {
    let (world, word) = (world.as_raw(), u64::equivalent_datatype().as_raw());
    // SAFETY: both are constants.
    let (null, no_statuses) = unsafe { (ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_STATUSES_IGNORE) };
    let mut requests = vec![null; WINDOW * (sources.len() + targets.len())];
    let (mut received, mut sum) = (vec![[0u64; WINDOW]; sources.len()], 0);
    for first in (0..count).step_by(WINDOW) {
        let len = WINDOW.min((count - first) as usize);
        let values: [u64; WINDOW] = std::array::from_fn(|nth| first + nth as u64);
        let mut unused = requests.iter_mut();
        for (&from, window) in sources.iter().zip(&mut received) {
            for (place, request) in window[..len].iter_mut().zip(&mut unused) {
                let place = ptr::from_mut(place).cast();
                // SAFETY: the word is left alone until the wait below.
                unsafe { ffi::MPI_Irecv(place, 1, word, from as i32, 0, world, request) };
            }
        }
        for &to in targets {
            for (value, request) in values[..len].iter().zip(&mut unused) {
                let value = ptr::from_ref(value).cast();
                // SAFETY: the word lives until the wait below.
                unsafe { ffi::MPI_Isend(value, 1, word, to as i32, 0, world, request) };
            }
        }
        let started = len * (sources.len() + targets.len());
        // SAFETY: so many requests were just started. If one fails, MPI ends the job.
        unsafe { ffi::MPI_Waitall(started as i32, requests.as_mut_ptr(), no_statuses) };
        sum += received.iter().flat_map(|window| &window[..len]).sum::<u64>();
    }
    sum
}
