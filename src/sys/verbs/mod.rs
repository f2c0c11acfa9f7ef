//! libibverbs. Each object keeps its parents alive, so they are destroyed in the right order.

mod device;
mod events;
mod queues;

use std::io;
use std::ptr::NonNull;

pub(crate) use device::{
    Device, Gid, GidKind, Port, Registration, RemoteAccess, hidden_devices, list_ports,
};
pub(crate) use events::Trouble;
pub(crate) use queues::{
    Channel, Completion, CompletionQueue, Endpoint, QueuePair, Request, Route, SharedReceiveQueue,
    Span,
};

/// The one place that chooses between the two sets of bindings.
mod ffi {
    #[cfg(feature = "verbs-dlopen")]
    pub use rdma_mummy_sys::*;
    #[cfg(not(feature = "verbs-dlopen"))]
    pub use rdma_sys::{___ibv_query_port as ibv_query_port, *};
}

/// For calls that return null and set `errno`.
fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// For calls that return an `errno` value, or -1 and set it.
fn succeeded(status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}

/// libibverbs is thread-safe, and these wrappers hold only its handles.
macro_rules! thread_safe {
    ($($wrapper:ty),*) => {$(
        // SAFETY: see the macro.
        unsafe impl Send for $wrapper {}
        // SAFETY: see the macro.
        unsafe impl Sync for $wrapper {}
    )*};
}
thread_safe!(Device, Registration, Channel, CompletionQueue, SharedReceiveQueue, QueuePair);
