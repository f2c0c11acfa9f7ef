//! Which driver the tests run on, and what they need of it beyond rankwire's interface.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, mpsc};
use std::time::Duration;
use std::{env, thread};

use rankwire::gpu::cudarc::driver::sys::{self, CUpointer_attribute};
use rankwire::gpu::cudarc::driver::{CudaStream, CudaViewMut, DevicePtrMut, result};
use rankwire::gpu::{Gpu, Limit, pinned_budget};
use tempfile::TempDir;

use crate::common::suite::compute_until;
use crate::common::{Outcome, with_time_limit};

/// Two errors that a program can recover from.
pub const OUT_OF_MEMORY: u32 = 2;
pub const OPERATING_SYSTEM: u32 = 304;

pub fn is_real() -> bool {
    match env::var("TEST_GPU").as_deref() {
        Ok("real") => true,
        Err(_) => false,
        Ok(other) => panic!("TEST_GPU is {other:?}: it can only be `real`"),
    }
}

/// Straight to the terminal: the test harness hides what a passing test prints.
pub fn skip(what: &str) -> Outcome {
    Ok(std::io::stderr().write_all(format!("\nSKIPPED: {what}\n").as_bytes())?)
}

/// The stand-in's library, which Cargo builds beside this test.
pub fn stand_in_library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libcuda_stand_in.so")
}

/// Makes a folder for `LD_LIBRARY_PATH`, in which `library` is the driver.
pub fn folder_with_driver(library: &Path) -> TempDir {
    let folder = TempDir::with_prefix("cuda-").unwrap();
    std::os::unix::fs::symlink(library, folder.path().join("libcuda.so")).unwrap();
    folder
}

/// Loads the stand-in, unless the run is on a real GPU. A later search for its name then finds it.
pub fn load() {
    static LOAD: Once = Once::new();
    LOAD.call_once(|| {
        if !is_real() {
            let path = CString::new(stand_in_library().into_os_string().into_vec());
            // SAFETY: it is a C string, and the library has no initialisers of its own.
            assert!(!unsafe { libc::dlopen(path.unwrap().as_ptr(), libc::RTLD_NOW) }.is_null());
        }
    });
    assert_eq!(Gpu::new(0).unwrap().name().contains("stand-in"), !is_real());
}

pub fn is_installed() -> bool {
    // SAFETY: it loads the system's driver, if there is one.
    unsafe { sys::is_culib_present() }
}

/// Budgets and the stand-in's counts belong to the whole process, so tests take turns.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a test with GPU 0, and then checks that it left nothing behind.
pub fn with_gpu(body: impl FnOnce(Gpu) -> Outcome + Send + 'static) {
    let _turn = turn();
    load();
    with_time_limit(|| {
        let gpu = Gpu::new(0)?;
        gpu.budget().set_limit(Limit::Fraction(1.0))?;
        pinned_budget().set_limit(Limit::Fraction(0.5))?;
        body(gpu).map(|()| expect_clean_end())
    });
}

/// Checks that a test has waited out no gate, and left nothing behind. A helper thread may still be
/// letting go of something.
pub fn expect_clean_end() {
    let timed_out = std::mem::take(&mut *A_GATE_TIMED_OUT.lock().unwrap());
    assert!(!timed_out, "the test waited for work behind its own gate");
    let gpus = (0..Gpu::count().unwrap().min(2)).map(|ordinal| Gpu::new(ordinal).unwrap());
    let budgets: Vec<_> = gpus.map(Gpu::budget).chain([pinned_budget()]).collect();
    compute_until(|| budgets.iter().all(|budget| budget.usage().shares.is_empty()));
    if let Some(stand_in) = StandIn::get() {
        compute_until(|| matches!(stand_in.counts(), Counts { ranges: 0, events: 0, .. }));
    }
}

/// The stand-in's controls.
#[derive(Clone, Copy)]
pub struct StandIn(());

#[derive(Default)]
#[repr(C)]
pub struct Counts {
    /// Allocations and registrations.
    pub ranges: usize,
    pub events: usize,
    pub copies_queued: usize,
    /// By copies that touched pinned memory, and no pageable memory.
    pub pinned_bytes_copied: usize,
    /// By copies that stayed on the GPUs.
    pub device_bytes_copied: usize,
    /// Calls that waited for all work on a GPU: those that allocate, free, pin or map memory.
    pub blocking_calls: usize,
    pub failures_to_come: usize,
}

impl StandIn {
    pub fn get() -> Option<Self> {
        (!is_real()).then_some(Self(()))
    }

    /// # Safety
    /// `F` is the function's type.
    unsafe fn function<F: Copy>(self, name: &str) -> F {
        // SAFETY: as the caller promises. The library is never unloaded.
        unsafe { *sys::culib().get::<F>(name).unwrap() }
    }

    /// Makes one call of `function` fail, after so many more have succeeded. A sticky error
    /// stays until the process ends.
    pub fn fail(self, function: &CStr, successes: usize, error: u32) {
        // SAFETY: that is its type.
        let fail: extern "C" fn(*const c_char, usize, u32) =
            unsafe { self.function("stand_in_fail") };
        fail(function.as_ptr(), successes, error);
    }

    /// Stops all streams, or lets them go on.
    pub fn pause(self, is_paused: bool) {
        // SAFETY: that is its type.
        (unsafe { self.function::<extern "C" fn(bool)>("stand_in_pause") })(is_paused);
    }

