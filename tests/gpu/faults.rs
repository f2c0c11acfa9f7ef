//! Failed waits, and the errors after which CUDA is unusable.

use std::thread;

use rankwire::gpu::{DeviceBuffer, DevicePool, Gpu, PinnedPool, PoolConfig};
use rankwire::{Config, ErrorKind};

use crate::common::assert_error;
use crate::common::suite::compute_until;
use crate::driver::{self, AddOne, Gate, OPERATING_SYSTEM, StandIn, skip, with_gpu};
use crate::processes::in_own_process;

fn only_one() -> PoolConfig {
    PoolConfig::new(4).initial(1).most(1)
}

#[test]
fn a_buffer_whose_wait_failed_is_not_lent_before_its_work_ends() {
    with_gpu(|gpu| {
        let Some(stand_in) = StandIn::get() else {
            return skip("a real driver cannot be told to fail a wait");
        };
        let (sources, stream) = (PinnedPool::new(gpu, only_one())?, gpu.context().new_stream()?);
        let mut target = DevicePool::new(gpu, only_one())?.take()?;
        for (word, fails_query_too) in [(1u32, false), (2, true)] {
            let mut source = sources.take()?;
            source.as_mut_slice()?[0] = word;
            let gate = Gate::shut(&stream)?;
            target.copy_from(&source, &stream)?;
            stand_in.fail(c"cuEventSynchronize", 0, OPERATING_SYSTEM);
            if fails_query_too {
                // The first query comes before the wait.
                stand_in.fail(c"cuEventQuery", 1, OPERATING_SYSTEM);
                assert_error(source.as_mut_slice::<u32>(), ErrorKind::Gpu, &["OPERATING_SYSTEM"]);
            }
            drop(source);
            assert!(sources.try_take()?.is_none());
            gate.open_soon();
            sources.take()?.as_mut_slice()?[0] = 0u32;
            assert_eq!(target.download::<u32>()?, [word]);
        }
        Ok(())
    });
}

#[test]
fn after_a_kernels_fault_everything_fails_and_nothing_hangs() {
    const WORDS: &[&str] = &["ILLEGAL_ADDRESS", "until the process ends"];
    let log = in_own_process(&[], || {
        driver::load();
        let gpu = Gpu::new(0)?;
        let (pool, other) = (DevicePool::new(gpu, only_one())?, DevicePool::new(gpu, only_one())?);
        let (kernel, stream) = (AddOne::load(gpu)?, gpu.context().new_stream()?);
        let (mut buffer, mut bystander, taker) = (pool.take()?, other.take()?, pool.clone());
        let gate = Gate::shut(&stream)?;
        buffer.with_address(&stream, |_| kernel.fault(&stream))??;
        drop(buffer);
        let waiter = thread::spawn(move || taker.take());
        compute_until(|| pool.stats().waiting == 1);
        drop(gate);

        assert_error(waiter.join().unwrap(), ErrorKind::Gpu, WORDS);
        assert_error(pool.take(), ErrorKind::Gpu, WORDS);
        assert_error(pool.try_take(), ErrorKind::Gpu, WORDS);
        assert_eq!((pool.stats().free, pool.stats().busy), (0, 1));
        assert_error(bystander.upload(&[1u8]), ErrorKind::Gpu, WORDS);
        assert_error(bystander.read_on::<u8, _>(&stream, |_| ()), ErrorKind::Gpu, WORDS);
        assert_error(DevicePool::new(gpu, only_one()), ErrorKind::Gpu, WORDS);

        let sent = std::sync::Mutex::new(Some(bystander));
        rankwire::run(Config::new().standalone().workers(1), |w| {
            w.receive_into(&DevicePool::new(gpu, PoolConfig::new(4))?)?;
            let buffer = sent.lock().unwrap().take().unwrap();
            assert_error(w.call(0, |_, _: DeviceBuffer| (), buffer).wait(), ErrorKind::Gpu, WORDS);
            Ok(())
        })?;
        Ok(())
    });
    assert!(log.contains("4 bytes stay with CUDA"), "{log}");
}

/// `cudarc`'s enum has neither code.
#[test]
fn codes_of_newer_drivers_are_reported() {
    in_own_process(&[], || {
        let Some(stand_in) = StandIn::get() else {
            return skip("a real driver cannot be told to fail");
        };
        driver::load();
        let gpu = Gpu::new(0)?;
        let mut buffer = DevicePool::new(gpu, only_one())?.take()?;
        stand_in.fail(c"cuMemcpyAsync", 0, 54_321);
        assert_error(buffer.upload(&[1u8]), ErrorKind::Gpu, &["CUDA error 54321"]);
        stand_in.fail(c"cuEventCreate", 0, 226);
        let viewed = buffer.read_on::<u8, _>(&gpu.context().default_stream(), |_| ());
        assert_error(viewed, ErrorKind::Gpu, &["CUDA_ERROR_CONTAINED", "until the process ends"]);
        Ok(())
    });
}
