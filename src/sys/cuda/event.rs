//! CUDA events, which mark points in a stream's work.

use std::ffi::c_uint;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUevent;
use cudarc::driver::{CudaContext, CudaStream};

use super::api::{Status, api, output_of};
use super::context::with_context;
use crate::error::Result;

/// With this flag, a waiting thread sleeps instead of spinning.
const BLOCKING_SYNC: c_uint = 1;
const DISABLE_TIMING: c_uint = 2;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// An event that completes when all the work that a stream held at its recording is done. It is
/// never recorded again.
#[derive(Clone)]
pub(crate) struct Event(Arc<RawEvent>);

/// An event that may not have been recorded.
pub(super) struct RawEvent {
    event: CUevent,
    context: Arc<CudaContext>,
}

// SAFETY: the driver lets any threads use an event at once.
unsafe impl Send for RawEvent {}
// SAFETY: as above.
unsafe impl Sync for RawEvent {}

impl RawEvent {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, Status> {
        // SAFETY: the pointer is to a local.
        let create = |to| unsafe { (api().cuEventCreate)(to, BLOCKING_SYNC | DISABLE_TIMING) };
        Ok(Self { event: with_context(context, || output_of(create))?, context: context.clone() })
    }

    fn call(&self, function: unsafe extern "C" fn(CUevent) -> Status) -> Result<(), Status> {
        // SAFETY: the event is alive.
        with_context(&self.context, || unsafe { function(self.event) }.check())
    }
}

impl Event {
    pub fn after(stream: &CudaStream) -> Result<Self> {
        let record = |raw: RawEvent| {
            // SAFETY: the event and the stream are alive, and of one context.
            let record = || unsafe { (api().cuEventRecord)(raw.event, stream.cu_stream()) }.check();
            with_context(stream.context(), record).map(|()| Self(Arc::new(raw)))
        };
        RawEvent::new(stream.context())
            .and_then(record)
            .map_err(|status| status.into_error("record a CUDA event"))
    }

    /// Returns true if the event has completed.
    pub fn query(&self) -> Result<bool> {
        let gpu = self.0.context.ordinal();
        match self.0.call(api().cuEventQuery) {
            Ok(()) => Ok(true),
            Err(Status::NOT_READY) => Ok(false),
            Err(status) => Err(status.into_error(format_args!("finish the work on GPU {gpu}"))),
        }
    }

    /// Returns true if the event has completed. It returns false after a failure too, which `wait`
    /// then reports.
    pub fn is_complete(&self) -> bool {
        self.0.call(api().cuEventQuery).is_ok()
    }

    /// Waits for the event. A failed wait does not mean that the work has ended, so this fails only
    /// if the driver refuses a query too.
    pub fn wait(&self) -> Result<()> {
        if self.0.call(api().cuEventSynchronize).is_err() {
            while !self.query()? {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(())
    }

    /// Makes the stream's later work wait for this event. The stream may be of another context.
    pub fn precede(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        let wait =
            || unsafe { (api().cuStreamWaitEvent)(stream.cu_stream(), self.0.event, 0) }.check();
        with_context(stream.context(), wait)
            .map_err(|status| status.into_error("order a CUDA stream"))
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        // The driver keeps what a stream still needs.
        let _ = self.call(api().cuEventDestroy_v2);
    }
}
