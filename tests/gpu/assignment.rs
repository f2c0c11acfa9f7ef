//! Which GPU each rank of a real job gets, on machines that the stand-in and hwloc make up.
#![allow(unsafe_code)]

use std::env;

use rankwire::Config;
use rankwire::internals::system_info;

use crate::common::suite::job;
use crate::common::{launcher_rank, skip};
use crate::driver::{self, folder_with_driver, stand_in_library};

/// Runs a rank for each of `ranks`: its zone, its `CUDA_VISIBLE_DEVICES`, and the GPU that it should get.
fn check(gpu_zones: &str, ranks: &[(usize, &str, u8)]) {
    if driver::is_real() {
        return skip("it needs made-up GPUs");
    }
    let (_turn, folder) = (driver::turn(), folder_with_driver(&stand_in_library()));
    let job = job(ranks.len(), 1).env("LD_LIBRARY_PATH", folder.path().to_str().unwrap());
    job.env("STAND_IN_GPUS", gpu_zones).env("RANKWIRE_PIN", "off").main(|| {
        let (zone, visible, expected) = ranks[launcher_rank()];
        let cpus = rustix::thread::sched_getaffinity(None)?;
        let last = (0..rustix::thread::CpuSet::MAX_CPU).rfind(|&cpu| cpus.is_set(cpu)).unwrap();
        // SAFETY: the only other thread is the test harness's, which waits.
        unsafe {
            env::set_var("HWLOC_SYNTHETIC", format!("node:1(indexes={zone}) pu:{}", last + 1));
            env::set_var("CUDA_VISIBLE_DEVICES", visible);
        }
        let ordinal = rankwire::run(Config::new(), |w| Ok(w.nearest_gpu()?.ordinal()))?[0];
        let info = system_info(&Config::new(), true);
        assert_eq!(info.zones[0].id, zone);
        assert_eq!(info.gpus[ordinal].uuid, format!("{expected:02x}").repeat(16));
        assert!((0..info.gpus.len()).all(|gpu| driver::has_context(gpu) == (gpu == ordinal)));
        Ok(())
    });
}

const ALL: &str = "0,1,2,3,4,5,6,7";

#[test]
fn eight_gpus_in_four_of_eight_zones() {
    let gpus = [1, 2, 3, 0, 5, 6, 7, 4];
    check("3,3,1,1,7,7,5,5", &Vec::from_iter((0..8).map(|zone| (zone, ALL, gpus[zone]))));
}

#[test]
fn eight_ranks_on_one_socket() {
    check("0,0,0,0,1,1,1,1", &[4, 5, 6, 7, 0, 1, 2, 3].map(|gpu| (1, ALL, gpu)));
}

#[test]
fn more_ranks_than_gpus() {
    check("0,1", &[(1, ALL, 1), (1, ALL, 1), (0, ALL, 0), (1, ALL, 0)]);
}

/// Each rank sees other GPUs, under other ordinals and bus addresses.
#[test]
fn a_container_for_each_rank() {
    check("0,0,0,0", &[(0, "2,0", 0), (0, "2", 2), (0, "3,1", 3), (0, "3,1", 1)]);
}
