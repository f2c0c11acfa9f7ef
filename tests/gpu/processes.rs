//! What needs a process of its own: a missing or broken driver, and what is logged.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs, panic, process, thread};

use rankwire::gpu::{DeviceBuffer, DevicePool, Gpu, PoolConfig};
use rankwire::internals::system_info;
use rankwire::{Buffer, Config, ErrorKind};

use crate::common::{Outcome, assert_error, text_of, time_limited};
use crate::driver::{self, folder_with_driver, skip, stand_in_library};

const IS_CHILD: &str = "TEST_IN_OWN_PROCESS";

/// Runs the calling test again with these variables, and there runs `body`. Any panic aborts that
/// process, even one that would be caught, as under `panic = "abort"`. Returns its output.
pub fn in_own_process(variables: &[(&str, &Path)], body: impl FnOnce() -> Outcome) -> String {
    if env::var_os(IS_CHILD).is_some() {
        panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            process::abort()
        }));
        body().unwrap();
        println!("[the body ran]");
        process::exit(0);
    }
    let output = time_limited(60, env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(IS_CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let text = text_of(&output);
    assert!(output.status.success() && text.contains("[the body ran]"), "{text}");
    // Passed on, since a child may have skipped.
    text.lines()
        .filter_map(|line| line.strip_prefix("SKIPPED: "))
        .for_each(|what| skip(what).unwrap());
    text
}

fn host_messaging() -> Outcome {
    rankwire::run(Config::new().standalone().workers(2), |w| {
        let back = w.call(1 - w.id(), |_, it: Buffer<u8>| it, w.buffer_from(&[1, 2])?).wait()?;
        assert_eq!(*back, [1, 2]);
        Ok(())
    })?;
    Ok(())
}

fn there_is_no_gpu(why: &str) -> Outcome {
    assert_error(Gpu::count(), ErrorKind::Gpu, &["no usable GPU", why]);
    assert_error(Gpu::new(0), ErrorKind::Gpu, &[why]);
    rankwire::run(Config::new().standalone().workers(2), |w| {
        assert_error(w.device_pool(PoolConfig::new(1)), ErrorKind::Gpu, &[why]);
        assert_error(w.pinned_pool(PoolConfig::new(1)), ErrorKind::Gpu, &[why]);
        Ok(())
    })?;
    host_messaging()
}

#[test]
fn no_driver_is_an_error() {
    in_own_process(&[], || {
        if driver::is_installed() {
            return skip("a missing driver cannot be tested where one is installed");
        }
        there_is_no_gpu("libcuda.so cannot be loaded")
    });
}

#[test]
fn an_empty_driver_is_an_error() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let libm =
        maps.lines().find(|line| line.contains("/libm.so") || line.contains("/libm-")).unwrap();
    let folder = folder_with_driver(Path::new(&libm[libm.find('/').unwrap()..]));
    in_own_process(&[("LD_LIBRARY_PATH", folder.path())], || there_is_no_gpu("lacks cuInit"));
}

#[test]
fn a_driver_without_a_gpu_is_an_error() {
    let hidden = ("CUDA_VISIBLE_DEVICES", Path::new(""));
    let folder = folder_with_driver(&stand_in_library());
    let variables = [hidden, ("LD_LIBRARY_PATH", folder.path())];
    let variables = if driver::is_real() { &variables[..1] } else { &variables };
    in_own_process(variables, || there_is_no_gpu("the driver sees none"));
}

/// Runs `body` in a process whose driver is the stand-in, with one of its variables set.
fn with_stand_in((name, value): (&str, &str), body: impl FnOnce() -> Outcome) {
    let folder = folder_with_driver(&stand_in_library());
    let visible = ("CUDA_VISIBLE_DEVICES", Path::new("0,1,2,3,4"));
    in_own_process(&[("LD_LIBRARY_PATH", folder.path()), (name, Path::new(value)), visible], body);
}

