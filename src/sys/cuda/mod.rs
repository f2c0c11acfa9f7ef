//! The CUDA driver, which is loaded on first use.

mod event;
mod memory;
mod view;

use std::ffi::CStr;
use std::fmt;
use std::sync::{Arc, LazyLock};

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError};
pub(crate) use event::Event;
pub(crate) use memory::Memory;

use crate::error::{Error, ErrorKind, Result};

/// All that this crate calls, itself or through `cudarc`, which panics if one is missing.
const SYMBOLS: &str = "cuInit cuGetErrorString cuDeviceGet cuDeviceGetCount cuDeviceGetName \
    cuDeviceGetAttribute cuDeviceGetPCIBusId cuDeviceTotalMem_v2 cuDevicePrimaryCtxRetain \
    cuDevicePrimaryCtxRelease_v2 cuCtxGetCurrent cuCtxSetCurrent cuStreamCreate cuStreamWaitEvent \
    cuStreamSynchronize cuEventCreate cuEventRecord cuEventQuery cuEventSynchronize \
    cuEventDestroy_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost \
    cuMemHostRegister_v2 cuMemHostUnregister cuMemcpyAsync";

/// The number of GPUs, which is never zero. Every other use of the driver comes after it.
pub(crate) fn count() -> Result<usize> {
    static COUNT: LazyLock<Result<usize>> = LazyLock::new(load);
    COUNT.clone()
}

fn load() -> Result<usize> {
    let no_gpu = |why: &str| Error::new(ErrorKind::Gpu, format!("there is no usable GPU: {why}"));
    // SAFETY: loading runs the library's initialisers, which the system vouches for.
    if !unsafe { sys::is_culib_present() } {
        return Err(no_gpu(
            "libcuda.so cannot be loaded. Install NVIDIA's driver, or add its directory to LD_LIBRARY_PATH.",
        ));
    }
    // SAFETY: as above, and no symbol is used.
    let is_missing = |name: &&str| unsafe { sys::culib().get::<*const ()>(*name) }.is_err();
    if let Some(name) = SYMBOLS.split_whitespace().find(is_missing) {
        return Err(no_gpu(&format!(
            "libcuda.so lacks {name}. Install a driver for CUDA 12 or later, and look for a stray copy in LD_LIBRARY_PATH."
        )));
    }
    match result::init().and_then(|()| result::device::get_count()) {
        Ok(count @ 1..) => Ok(count as usize),
        Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            Err(no_gpu("the driver sees none. Check nvidia-smi and CUDA_VISIBLE_DEVICES."))
        }
        Err(DriverError(code)) => {
            Err(no_gpu(&format!("the driver does not start ({code:?}). Check nvidia-smi.")))
        }
    }
}

/// `action` completes "cannot ...".
#[cold]
fn failure(action: impl fmt::Display, error: DriverError) -> Error {
    let is_full = error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    let text = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
    Error::new(
        if is_full { ErrorKind::Memory } else { ErrorKind::Gpu },
        format!("cannot {action}: {text} ({:?})", error.0),
    )
}

/// A GPU's address on the PCI bus, as sysfs spells it. Asking makes no context.
pub(crate) fn bus_address(ordinal: usize) -> Result<String> {
    count()?;
    let mut text = [0u8; 32];
    result::device::get(ordinal as i32)
        .and_then(|device| {
            // SAFETY: the array is longer than stated, so it keeps a final zero.
            unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, device) }.result()
        })
        .map_err(|error| failure(format_args!("locate GPU {ordinal}"), error))?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
}

/// A GPU's primary context. It is kept until the process ends.
pub(crate) struct Device {
    pub context: Arc<CudaContext>,
    pub name: String,
    pub total_bytes: usize,
    /// For this crate's own copies, one for each direction. They are never made to wait for the
    /// program's work, which would hold up everyone's copies.
    pub inbound: Arc<CudaStream>,
    pub outbound: Arc<CudaStream>,
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Self> {
        count()?;
        let open = || {
            let _restore = Current::save()?;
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
        open().map_err(|error| failure(format_args!("open GPU {ordinal}"), error))
    }

    pub fn ordinal(&self) -> usize {
        self.context.ordinal()
    }
}

/// Runs `f` in `context`, and leaves the thread with the context that it had.
fn within<R>(
    context: &CudaContext,
    f: impl FnOnce() -> Result<R, DriverError>,
) -> Result<R, DriverError> {
    let _restore = Current::save()?;
    // SAFETY: the context lives as long as its handle.
    unsafe { result::ctx::set_current(context.cu_ctx()) }?;
    f()
}

/// A thread's context, or its lack of one, which comes back on drop.
struct Current(sys::CUcontext);

impl Current {
    fn save() -> Result<Self, DriverError> {
        Ok(Self(result::ctx::get_current()?.unwrap_or_default()))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it was this thread's a moment ago. Null unbinds.
        let _ = unsafe { result::ctx::set_current(self.0) };
    }
}
