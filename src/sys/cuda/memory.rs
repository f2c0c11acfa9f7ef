//! Memory that a GPU can reach, with the work that is pending on it.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaStream, sys};

use super::api::{api, output_of};
use super::context::{Device, with_context};
use super::event::Event;
use super::work::{End, PendingWork, Use, refuse_capture};
use crate::error::Result;
use crate::log::report;
use crate::sys::sync::lock;
use crate::units::Size;

/// Device memory or pinned host memory, which is freed on drop once its work is done. With unified
/// addressing, which every 64-bit Linux driver has, one address serves the host and all GPUs.
///
/// Making or dropping one may wait for every kernel on the GPU.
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
        owner: Arc<dyn Send + Sync>,
    },
}

impl Memory {
    /// Allocates memory on a GPU. It is not stream-ordered, so that CUDA IPC and an RDMA device
    /// would accept it.
    pub fn on_device(device: &'static Device, size: usize) -> Result<Self> {
        // SAFETY: the pointer is to a local. The bytes are only ever read as plain data.
        let allocate = || output_of(|to| unsafe { (api().cuMemAlloc_v2)(to, size) });
        let address = with_context(&device.context, allocate).map_err(|status| {
            status.into_error(format_args!("allocate {} on GPU {}", Size(size), device.ordinal()))
        })?;
        Ok(Self::new(address, size, MemoryKind::Device, device))
    }

    /// Allocates zeroed, pinned host memory. It is not write-combined, which is slow to read.
    pub fn pinned(device: &'static Device, size: usize) -> Result<Self> {
        let allocate = || {
            // SAFETY: the new bytes are ours, and are initialised at once.
            unsafe {
                let start = output_of(|to| {
                    (api().cuMemHostAlloc)(to, size, sys::CU_MEMHOSTALLOC_PORTABLE)
                })?;
                start.cast::<u8>().write_bytes(0, size);
                Ok(start.expose_provenance() as u64)
            }
        };
        let address = with_context(&device.context, allocate)
            .map_err(|status| status.into_error(format_args!("allocate {} pinned", Size(size))))?;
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
        let register =
            || unsafe { (api().cuMemHostRegister_v2)(start.cast(), size, flags) }.check();
        with_context(&device.context, register)
            .map_err(|status| status.into_error(format_args!("pin {} for CUDA", Size(size))))?;
        let kind = MemoryKind::Registered { owner };
        Ok(Self::new(start.expose_provenance() as u64, size, kind, device))
    }

    fn new(address: u64, size: usize, kind: MemoryKind, device: &'static Device) -> Self {
        Self { address, size, kind, device, work: Mutex::default() }
    }

    /// Returns the events of the work that has not finished yet, or has failed.
    pub fn pending(&self) -> Result<Vec<Event>> {
        lock(&self.work).before(Use::Write)
    }

    /// Returns true if no work is pending, and an error if its end cannot be known.
    pub fn is_idle(&self) -> Result<bool> {
        self.pending()?.iter().try_fold(true, |is_idle, work| Ok(is_idle && work.query()?))
    }

    /// Returns true if some work has no event, so that the memory can never be used again.
    pub fn has_untracked_work(&self) -> bool {
        lock(&self.work).untracked.is_some()
    }

    /// Waits for all work. After a failure, the work still counts as pending.
    pub fn synchronize(&self) -> Result<()> {
        self.wait_before(Use::Write)
    }

    fn wait_before(&self, next: Use) -> Result<()> {
        let earlier = lock(&self.work).before(next)?;
        earlier.iter().try_for_each(Event::wait)
    }

    /// Makes the stream's later work wait until this use is safe.
    fn order_before(&self, next: Use, stream: &CudaStream) -> Result<()> {
        let earlier = lock(&self.work).before(next)?;
        earlier.iter().try_for_each(|event| event.precede(stream))
    }

    /// Waits until no GPU writes this pinned memory, and returns its bytes.
    pub fn bytes(&self) -> Result<&[u8]> {
        assert!(matches!(self.kind, MemoryKind::Pinned));
        self.wait_before(Use::Read)?;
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
        self.track(Use::Read, stream, f)
    }

    /// Gives the address to `f`, which queues any work on `stream`, behind all earlier work.
    pub fn write_on<R>(&mut self, stream: &CudaStream, f: impl FnOnce(u64) -> R) -> Result<R> {
        self.track(Use::Write, stream, f)
    }

