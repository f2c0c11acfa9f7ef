//! The port that a rank uses.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::select::{Candidate, Inventory, SubnetKind};
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::sys::verbs::{Device, Endpoint, PathAttributes};
use crate::transport::net::PortInUse;

/// The cure for two ports that do not reach each other.
pub(super) const CURE_FOR_NO_PATH: &str = "Check that the two ports reach each other; choose others \
    with RANKWIRE_DEVICE, RANKWIRE_GID or RANKWIRE_PKEY, or set RANKWIRE_TRANSPORT=mpi.";

/// DSCP 26, which RoCE fabrics commonly make lossless, with the mark for ECN. UCX uses it too.
const ROCE_TRAFFIC_CLASS: u8 = 26 << 2 | 2;

/// An open device, and the addresses of the port that a rank uses on it.
#[derive(Clone)]
pub(super) struct LocalPort {
    pub device: Arc<Device>,
    /// The address of each local queue pair, but for its number.
    pub endpoint: Endpoint,
    pub path: PathAttributes,
    pub kind: SubnetKind,
    megabits: u32,
    /// The device, port and GID, in words.
    pub description: String,
}

impl LocalPort {
    /// Opens the device of one of the `inventory`'s candidates.
    pub fn open(inventory: &Inventory, chosen: &Candidate, settings: &Settings) -> Result<Self> {
        let &Candidate { port: number, gid_index, pkey_index, kind, megabits, .. } = chosen;
        let mut ports = inventory.ports.iter().flatten();
        let port = ports.find(|it| (&*it.device, it.number) == chosen.port_name()).expect("listed");
        let gid = port.gids.iter().find(|gid| gid.index == gid_index).expect("listed").raw;
        let device = Device::open(&port.device).map_err(|error| {
            Error::startup(format!(
                "cannot open {}: {error}. Choose another with RANKWIRE_DEVICE, or set RANKWIRE_TRANSPORT=mpi.",
                port.device
            ))
        })?;
        let endpoint = Endpoint {
            queue_pair: 0,
            lid: port.lid,
            gid,
            mtu: settings.mtu.map_or(port.mtu, |mtu| mtu.min(port.mtu)),
            // Inside an InfiniBand subnet the LID is enough, unless the settings ask for a GID or a class.
            needs_grh: port.needs_grh || settings.gid.is_some() || settings.traffic_class.is_some(),
            max_reads: device.max_reads,
            max_message_bytes: port.max_message_bytes,
        };
        let has_dscp = !matches!(kind, SubnetKind::InfiniBand { .. } | SubnetKind::RoceV1);
        let path = PathAttributes {
            port: number,
            gid_index,
            pkey_index,
            traffic_class: settings.traffic_class.unwrap_or(if has_dscp {
                ROCE_TRAFFIC_CLASS
            } else {
                0
            }),
            service_level: settings.service_level,
            ack_timeout: settings.ack_timeout,
            retries: settings.retries,
        };
        let (name, address) = (&port.device, Ipv6Addr::from(gid));
        let description = format!("{name} port {number}, GID {gid_index} ({address}, {kind})");
        Ok(Self { device, endpoint, path, kind, megabits, description })
    }

    /// The address of the local queue pair with this number.
    pub fn endpoint_of(&self, queue_pair: u32) -> Endpoint {
        Endpoint { queue_pair, ..self.endpoint }
    }

    /// Says that a queue pair cannot be connected to the rank named `peer`, and gives the cure.
    pub fn explain_no_path(&self, peer: &str, error: &io::Error) -> String {
        format!("cannot connect {} to {peer}: {error}. {CURE_FOR_NO_PATH}", self.description)
    }

    /// Describes the port for reports.
    pub fn in_use(&self, pinned_bytes: usize) -> PortInUse {
        PortInUse {
            description: self.description.clone(),
            device: self.device.name.clone(),
            port: self.path.port,
            megabits: self.megabits,
            mtu_bytes: self.endpoint.mtu.into(),
            traffic_class: self.path.traffic_class,
            service_level: self.path.service_level,
            pinned_bytes,
        }
    }
}
