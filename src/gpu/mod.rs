//! Pools of buffers in a GPU's memory or in pinned host memory, and the budgets that they draw on.
//!
//! They work on their own, from any thread. In a job, a pool's buffer can be an argument or a
//! reply, and arrives in the target's pool: see [`Worker::device_pool`](crate::Worker::device_pool).
//! The driver is loaded on first use. Without one, that is an error of the kind
//! [`Gpu`](crate::ErrorKind::Gpu).
//!
//! ```no_run
//! use rankwire::gpu::{DevicePool, Gpu, PoolConfig};
//!
//! let gpu = Gpu::new(0)?;
//! let pool = DevicePool::new(gpu, PoolConfig::new(1 << 20).initial(2).most(8))?;
//! let stream = gpu.context().new_stream()?;
//!
//! let mut buffer = pool.take()?;
//! buffer.upload(&[1.0f32, 2.0, 3.0])?;
//! buffer.write_on::<f32, _>(&stream, |mut all| stream.memset_zeros(&mut all.slice_mut(1..)))??;
//! assert_eq!(buffer.download::<f32>()?, [1.0, 0.0, 0.0]);
//! # Ok::<(), rankwire::BoxError>(())
//! ```
#![cfg(feature = "cuda")]

mod acquire;
pub(crate) mod assignment;
mod budget;
mod buffer;
mod device;
pub(crate) mod event;
mod growth;
mod kind;
mod pool;
mod pool_inner;
mod pool_state;

pub use budget::{Allocation, Budget, Limit, Reservation, Share, Usage};
pub use buffer::{DeviceBuffer, PinnedBuffer, PoolBuffer};
/// The CUDA bindings whose streams and views the buffers work with.
pub use cudarc;
pub use device::{Gpu, pinned_budget};
pub(crate) use growth::Allocating;
pub(crate) use kind::PoolLocation;
pub use kind::{Device, Kind, Pinned};
pub use pool::{DevicePool, PinnedPool, Pool, PoolConfig};
pub use pool_inner::PoolStats;
pub(crate) use pool_inner::{PoolGuard, PoolInner};
