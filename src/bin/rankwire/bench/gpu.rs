//! GPU pools.

use super::{Bench, Outcome};

/// Without a GPU on every rank there are no figures.
pub fn gpu(bench: &Bench<'_>, was_named: bool) -> Outcome {
    #[cfg(not(feature = "cuda"))]
    let excuse = "this build lacks the feature `cuda`";
    #[cfg(feature = "cuda")]
    let Some(excuse) = bench.w.all_reduce(real::excuse(bench.w), Option::or)? else {
        return real::measure(bench);
    };
    if was_named {
        return Err(
            format!("the gpu benchmark needs a real GPU on every rank, and {excuse}").into()
        );
    }
    bench.print("gpu", format_args!("skipped, since {excuse}"));
    Ok(())
}

#[cfg(feature = "cuda")]
mod real {
    use std::hint::black_box;

    use rankwire::Worker;
    use rankwire::gpu::cudarc::driver::{DriverError, result, sys};
    use rankwire::gpu::{DeviceBuffer, DevicePool, Gpu, Kind, PinnedPool, Pool, PoolConfig};

    use super::super::{Bench, Figure, Outcome, check};

    const BUFFER_BYTES: usize = 1 << 20;
    const PAYLOAD_BYTES: usize = 32 << 20;
    const PAYLOADS: usize = 2;

    pub fn excuse(w: &Worker) -> Option<String> {
        w.nearest_gpu().err().map(|error| error.to_string())
    }

    pub fn measure(bench: &Bench<'_>) -> Outcome {
        let gpu = bench.w.nearest_gpu()?;
        bench.print("gpu", format_args!("{gpu:?}"));
        let config = PoolConfig::new(BUFFER_BYTES).initial(1);
        allocate(bench, "gpu allocate", DevicePool::new(gpu, config.clone())?, fresh_on_device)?;
        allocate(bench, "gpu allocate pinned", PinnedPool::new(gpu, config)?, fresh_pinned)?;
        transfer(bench, gpu, "gpu transfer", bench.last())?;
        transfer(bench, gpu, "gpu move", 0)
    }

    #[expect(unsafe_code)]
    fn fresh_on_device() -> Result<(), DriverError> {
        // SAFETY: the memory is freed once, unused.
        unsafe { result::free_sync(result::malloc_sync(BUFFER_BYTES)?) }
    }

    #[expect(unsafe_code)]
    fn fresh_pinned() -> Result<(), DriverError> {
        // SAFETY: the memory is freed once, unused.
        unsafe {
            result::free_host(result::malloc_host(BUFFER_BYTES, sys::CU_MEMHOSTALLOC_PORTABLE)?)
        }
    }

    /// Only the first rank works, since ranks may share a GPU.
    fn allocate(
        bench: &Bench<'_>,
        name: &str,
        pool: Pool<impl Kind>,
        fresh: fn() -> Result<(), DriverError>,
    ) -> Outcome {
        pool.gpu().context().bind_to_thread()?;
        let repeat = |count: u64, once: &dyn Fn() -> Outcome| {
            if bench.is_first() { (0..count).try_for_each(|_| once()) } else { Ok(()) }
        };
        let ours = |count| repeat(count, &|| Ok(black_box(pool.take()).map(drop)?));
        let theirs = |count| repeat(count, &|| Ok(fresh()?));
        bench.compare(name, Figure::Nanoseconds, ours, ("fresh", theirs))
    }

    /// From a pool of the first worker's to that of `target`, beside one bare copy. Inside a rank that
    /// is the same copy. Between ranks it goes to pinned memory: the first half of the way, which no
    /// staging can beat.
    fn transfer(bench: &Bench<'_>, gpu: Gpu, name: &str, target: usize) -> Outcome {
        let (w, config) = (bench.w, PoolConfig::new(PAYLOAD_BYTES).most(PAYLOADS));
        let (_inbox, arrived) = (w.device_pool(config.clone().initial(PAYLOADS))?, w.state(None)?);
        let words: Vec<u64> = (0..PAYLOAD_BYTES as u64 / 8).collect();
        let pool = DevicePool::new(gpu, config.clone())?;
        if bench.is_first() {
            // A pool's buffers keep their bytes, so each is filled once.
            let all = (0..PAYLOADS).map(|_| pool.take()).collect::<Result<Vec<_>, _>>()?;
            all.into_iter().try_for_each(|mut buffer| buffer.upload(&words))?;
        }
        let ours = |count| {
            for _ in 0..if bench.is_first() { count } else { 0 } {
                let keep = |_: &Worker, last: &mut _, buffer: DeviceBuffer| *last = Some(buffer);
                arrived.send(w, target, keep, w.take_from(&pool)?);
            }
            w.barrier()?;
            Ok(arrived.with(w, |last| last.iter().try_for_each(DeviceBuffer::synchronize))?)
        };

        let stream = gpu.context().new_stream()?;
        let bare = || Outcome::Ok(DevicePool::new(gpu, config.clone())?.take()?);
        let mut buffers = match bench.is_first() {
            true => Some((bare()?, bare()?, PinnedPool::new(gpu, config.clone())?.take()?)),
            false => None,
        };
        let mut addresses = None;
        if let Some((from, on_gpu, on_host)) = &mut buffers {
            let to = match target {
                0 => on_gpu.with_address(&stream, |at| at)?,
                _ => on_host.with_address(&stream, |at| at)?,
            };
            addresses = Some((to, from.with_address(&stream, |at| at)?));
        }
        #[expect(unsafe_code)]
        let theirs = |count| {
            stream.context().bind_to_thread()?;
            let queued = addresses
                .iter()
                .flat_map(|pair| std::iter::repeat_n(pair, count as usize))
                .try_for_each(|&(to, from)| {
                    // SAFETY: nothing else uses the buffers, which outlive the wait below.
                    unsafe { sys::cuMemcpyAsync(to, from, PAYLOAD_BYTES, stream.cu_stream()) }
                        .result()
                });
            Ok(stream.synchronize().and(queued)?)
        };
        bench.compare(name, Figure::GigabytesPerSecond(PAYLOAD_BYTES), ours, ("copy", theirs))?;

        let last = arrived.into_inner(w)?;
        if w.id() == target {
            let got = last.ok_or("no buffer arrived")?.download::<u64>()?;
            let right = got.iter().zip(&words).filter(|(got, sent)| got == sent).count();
            check("the count of intact words", right as u64, words.len() as u64)?;
        }
        Ok(())
    }
}
