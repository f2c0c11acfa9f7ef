//! The examples of the API's documentation that need a GPU, which rustdoc only compiles.

use rankwire::Config;
use rankwire::gpu::{DeviceBuffer, DevicePool, PoolConfig};

use crate::driver::with_gpu;

#[test]
fn the_example_of_the_gpu_module() {
    with_gpu(|gpu| {
        let pool = DevicePool::new(gpu, PoolConfig::new(1 << 20).initial(2).most(8))?;
        let stream = gpu.context().new_stream()?;

        let mut buffer = pool.take()?;
        buffer.upload(&[1.0f32, 2.0, 3.0])?;
        buffer.write_on::<f32, _>(&stream, |mut all| {
            stream.memset_zeros(&mut all.slice_mut(1..))
        })??;
        assert_eq!(buffer.download::<f32>()?, [1.0, 0.0, 0.0]);
        Ok(())
    });
}

#[test]
fn the_example_of_device_pool() {
    with_gpu(|_| {
        rankwire::run(Config::new().standalone().workers(2), |w| {
            let pool = w.device_pool(PoolConfig::new(1 << 20).most(4))?;
            let mut batch = w.take_from(&pool)?;
            batch.upload(&[1u32, 2, 3])?;
            let read = |_: &_, batch: DeviceBuffer| batch.download::<u32>().unwrap();
            assert_eq!(w.call(1 - w.id(), read, batch).wait()?, [1, 2, 3]);
            Ok(())
        })?;
        Ok(())
    });
}
