//! Memory that a GPU can reach, with the work that is pending on it.

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaStream, result, sys};

use super::context::{Device, with_context};
use super::driver::driver_error;
use super::event::Event;
use crate::error::Result;
use crate::log::report;
use crate::sys::sync::lock;
use crate::units::Size;

/// Device memory or pinned host memory, which is freed on drop once its work is done. With unified
/// addressing, which every 64-bit Linux driver has, one address serves the host and all GPUs.
pub(crate) struct Memory {
    address: u64,
    size: usize,
    kind: MemoryKind,
    device: &'static Device,
    work: Mutex<PendingWork>,
}

enum MemoryKind {
    Device,
    Pinned,
    /// Pages of another owner, which are kept mapped. Other processes may write them.
    Registered {
        _owner: Arc<dyn Send + Sync>,
    },
}

/// The work that is queued on some memory. A write waits for all earlier work, and so replaces it
/// here.
#[derive(Default)]
struct PendingWork {
    write: Option<Event>,
    reads: VecDeque<Event>,
}

impl Memory {
    /// Allocates memory on a GPU. It is not stream-ordered, so that CUDA IPC and an RDMA device
    /// would accept it.
    pub fn on_device(device: &'static Device, size: usize) -> Result<Self> {
        // SAFETY: the bytes are only ever read as plain data.
        let address = with_context(&device.context, || unsafe { result::malloc_sync(size) });
        let address = address.map_err(|error| {
            driver_error(format_args!("allocate {} on GPU {}", Size(size), device.ordinal()), error)
        })?;
        Ok(Self::new(address, size, MemoryKind::Device, device))
    }

    /// Allocates zeroed, pinned host memory. It is not write-combined, which is slow to read.
    pub fn pinned(device: &'static Device, size: usize) -> Result<Self> {
        let allocate = || {
            // SAFETY: the new bytes are ours, and are initialised at once.
            unsafe {
                let start = result::malloc_host(size, sys::CU_MEMHOSTALLOC_PORTABLE)?;
                start.cast::<u8>().write_bytes(0, size);
                Ok(start.expose_provenance() as u64)
            }
        };
        let address = with_context(&device.context, allocate)
            .map_err(|error| driver_error(format_args!("allocate {} pinned", Size(size)), error))?;
        Ok(Self::new(address, size, MemoryKind::Pinned, device))
    }

    /// Pins the pages of a range, for all GPUs.
    ///
    /// # Safety
    /// `owner` keeps those very pages mapped and writable. Nobody has a reference to the bytes of
    /// a copy that is made through the result.
    pub unsafe fn register(
        device: &'static Device,
        start: NonNull<u8>,
        size: usize,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        let (start, flags) = (start.as_ptr(), sys::CU_MEMHOSTREGISTER_PORTABLE);
        // SAFETY: the range stays mapped until `drop` has undone this.
        let register = || unsafe { sys::cuMemHostRegister_v2(start.cast(), size, flags) }.result();
        with_context(&device.context, register)
            .map_err(|error| driver_error(format_args!("pin {} for CUDA", Size(size)), error))?;
        let kind = MemoryKind::Registered { _owner: owner };
        Ok(Self::new(start.expose_provenance() as u64, size, kind, device))
    }

    fn new(address: u64, size: usize, kind: MemoryKind, device: &'static Device) -> Self {
        Self { address, size, kind, device, work: Mutex::default() }
    }

    /// Returns the events of the work that has not finished yet, or has failed.
    pub fn pending(&self) -> Vec<Event> {
        let work = &mut *lock(&self.work);
        work.write.take_if(|write| write.is_complete());
        work.reads.retain(|read| !read.is_complete());
        work.write.iter().chain(&work.reads).cloned().collect()
    }

    /// Waits for all work. A failure ends the work too, and is reported once.
    pub fn synchronize(&mut self) -> Result<()> {
        let PendingWork { write, reads } = std::mem::take(&mut *lock(&self.work));
        write.iter().chain(&reads).map(Event::wait).fold(Ok(()), Result::and)
    }

    fn last_write(&self) -> Option<Event> {
        lock(&self.work).write.clone()
    }

    /// Waits until no GPU writes this pinned memory, and returns its bytes.
    pub fn bytes(&self) -> Result<&[u8]> {
        assert!(matches!(self.kind, MemoryKind::Pinned));
        self.last_write().iter().try_for_each(Event::wait)?;
        // SAFETY: initialised and ours, and a new write needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.host(0), self.size) })
    }

