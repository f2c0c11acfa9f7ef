//! The ports and GIDs that one rank could use.

use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::sys::verbs::{Gid, GidKind, Partition, Port};
use crate::transport::net::NoPort;

/// The speed of a Slingshot 11 NIC, in Mb/s.
const SLINGSHOT_MEGABITS: u32 = 200_000;

/// The kind of subnet that a GID is on, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum SubnetKind {
    InfiniBand { prefix: u64, partition: u16 },
    RoceV2OverIpv4,
    RoceV2OverIpv6,
    RoceV2LinkLocal,
    RoceV1,
}

impl fmt::Display for SubnetKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InfiniBand { prefix, partition } => {
                write!(f, "InfiniBand subnet {prefix:x}, partition {partition:#06x}")
            }
            roce => write!(f, "{roce:?}"),
        }
    }
}

/// A port with one of its GIDs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Candidate {
    pub device: String,
    pub port: u8,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub megabits: u32,
    pub zone: Option<usize>,
    /// Two ports can talk only if this is equal.
    pub kind: SubnetKind,
    /// The first 24 bits of an IPv4 address, or the first 64 of any other. Equal ones need no router.
    pub network: u64,
}

impl Candidate {
    fn new(port: &Port, gid: &Gid, partition: Partition) -> Self {
        let address = Ipv6Addr::from(gid.raw);
        let (ipv4, prefix) = (address.to_ipv4_mapped(), (address.to_bits() >> 64) as u64);
        let kind = match gid.kind {
            GidKind::InfiniBand => SubnetKind::InfiniBand { prefix, partition: partition.number },
            GidKind::RoceV1 => SubnetKind::RoceV1,
            GidKind::RoceV2 if ipv4.is_some() => SubnetKind::RoceV2OverIpv4,
            GidKind::RoceV2 if address.is_unicast_link_local() => SubnetKind::RoceV2LinkLocal,
            GidKind::RoceV2 => SubnetKind::RoceV2OverIpv6,
        };
        Self {
            device: port.device.clone(),
            port: port.number,
            gid_index: gid.index,
            pkey_index: partition.index,
            megabits: port.megabits,
            zone: port.zone,
            kind,
            network: ipv4.map_or(prefix, |ipv4| u64::from(ipv4.to_bits() >> 8)),
        }
    }

    pub fn port_name(&self) -> (&str, u8) {
        (&self.device, self.port)
    }
}

/// What a rank finds on its host.
pub(super) struct Inventory {
    pub ports: Vec<Result<Port, String>>,
    /// What the kernel has although no port is listed.
    pub hidden: Option<String>,
    pub has_slingshot: bool,
}

impl Inventory {
    /// Lists the candidates that the settings allow, in the order of their names. With `has_mpi`, it
    /// leaves a fabric to MPI if that is faster.
    pub fn candidates(&self, settings: &Settings, has_mpi: bool) -> Result<Vec<Candidate>, NoPort> {
        let present = Vec::from_iter(self.ports.iter().flatten().map(|port| &*port.device));
        let (mut usable, mut refusals) = (Vec::new(), Vec::new());
        for port in &self.ports {
            let port = port.as_ref().map_err(String::clone);
            match port.and_then(|port| candidates_of(port, settings, &present)) {
                Ok(candidates) => usable.extend(candidates),
                Err(refusal) => refusals.push(refusal),
            }
        }
        usable.sort_by(|a, b| a.port_name().cmp(&b.port_name()));

        let for_mpi = self.fabric_for_mpi();
        let Some(fastest) = usable.iter().map(|candidate| candidate.megabits).max() else {
            let why = match (&refusals[..], &self.hidden) {
                ([], None) => "there is no RDMA device".to_owned(),
                ([], Some(hidden)) => format!("there is no RDMA device: {hidden}"),
                _ => format!("no RDMA port is usable: {}", refusals.join("; ")),
            };
            let has_hardware = !refusals.is_empty() || self.hidden.is_some();
            return Err(NoPort { why, loses_speed: has_hardware && for_mpi.is_none() });
        };
        match for_mpi {
            Some((megabits, name)) if has_mpi && !settings.names_port() && megabits >= fastest => {
                Err(NoPort { why: format!("MPI is faster on {name}"), loses_speed: false })
            }
            _ => Ok(usable),
        }
    }

    /// The speed and name of the fastest fabric that MPI drives with a library of its own. Verbs are
    /// missing on these, or take a system call for each send.
    fn fabric_for_mpi(&self) -> Option<(u32, &'static str)> {
        let of_port = |port: &Port| match &*port.driver {
            "hfi1" => Some((port.megabits, "Omni-Path")),
            "efa" => Some((port.megabits, "EFA")),
            _ => None,
        };
        let listed = self.ports.iter().flatten().filter(|port| port.active).filter_map(of_port);
        listed.chain(self.has_slingshot.then_some((SLINGSHOT_MEGABITS, "Slingshot"))).max()
    }
}

