//! Memory that lies in a chosen NUMA zone, is shared inside a host, and is registered with the
//! RDMA device.
//!
//! An [`Allocator`] hands out [`Block`]s, from its thread's cache or from a heap of the rank's
//! [`HostMemory`]. A [`Buffer`] is a typed block, and the [`RegionTable`] holds the exposed ones.
//! The [`PacketBufferPool`] of a network is separate from all these.

mod access;
mod allocator;
mod backing;
mod block;
mod buffer;
mod discards;
mod extent;
mod free_list;
mod heap;
mod host;
mod host_budget;
mod layout;
mod limits;
mod neighbour_registrations;
mod reclaim;
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
mod recv_pool;
mod region_table;
mod registration;
mod size_class;
#[cfg(test)]
mod tests;
mod thread_cache;
mod zone;

pub(crate) use access::{Access, AtomicOp, HeldAccess, RegionId, closed_region_error};
pub(crate) use allocator::Allocator;
pub(crate) use block::{Block, BlockDescriptor};
pub use buffer::Buffer;
pub(crate) use heap::Purpose;
pub(crate) use host::HostMemory;
pub(crate) use host_budget::HostBudget;
#[cfg(feature = "cuda")]
pub(crate) use host_budget::explain_cgroup;
pub(crate) use limits::HeapLimits;
pub(crate) use recv_pool::{PacketBuffer, PacketBufferPool};
pub(crate) use region_table::{RegionTable, RemoteRange};
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) use registration::locked_memory;
pub(crate) use registration::{Registered, Registrar, RemoteKey, scarce_locked_memory};
