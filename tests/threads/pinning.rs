//! The CPUs that other crates' pools get.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::sync::Mutex;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::common::skip;
use crate::common::suite::job;

fn cpus() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

/// The CPUs of each thread of a new rayon pool, and of a new tokio runtime.
fn of_pools() -> [Vec<Vec<usize>>; 2] {
    let tokio = tokio::runtime::Runtime::new().unwrap();
    let of_tokio = tokio.block_on(tokio.spawn(async { cpus() })).unwrap();
    let rayon = rayon::ThreadPoolBuilder::new().build().unwrap();
    [rayon.broadcast(|_| cpus()), vec![of_tokio; tokio.metrics().num_workers()]]
}

/// The CPUs of each thread of an OpenMP team of two.
fn of_openmp() -> Vec<Vec<usize>> {
    type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
    extern "C" fn region(seen: *mut c_void) {
        // SAFETY: it is the pointer below, which outlives the region.
        unsafe { &*seen.cast::<Mutex<Vec<Vec<usize>>>>() }.lock().unwrap().push(cpus());
    }

    let mut seen = Mutex::new(Vec::new());
    // SAFETY: libgomp's ABI gives the function this signature, and the library is never unloaded.
    unsafe {
        let library = libc::dlopen(c"libgomp.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "libgomp comes with the C compiler");
        let parallel = libc::dlsym(library, c"GOMP_parallel".as_ptr());
        std::mem::transmute::<*mut c_void, Parallel>(parallel)(
            region,
            (&raw mut seen).cast(),
            2,
            0,
        );
    }
    seen.into_inner().unwrap()
}

#[test]
fn pools_get_the_workers_share_or_the_whole_rank() {
    let all = cpus();
    if all.len() < 2 {
        return skip("PINNING WAS NOT TESTED, since this process has one CPU");
    }
    for workers in [1, 2] {
        job(1, workers).run(|w| {
            // A quota lowers the number of threads, but not their CPUs.
            let count = || std::thread::available_parallelism().unwrap().get();
            let (share, rank) = (cpus(), w.with_rank_cpus(cpus));
            let shares = w.all_gather(share.clone())?.concat();
            assert_eq!(rank, all);
            assert!(
                shares.iter().all(|cpu| shares.iter().filter(|&other| other == cpu).count() == 1)
            );
            assert!(
                workers > 1
                    || share.len() > 1
                    || std::path::Path::new("/sys/devices/system/node/node1").exists()
            );

            let expected = vec![share.clone(); count()];
            assert_eq!(w.offload(of_pools)?, [expected.clone(), expected]);
            assert_eq!(w.offload(of_openmp)?, [share.clone(), share.clone()]);
            let expected = vec![rank; w.with_rank_cpus(count)];
            assert_eq!(w.with_rank_cpus(of_pools), [expected.clone(), expected]);
            assert_eq!(w.with_rank_cpus(|| w.offload(cpus))?, all);
            assert_eq!([cpus(), w.offload(cpus)?], [share.clone(), share]);
            Ok(())
        });
    }
}