/// Lists the candidates of a port, or says why it cannot be used.
fn candidates_of(
    port: &Port,
    settings: &Settings,
    present: &[&str],
) -> Result<Vec<Candidate>, String> {
    let Port { device, number, .. } = port;
    let refuse = |why: String| format!("{device} port {number} {why}");
    if let Some(list) = settings.device.as_ref().filter(|it| !it.allows(device, *number, present)) {
        return Err(refuse(format!("is not RANKWIRE_DEVICE={list}")));
    }
    if let Some(wanted) = settings.port.filter(|wanted| wanted != number) {
        return Err(refuse(format!("is not RANKWIRE_PORT={wanted}")));
    }
    if let Some(defect) = port.defect {
        return Err(format!("{device} {defect}, so only an MPI that drives it can use it"));
    }
    if !port.active {
        return Err(refuse("is down: check its cable, and its subnet manager or interface".into()));
    }
    let partitions = usable_partitions(port, settings.pkey).map_err(refuse)?;
    let allowed = port.gids.iter().filter(|gid| settings.gid.is_none_or(|it| it == gid.index));
    let of_gid = |gid| partitions.iter().map(move |&it| Candidate::new(port, gid, it));
    let candidates = Vec::from_iter(allowed.flat_map(of_gid));
    match (candidates.is_empty(), settings.gid) {
        (false, _) => Ok(candidates),
        (true, None) => Err(refuse("has no GID: give its interface an address".to_owned())),
        (true, Some(index)) => {
            let present: Vec<_> = port.gids.iter().map(|gid| gid.index).collect();
            Err(refuse(format!("has no RANKWIRE_GID={index}, only {present:?}")))
        }
    }
}

/// The entries of the `wanted` partition, or of any. A limited member counts only if there is no full one.
fn usable_partitions(port: &Port, wanted: Option<u16>) -> Result<Vec<Partition>, String> {
    let mut usable = port.partitions.clone();
    usable.retain(|partition| wanted.is_none_or(|key| key == partition.number));
    let has_full_member = usable.iter().any(|partition| partition.is_full_member);
    usable.retain(|partition| partition.is_full_member == has_full_member);
    match wanted {
        _ if port.partitions.is_empty() => Ok(vec![Partition::default()]),
        Some(key) if usable.is_empty() => {
            let present = port.partitions.iter().map(|it| format!("{:#06x}", it.number));
            let present = Vec::from_iter(present).join(", ");
            Err(format!("is not in RANKWIRE_PKEY={key:#06x}, only in {present}"))
        }
        _ => Ok(usable),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::config::DeviceList;

    /// A port with a GID for each of `addresses`. `v1 ` or `ib ` in front of one gives its kind.
    pub fn port(device: &str, gigabits: u32, zone: usize, addresses: &[&str]) -> Port {
        let gid = |(index, text): (u8, &&str)| {
            let (kind, address) = match text.split_once(' ') {
                Some(("ib", address)) => (GidKind::InfiniBand, address),
                Some((_, address)) => (GidKind::RoceV1, address),
                None => (GidKind::RoceV2, *text),
            };
            Gid { index, kind, raw: address.parse::<Ipv6Addr>().unwrap().octets() }
        };
        Port {
            device: device.to_owned(),
            number: 1,
            active: true,
            megabits: gigabits * 1000,
            zone: Some(zone),
            gids: (0..).zip(addresses).map(gid).collect(),
            ..Port::default()
        }
    }

    pub fn infiniband(device: &str, gigabits: u32, zone: usize) -> Port {
        port(device, gigabits, zone, &["ib fe80::1"])
    }

    pub fn inventory(ports: impl IntoIterator<Item = Port>) -> Inventory {
        Inventory { ports: ports.into_iter().map(Ok).collect(), hidden: None, has_slingshot: false }
    }

    fn named(list: &str) -> Settings {
        Settings { device: DeviceList::parse(list).unwrap(), ..Settings::default() }
    }

    #[test]
    fn settings_narrow_the_choice_or_are_named_in_the_refusal() {
        let host = inventory([infiniband("a", 100, 0), infiniband("b", 100, 0)]);
        let refusal = |settings| host.candidates(&settings, true).unwrap_err().why;
        assert_eq!(host.candidates(&named("b"), true).unwrap()[0].device, "b");
        assert!(refusal(named("z")).contains("a port 1 is not RANKWIRE_DEVICE=z"));
        assert!(refusal(Settings { port: Some(2), ..named("a") }).contains("RANKWIRE_PORT=2"));
        assert!(
            refusal(Settings { gid: Some(3), ..named("a") }).contains("RANKWIRE_GID=3, only [0]")
        );
    }

    #[test]
    fn a_fabric_that_mpi_drives_better_is_left_to_it_unless_verbs_have_a_faster_one() {
        let with_slingshot = |gigabits| Inventory {
            has_slingshot: true,
            ..inventory([port("mlx5_0", gigabits, 0, &["::ffff:192.0.2.1"])])
        };
        let NoPort { why, loses_speed } =
            with_slingshot(100).candidates(&named("all"), true).unwrap_err();
        assert_eq!((&*why, loses_speed), ("MPI is faster on Slingshot", false));
        assert!(with_slingshot(400).candidates(&named("all"), true).is_ok());
        assert!(with_slingshot(100).candidates(&named("mlx5_0"), true).is_ok());
        assert!(with_slingshot(100).candidates(&named("all"), false).is_ok());
    }
}
