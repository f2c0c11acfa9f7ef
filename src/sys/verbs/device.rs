//! Devices, their ports, and memory registered with them.

use std::ffi::{CStr, c_char};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io, mem, slice};

use super::ffi::{self, check_pointer, check_status, thread_safe};
use crate::sys::mapping::Mapping;

thread_safe!(Device, Registration);

const LINK_LAYER_ETHERNET: u8 = 2;
const IBV_QPF_GRH_REQUIRED: u8 = 1;

/// A port of a device, as it was when listed.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub device: String,
    pub number: u8,
    pub active: bool,
    /// Whether the port's packets need a global routing header, as on RoCE and on some virtual
    /// functions.
    pub needs_grh: bool,
    pub max_message_bytes: u32,
    pub zone: Option<usize>,
    pub lid: u16,
    /// The active MTU, as an `enum ibv_mtu`. A larger value is a larger MTU.
    pub mtu: u32,
    /// The entries of the port's GID table that are in use.
    pub gids: Vec<Gid>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gid {
    pub index: u8,
    pub raw: [u8; 16],
    pub kind: GidKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// An open device with its protection domain.
pub(crate) struct Device {
    pub(super) context: NonNull<ffi::ibv_context>,
    pub(super) domain: NonNull<ffi::ibv_pd>,
    pub name: String,
    pub max_queue_pairs: usize,
    pub max_send_requests: usize,
    pub max_receive_requests: usize,
    pub max_completions: usize,
    /// The most RDMA reads in flight on one queue pair, in either direction.
    pub max_reads: u8,
    /// The number of registrations so far. Accesses are relaxed, since the count guards nothing.
    registrations: AtomicU64,
}

/// Calls `f` with the devices that speak the InfiniBand transport, which RoCE does and iWARP not.
fn with_devices<R>(f: impl FnOnce(&mut dyn Iterator<Item = &ffi::ibv_device>) -> R) -> R {
    let mut count = 0;
    // SAFETY: `count` is a valid place. Null means no device: a kernel without RDMA gives ENOSYS.
    let list = unsafe { ffi::ibv_get_device_list(&mut count) };
    if list.is_null() {
        return f(&mut std::iter::empty());
    }
    // SAFETY: the list holds `count` valid devices until it is freed below.
    let devices = unsafe { slice::from_raw_parts(list.cast::<&ffi::ibv_device>(), count as usize) };
    let is_usable = |device: &&ffi::ibv_device| {
        device.transport_type == ffi::ibv_transport_type::IBV_TRANSPORT_IB
    };
    let result = f(&mut devices.iter().copied().filter(is_usable));
    // SAFETY: `f` cannot have kept a reference, and a device that was opened stays valid.
    unsafe { ffi::ibv_free_device_list(list) };
    result
}

fn text(field: &[c_char]) -> String {
    let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(field)).unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Lists the ports of every device. A device that cannot be queried gives the reason instead.
pub(crate) fn list_ports() -> Vec<Result<Port, String>> {
    with_devices(|devices| {
        let describe = |raw| match Device::open_raw(raw)
            .and_then(|device| device.ports(&text(&raw.ibdev_path)))
        {
            Ok(ports) => ports.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(format!("{} cannot be opened ({error})", text(&raw.name)))],
        };
        devices.flat_map(describe).collect()
    })
}

/// Describes the devices that the kernel has although no port is listed, and the cure.
pub(crate) fn hidden_devices() -> Option<String> {
    let entries = fs::read_dir("/sys/class/infiniband").ok()?.flatten();
    let names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    (!names.is_empty()).then(|| {
        format!(
            "the kernel has {}, but libibverbs lists no InfiniBand or RoCE device. Install \
             ibverbs-providers, load ib_uverbs, and give a container /dev/infiniband",
            names.join(", ")
        )
    })
}

impl Device {
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        with_devices(|mut devices| {
            let raw = (&mut devices)
                .find(|raw| text(&raw.name) == name)
                .ok_or(io::ErrorKind::NotFound)?;
            let device = Self::open_raw(raw)?;
            device.set_events_nonblocking().map(|()| Arc::new(device))
        })
    }

    fn open_raw(raw: &ffi::ibv_device) -> io::Result<Self> {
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

    fn ports(&self, sysfs: &str) -> io::Result<Vec<Port>> {
        // The file is missing, or holds -1, where the locality is unknown.
        let zone = fs::read_to_string(format!("{sysfs}/device/numa_node")).ok();
        let zone = zone.and_then(|text| text.trim().parse().ok());
        let describe = |number| {
            // SAFETY: all-zero bytes are a valid `ibv_port_attr`.
            let mut attr: ffi::ibv_port_attr = unsafe { mem::zeroed() };
            // SAFETY: the context is open, and `attr` is a valid place.
            check_status(unsafe { ffi::ibv_query_port(self.context.as_ptr(), number, &mut attr) })?;
            let ethernet = attr.link_layer == LINK_LAYER_ETHERNET;
            // An address handle has only eight bits for the index.
            let indices = (0..=u8::MAX).take(attr.gid_tbl_len as usize);
            Ok(Port {
                device: self.name.clone(),
                number,
                active: attr.state == ffi::ibv_port_state::IBV_PORT_ACTIVE,
                needs_grh: ethernet || attr.flags & IBV_QPF_GRH_REQUIRED != 0,
                max_message_bytes: attr.max_msg_sz,
                zone,
                lid: attr.lid,
                mtu: attr.active_mtu,
                gids: indices
                    .filter_map(|index| self.gid(sysfs, number, index, ethernet))
                    .collect(),
            })
        };
        (1..=attributes(self.context)?.phys_port_cnt).map(describe).collect()
    }

    fn gid(&self, sysfs: &str, port: u8, index: u8, ethernet: bool) -> Option<Gid> {
        let mut gid = ffi::ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and `gid` is a valid place.
        check_status(unsafe {
            ffi::ibv_query_gid(self.context.as_ptr(), port, index.into(), &mut gid)
        })
        .ok()?;
        // SAFETY: both views of the union are plain bytes.
        let raw = unsafe { gid.raw };
        if raw[8..] == [0; 8] && (!ethernet || raw[..8] == [0; 8]) {
            return None;
        }
        // rdma-sys has no binding of ibv_query_gid_ex.
        let kind = match fs::read_to_string(format!("{sysfs}/ports/{port}/gid_attrs/types/{index}"))
        {
            _ if !ethernet => GidKind::InfiniBand,
            Ok(kind) if kind.contains("v2") => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        };
        Some(Gid { index, raw, kind })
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
        let access = access.0 as i32;
        let start = memory.at(offset, len).as_ptr().cast();
        // SAFETY: the range is mapped, and stays so as long as the registration.
        let region =
            check_pointer(unsafe { ffi::ibv_reg_mr(self.domain.as_ptr(), start, len, access) })?;
        self.registrations.fetch_add(1, Ordering::Relaxed);
        Ok(Registration { region, _parents: (self.clone(), memory.clone()) })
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
    _parents: (Arc<Device>, Arc<Mapping>),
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
    }
}
