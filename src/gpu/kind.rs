//! The two kinds of pool, as types and as a value.

use serde::{Deserialize, Serialize};

/// Where a pool's buffers lie: [`Device`] or [`Pinned`]. It is sealed.
///
/// ```no_run
/// # use rankwire::gpu::*;
/// fn in_use<K: Kind>(pool: &Pool<K>) -> usize {
///     pool.stats().lent * pool.buffer_bytes()
/// }
/// ```
pub trait Kind: sealed::Kind + Send + Sync + 'static {}

/// The kind of buffers that lie in a GPU's memory.
///
/// ```no_run
/// # use rankwire::gpu::*;
/// let pool = Pool::<Device>::new(Gpu::new(0)?, PoolConfig::new(1 << 20))?;
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Debug)]
pub enum Device {}

/// The kind of buffers that lie in page-locked host memory, which every GPU can copy to and from
/// while the host goes on.
///
/// ```no_run
/// # use rankwire::gpu::*;
/// let pool = Pool::<Pinned>::new(Gpu::new(0)?, PoolConfig::new(1 << 20))?;
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Debug)]
pub enum Pinned {}

impl Kind for Device {}
impl Kind for Pinned {}

mod sealed {
    use super::PoolLocation;

    pub trait Kind {
        const LOCATION: PoolLocation;
    }

    impl Kind for super::Device {
        const LOCATION: PoolLocation = PoolLocation::Device;
    }

    impl Kind for super::Pinned {
        const LOCATION: PoolLocation = PoolLocation::Pinned;
    }
}

/// A [`Kind`] as a value, for code that is not generic over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PoolLocation {
    Device,
    Pinned,
}

impl PoolLocation {
    pub(crate) fn name(self) -> &'static str {
        ["device", "pinned"][self as usize]
    }
}
