//! Pools on their own.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};
use std::{panic, thread};

use rankwire::ErrorKind;
use rankwire::gpu::cudarc::driver::{CudaContext, result};
use rankwire::gpu::{Device, DevicePool, Gpu, Kind, Limit, Pinned, PinnedPool, Pool, PoolConfig};

use crate::common::suite::compute_until;
use crate::common::{Outcome, assert_error};
use crate::driver::{
    AddOne, Gate, OPERATING_SYSTEM, OUT_OF_MEMORY, StandIn, gpu_of, is_pinned, skip, with_gpu,
};

const SIZE: usize = 4096;
const MOMENT: Duration = Duration::from_millis(10);

fn exactly(count: usize) -> PoolConfig {
    PoolConfig::new(SIZE).initial(count).most(count)
}

#[test]
fn a_pool_lends_then_grows_then_times_out() {
    fn check<K: Kind>(gpu: Gpu) -> Outcome {
        let pool = Pool::<K>::new(gpu, PoolConfig::new(SIZE).initial(10).most(20))?;
        let mut taken = Vec::new();
        for count in 1..=20usize {
            taken.push(pool.take()?);
            assert_eq!(
                (pool.stats().free, pool.stats().lent),
                (10usize.saturating_sub(count), count)
            );
        }
        let start = Instant::now();
        assert_error(
            pool.take_timeout(MOMENT),
            ErrorKind::Timeout,
            &["10ms", "4 KiB", "20 on loan"],
        );
        assert!(start.elapsed() >= MOMENT && pool.try_take()?.is_none());
        drop(taken);
        assert_eq!((pool.stats().free, pool.stats().waiting), (20, 0));
        assert_eq!((pool.trim(5), pool.trim(5), pool.stats().free), (15, 0, 5));
        Ok(())
    }
    with_gpu(|gpu| check::<Device>(gpu).and(check::<Pinned>(gpu)));
}

#[test]
fn failed_allocations_leak_nothing_and_leave_the_pool_usable() {
    with_gpu(|gpu| {
        // A real driver cannot be told to fail, so there the budget refuses in its place.
        let allow = |count: usize| match StandIn::get() {
            Some(stand_in) => {
                stand_in.fail(c"cuMemAlloc_v2", count, OUT_OF_MEMORY);
                Ok(())
            }
            None => {
                gpu.budget().set_limit(Limit::Bytes(gpu.budget().usage().allocated + count * SIZE))
            }
        };
        allow(2)?;
        assert_error(DevicePool::new(gpu, exactly(5)), ErrorKind::Memory, &["4 KiB", "GPU 0"]);
        assert!(gpu.budget().usage().shares.is_empty());

        let pool = DevicePool::new(gpu, PoolConfig::new(SIZE).initial(1))?;
        let first = pool.take()?;
        allow(0)?;
        assert_error(pool.take_timeout(Duration::ZERO), ErrorKind::Timeout, &["cannot grow"]);
        let usage = gpu.budget().usage();
        assert_eq!((usage.reserved, usage.allocated, pool.stats().lent), (0, SIZE, 1));
        drop(first);
        gpu.budget().set_limit(Limit::Fraction(1.0))?;
        let _both = (pool.take()?, pool.take()?);

        if StandIn::get().is_some() {
            let other = DevicePool::new(gpu, exactly(1))?;
            allow(0)?;
            let waiter = thread::spawn({
                let pool = pool.clone();
                move || futures::executor::block_on(pool.take_async()).map(drop)
            });
            compute_until(|| pool.stats().waiting == 1);
            other.trim(0);
            waiter.join().unwrap()?;
            pool.trim(0);
        }

        // The budget allows this one, and the driver has no room for it.
        let rest = PoolConfig::new(gpu.total_bytes() - 2 * SIZE);
        let _outside_the_budget = gpu.context().default_stream().alloc_zeros::<u8>(SIZE)?;
        assert_error(DevicePool::new(gpu, rest)?.take(), ErrorKind::Memory, &["OUT_OF_MEMORY"]);
        Ok(())
    });
}

