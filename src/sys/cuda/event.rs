//! CUDA events, which mark points in a stream's work.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUevent_wait_flags};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::context::with_context;
use super::driver::driver_error;
use crate::error::Result;

/// An event that completes when all the work that a stream held at its recording is done. It is
/// never recorded again.
#[derive(Clone)]
pub(crate) struct Event(Arc<RawEvent>);

struct RawEvent {
    event: sys::CUevent,
    context: Arc<CudaContext>,
}

// SAFETY: the driver lets any threads use an event at once.
unsafe impl Send for RawEvent {}
// SAFETY: as above.
unsafe impl Sync for RawEvent {}

impl Event {
    pub fn after(stream: &CudaStream) -> Result<Self> {
        // With these flags, a waiting thread sleeps instead of spinning.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let record = || {
            let mut event = std::ptr::null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { sys::cuEventCreate(&raw mut event, flags) }.result()?;
            let handle = RawEvent { event, context: stream.context().clone() };
            // SAFETY: the event and the stream are alive, and of one context.
            unsafe { result::event::record(event, stream.cu_stream()) }?;
            Ok(Self(Arc::new(handle)))
        };
        with_context(stream.context(), record)
            .map_err(|error| driver_error("record a CUDA event", error))
    }

    /// Returns true if the event has completed. It returns false after a failure too, which `wait`
    /// then reports.
    pub fn is_complete(&self) -> bool {
        // SAFETY: the event is alive.
        with_context(&self.0.context, || unsafe { result::event::query(self.0.event) }).is_ok()
    }

    pub fn wait(&self) -> Result<()> {
        let gpu = self.0.context.ordinal();
        // SAFETY: the event is alive.
        with_context(&self.0.context, || unsafe { result::event::synchronize(self.0.event) })
            .map_err(|error| driver_error(format_args!("finish the work on GPU {gpu}"), error))
    }

    /// Makes the stream's later work wait for this event. The stream may be of another context.
    pub fn precede(&self, stream: &CudaStream) -> Result<()> {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the event and the stream are alive.
        let wait =
            || unsafe { result::stream::wait_event(stream.cu_stream(), self.0.event, flags) };
        with_context(stream.context(), wait)
            .map_err(|error| driver_error("order a CUDA stream", error))
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        // SAFETY: the event is not used again. The driver keeps what a stream still needs.
        let _ = with_context(&self.context, || unsafe { result::event::destroy(self.event) });
    }
}
