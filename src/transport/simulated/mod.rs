//! What a simulation adds to the transports: a network between its hosts, and the switch points of
//! lanes. Inside a host, it uses the real rings.

mod driver;
mod matching;
mod network;
mod registrations;
mod switching;

pub(crate) use driver::SimulatedProvider;
pub(crate) use network::SimulatedNetwork;
pub(super) use switching::{SwitchingLink, SwitchingSource};
