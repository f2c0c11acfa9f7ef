//! Memory that lies in a chosen NUMA zone.

mod zone;

pub(crate) use zone::{Block, ZoneAllocator};
