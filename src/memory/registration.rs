//! Registrations of memory with an RDMA device.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::sys::mapping::{Mapping, locked_memory_limit};
use crate::units::Size;

/// An RDMA device that can register memory.
pub(crate) trait Registrar: Send + Sync {
    /// Registers a range of `memory`. Other hosts may read it, and may write it only if it is
    /// `exposed`.
    fn register_range(
        &self,
        memory: &Arc<Mapping>,
        range: &Range<usize>,
        exposed: bool,
    ) -> io::Result<Registered>;

    /// The most bytes that the process may register, or `None` if there is no limit.
    fn max_bytes(&self) -> Option<usize> {
        None
    }
}

/// A registration, which lasts as long as any clone.
#[derive(Clone)]
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
pub(crate) struct Registered {
    pub local_key: u32,
    pub remote_key: RemoteKey,
    pub _owner: Arc<dyn Send + Sync>,
}

/// What a peer needs, besides an address, to reach registered memory. Only the transport that
/// registered the memory gives its bits a meaning.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable, serde::Serialize, serde::Deserialize)]
#[repr(transparent)]
pub(crate) struct RemoteKey(u64);

impl RemoteKey {
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub fn to_bits(self) -> u64 {
        self.0
    }
}

/// Describes the locked-memory limit, for a message.
pub(crate) fn locked_memory() -> String {
    locked_memory_limit().map_or("unlimited".to_owned(), |bytes| Size(bytes).to_string())
}