#[test]
fn takers_whom_the_budget_and_the_driver_refuse_in_turn_get_an_error() {
    with_gpu(|gpu| {
        let half = gpu.total_bytes() / 2;
        let _outside_the_budget = gpu.context().default_stream().alloc_zeros::<u8>(half)?;
        let pool = DevicePool::new(gpu, PoolConfig::new(half + SIZE))?;
        let all = futures::future::join_all((0..3).map(|_| pool.take_async()));
        for outcome in futures::executor::block_on(all) {
            assert_error(outcome, ErrorKind::Memory, &["GPU 0"]);
        }
        Ok(())
    });
}

#[test]
fn closing_wakes_a_waiter_and_leaves_a_loan_valid() {
    with_gpu(|gpu| {
        let pool = DevicePool::new(gpu, exactly(1))?;
        let (mut loan, taker) = (pool.take()?, pool.clone());
        let waiter = thread::spawn(move || taker.take());
        compute_until(|| pool.stats().waiting == 1);
        pool.close();
        assert_error(waiter.join().unwrap(), ErrorKind::Closed, &["is closed"]);
        assert_error(pool.try_take(), ErrorKind::Closed, &[]);
        loan.upload(&[7u8; SIZE])?;
        assert_eq!(loan.download::<u8>()?, [7; SIZE]);

        // Its last work is still pending when it is freed.
        let stream = gpu.context().new_stream()?;
        Gate::shut(&stream)?.open_soon();
        loan.write_on::<u8, _>(&stream, |mut bytes| stream.memset_zeros(&mut bytes))??;
        drop(loan);
        assert_eq!((gpu.budget().usage().allocated, pool.stats().lent), (0, 0));

        let unused = DevicePool::new(gpu, exactly(3))?;
        unused.close();
        assert_eq!(gpu.budget().usage().allocated, 0);
        Ok(())
    });
}

#[test]
fn a_buffer_is_not_reused_before_its_pending_work_ends() {
    with_gpu(|gpu| {
        let (sources, targets) =
            (PinnedPool::new(gpu, exactly(1))?, DevicePool::new(gpu, exactly(1))?);
        let (mut source, mut target) = (sources.take()?, targets.take()?);
        source.as_mut_slice()?.fill(1u8);
        // The program's own handle and default stream, for which cudarc tracks nothing.
        let stream = CudaContext::new(0)?.default_stream();
        let gate = Gate::shut(&stream)?;
        target.copy_from(&source, &stream)?;
        drop(source);
        assert_eq!((sources.stats().busy, sources.trim(0)), (1, 0));
        assert!(sources.try_take()?.is_none());
        assert_error(
            sources.take_timeout(MOMENT),
            ErrorKind::Timeout,
            &["1 with GPU work pending"],
        );
        gate.open_soon();
        sources.take()?.as_mut_slice()?.fill(2u8);
        assert_eq!(target.download::<u8>()?, [1; SIZE]);

        // Also if the code that queued the work panics, and with a waiter already in line.
        let (gate, taker) = (Gate::shut(&stream)?, targets.clone());
        let waiter = thread::spawn(move || taker.take()?.download::<u8>());
        compute_until(|| targets.stats().waiting == 1);
        let queue_and_panic = panic::AssertUnwindSafe(|| {
            target.write_on::<u8, ()>(&stream, |mut bytes| {
                stream.memset_zeros(&mut bytes).unwrap();
                panic::resume_unwind(Box::new(()))
            })
        });
        assert!(panic::catch_unwind(queue_and_panic).is_err());
        drop(target);
        assert_eq!((targets.stats().busy, targets.stats().waiting), (1, 1));
        drop(gate);
        assert_eq!(waiter.join().unwrap()?, [0; SIZE]);
        Ok(())
    });
}

