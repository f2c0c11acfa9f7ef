//! The verbs part of start-up, which in a build without verbs finds no port.

use std::sync::Arc;

use super::placement::Placement;
use super::world::World;
use crate::config::Settings;
use crate::error::Result;
use crate::memory::PacketPool;
use crate::transport::network::{Exchange, Network};
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(super) use crate::transport::verbs::Adapter;

/// The allocator of each thread's zone.
pub(super) struct Zones {
    pub callable: Vec<Arc<PacketPool>>,
    #[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), expect(dead_code))]
    pub services: Vec<Arc<PacketPool>>,
}

/// Collective. Connects `adapter`, on the ranks that have one, to `peers`.
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(super) fn connect(
    world: &World,
    adapter: Option<Adapter>,
    exchange: &Arc<Exchange>,
    settings: &Settings,
    placement: &Placement,
    zones: &Zones,
    peers: &[usize],
) -> Result<Option<Box<dyn Network>>> {
    use crate::config::Idle;
    use crate::error::{Error, ErrorKind};
    use crate::protocol::codec;

    let prepare = |adapter: Adapter| {
        if settings.idle == Idle::Spin && !placement.services_are_alone {
            let message = format!(
                "RANKWIRE_IDLE=spin needs a CPU for each of the rank's {} workers and {} service threads, \
                 and it has fewer. Give it more (mpirun --bind-to none), or use RANKWIRE_IDLE=events.",
                settings.workers, settings.service_threads,
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
        adapter.prepare(exchange, settings, peers, &zones.callable, &zones.services)
    };
    let network = world.agree(adapter.map(prepare).transpose())?;

    let endpoints = network
        .as_ref()
        .map_or_else(|| vec![Vec::new(); world.ranks], |network| network.endpoints());
    let to_each: Vec<_> =
        endpoints.iter().map(|endpoints| codec::to_bytes(endpoints).expect("plain data")).collect();
    let theirs =
        super::world::decode_all(world.comm.as_ref().expect("several ranks").all_to_all(&to_each));

    // Receives are posted by now, and nothing is sent until all have agreed.
    let cpus: Vec<_> = placement.services.iter().map(|spot| &spot.cpus[..]).collect();
    world.agree(
        network.as_ref().map_or(Ok(()), |network| network.connect(&theirs, settings.idle, &cpus)),
    )?;
    world.agree(network.as_ref().map_or(Ok(()), |network| network.greet()))?;
    Ok(network.map(|network| Box::new(network) as _))
}

#[cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]
pub(super) enum Adapter {}

#[cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]
impl Adapter {
    pub fn open(_: &Settings, _: Option<usize>, _: usize) -> Result<Self, String> {
        Err("rankwire was built without the feature `verbs`".to_owned())
    }

    pub fn fabric(&self) -> String {
        match *self {}
    }
}

#[cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]
pub(super) fn connect(
    _: &World,
    _: Option<Adapter>,
    _: &Arc<Exchange>,
    _: &Settings,
    _: &Placement,
    _: &Zones,
    _: &[usize],
) -> Result<Option<Box<dyn Network>>> {
    Ok(None)
}
