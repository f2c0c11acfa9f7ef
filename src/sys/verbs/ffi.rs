//! The bindings of libibverbs, and the checks of their results. This is the one place that chooses
//! between the two sets of bindings.

use std::io;
use std::ptr::NonNull;

#[cfg(feature = "verbs-dlopen")]
pub(super) use rdma_mummy_sys::*;
#[cfg(not(feature = "verbs-dlopen"))]
pub(super) use rdma_sys::{___ibv_query_port as ibv_query_port, *};

/// Checks the result of a call that fails by returning null and setting `errno`.
pub(super) fn check_pointer<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Checks the result of a call that fails by returning an `errno` value, or -1 and setting `errno`.
pub(super) fn check_status(status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}

/// Implements `Send` and `Sync` for wrappers that hold only handles of libibverbs.
macro_rules! thread_safe {
    ($($wrapper:ty),*) => {$(
        // SAFETY: libibverbs is thread-safe, and the wrapper holds only its handles.
        unsafe impl Send for $wrapper {}
        // SAFETY: as above.
        unsafe impl Sync for $wrapper {}
    )*};
}
pub(super) use thread_safe;
