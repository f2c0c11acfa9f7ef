//! One rank's driver for the simulated network, and its provider.

use std::sync::Arc;

use super::network::{Delivery, Port, SimulatedNetwork};
use super::registrations::Registrations;
use crate::error::Result;
use crate::protocol::packet::Envelope;
use crate::transport::net::{
    Bulk, DeviceCounters, Driver, Polling, PortInUse, Probed, Provider, Rdma, RdmaTransfer, Setup,
    Tagged, TaggedTransfer,
};

const NAME: &str = "simulated";

/// Connects a rank to a simulated network, which joins all ranks.
pub(crate) struct SimulatedProvider(pub Arc<SimulatedNetwork>);

impl Provider for SimulatedProvider {
    fn probe(&mut self, _: &Setup<'_>) -> Result<Probed> {
        Ok(Ok(NAME.to_owned()))
    }

    fn connect(self: Box<Self>, setup: &Setup<'_>, _: &[usize]) -> Result<Option<Box<dyn Driver>>> {
        let (network, demux) = (self.0, setup.demux.clone());
        let (rank, registrations) = (demux.local.rank, Arc::<Registrations>::default());
        if network.properties.has_rdma {
            demux.local.memory.register_with(registrations.clone());
        }
        network.ports[rank].get_or_init(|| Port { demux, registrations });
        // Nothing may be sent until all ranks have their ports.
        setup.bootstrap.agree(Ok(()))?;
        Ok(Some(Box::new(SimulatedDriver { network, rank })))
    }
}

struct SimulatedDriver {
    network: Arc<SimulatedNetwork>,
    rank: usize,
}

impl SimulatedDriver {
    fn own_port(&self) -> &Port {
        self.network.ports[self.rank].get().expect("`connect` set it")
    }

    fn rank_of(&self, id: usize) -> usize {
        self.own_port().demux.local.shape.locate(id).0
    }
}

impl Driver for SimulatedDriver {
    fn name(&self) -> &'static str {
        NAME
    }

    fn max_packet_bytes(&self) -> usize {
        self.network.properties.max_packet_bytes
    }

    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool {
        assert!(payload.len() <= self.max_packet_bytes());
        let to = self.rank_of(envelope.to as usize);
        let sent = self.network.send(self.rank, to, envelope, payload);
        // No second look is needed, since no other thread has run since the first.
        if !sent {
            self.own_port().demux.request_room();
        }
        sent
    }

    fn bulk(&self) -> Bulk<'_> {
        if self.network.properties.has_rdma { Bulk::Rdma(self) } else { Bulk::Tagged(self) }
    }

    fn progress(&self, _: &mut Polling) -> bool {
        false
    }

    fn prepare_to_sleep(&self) {}

    fn stop(&self) {}
}

impl Tagged for SimulatedDriver {
    fn start(&self, transfer: TaggedTransfer) {
        self.network.start_half(self.rank, transfer);
    }
}

impl Rdma for SimulatedDriver {
    fn start(&self, _: usize, peer: usize, transfer: RdmaTransfer) {
        self.network.post(self.rank, self.rank_of(peer), Delivery::Transfer(transfer));
    }

    fn check_links(&self) {
        self.network.probe(self.rank);
    }

    fn is_memlock_limited(&self) -> bool {
        self.network.properties.is_memlock_limited
    }

    fn counters(&self) -> DeviceCounters {
        let registrations = self.own_port().registrations.count() as u64;
        DeviceCounters { registrations, ..DeviceCounters::default() }
    }

    fn port(&self) -> PortInUse {
        PortInUse { description: NAME.to_owned(), ..PortInUse::default() }
    }
}
