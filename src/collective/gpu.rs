//! Sharing a host's GPUs among its workers, and giving each worker its pools.

use crate::error::Result;
use crate::gpu::assignment::{Candidates, assign};
use crate::gpu::{DevicePool, Gpu, Kind, PinnedPool, Pool, PoolConfig};
use crate::gpu_transfer::{inbound_staging, pin_neighbours};
use crate::worker::Worker;

/// # GPU pools
///
/// These are collective, but each worker gets a result of its own, so that those without a GPU can
/// go on.
impl Worker {
    /// Returns this worker's GPU. The workers of a host share its GPUs out evenly, whichever of them
    /// each rank sees, and within that each gets the nearest. Every call gives the same one.
    #[track_caller]
    pub fn nearest_gpu(&self) -> Result<Gpu> {
        let ours = Candidates::of_this_thread(self.rank());
        let all = self.all_gather(ours.clone().unwrap_or_default())?;
        ours?;
        Gpu::new(assign(&all)[self.id()].expect("a worker with candidates gets one"))
    }

    /// Makes a pool on the [nearest GPU](Self::nearest_gpu), where the device buffers that are
    /// sent to this worker arrive. All workers may send them on return.
    ///
    /// A pool's buffer moves as an argument or a reply, alone or in a [`Parcel`](crate::Parcel).
    /// While the target's pool has no room, the call waits, and so does its lane.
    ///
    /// ```no_run
    /// use rankwire::gpu::{DeviceBuffer, PoolConfig};
    ///
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let pool = w.device_pool(PoolConfig::new(1 << 20).most(4))?;
    /// let mut batch = w.take_from(&pool)?;
    /// batch.upload(&[1u32, 2, 3])?;
    /// let read = |_: &_, batch: DeviceBuffer| batch.download::<u32>().unwrap();
    /// assert_eq!(w.call(1 - w.id(), read, batch).wait()?, [1, 2, 3]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn device_pool(&self, config: PoolConfig) -> Result<DevicePool> {
        receiving_pool(self, config)
    }

    /// As [`device_pool`](Self::device_pool), for pinned buffers.
    #[track_caller]
    pub fn pinned_pool(&self, config: PoolConfig) -> Result<PinnedPool> {
        receiving_pool(self, config)
    }
}

/// Makes the pool that this worker receives into, and waits until all workers have tried to.
#[track_caller]
fn receiving_pool<K: Kind>(w: &Worker, config: PoolConfig) -> Result<Pool<K>> {
    let pool = w.nearest_gpu().and_then(|gpu| Pool::new(gpu, config));
    let pool = pool.and_then(|pool| w.receive_into(&pool).map(|()| pool));
    // The first worker with a pool acts for its rank.
    let have_pools = w.all_gather(pool.is_ok())?;
    let is_first = !have_pools[w.id() - w.index()..w.id()].contains(&true);
    let gpu = pool.as_ref().ok().filter(|_| is_first).map(Pool::gpu);
    let staging = w.all_gather(gpu.map_or_else(Vec::new, |_| inbound_staging(w)))?;
    if let Some(gpu) = gpu {
        pin_neighbours(w, gpu, &staging.concat());
    }
    w.all_reduce((), |(), ()| ())?;
    pool
}
