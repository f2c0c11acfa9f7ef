//! The limits that a queue's creator chooses.

use super::layout::{Geometry, Limits};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::cgroup::MemoryCgroup;
use crate::sys::limits::{HostSizes, host_sizes};

/// The limits of a [`Queue`](crate::queue::Queue).
///
/// ```
/// # use rankwire::queue::{Queue, QueueConfig};
/// // Eight batches of up to 1 MiB, each on a page boundary.
/// let config = QueueConfig::new(8 << 20).messages(8).largest(1 << 20).align(4096);
/// assert_eq!(Queue::create(config)?.largest(), 1 << 20);
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueConfig(Limits);

impl QueueConfig {
    /// Describes a queue whose messages together have at most `bytes`. Padding does not count.
    pub fn new(bytes: usize) -> Self {
        Self(Limits { bytes, messages: 1024, largest: bytes, align: 64 })
    }

    /// Sets how many messages the queue holds, up to 2²⁴. The default is 1,024.
    pub fn messages(self, messages: usize) -> Self {
        Self(Limits { messages, ..self.0 })
    }

    /// Sets the length of the longest message. The default is all the queue's bytes. The queue maps
    /// this much more, so that no message is ever split.
    pub fn largest(self, largest: usize) -> Self {
        Self(Limits { largest, ..self.0 })
    }

    /// Sets the alignment of every message: a power of two up to 4,096. The default is 64.
    pub fn align(self, align: usize) -> Self {
        Self(Limits { align, ..self.0 })
    }

    pub(super) fn geometry(&self) -> Result<Geometry> {
        let error_from =
            |cause| Error::new(ErrorKind::Config, format!("cannot create a queue: {cause}"));
        let geometry = Geometry::new(self.0).map_err(error_from)?;
        // Pages are taken on first use, so otherwise the kernel would kill some process later.
        let HostSizes { memory, swap, .. } = host_sizes();
        let (holder, present) = match MemoryCgroup::own() {
            Some(cgroup) => ("process's control group", cgroup.limit + cgroup.unused_swap()),
            None => ("host", memory + swap),
        };
        let needed = geometry.control_len() + geometry.wrap_offset;
        if needed > present {
            return Err(error_from(format!(
                "it needs {needed} bytes, and this {holder} has {present}. Lower its limits."
            )));
        }
        Ok(geometry)
    }
}
