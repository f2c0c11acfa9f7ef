//! Registrations of memory with an RDMA device.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::sys::cgroup::MemoryCgroup;
use crate::sys::limits::{host_sizes, locked_memory_limit};
use crate::sys::mapping::Mapping;
use crate::units::Size;

/// The locked-memory limit from which the runtime's own registrations no longer matter.
const AMPLE_LOCKED_BYTES: usize = 16 << 30;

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

/// Whether the locked-memory limit is so low that the runtime must leave it to the program's buffers.
/// One that is above the memory that the job has is no limit.
pub(crate) fn scarce_locked_memory() -> bool {
    let memory = || MemoryCgroup::own().map_or_else(|| host_sizes().memory, |cgroup| cgroup.limit);
    locked_memory_limit().is_some_and(|limit| limit < AMPLE_LOCKED_BYTES.min(memory()))
}
