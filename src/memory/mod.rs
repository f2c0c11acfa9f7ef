//! Memory that lies in a chosen NUMA zone, is shared inside a host, and is registered with the
//! RDMA device.

mod block;
mod buffer;
mod cache;
mod discards;
mod heap;
mod host;
mod limits;
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
mod packets;
mod ranges;
mod region_table;
#[cfg(test)]
mod tests;
mod zone;

pub(crate) use block::{Allocator, Block, Ticket};
pub use buffer::Buffer;
pub(crate) use heap::Purpose;
pub(crate) use host::{HostMemory, Registered, RemoteKey};
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) use host::{Registrar, locked_memory};
pub(crate) use limits::Limits;
pub(crate) use packets::{Packet, PacketPool};
pub(crate) use region_table::{Access, RegionId, RegionTable, RemoteRange};