#[test]
fn a_pool_without_a_maximum_stops_growing_when_the_host_runs_ahead() {
    const LARGE: usize = 16 << 20;
    with_gpu(|gpu| {
        let stream = gpu.context().new_stream()?;
        let run_ahead = |pool: &DevicePool, count: usize| -> Outcome<Gate> {
            let gate = Gate::shut(&stream)?;
            (0..count).try_for_each(|_| pool.take()?.with_address(&stream, drop))?;
            Ok(gate)
        };
        for (bytes, limit) in [(LARGE, 4), (SIZE, 64)] {
            let pool = DevicePool::new(gpu, PoolConfig::new(bytes).initial(limit))?;
            let gate = run_ahead(&pool, limit)?;
            assert!(pool.try_take()?.is_none());
            assert_error(pool.take_timeout(MOMENT), ErrorKind::Timeout, &["ahead of the GPU"]);
            assert_eq!(gpu.budget().usage().allocated, limit * bytes);
            // It grows again for those whom the busy buffers do not serve.
            gate.open_soon();
            let all = futures::future::try_join_all((0..limit + 2).map(|_| pool.take_async()));
            assert_eq!(futures::executor::block_on(all)?.len(), limit + 2);
            drop(pool);
            compute_until(|| gpu.budget().usage().shares.is_empty());
        }

        let pool = DevicePool::new(gpu, PoolConfig::new(LARGE).initial(4).most(5))?;
        let gate = run_ahead(&pool, 4)?;
        let fifth = thread::spawn(move || pool.take());
        compute_until(|| {
            let usage = gpu.budget().usage();
            usage.reserved + usage.allocated == 5 * LARGE
        });
        drop(gate);
        drop(fifth.join().unwrap()?);
        Ok(())
    });
}

#[test]
fn kernels_and_copies_on_other_streams_and_threads_keep_their_order() {
    with_gpu(|gpu| {
        let (device, pinned) =
            (DevicePool::new(gpu, exactly(1))?, PinnedPool::new(gpu, exactly(2))?);
        let (kernel, mut buffer) = (AddOne::load(gpu)?, device.take()?);
        let streams = [gpu.context().new_stream()?, gpu.context().new_stream()?];
        buffer.upload(&[5u32; 300])?;
        Gate::shut(&streams[0])?.open_soon();
        buffer.write_on(&streams[0], |words| kernel.launch(&streams[0], words))??;

        let shared = Arc::new(buffer);
        let read = || -> Outcome<_> {
            let mut copy = pinned.take()?;
            copy.copy_from(&shared, &streams[1])?;
            Ok(copy)
        };
        let copies =
            thread::scope(|scope| [scope.spawn(read), scope.spawn(read)].map(|it| it.join()));
        let mut buffer = Arc::into_inner(shared).unwrap();
        buffer.write_on(&streams[0], |words| kernel.launch(&streams[0], words))??;
        for copy in copies {
            let copy = copy.unwrap()?;
            assert_eq!(copy.as_slice::<u32>()?, [6; 300]);
            assert!(is_pinned(copy.as_slice()?.as_ptr()));
        }
        let words =
            buffer.read_on::<u32, _>(&streams[1], |words| streams[1].clone_dtoh(&words))??;
        buffer.synchronize()?;
        assert_eq!(words, [7; 300]);
        Ok(())
    });
}

#[test]
fn a_pool_grows_on_its_own_gpu_whatever_the_thread_uses() {
    with_gpu(|gpu| {
        let pool = DevicePool::new(gpu, PoolConfig::new(SIZE))?;
        let first = pool.take()?;
        assert_eq!(result::ctx::get_current()?, None);
        if Gpu::count()? < 2 {
            return skip("growth on a thread that uses another GPU needs two GPUs");
        }
        let other = CudaContext::new(1)?;
        let mut second = pool.take()?;
        second.upload(&[1u8])?;
        assert_eq!(second.with_address(&gpu.context().default_stream(), gpu_of)?, 0);
        let viewed = second.read_on::<u8, _>(&other.default_stream(), |_| ());
        assert_error(viewed, ErrorKind::Usage, &["stream of GPU 1", "buffer on GPU 0"]);
        drop((first, second, pool));
        assert_eq!(result::ctx::get_current()?, Some(other.cu_ctx()));
        Ok(())
    });
}

