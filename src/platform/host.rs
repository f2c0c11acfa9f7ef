//! The host that the calling thread is on.

use super::simulation;
use crate::sys::process;

pub(crate) fn host_name() -> String {
    let simulated = simulation::current().and_then(|me| me.process());
    simulated.map_or_else(process::host_name, |process| format!("host{}", process.host))
}
