//! Loading the driver, finding its GPUs, and describing its errors.

use std::ffi::CStr;
use std::fmt;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{DriverError, result};

use crate::error::{Error, ErrorKind, Result};

/// The driver functions that this crate calls, itself or through `cudarc`, which panics if one is
/// missing.
const SYMBOLS: &str = "cuInit cuGetErrorString cuDeviceGet cuDeviceGetCount cuDeviceGetName \
    cuDeviceGetAttribute cuDeviceGetPCIBusId cuDeviceTotalMem_v2 cuDevicePrimaryCtxRetain \
    cuDevicePrimaryCtxRelease_v2 cuCtxGetCurrent cuCtxSetCurrent cuStreamCreate cuStreamWaitEvent \
    cuStreamSynchronize cuEventCreate cuEventRecord cuEventQuery cuEventSynchronize \
    cuEventDestroy_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost \
    cuMemHostRegister_v2 cuMemHostUnregister cuMemcpyAsync";

/// Loads the driver, and returns the number of GPUs, which is never zero. Every other use of the
/// driver comes after this.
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

/// Makes the error for a failed driver call. `action` completes "cannot ...".
#[cold]
pub(super) fn driver_error(action: impl fmt::Display, error: DriverError) -> Error {
    let is_full = error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    let text = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
    Error::new(
        if is_full { ErrorKind::Memory } else { ErrorKind::Gpu },
        format!("cannot {action}: {text} ({:?})", error.0),
    )
}

/// Returns a GPU's address on the PCI bus, as sysfs spells it. This makes no context.
pub(crate) fn bus_address(ordinal: usize) -> Result<String> {
    count()?;
    let mut text = [0u8; 32];
    result::device::get(ordinal as i32)
        .and_then(|device| {
            // SAFETY: the array is longer than stated, so it keeps a final zero.
            unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, device) }.result()
        })
        .map_err(|error| driver_error(format_args!("locate GPU {ordinal}"), error))?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
}
