//! Choosing a port and a GID.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::sys::verbs::{Gid, GidKind, Port};

/// The kind of subnet that a GID is on, best first. Two ports can talk only if they are on one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum SubnetKind {
    InfiniBand,
    RoceV2OverIpv4,
    RoceV2OverIpv6,
    RoceV2LinkLocal,
    RoceV1,
}

impl SubnetKind {
    pub fn of(gid: &Gid) -> Self {
        let address = Ipv6Addr::from(gid.raw);
        match gid.kind {
            GidKind::InfiniBand => Self::InfiniBand,
            GidKind::RoceV1 => Self::RoceV1,
            GidKind::RoceV2 if address.to_ipv4_mapped().is_some() => Self::RoceV2OverIpv4,
            GidKind::RoceV2 if address.is_unicast_link_local() => Self::RoceV2LinkLocal,
            GidKind::RoceV2 => Self::RoceV2OverIpv6,
        }
    }
}

/// Picks a port and its GID among the active ports that the settings allow: the best kind, then
/// the nearest to `zone`, then by `turn`, which differs between the ranks of a zone.
pub(super) fn choose(
    listed: &[Result<Port, String>],
    settings: &Settings,
    zone: Option<usize>,
    turn: usize,
) -> Result<(Port, Gid), String> {
    let mut usable = Vec::new();
    let mut refusals = Vec::new();
    for port in listed {
        match port
            .as_ref()
            .map_err(String::clone)
            .and_then(|port| Ok((port, best_gid(port, settings)?)))
        {
            Ok(choice) => usable.push(choice),
            Err(refusal) => refusals.push(refusal),
        }
    }
    let preference =
        |(port, gid): &(&Port, Gid)| (SubnetKind::of(gid), zone.is_some() && port.zone != zone);
    let Some(best) = usable.iter().map(preference).min() else {
        return Err(match &refusals[..] {
            [] => "there is no RDMA device".to_owned(),
            _ => format!("no RDMA port is usable: {}", refusals.join("; ")),
        });
    };
    usable.retain(|choice| preference(choice) == best);
    usable.sort_by_key(|(port, _)| (&port.device, port.number));
    let (port, gid) = usable[turn % usable.len()];
    Ok((port.clone(), gid))
}

/// Picks the best GID of a port, or says why the port cannot be used.
fn best_gid(port: &Port, settings: &Settings) -> Result<Gid, String> {
    let refuse = |why: String| Err(format!("{} port {} {why}", port.device, port.number));
    if let Some(device) = settings.device.as_ref().filter(|&device| *device != port.device) {
        return refuse(format!("is not RANKWIRE_DEVICE={device}"));
    }
    if let Some(number) = settings.port.filter(|&number| number != port.number) {
        return refuse(format!("is not RANKWIRE_PORT={number}"));
    }
    if !port.active {
        return refuse("is down".to_owned());
    }
    let allowed =
        port.gids.iter().filter(|gid| settings.gid.is_none_or(|index| index == gid.index));
    match (allowed.min_by_key(|gid| SubnetKind::of(gid)), settings.gid) {
        (Some(&gid), _) => Ok(gid),
        (None, None) => refuse("has no GID: give its interface an address".to_owned()),
        (None, Some(index)) => {
            let present: Vec<_> = port.gids.iter().map(|gid| gid.index).collect();
            refuse(format!("has no RANKWIRE_GID={index}, only {present:?}"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gid(index: u8, kind: GidKind, address: &str) -> Gid {
        Gid { index, kind, raw: address.parse::<Ipv6Addr>().unwrap().octets() }
    }

    fn port(device: &str, zone: Option<usize>, gids: &[Gid]) -> Port {
        let needs_grh = gids[0].kind != GidKind::InfiniBand;
        let (device, gids) = (device.to_owned(), gids.to_vec());
        Port {
            device,
            number: 1,
            active: true,
            needs_grh,
            max_message_bytes: 1 << 30,
            zone,
            lid: 0,
            mtu: 5,
            gids,
        }
    }

    fn infiniband(device: &str, zone: Option<usize>) -> Port {
        port(device, zone, &[gid(0, GidKind::InfiniBand, "fe80::1")])
    }

    #[test]
    fn ranks_share_out_the_nearest_active_ports() {
        let down = Port { active: false, ..infiniband("d", Some(1)) };
        let roce = port("e", Some(1), &[gid(0, GidKind::RoceV2, "::ffff:192.0.2.1")]);
        let ports = [
            infiniband("a", Some(0)),
            infiniband("c", Some(1)),
            infiniband("b", Some(1)),
            down,
            roce,
        ]
        .map(Ok);
        let pick = |zone, turn| choose(&ports, &Settings::default(), zone, turn).unwrap().0.device;
        assert_eq!([0, 1, 2].map(|turn| pick(Some(1), turn)), ["b", "c", "b"]);
        assert_eq!([0, 1].map(|turn| pick(Some(0), turn)), ["a", "a"]);
        assert_eq!([0, 1, 2].map(|turn| pick(Some(7), turn)), ["a", "b", "c"]);
        assert_eq!([0, 1, 2].map(|turn| pick(None, turn)), ["a", "b", "c"]);
    }

    #[test]
    fn the_most_routable_gid_is_picked_from_a_table_with_holes() {
        let table = [
            gid(0, GidKind::RoceV1, "fe80::1"),
            gid(1, GidKind::RoceV2, "fe80::1"),
            gid(5, GidKind::RoceV2, "2001:db8::1"),
            gid(8, GidKind::RoceV1, "::ffff:192.0.2.1"),
            gid(9, GidKind::RoceV2, "::ffff:192.0.2.1"),
        ];
        let pick = |gids| {
            choose(&[Ok(port("a", None, gids))], &Settings::default(), None, 0).unwrap().1.index
        };
        assert_eq!([5, 4, 2, 1].map(|entries| pick(&table[..entries])), [9, 5, 1, 0]);
    }

    #[test]
    fn settings_narrow_the_choice_or_are_named_in_the_refusal() {
        let ports = [Ok(infiniband("a", None)), Ok(infiniband("b", None))];
        let pick = |settings| choose(&ports, &settings, None, 0).map(|(port, _)| port.device);
        let named = |name: &str| Settings { device: Some(name.to_owned()), ..Settings::default() };
        assert_eq!(pick(named("b")).unwrap(), "b");
        assert!(pick(named("z")).unwrap_err().contains("a port 1 is not RANKWIRE_DEVICE=z"));
        assert!(
            pick(Settings { port: Some(2), ..named("a") }).unwrap_err().contains("RANKWIRE_PORT=2")
        );
        assert!(
            pick(Settings { gid: Some(3), ..named("a") })
                .unwrap_err()
                .contains("RANKWIRE_GID=3, only [0]")
        );
    }
}