#[test]
fn the_toolkits_stub_library_is_named_as_the_cause() {
    with_stand_in(("STAND_IN_BROKEN", "34"), || {
        let folder = env::var("LD_LIBRARY_PATH")?;
        there_is_no_gpu(&format!("{folder}/libcuda.so is the CUDA toolkit's stub library"))
    });
}

#[test]
fn a_driver_that_does_not_match_its_kernel_module_is_named_as_the_cause() {
    with_stand_in(("STAND_IN_BROKEN", "803"), || {
        there_is_no_gpu("MISMATCH). libcuda.so and the kernel module")
    });
}

#[test]
fn info_lists_the_gpus_without_making_a_context() {
    let folder = folder_with_driver(&stand_in_library());
    let variables = [("LD_LIBRARY_PATH", folder.path())];
    in_own_process(if driver::is_real() { &[] } else { &variables }, || {
        let info = system_info(&Config::new(), true);
        assert_eq!(info.gpus.len(), Gpu::count()?);
        assert!(!(0..Gpu::count()?).any(driver::has_context));
        let gpu = Gpu::new(0)?;
        assert!(driver::has_context(0));
        assert_eq!(
            (&*info.gpus[0].name, info.gpus[0].memory_bytes),
            (gpu.name(), gpu.total_bytes())
        );
        Ok(())
    });
}

#[test]
fn unusable_gpus_are_named_and_leave_the_others_in_use() {
    with_stand_in(("STAND_IN_GPUS", "prohibited,3,lost,-1,busy"), || {
        let info = system_info(&Config::new(), true);
        let listed = Vec::from_iter(info.gpus.iter().map(|gpu| (gpu.ordinal, gpu.zone)));
        assert_eq!((listed, info.gpu_fault), (vec![(1, Some(3)), (3, None), (4, None)], None));
        let [prohibited, lost] = &info.unusable_gpus[..] else {
            panic!("{:?}", info.unusable_gpus)
        };
        assert!(prohibited.contains("GPU 0 has the compute mode PROHIBITED"), "{prohibited}");
        assert!(lost.contains("GPU 2") && lost.contains("CUDA_ERROR_UNKNOWN"), "{lost}");
        assert_error(
            Gpu::new(4),
            ErrorKind::Gpu,
            &["DEVICE_UNAVAILABLE", "no more ranks than GPUs"],
        );
        let chosen = rankwire::run(Config::new().standalone().workers(2), |w| {
            Ok(w.nearest_gpu()?.ordinal())
        })?;
        assert_eq!(chosen, [1, 3]);
        Ok(())
    });
}

#[test]
fn the_driver_is_loaded_only_on_first_use() {
    let folder = folder_with_driver(&stand_in_library());
    in_own_process(&[("LD_LIBRARY_PATH", folder.path())], || {
        let is_loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda");
        host_messaging()?;
        assert!(!is_loaded());
        let _ = Gpu::count();
        assert!(is_loaded());
        Ok(())
    });
}

#[test]
fn a_call_that_waits_for_a_full_pool_is_logged() {
    const STALL: Duration = Duration::from_millis(20);
    let log = in_own_process(&[], || {
        driver::load();
        rankwire::run(Config::new().standalone().workers(2).stall_time(STALL), |w| {
            let pool = w.device_pool(PoolConfig::new(1024).most(1))?;
            let held = pool.take()?;
            w.barrier()?;
            if w.id() == 0 {
                w.send(
                    1,
                    |_, _: DeviceBuffer| (),
                    DevicePool::new(pool.gpu(), PoolConfig::new(8))?.take()?,
                );
                return Ok(());
            }
            w.wait_until(|| pool.stats().waiting == 1)?;
            for _ in 0..5 {
                let start = Instant::now();
                w.wait_until(|| start.elapsed() > STALL)?;
                w.poll();
            }
            drop(held);
            Ok(())
        })?;
        Ok(())
    });
    let words = [
        "worker 1",
        "room for a call from worker 0",
        "1 KiB device buffers",
        "1 on loan",
        "Drop buffers",
    ];
    assert!(log.lines().any(|line| words.iter().all(|word| line.contains(word))), "{log}");
}