    /// Waits until no GPU uses this pinned memory, and returns its bytes.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        assert!(matches!(self.kind, MemoryKind::Pinned));
        self.synchronize()?;
        // SAFETY: initialised and ours alone.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.host(0), self.size) })
    }

    fn host(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address as usize + offset)
    }

    /// Gives the address to `f`, which queues reads on `stream`, behind the last write.
    pub fn read_on<R>(&self, stream: &CudaStream, f: impl FnOnce(u64) -> R) -> Result<R> {
        self.last_write().iter().try_for_each(|write| write.precede(stream))?;
        track(stream, || f(self.address), |done| self.add_read(done))
    }

    /// Gives the address to `f`, which queues any work on `stream`, behind all earlier work.
    pub fn write_on<R>(&mut self, stream: &CudaStream, f: impl FnOnce(u64) -> R) -> Result<R> {
        self.pending().iter().try_for_each(|earlier| earlier.precede(stream))?;
        track(stream, || f(self.address), |done| self.set_write(done))
    }

    fn add_read(&self, done: Event) {
        let reads = &mut lock(&self.work).reads;
        while reads.pop_front_if(|read| read.is_complete()).is_some() {}
        reads.push_back(done);
    }

    fn set_write(&self, done: Event) {
        *lock(&self.work) = PendingWork { write: Some(done), reads: VecDeque::new() };
    }

    /// Queues a copy of a part of `source` to the offset `at`. Returns the event of its completion.
    pub fn copy_from(
        &mut self,
        at: usize,
        (source, part): (&Self, Range<usize>),
        stream: &CudaStream,
    ) -> Result<Event> {
        let (to, from) = (self.locate(at, part.len()), source.locate(part.start, part.len()));
        let earlier = self.pending().into_iter().chain(source.last_write());
        earlier.into_iter().try_for_each(|event| event.precede(stream))?;
        // SAFETY: both ranges are in bounds, and the event keeps them from other use.
        let done = unsafe { copy(to, from, part.len(), stream) }?;
        source.add_read(done.clone());
        self.set_write(done.clone());
        Ok(done)
    }

    /// Copies as `copy_from` does, but within the host's memory, and at once on the CPU.
    pub fn copy_on_host(&mut self, at: usize, (source, part): (&Self, Range<usize>)) -> Result<()> {
        assert!(!self.is_on_device() && !source.is_on_device());
        self.locate(at, part.len());
        source.locate(part.start, part.len());
        self.synchronize()?;
        source.last_write().iter().try_for_each(Event::wait)?;
        // SAFETY: both ranges are mapped and in bounds, and no GPU or reference conflicts.
        unsafe { ptr::copy(source.host(part.start), self.host(at), part.len()) };
        Ok(())
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self.kind, MemoryKind::Device)
    }

    /// Copies `bytes` to the start of this memory, and waits for the copy.
    pub fn upload(&mut self, bytes: &[u8]) -> Result<()> {
        let (to, from) = (self.locate(0, bytes.len()), bytes.as_ptr().expose_provenance() as u64);
        self.synchronize()?;
        // SAFETY: in bounds, and the slice is borrowed until the copy has ended.
        unsafe { copy(to, from, bytes.len(), &self.device.inbound) }?.wait()
    }

    /// Fills `bytes` from the start of this memory, and waits for the copy.
    pub fn download(&self, bytes: &mut [u8]) -> Result<()> {
        let (to, from) = (bytes.as_mut_ptr().expose_provenance(), self.locate(0, bytes.len()));
        self.last_write().iter().try_for_each(Event::wait)?;
        // SAFETY: as in `upload`.
        unsafe { copy(to as u64, from, bytes.len(), &self.device.outbound) }?.wait()
    }

    pub(super) fn locate(&self, offset: usize, len: usize) -> u64 {
        assert!(offset <= self.size && len <= self.size - offset, "a range outside its memory");
        self.address + offset as u64
    }
}

/// Queues a copy, and returns the event of its completion.
///
/// # Safety
/// Both ranges are valid, and used by nothing that conflicts, until the event.
unsafe fn copy(to: u64, from: u64, len: usize, stream: &CudaStream) -> Result<Event> {
    if len > 0 {
        // SAFETY: as the caller promises.
        let queue = || unsafe { sys::cuMemcpyAsync(to, from, len, stream.cu_stream()) }.result();
        with_context(stream.context(), queue).map_err(|error| {
            driver_error(
                format_args!("copy {} on GPU {}", Size(len), stream.context().ordinal()),
                error,
            )
        })?;
    }
    record_event(stream)
}

/// Records an event after the stream's work. If that fails, it waits for the work before it returns
/// the error.
fn record_event(stream: &CudaStream) -> Result<Event> {
    // SAFETY: the stream is alive.
    let drain = || unsafe { result::stream::synchronize(stream.cu_stream()) };
    Event::after(stream).inspect_err(|_| _ = with_context(stream.context(), drain))
}

/// Runs `queue`, and passes `note` an event after the work that it queued, even if it panics
/// half-way.
fn track<R>(stream: &CudaStream, queue: impl FnOnce() -> R, note: impl FnOnce(Event)) -> Result<R> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(queue));
    let noted = record_event(stream).map(note);
    let value = outcome.unwrap_or_else(|panic| panic::resume_unwind(panic));
    noted.map(|()| value)
}

impl Drop for Memory {
    fn drop(&mut self) {
        let settled = self.synchronize();
        // SAFETY: the memory is ours, and no work on it is left.
        let free = || unsafe {
            match self.kind {
                MemoryKind::Device => result::free_sync(self.address),
                MemoryKind::Pinned => result::free_host(self.host(0).cast()),
                MemoryKind::Registered { .. } => {
                    sys::cuMemHostUnregister(self.host(0).cast()).result()
                }
            }
        };
        let freed = with_context(&self.device.context, free)
            .map_err(|error| driver_error(format_args!("give {} back", Size(self.size)), error));
        if let Err(error) = settled.and(freed) {
            report!(warn, "{error}");
        }
    }
}
