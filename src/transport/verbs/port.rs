//! The port that a rank uses.

use std::io;

use crate::sys::verbs::{Endpoint, PathAttributes};

/// The cure for two ports that do not reach each other.
pub(super) const CURE_FOR_NO_PATH: &str = "Check that the two ports reach each other; choose others \
    with RANKWIRE_DEVICE and RANKWIRE_GID, or set RANKWIRE_TRANSPORT=mpi.";

/// The addresses of the port that a rank uses.
#[derive(Clone)]
pub(super) struct LocalPort {
    /// The address of each local queue pair, but for its number.
    pub endpoint: Endpoint,
    pub path: PathAttributes,
    /// The device, port and GID, in words.
    pub description: String,
}

impl LocalPort {
    /// The address of the local queue pair with this number.
    pub fn endpoint_of(&self, queue_pair: u32) -> Endpoint {
        Endpoint { queue_pair, ..self.endpoint }
    }

    /// Says that a queue pair cannot be connected to the rank named `peer`, and gives the cure.
    pub fn explain_no_path(&self, peer: &str, error: &io::Error) -> String {
        format!("cannot connect {} to {peer}: {error}. {CURE_FOR_NO_PATH}", self.description)
    }
}
