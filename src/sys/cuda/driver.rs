//! Starting the driver, and describing its GPUs. Nothing here makes a context.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::LazyLock;

use cudarc::driver::sys::CUdevice;

use super::api::{self, Status, api, output_of};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::topology;

const ATTRIBUTE_COMPUTE_MODE: c_uint = 20;
const ATTRIBUTE_HOST_NUMA_ID: c_uint = 134;
const COMPUTE_MODE_PROHIBITED: c_int = 2;

/// Loads the driver, and returns the number of GPUs, which is never zero. Every other use of the
/// driver comes after this.
pub(crate) fn count() -> Result<usize> {
    static COUNT: LazyLock<Result<usize>> = LazyLock::new(|| {
        start().map_err(|why| Error::new(ErrorKind::Gpu, format!("there is no usable GPU: {why}")))
    });
    COUNT.clone()
}

fn start() -> Result<usize, String> {
    api::load()?;
    // SAFETY: the pointer is to a local.
    let count = unsafe {
        (api().cuInit)(0).check().and_then(|()| output_of(|count| (api().cuDeviceGetCount)(count)))
    };
    match count {
        Ok(count @ 1..) => Ok(count as usize),
        Ok(_) | Err(Status::NO_DEVICE) => {
            Err("the driver sees none. Check nvidia-smi and CUDA_VISIBLE_DEVICES.".to_owned())
        }
        Err(Status::STUB_LIBRARY) => Err(format!(
            "{} is the CUDA toolkit's stub library, which is only for linking. Take its directory \
             out of LD_LIBRARY_PATH or ld.so.conf.",
            api::library_path()
        )),
        Err(status) => {
            let cure = status.cure().unwrap_or("Check nvidia-smi.");
            Err(format!("the driver does not start: {status}. {cure}"))
        }
    }
}

/// What the driver tells of a GPU.
pub(crate) struct Properties {
    pub(super) handle: CUdevice,
    pub name: String,
    pub total_bytes: usize,
    /// The GPU's identity in every process and container. Each MIG instance has its own.
    pub uuid: u128,
    /// The nearest NUMA zone, if it is known.
    pub zone: Option<usize>,
}

/// Describes a GPU, or says why it cannot be used.
pub(crate) fn describe(ordinal: usize) -> Result<Properties> {
    count()?;
    let failed = |status: Status| status.into_error(format_args!("query GPU {ordinal}"));
    // SAFETY: each pointer is to a local of the type that the driver writes.
    let (handle, uuid, total_bytes) = unsafe {
        let handle = output_of(|to| (api().cuDeviceGet)(to, ordinal as c_int)).map_err(failed)?;
        let uuid = output_of(|to| (api().cuDeviceGetUuid_v2)(to, handle)).map_err(failed)?;
        let bytes = output_of(|to| (api().cuDeviceTotalMem_v2)(to, handle)).map_err(failed)?;
        (handle, u128::from_be_bytes(uuid), bytes)
    };
    if attribute(handle, ATTRIBUTE_COMPUTE_MODE).map_err(failed)? == COMPUTE_MODE_PROHIBITED {
        let message = format!(
            "GPU {ordinal} has the compute mode PROHIBITED: change that with nvidia-smi -c, or \
             leave it out of CUDA_VISIBLE_DEVICES"
        );
        return Err(Error::new(ErrorKind::Gpu, message));
    }
    let name = text(api().cuDeviceGetName, handle).map_err(failed)?;
    // Drivers before CUDA 12.2 lack the attribute.
    let zone = attribute(handle, ATTRIBUTE_HOST_NUMA_ID).ok().and_then(|id| id.try_into().ok());
    let zone = zone.or_else(|| {
        topology::zone_of_device(&text(api().cuDeviceGetPCIBusId, handle).ok()?.to_lowercase())
    });
    Ok(Properties { handle, name, total_bytes, uuid, zone })
}

fn attribute(gpu: CUdevice, attribute: c_uint) -> Result<c_int, Status> {
    // SAFETY: the pointer is to a local.
    output_of(|value| unsafe { (api().cuDeviceGetAttribute)(value, attribute, gpu) })
}

/// Calls a function of the driver that writes a C string about a GPU.
fn text(
    function: unsafe extern "C" fn(*mut c_char, c_int, CUdevice) -> Status,
    gpu: CUdevice,
) -> Result<String, Status> {
    let mut text = [0u8; 256];
    // SAFETY: the array is longer than stated, so it keeps a final zero.
    unsafe { function(text.as_mut_ptr().cast(), 255, gpu) }.check()?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
}
