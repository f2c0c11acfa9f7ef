//! Wrappers of libibverbs. Each object keeps its parents alive, so they are destroyed in the right
//! order.

mod datagrams;
mod device;
mod events;
mod ffi;
mod path;
mod ports;
mod queues;

pub(crate) use datagrams::{AddressHandle, DatagramQueuePair};
pub(crate) use device::{Device, Registration, RemoteAccess};
pub(crate) use events::AsyncEvent;
pub(crate) use path::{Endpoint, PathAttributes};
pub(crate) use ports::{Gid, GidKind, Partition, Port, has_slingshot, hidden_devices, list_ports};
pub(crate) use queues::{
    Completion, CompletionChannel, CompletionQueue, QueuePair, Sge, SharedReceiveQueue, WorkRequest,
};
