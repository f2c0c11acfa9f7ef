//! Wrappers of libibverbs. Each object keeps its parents alive, so they are destroyed in the right
//! order.

mod datagrams;
mod device;
mod events;
mod ffi;
mod queues;

pub(crate) use datagrams::{AddressHandle, DatagramQueuePair};
pub(crate) use device::{Device, Gid, GidKind, Port, RemoteAccess, hidden_devices, list_ports};
pub(crate) use events::AsyncEvent;
pub(crate) use queues::{
    Completion, CompletionChannel, CompletionQueue, Endpoint, PathAttributes, QueuePair, Sge,
    SharedReceiveQueue, WorkRequest,
};
