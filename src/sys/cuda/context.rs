//! A GPU's context and streams, and running driver calls in a context.

use std::sync::Arc;

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::{CudaContext, CudaStream, DriverError, sys};

use super::driver::{count, driver_error};
use crate::error::Result;

/// An open GPU, with its primary context. The context is kept until the process ends.
pub(crate) struct Device {
    pub context: Arc<CudaContext>,
    pub name: String,
    pub total_bytes: usize,
    /// The streams for this crate's own copies, one for each direction. They are never made to wait
    /// for the program's work, which would hold up everyone's copies.
    pub inbound: Arc<CudaStream>,
    pub outbound: Arc<CudaStream>,
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Self> {
        count()?;
        let open = || {
            let _restore = ContextGuard::save()?;
            let context = CudaContext::new(ordinal)?;
            // `CudaContext::new_stream` would first wait for all work on the GPU.
            let stream = || {
                let stream = result::stream::create(StreamKind::NonBlocking)?;
                // SAFETY: it was made in this context, and is never destroyed.
                Ok::<_, DriverError>(unsafe { context.wrap_borrowed_stream(stream) })
            };
            let (inbound, outbound) = (stream()?, stream()?);
            let (name, total_bytes) = (context.name()?, context.total_mem()?);
            Ok(Self { context, name, total_bytes, inbound, outbound })
        };
        open().map_err(|error| driver_error(format_args!("open GPU {ordinal}"), error))
    }

    pub fn ordinal(&self) -> usize {
        self.context.ordinal()
    }
}

/// Runs `f` in `context`, and leaves the thread with the context that it had.
pub(super) fn with_context<R>(
    context: &CudaContext,
    f: impl FnOnce() -> Result<R, DriverError>,
) -> Result<R, DriverError> {
    let _restore = ContextGuard::save()?;
    // SAFETY: the context lives as long as its handle.
    unsafe { result::ctx::set_current(context.cu_ctx()) }?;
    f()
}

/// A guard that restores a thread's context, or its lack of one, on drop.
struct ContextGuard(sys::CUcontext);

impl ContextGuard {
    fn save() -> Result<Self, DriverError> {
        Ok(Self(result::ctx::get_current()?.unwrap_or_default()))
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: the context was this thread's a moment ago. Null unbinds.
        let _ = unsafe { result::ctx::set_current(self.0) };
    }
}