    pub fn counts(self) -> Counts {
        let mut counts = Counts::default();
        // SAFETY: that is its type.
        (unsafe { self.function::<extern "C" fn(&mut Counts)>("stand_in_count") })(&mut counts);
        counts
    }
}

/// A gate opens by itself in the end, so that a deadlock fails one test and not all that follow.
static A_GATE_TIMED_OUT: Mutex<bool> = Mutex::new(false);

/// Holds back the later work of a stream until it is dropped, as an NCCL kernel does that waits for
/// another rank. Meanwhile, allocating or freeing may block.
pub struct Gate {
    _opener: mpsc::Sender<()>,
}

impl Gate {
    pub fn shut(stream: &CudaStream) -> Outcome<Self> {
        extern "C" fn wait(opened: *mut c_void) {
            // SAFETY: it is the box that was leaked for this one call.
            let opened = unsafe { Box::from_raw(opened.cast::<mpsc::Receiver<()>>()) };
            if opened.recv_timeout(Duration::from_secs(15)) == Err(RecvTimeoutError::Timeout) {
                *A_GATE_TIMED_OUT.lock().unwrap() = true;
            }
        }
        let (opener, opened) = mpsc::channel();
        stream.context().bind_to_thread()?;
        let opened: *mut mpsc::Receiver<()> = Box::into_raw(Box::new(opened));
        // SAFETY: the stream is alive, and `wait` makes no CUDA call.
        unsafe { result::stream::launch_host_function(stream.cu_stream(), wait, opened.cast()) }?;
        Ok(Self { _opener: opener })
    }

    /// For a test whose own thread is about to block behind the gate.
    pub fn open_soon(self) {
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(50));
            drop(self);
        });
    }
}

/// A kernel that adds one to each word.
pub struct AddOne(sys::CUfunction);

impl AddOne {
    pub fn load(gpu: Gpu) -> Outcome<Self> {
        let source = CString::new(include_str!("add_one.ptx"))?;
        gpu.context().bind_to_thread()?;
        // SAFETY: it is a C string, and the module is never unloaded.
        Ok(Self(unsafe {
            let module = result::module::load_data(source.as_ptr().cast())?;
            result::module::get_function(module, c"add_one".into())?
        }))
    }

    pub fn launch(&self, stream: &Arc<CudaStream>, mut words: CudaViewMut<'_, u32>) -> Outcome {
        let count = words.len() as u32;
        let (address, _in_use) = words.device_ptr_mut(stream);
        self.launch_at(stream, address, count)
    }

    /// Launches it on an address where there is no memory, which is a sticky error.
    pub fn fault(&self, stream: &CudaStream) -> Outcome {
        self.launch_at(stream, 0, 1)
    }

    fn launch_at(&self, stream: &CudaStream, mut address: u64, mut count: u32) -> Outcome {
        let (grid, block) = ((count.div_ceil(256), 1, 1), (256, 1, 1));
        let arguments = &mut [(&raw mut address).cast(), (&raw mut count).cast()];
        stream.context().bind_to_thread()?;
        // SAFETY: those are the kernel's arguments, and it stays within `count`.
        Ok(unsafe { result::launch_kernel(self.0, grid, block, 0, stream.cu_stream(), arguments) }?)
    }
}

/// A capture of a graph in the global mode, which is PyTorch's default.
pub struct Capture<'a>(&'a CudaStream);

impl<'a> Capture<'a> {
    pub fn begin(stream: &'a CudaStream) -> Outcome<Self> {
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        Ok(Self(stream))
    }

    /// Returns the number of the graph's nodes, or an error if the capture was broken.
    pub fn end(self) -> Outcome<usize> {
        let mut nodes = 0;
        // SAFETY: the stream is alive, and the graph is not used after its destruction.
        unsafe {
            let graph = result::stream::end_capture(self.0.cu_stream())?;
            sys::cuGraphGetNodes(graph, std::ptr::null_mut(), &raw mut nodes).result()?;
            sys::cuGraphDestroy(graph).result()?;
        }
        Ok(nodes)
    }
}

/// Allocates and frees with the driver alone, in the thread's own context and capture mode.
pub fn allocate_and_free() -> Outcome {
    // SAFETY: the memory is freed once, unused.
    Ok(unsafe { result::free_sync(result::malloc_sync(256)?) }?)
}

/// Returns true if this process has made the GPU's primary context.
pub fn has_context(ordinal: usize) -> bool {
    let (mut flags, mut is_active) = (0, 0);
    // SAFETY: the pointers are to locals.
    let status = unsafe {
        sys::cuDevicePrimaryCtxGetState(ordinal as i32, &raw mut flags, &raw mut is_active)
    };
    status.result().unwrap();
    is_active != 0
}

fn attribute(address: u64, attribute: CUpointer_attribute) -> Option<u32> {
    let mut value = 0u32;
    // SAFETY: both attributes that are asked for have four bytes.
    let status = unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), attribute, address) };
    status.result().ok().map(|()| value)
}

/// Where the driver says that device memory is.
pub fn gpu_of(address: u64) -> usize {
    attribute(address, CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL).unwrap() as usize
}

/// It needs a current context.
pub fn is_pinned(start: *const u8) -> bool {
    attribute(start.addr() as u64, CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == Some(1)
}
