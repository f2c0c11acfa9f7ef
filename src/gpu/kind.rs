//! The two kinds of pool, as types and as a value.

use serde::{Deserialize, Serialize};

/// Where a pool's buffers lie: [`Device`] or [`Pinned`]. It is sealed.
pub trait Kind: sealed::Kind + Send + Sync + 'static {}

/// The kind of buffers that lie in a GPU's memory.
#[derive(Debug)]
pub enum Device {}

/// The kind of buffers that lie in page-locked host memory, which every GPU can copy to and from
/// while the host goes on.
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
