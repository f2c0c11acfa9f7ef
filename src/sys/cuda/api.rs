//! The driver's functions, and their results as integers.
//!
//! `cudarc` declares the results as an enum, which lacks the codes of newer drivers. Holding such a
//! code in it is undefined behaviour, so this crate makes its own calls through this table.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUevent, CUstream};

use crate::error::{Error, ErrorKind};

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Status(pub c_uint);

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> Status,)*
        }

        impl Api {
            /// # Safety
            /// The driver's library is present.
            unsafe fn find() -> Result<Self, &'static str> {
                // SAFETY: as the caller promises. The types are those of `cuda.h`, and `cudarc`
                // never unloads the library.
                unsafe {
                    Ok(Self {
                        $($name: *sys::culib().get(stringify!($name)).or(Err(stringify!($name)))?,)*
                    })
                }
            }
        }
    };
}

// The list includes all that `cudarc` calls for a context or a view, since it panics if one is missing.
functions! {
    cuInit(c_uint);
    cuGetErrorName(Status, *mut *const c_char);
    cuGetErrorString(Status, *mut *const c_char);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice);
    cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxSetCurrent(CUcontext);
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamSynchronize(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuEventDestroy_v2(CUevent);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemcpyAsync(u64, u64, usize, CUstream);
}

static API: OnceLock<Api> = OnceLock::new();

/// Loads the driver's library, or says why it cannot.
pub(super) fn load() -> Result<(), String> {
    // SAFETY: loading runs the library's initialisers, which the system vouches for.
    if !unsafe { sys::is_culib_present() } {
        return Err(
            "libcuda.so cannot be loaded. Install NVIDIA's driver, or add its directory to \
             LD_LIBRARY_PATH."
                .to_owned(),
        );
    }
    // SAFETY: it is present.
    let found = unsafe { Api::find() }.map_err(|name| {
        format!(
            "libcuda.so lacks {name}. Install a driver for CUDA 12 or later, and look for a stray \
             copy in LD_LIBRARY_PATH."
        )
    })?;
    API.get_or_init(|| found);
    Ok(())
}

/// The driver's functions.
pub(super) fn api() -> &'static Api {
    API.get().expect("a GPU is opened before it is used")
}

/// Returns the path of the library that was loaded as the driver.
pub(super) fn library_path() -> String {
    // SAFETY: zeros are a `Dl_info`. Its name is that of a library which stays loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(api().cuInit as *const c_void, &raw mut info);
        text_at(info.dli_fname).unwrap_or_else(|| "libcuda.so".to_owned())
    }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn text_at(text: *const c_char) -> Option<String> {
    // SAFETY: as the caller promises.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

impl Status {
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const STUB_LIBRARY: Self = Self(34);
    pub const NO_DEVICE: Self = Self(100);
    pub const NOT_READY: Self = Self(600);
    pub const PEER_ACCESS_ALREADY_ENABLED: Self = Self(704);
    pub const STREAM_CAPTURE_IMPLICIT: Self = Self(906);

    pub fn check(self) -> Result<(), Self> {
        if self.0 == 0 { Ok(()) } else { Err(self) }
    }

    /// Makes the error for a failed driver call. `action` completes "cannot ...".
    #[cold]
    pub fn into_error(self, action: impl fmt::Display) -> Error {
        let kind = if self == Self::OUT_OF_MEMORY { ErrorKind::Memory } else { ErrorKind::Gpu };
        let cure = self.cure().map(|cure| format!(". {cure}")).unwrap_or_default();
        Error::new(kind, format!("cannot {action}: {self}{cure}"))
    }

    /// What to do about it, for the codes whose causes `cuda.h` names.
    pub fn cure(self) -> Option<&'static str> {
        Some(match self.0 {
            46 => {
                "In the compute mode EXCLUSIVE_PROCESS a GPU serves one process: start no more \
                 ranks than GPUs, or use MPS."
            }
            802 => "Start the driver's daemons, such as nvidia-fabricmanager.",
            803 => "libcuda.so and the kernel module are of different versions: reload the module.",
            804 => "Take CUDA's forward-compatibility libraries out of the library path.",
            805 => "Start the MPS daemon, or unset CUDA_MPS_PIPE_DIRECTORY.",
            226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911 => {
                "Earlier GPU work has failed, and CUDA is unusable until the process ends. \
                 compute-sanitizer finds a faulty kernel."
            }
            _ => return None,
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [text, name] = [api().cuGetErrorString, api().cuGetErrorName].map(|describe| {
            let mut text = std::ptr::null();
            // SAFETY: the driver leaves the pointer null, or points it at a static C string.
            unsafe { describe(*self, &raw mut text).check().ok().and_then(|()| text_at(text)) }
        });
        match text.zip(name) {
            Some((text, name)) => write!(f, "{text} ({name})"),
            None => write!(f, "CUDA error {}", self.0),
        }
    }
}

/// Makes a driver call that writes its result through a pointer, and returns that result.
pub(super) fn output_of<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Result<T, Status> {
    let mut output = T::default();
    call(&raw mut output).check().map(|()| output)
}
