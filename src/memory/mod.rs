//! Memory that lies in a chosen NUMA zone, is shared inside a host, and is registered with the
//! RDMA device.

mod block;
#[cfg(feature = "cuda")]
mod budget;
mod buffer;
mod cache;
mod discards;
mod exposure;
mod heap;
mod host;
mod limits;
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
mod packets;
mod ranges;
#[cfg(test)]
mod tests;
mod turnstile;
mod zone;

pub(crate) use block::{Allocator, Block, Ticket};
#[cfg(feature = "cuda")]
pub use budget::{Allocation, Budget, Limit, Reservation, Share, Usage};
pub use buffer::Buffer;
pub(crate) use exposure::{Access, Exposures, RegionId, Window};
pub(crate) use heap::Purpose;
pub(crate) use host::{HostMemory, Registered};
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) use host::{Registrar, locked_memory};
pub(crate) use limits::Limits;
pub(crate) use packets::{Packet, PacketPool};
