//! Buffers, and one-sided access to them: regions, atomics, and the leases that make RDMA safe.

mod alloc;
mod atomic;
mod copy;
mod direct;
mod exposed;
mod lease;
mod region;
mod table;

pub use atomic::Atomic;
pub use exposed::Exposed;
pub(crate) use exposed::retire_abandoned_regions;
pub use region::Region;