    /// Runs `queue`, and notes the work that it queued, even if it panics half-way.
    fn track<R>(&self, kind: Use, stream: &CudaStream, queue: impl FnOnce(u64) -> R) -> Result<R> {
        refuse_capture(stream)?;
        self.order_before(kind, stream)?;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| queue(self.address)));
        let end = End::of(stream);
        lock(&self.work).add(kind, &end);
        let value = outcome.unwrap_or_else(|panic| panic::resume_unwind(panic));
        end.into_event().map(|_| value)
    }

    /// Queues a copy of a part of `source` to the offset `at`. Returns the event of its completion.
    pub fn copy_from(
        &mut self,
        at: usize,
        (source, part): (&Self, Range<usize>),
        stream: &CudaStream,
    ) -> Result<Event> {
        let (to, from) = (self.locate(at, part.len()), source.locate(part.start, part.len()));
        refuse_capture(stream)?;
        self.order_before(Use::Write, stream)?;
        source.order_before(Use::Read, stream)?;
        // SAFETY: both ranges are in bounds, and noting the end keeps them from other use.
        let end = unsafe { copy(to, from, part.len(), stream) }?;
        lock(&source.work).add(Use::Read, &end);
        lock(&self.work).add(Use::Write, &end);
        end.into_event()
    }

    /// Copies as `copy_from` does, but within the host's memory, and at once on the CPU.
    pub fn copy_on_host(&mut self, at: usize, (source, part): (&Self, Range<usize>)) -> Result<()> {
        assert!(!self.is_on_device() && !source.is_on_device());
        self.locate(at, part.len());
        source.locate(part.start, part.len());
        self.synchronize()?;
        source.wait_before(Use::Read)?;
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
        let end = unsafe { copy(to, from, bytes.len(), &self.device.inbound) }?;
        self.finish(Use::Write, end)
    }

    /// Fills `bytes` from the start of this memory, and waits for the copy.
    pub fn download(&self, bytes: &mut [u8]) -> Result<()> {
        let (to, from) = (bytes.as_mut_ptr().expose_provenance(), self.locate(0, bytes.len()));
        self.wait_before(Use::Read)?;
        // SAFETY: as in `upload`.
        let end = unsafe { copy(to as u64, from, bytes.len(), &self.device.outbound) }?;
        self.finish(Use::Read, end)
    }

    /// Waits for work that was just queued. If that fails, the work stays pending.
    fn finish(&self, kind: Use, end: End) -> Result<()> {
        if let End::At(done) = &end
            && done.wait().is_ok()
        {
            return Ok(());
        }
        lock(&self.work).add(kind, &end);
        end.into_event()?.wait()
    }

    pub(super) fn locate(&self, offset: usize, len: usize) -> u64 {
        assert!(offset <= self.size && len <= self.size - offset, "a range outside its memory");
        self.address + offset as u64
    }
}

/// Queues a copy, and returns its end.
///
/// # Safety
/// Both ranges are valid, and used by nothing that conflicts, until then.
unsafe fn copy(to: u64, from: u64, len: usize, stream: &CudaStream) -> Result<End> {
    if len > 0 {
        // SAFETY: as the caller promises.
        let queue = || unsafe { (api().cuMemcpyAsync)(to, from, len, stream.cu_stream()) }.check();
        with_context(stream.context(), queue).map_err(|status| {
            status.into_error(format_args!(
                "copy {} on GPU {}",
                Size(len),
                stream.context().ordinal()
            ))
        })?;
    }
    Ok(End::of(stream))
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and this runs only once no work on it is left.
        let free = || unsafe {
            match self.kind {
                MemoryKind::Device => (api().cuMemFree_v2)(self.address),
                MemoryKind::Pinned => (api().cuMemFreeHost)(self.host(0).cast()),
                MemoryKind::Registered { .. } => (api().cuMemHostUnregister)(self.host(0).cast()),
            }
        };
        let freed = self.synchronize().and_then(|()| {
            with_context(&self.device.context, || free().check())
                .map_err(|status| status.into_error("give memory back"))
        });
        if let Err(error) = freed {
            report!(warn, "{} stay with CUDA until the process ends: {error}", Size(self.size));
            // A GPU may still use the pages.
            if let MemoryKind::Registered { owner } = &self.kind {
                std::mem::forget(owner.clone());
            }
        }
    }
}
