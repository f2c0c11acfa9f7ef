//! Device memory as `cudarc`'s views.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};

use super::api::Status;
use super::event::RawEvent;
use super::memory::Memory;
use crate::error::Result;

impl Memory {
    /// Calls `f` as `read_on` does, with a view of the first `len` items.
    pub fn view_on<T: Pod, R>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
        f: impl FnOnce(CudaView<'_, T>) -> R,
    ) -> Result<R> {
        self.prepare_view(stream, len * size_of::<T>())?;
        self.read_on(stream, |address| {
            // SAFETY: in bounds, and `read_on` keeps the memory until the work has ended.
            f(unsafe { BorrowedSlice::new(stream, address, len) }.0.as_view())
        })
    }

    /// Calls `f` as `write_on` does, with a view of the first `len` items.
    pub fn view_mut_on<T: Pod, R>(
        &mut self,
        stream: &Arc<CudaStream>,
        len: usize,
        f: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        self.prepare_view(stream, len * size_of::<T>())?;
        self.write_on(stream, |start| {
            // SAFETY: as in `view_on`.
            f(unsafe { BorrowedSlice::new(stream, start, len) }.0.as_view_mut())
        })
    }

    /// Checks that a view can be made. `cudarc` makes events for a view, and panics if it cannot,
    /// as after a kernel's fault.
    fn prepare_view(&self, stream: &CudaStream, bytes: usize) -> Result<()> {
        self.locate(0, bytes);
        let stored = || stream.context().check_err().map_err(|error| Status(error.0 as u32));
        RawEvent::new(stream.context())
            .and_then(|_| stored())
            .map_err(|status| status.into_error("view a buffer"))
    }
}

/// A slice that `cudarc` must not free.
struct BorrowedSlice<T>(ManuallyDrop<CudaSlice<T>>);

impl<T: Pod> BorrowedSlice<T> {
    /// # Safety
    /// The range outlasts the work that is queued on it.
    unsafe fn new(stream: &Arc<CudaStream>, address: u64, len: usize) -> Self {
        // SAFETY: as the caller promises, and any bits are a `T`.
        Self(ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, len) }))
    }
}

impl<T> Drop for BorrowedSlice<T> {
    fn drop(&mut self) {
        // SAFETY: the slice is not used again.
        unsafe { ManuallyDrop::take(&mut self.0) }.leak();
    }
}
