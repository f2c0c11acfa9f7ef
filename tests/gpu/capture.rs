//! Pools beside a stream that captures a CUDA graph, as PyTorch's do.

use std::thread;

use rankwire::ErrorKind;
use rankwire::gpu::{DevicePool, Gpu, PinnedPool, PoolConfig};

use crate::common::{Outcome, assert_error};
use crate::driver::{self, Capture, Gate, allocate_and_free, with_gpu};
use crate::processes::in_own_process;

#[test]
fn pools_work_while_a_thread_captures_and_leave_its_capture_whole() {
    with_gpu(|gpu| {
        let (capturing, stream) = (gpu.context().new_stream()?, gpu.context().new_stream()?);
        let config = PoolConfig::new(4).most(1);
        let (device, pinned) =
            (DevicePool::new(gpu, config.clone())?, PinnedPool::new(gpu, config)?);
        // It allocates, queries, and waits both here and on a helper.
        let work = || -> Outcome {
            let (mut from, mut to) = (pinned.take()?, device.take()?);
            from.as_mut_slice()?[0] = 7u32;
            Gate::shut(&stream)?.open_soon();
            to.copy_from(&from, &stream)?;
            drop(from);
            pinned.take()?.as_mut_slice()?[0] = 8u32;
            assert_eq!(to.download::<u32>()?, [7]);
            Ok(())
        };
        let capture = Capture::begin(&capturing)?;
        thread::scope(|scope| scope.spawn(work).join().unwrap())?;
        work()?;
        assert_eq!(capture.end()?, 0);

        // The thread has its own mode back, in which the same calls fail and break the capture.
        let capture = Capture::begin(&capturing)?;
        work()?;
        assert!(allocate_and_free().is_err() && capture.end().is_err());
        Ok(())
    });
}

#[test]
fn a_capturing_stream_is_refused_and_captures_nothing() {
    with_gpu(|gpu| {
        let (pool, stream) =
            (DevicePool::new(gpu, PoolConfig::new(8))?, gpu.context().new_stream()?);
        let (mut from, mut to) = (pool.take()?, pool.take()?);
        from.upload(&[1u32])?;
        to.upload(&[2u32, 3])?;
        let capture = Capture::begin(&stream)?;
        for refused in [
            to.copy_from(&from, &stream),
            to.with_address(&stream, |_| unreachable!()),
            to.read_on::<u32, ()>(&stream, |_| unreachable!()),
            to.write_on::<u32, ()>(&stream, |_| unreachable!()),
        ] {
            assert_error(
                refused,
                ErrorKind::Usage,
                &["capturing a CUDA graph", "memory of its own"],
            );
        }
        assert_eq!((capture.end()?, to.download::<u32>()?), (0, vec![2, 3]));
        to.copy_from(&from, &stream)?;
        assert_eq!(to.download::<u32>()?, [1]);
        Ok(())
    });
}

/// Work that the closure queued before the capture has no event, so the memory can never be reused.
#[test]
fn a_buffer_whose_closure_begins_a_capture_is_replaced() {
    let log = in_own_process(&[], || {
        driver::load();
        let gpu = Gpu::new(0)?;
        let (pool, stream) =
            (DevicePool::new(gpu, PoolConfig::new(8).most(1))?, gpu.context().new_stream()?);
        let (mut buffer, mut begun) = (pool.take()?, None);
        let refused =
            buffer.with_address(&stream, |at| begun = Some((at, Capture::begin(&stream))));
        assert_error(refused, ErrorKind::Usage, &["capturing a CUDA graph"]);
        let (lost, capture) = begun.unwrap();
        assert_eq!(capture?.end()?, 0);
        drop(buffer);
        assert_ne!(pool.take()?.with_address(&stream, |at| at)?, lost);
        Ok(())
    });
    assert!(log.contains("8 bytes stay with CUDA"), "{log}");
}
