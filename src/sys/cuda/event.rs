//! Points in a stream's work.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUevent_wait_flags};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::{failure, within};
use crate::error::Result;

/// Happens when all that a stream held at its making is done. It is never recorded again.
#[derive(Clone)]
pub(crate) struct Event(Arc<Handle>);

struct Handle {
    event: sys::CUevent,
    context: Arc<CudaContext>,
}

// SAFETY: the driver lets any threads use an event at once.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Event {
    pub fn after(stream: &CudaStream) -> Result<Self> {
        // A waiter sleeps instead of spinning.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let record = || {
            let mut event = std::ptr::null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { sys::cuEventCreate(&raw mut event, flags) }.result()?;
            let handle = Handle { event, context: stream.context().clone() };
            // SAFETY: both are alive, and of one context.
            unsafe { result::event::record(event, stream.cu_stream()) }?;
            Ok(Self(Arc::new(handle)))
        };
        within(stream.context(), record).map_err(|error| failure("record a CUDA event", error))
    }

    /// False after a failure too, which `wait` then reports.
    pub fn has_happened(&self) -> bool {
        // SAFETY: the event is alive.
        within(&self.0.context, || unsafe { result::event::query(self.0.event) }).is_ok()
    }

    pub fn wait(&self) -> Result<()> {
        let gpu = self.0.context.ordinal();
        // SAFETY: the event is alive.
        within(&self.0.context, || unsafe { result::event::synchronize(self.0.event) })
            .map_err(|error| failure(format_args!("finish the work on GPU {gpu}"), error))
    }

    /// Makes the stream's later work wait for this. The stream may be of another context.
    pub fn precede(&self, stream: &CudaStream) -> Result<()> {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both are alive.
        let wait =
            || unsafe { result::stream::wait_event(stream.cu_stream(), self.0.event, flags) };
        within(stream.context(), wait).map_err(|error| failure("order a CUDA stream", error))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is not used again. The driver keeps what a stream still needs.
        let _ = within(&self.context, || unsafe { result::event::destroy(self.event) });
    }
}