#[test]
fn waiters_are_served_in_turn_and_before_a_fast_taker() {
    with_gpu(|gpu| {
        let pool = PinnedPool::new(gpu, exactly(1))?;
        let held = pool.take()?;
        let mut gives_up = Box::pin(pool.take_async());
        assert!(gives_up.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        // Each taker counts itself in the buffer, and returns how many had it before.
        let count = |mut buffer: rankwire::gpu::PinnedBuffer| {
            let counter = &mut buffer.as_mut_slice::<u32>().unwrap()[0];
            std::mem::replace(counter, *counter + 1)
        };
        let waiters = [2, 3, 4].map(|waiting| {
            let taker = pool.clone();
            let waiter = thread::spawn(move || count(taker.take().unwrap()));
            compute_until(|| pool.stats().waiting == waiting);
            waiter
        });
        drop(held);
        assert!(pool.try_take()?.is_none());
        drop(gives_up);
        let fast = loop {
            if let Some(buffer) = pool.try_take()? {
                break count(buffer);
            }
        };
        assert_eq!((waiters.map(|waiter| waiter.join().unwrap()), fast), ([0, 1, 2], 3));
        Ok(())
    });
}

#[test]
fn threads_that_take_trim_and_give_up_never_share_or_lose_a_buffer() {
    with_gpu(|gpu| {
        gpu.budget().set_limit(Limit::Bytes(3 * SIZE))?;
        let pool = DevicePool::new(gpu, PoolConfig::new(SIZE).most(4))?;
        let churn = |seed: u64| -> Outcome {
            let (mut random, stream) =
                (fastrand::Rng::with_seed(seed), gpu.context().new_stream()?);
            for round in 0..100 {
                let buffer = match random.u8(..4) {
                    0 => pool.try_take()?,
                    1 => pool.take_timeout(Duration::from_micros(100)).ok(),
                    _ => Some(pool.take()?),
                };
                let Some(mut buffer) = buffer else { continue };
                buffer.upload(&[seed, round])?;
                thread::sleep(Duration::from_micros(random.u64(..300)));
                assert_eq!(buffer.download::<u64>()?, [seed, round]);
                buffer
                    .write_on::<u8, _>(&stream, |mut bytes| stream.memset_zeros(&mut bytes))??;
                drop(buffer);
                pool.trim(random.usize(..4));
            }
            Ok(())
        };
        thread::scope(|scope| {
            (1..=5).for_each(|seed| _ = scope.spawn(move || churn(seed).unwrap()))
        });
        assert_eq!((pool.stats().lent, pool.stats().waiting), (0, 0));
        Ok(())
    });
}

#[test]
fn misuse_and_driver_failures_are_errors() {
    with_gpu(|gpu| {
        for config in [PoolConfig::new(0), exactly(0), exactly(2).most(1)] {
            assert_error(DevicePool::new(gpu, config), ErrorKind::Config, &["at least"]);
        }
        let pool = DevicePool::new(gpu, exactly(1))?;
        let mut buffer = pool.take()?;
        assert_error(buffer.upload(&[0u8; SIZE + 1]), ErrorKind::Usage, &["4097", "4096"]);
        buffer.set_len(6)?;
        assert_error(buffer.download::<u32>(), ErrorKind::Usage, &["6 bytes", "u32"]);
        drop(buffer);
        assert_eq!(pool.take()?.len(), SIZE);

        let Some(stand_in) = StandIn::get() else {
            return skip("a real driver cannot be told to fail");
        };
        for function in [c"cuMemcpyAsync", c"cuEventCreate", c"cuEventRecord"] {
            stand_in.fail(function, 0, OPERATING_SYSTEM);
            assert_error(pool.take()?.upload(&[1u8]), ErrorKind::Gpu, &["OPERATING_SYSTEM"]);
        }
        let (buffer, stream) = (pool.take()?, gpu.context().default_stream());
        stand_in.fail(c"cuEventCreate", 0, OPERATING_SYSTEM);
        assert_error(buffer.read_on::<u8, _>(&stream, |_| ()), ErrorKind::Gpu, &["cannot view"]);
        Ok(())
    });
}
