//! A GPU's context and streams, and running driver calls in a context.

use std::ffi::c_uint;
use std::sync::Arc;

use cudarc::driver::sys::CUcontext;
use cudarc::driver::{CudaContext, CudaStream};

use super::api::{Status, api, output_of};
use super::driver::{Properties, describe};
use crate::error::Result;

const STREAM_NON_BLOCKING: c_uint = 1;
const CAPTURE_MODE_RELAXED: c_uint = 2;

/// An open GPU, with its primary context. The context is kept until the process ends.
pub(crate) struct Device {
    pub context: Arc<CudaContext>,
    pub properties: Properties,
    /// The streams for this crate's own copies: from the host, to the host, and from a GPU. They are
    /// never made to wait for the program's work, which would hold up everyone's copies.
    pub inbound: Arc<CudaStream>,
    pub outbound: Arc<CudaStream>,
    pub direct: Arc<CudaStream>,
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Self> {
        let properties = describe(ordinal)?;
        let handle = properties.handle;
        let open = || {
            let _restore = ThreadState::save()?;
            // What can fail is tried here first, so that `cudarc` only repeats what has worked.
            // SAFETY: the pointer is to a local.
            let primary = output_of(|to| unsafe { (api().cuDevicePrimaryCtxRetain)(to, handle) })?;
            // SAFETY: the context is retained until the release, and by `cudarc` after that.
            let (streams, context) = unsafe {
                // `CudaContext::new_stream` would first wait for all work on the GPU.
                let stream = || output_of(|to| (api().cuStreamCreate)(to, STREAM_NON_BLOCKING));
                let opened = (api().cuCtxSetCurrent)(primary).check().and_then(|()| {
                    let streams = [stream()?, stream()?, stream()?];
                    Ok((streams, CudaContext::new(ordinal).map_err(|it| Status(it.0 as c_uint))?))
                });
                let _ = (api().cuDevicePrimaryCtxRelease_v2)(handle);
                opened?
            };
            // SAFETY: they were made in this context, and are never destroyed.
            let [inbound, outbound, direct] =
                streams.map(|stream| unsafe { context.wrap_borrowed_stream(stream) });
            Ok(Self { context, properties, inbound, outbound, direct })
        };
        open().map_err(|status: Status| status.into_error(format_args!("open GPU {ordinal}")))
    }

    pub fn ordinal(&self) -> usize {
        self.context.ordinal()
    }

    /// Lets this GPU reach the memory of `peer`, if the hardware allows it. Without that, the
    /// driver takes copies between them through the host. It may wait for all work on both.
    pub fn enable_access_to(&self, peer: &Self) -> Result<()> {
        let (ours, theirs) = (self.properties.handle, peer.properties.handle);
        // SAFETY: the pointer is to a local, and both contexts are alive.
        let enable = || unsafe {
            if output_of(|can| (api().cuDeviceCanAccessPeer)(can, ours, theirs))? == 0 {
                return Ok(());
            }
            match (api().cuCtxEnablePeerAccess)(peer.context.cu_ctx(), 0) {
                Status::PEER_ACCESS_ALREADY_ENABLED => Ok(()),
                status => status.check(),
            }
        };
        with_context(&self.context, enable).map_err(|status| {
            status.into_error(format_args!(
                "let GPU {} reach GPU {}",
                self.ordinal(),
                peer.ordinal()
            ))
        })
    }
}

/// Runs `f` in `context`, and in the relaxed capture mode. In the default mode, an allocation, a
/// wait or a query fails while any thread captures a graph, and breaks that capture. The thread is
/// left with the context and the mode that it had.
pub(super) fn with_context<R>(
    context: &CudaContext,
    f: impl FnOnce() -> Result<R, Status>,
) -> Result<R, Status> {
    let _restore = ThreadState::save()?;
    // SAFETY: the context lives as long as its handle.
    unsafe { (api().cuCtxSetCurrent)(context.cu_ctx()) }.check()?;
    f()
}

/// A thread's context, or its lack of one, and its capture mode. A drop restores them.
struct ThreadState {
    context: CUcontext,
    capture_mode: c_uint,
}

impl ThreadState {
    /// Saves the state, and relaxes the capture mode.
    fn save() -> Result<Self, Status> {
        let mut capture_mode = CAPTURE_MODE_RELAXED;
        // SAFETY: both pointers are to locals.
        unsafe {
            let context = output_of(|to| (api().cuCtxGetCurrent)(to))?;
            (api().cuThreadExchangeStreamCaptureMode)(&raw mut capture_mode).check()?;
            Ok(Self { context, capture_mode })
        }
    }
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        // SAFETY: the context was this thread's a moment ago. Null unbinds.
        unsafe {
            let _ = (api().cuThreadExchangeStreamCaptureMode)(&raw mut self.capture_mode);
            let _ = (api().cuCtxSetCurrent)(self.context);
        }
    }
}
