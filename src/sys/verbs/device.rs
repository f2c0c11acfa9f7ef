//! Devices, and memory registered with them.

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, mem, slice};

use super::ffi::{self, check_pointer, check_status, thread_safe};
use crate::sys::mapping::Mapping;

thread_safe!(Device, Registration);

/// The access flag that lets the device's writes to memory pass each other on PCIe, which some CPUs
/// need for full bandwidth. Completions still follow their data. It is newer than the bindings.
const IBV_ACCESS_RELAXED_ORDERING: i32 = 1 << 20;

/// An open device with its protection domain.
pub(crate) struct Device {
    pub(super) context: NonNull<ffi::ibv_context>,
    pub(super) domain: NonNull<ffi::ibv_pd>,
    pub name: String,
    pub(super) port_count: u8,
    pub max_queue_pairs: usize,
    pub max_send_requests: usize,
    pub max_receive_requests: usize,
    pub max_completions: usize,
    /// The most RDMA reads in flight on one queue pair, in either direction.
    pub max_reads: u8,
    /// The number of registrations so far. Accesses are relaxed, since the count guards nothing.
    registrations: AtomicU64,
}

/// Calls `f` with the devices that libibverbs lists.
pub(super) fn with_devices<R>(f: impl FnOnce(&[&ffi::ibv_device]) -> R) -> R {
    let mut count = 0;
    // SAFETY: `count` is a valid place. Null means no device: a kernel without RDMA gives ENOSYS.
    let list = unsafe { ffi::ibv_get_device_list(&mut count) };
    if list.is_null() {
        return f(&[]);
    }
    // SAFETY: the list holds `count` valid devices until it is freed below.
    let result = f(unsafe { slice::from_raw_parts(list.cast(), count as usize) });
    // SAFETY: `f` cannot have kept a reference, and a device that was opened stays valid.
    unsafe { ffi::ibv_free_device_list(list) };
    result
}

pub(super) fn text(field: &[c_char]) -> String {
    let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(field)).unwrap_or_default();
    name.to_string_lossy().into_owned()
}

impl Device {
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        // Before Linux 5.12, a fork makes the driver's own queues copy-on-write unless this is called.
        // It fails if another library has registered memory without it, and nothing can be done then.
        // SAFETY: it has no preconditions.
        unsafe { ffi::ibv_fork_init() };
        with_devices(|devices| {
            let raw = devices.iter().find(|raw| text(&raw.name) == name);
            let device = Self::open_raw(raw.ok_or(io::ErrorKind::NotFound)?)?;
            device.set_events_nonblocking().map(|()| Arc::new(device))
        })
    }

    pub(super) fn open_raw(raw: &ffi::ibv_device) -> io::Result<Self> {
        // SAFETY: the device comes from a list that has not been freed.
        let context =
            check_pointer(unsafe { ffi::ibv_open_device(std::ptr::from_ref(raw).cast_mut()) })?;
        let rest = attributes(context).and_then(|limits| {
            // SAFETY: the context is open.
            Ok((limits, check_pointer(unsafe { ffi::ibv_alloc_pd(context.as_ptr()) })?))
        });
        let (limits, domain) = rest.inspect_err(|_| {
            // SAFETY: nothing was made on the context.
            unsafe { ffi::ibv_close_device(context.as_ptr()) };
        })?;
        Ok(Self {
            context,
            domain,
            name: text(&raw.name),
            port_count: limits.phys_port_cnt,
            max_queue_pairs: limits.max_qp as usize,
            max_send_requests: limits.max_qp_wr as usize,
            max_receive_requests: limits.max_srq_wr as usize,
            max_completions: limits.max_cqe as usize,
            max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, 16) as u8,
            registrations: AtomicU64::new(0),
        })
    }

    fn set_events_nonblocking(&self) -> io::Result<()> {
        // SAFETY: the context is open, and so is its descriptor.
        let events = unsafe { BorrowedFd::borrow_raw(self.context.as_ref().async_fd) };
        Ok(rustix::io::ioctl_fionbio(events, true)?)
    }

    pub fn registrations(&self) -> u64 {
        self.registrations.load(Ordering::Relaxed)
    }

    /// Registers a range for this device's own reads and writes, and for the `remote` access.
    pub fn register(
        self: &Arc<Self>,
        memory: &Arc<Mapping>,
        offset: usize,
        len: usize,
        remote: RemoteAccess,
    ) -> io::Result<Registration> {
        use ffi::ibv_access_flags as Access;
        let access = match remote {
            RemoteAccess::None => Access::IBV_ACCESS_LOCAL_WRITE,
            RemoteAccess::Read => Access::IBV_ACCESS_LOCAL_WRITE | Access::IBV_ACCESS_REMOTE_READ,
            RemoteAccess::ReadAndWrite => {
                Access::IBV_ACCESS_LOCAL_WRITE
                    | Access::IBV_ACCESS_REMOTE_READ
                    | Access::IBV_ACCESS_REMOTE_WRITE
            }
        };
        let start = memory.at(offset, len).as_ptr().cast();
        // SAFETY: the range is mapped, and stays so as long as the registration.
        let attempt = |extra| unsafe {
            check_pointer(ffi::ibv_reg_mr(
                self.domain.as_ptr(),
                start,
                len,
                access.0 as i32 | extra,
            ))
        };
        let region = match remote {
            // A put ends with a read, which must not pass its writes.
            RemoteAccess::ReadAndWrite => attempt(0),
            // A library that is older than the flag refuses it.
            _ => attempt(IBV_ACCESS_RELAXED_ORDERING).or_else(|error| match error.kind() {
                io::ErrorKind::InvalidInput => attempt(0),
                _ => Err(error),
            }),
        }?;
        self.registrations.fetch_add(1, Ordering::Relaxed);
        let (memory, range) = (memory.clone(), offset..offset + len);
        Ok(Registration { region, memory, range, _device: self.clone() })
    }
}

fn attributes(context: NonNull<ffi::ibv_context>) -> io::Result<ffi::ibv_device_attr> {
    // SAFETY: all-zero bytes are a valid `ibv_device_attr`.
    let mut attr = unsafe { mem::zeroed() };
    // SAFETY: the callers' contexts are open, and `attr` is a valid place.
    check_status(unsafe { ffi::ibv_query_device(context.as_ptr(), &mut attr) })?;
    Ok(attr)
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every child held this device, so none is left.
        unsafe {
            ffi::ibv_dealloc_pd(self.domain.as_ptr());
            ffi::ibv_close_device(self.context.as_ptr());
        }
    }
}

/// What other hosts may do with registered memory, given its key.
#[derive(Clone, Copy)]
pub(crate) enum RemoteAccess {
    None,
    Read,
    ReadAndWrite,
}

/// A memory region: a range that a device may use.
pub(crate) struct Registration {
    region: NonNull<ffi::ibv_mr>,
    memory: Arc<Mapping>,
    range: Range<usize>,
    _device: Arc<Device>,
}

impl Registration {
    pub fn local_key(&self) -> u32 {
        // SAFETY: the region lives as long as `self`.
        unsafe { self.region.as_ref().lkey }
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region lives as long as `self`.
        unsafe { self.region.as_ref().rkey }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the region is ours, and is not used again.
        unsafe { ffi::ibv_dereg_mr(self.region.as_ptr()) };
        // After `ibv_fork_init`, that call lets children inherit the pages.
        self.memory.keep_from_children(self.range.start, self.range.len());
    }
}
