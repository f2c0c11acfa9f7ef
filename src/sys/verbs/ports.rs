//! The ports of a host's devices.

use std::{fs, io, mem};

use super::device::{Device, text, with_devices};
use super::ffi::{self, check_status};

const LINK_LAYER_ETHERNET: u8 = 2;
const IBV_QPF_GRH_REQUIRED: u8 = 1;

/// A port of a device, as it was when listed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Port {
    pub device: String,
    pub number: u8,
    /// The kernel driver of the device, such as `mlx5_core`. Empty if it is unknown.
    pub driver: String,
    /// What the device lacks of what rankwire needs, in words that follow its name.
    pub defect: Option<&'static str>,
    pub active: bool,
    /// The link's speed in Mb/s, or 0 if it is unknown.
    pub megabits: u32,
    /// Whether the port's packets need a global routing header, as on RoCE and on some virtual
    /// functions.
    pub needs_grh: bool,
    pub max_message_bytes: u32,
    pub zone: Option<usize>,
    pub lid: u16,
    /// The active MTU, in bytes.
    pub mtu: u16,
    /// The entries of the port's GID table that are in use.
    pub gids: Vec<Gid>,
    /// The entries of an InfiniBand port's P_Key table that are in use.
    pub partitions: Vec<Partition>,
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

/// An entry of a P_Key table. Two limited members of a partition cannot talk to each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Partition {
    pub index: u16,
    /// The P_Key without its membership bit.
    pub number: u16,
    pub is_full_member: bool,
}

/// Lists the ports of every device. A device that cannot be queried gives the reason instead.
pub(crate) fn list_ports() -> Vec<Result<Port, String>> {
    with_devices(|devices| {
        let describe = |raw: &&_| match Device::open_raw(raw).and_then(|device| device.ports(raw)) {
            Ok(ports) => ports.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(format!("{} cannot be opened ({error})", text(&raw.name)))],
        };
        devices.iter().flat_map(describe).collect()
    })
}

/// Describes the devices that the kernel has although no port is listed, and the cure.
pub(crate) fn hidden_devices() -> Option<String> {
    let entries = fs::read_dir("/sys/class/infiniband").ok()?.flatten();
    let names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    (!names.is_empty()).then(|| {
        format!(
            "the kernel has {}, but libibverbs lists no device. Install ibverbs-providers, load \
             ib_uverbs, and give a container /dev/infiniband",
            names.join(", ")
        )
    })
}

/// Whether the host has a Slingshot NIC, which libibverbs does not list.
pub(crate) fn has_slingshot() -> bool {
    fs::read_dir("/sys/class/cxi").is_ok_and(|mut entries| entries.next().is_some())
}

impl Device {
    fn ports(&self, raw: &ffi::ibv_device) -> io::Result<Vec<Port>> {
        let sysfs = &text(&raw.ibdev_path);
        // The file is missing, or holds -1, where the locality is unknown.
        let zone = fs::read_to_string(format!("{sysfs}/device/numa_node")).ok();
        let zone = zone.and_then(|text| text.trim().parse().ok());
        let driver = fs::read_link(format!("{sysfs}/device/driver")).unwrap_or_default();
        let driver = driver.file_name().unwrap_or_default().to_string_lossy();
        let defect = self.defect(raw);
        let describe = |number| {
            // SAFETY: all-zero bytes are a valid `ibv_port_attr`.
            let mut attr: ffi::ibv_port_attr = unsafe { mem::zeroed() };
            // SAFETY: the context is open, and `attr` is a valid place.
            check_status(unsafe { ffi::ibv_query_port(self.context.as_ptr(), number, &mut attr) })?;
            let ethernet = attr.link_layer == LINK_LAYER_ETHERNET;
            // An address handle has only eight bits for the index.
            let gids = (0..=u8::MAX).take(attr.gid_tbl_len as usize);
            let partitions = 0..if ethernet { 0 } else { attr.pkey_tbl_len };
            Ok(Port {
                device: self.name.clone(),
                number,
                driver: driver.to_string(),
                defect,
                active: attr.state == ffi::ibv_port_state::IBV_PORT_ACTIVE,
                megabits: megabits(sysfs, number).unwrap_or(0),
                needs_grh: ethernet || attr.flags & IBV_QPF_GRH_REQUIRED != 0,
                max_message_bytes: attr.max_msg_sz,
                zone,
                lid: attr.lid,
                mtu: 128 << attr.active_mtu.clamp(1, 5),
                gids: gids.filter_map(|index| self.gid(sysfs, number, index, ethernet)).collect(),
                partitions: partitions.filter_map(|index| self.partition(number, index)).collect(),
            })
        };
        (1..=self.port_count).map(describe).collect()
    }

    fn defect(&self, raw: &ffi::ibv_device) -> Option<&'static str> {
        use ffi::ibv_transport_type::{IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP};
        if raw.transport_type == IBV_TRANSPORT_IWARP {
            Some("is iWARP, on which rankwire cannot connect")
        } else if raw.transport_type != IBV_TRANSPORT_IB {
            Some("has no reliable-connected queue pairs")
        } else {
            (self.max_receive_requests == 0).then_some("has no shared receive queue")
        }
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

    fn partition(&self, port: u8, index: u16) -> Option<Partition> {
        let mut key = 0;
        // SAFETY: the context is open, and `key` is a valid place.
        check_status(unsafe {
            ffi::ibv_query_pkey(self.context.as_ptr(), port, index.into(), &mut key)
        })
        .ok()?;
        let key = u16::from_be(key);
        let number = key & 0x7fff;
        (number != 0).then_some(Partition { index, number, is_full_member: key != number })
    }
}

/// Reads a link's speed. The kernel's text, such as `100 Gb/sec (4X EDR)`, also covers the speeds that
/// are newer than the bindings.
fn megabits(sysfs: &str, port: u8) -> Option<u32> {
    let rate = fs::read_to_string(format!("{sysfs}/ports/{port}/rate")).ok()?;
    Some((rate.split(' ').next()?.parse::<f64>().ok()? * 1000.0) as u32)
}
