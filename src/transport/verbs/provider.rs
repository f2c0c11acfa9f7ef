//! The collective steps that set up the verbs network.

use super::driver::VerbsDriver;
use super::setup::Adapter;
use crate::config::Idle;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::net::{Driver, Provider, Setup};

/// Sets up the verbs network, which joins the ranks whose ports are on one subnet.
#[derive(Default)]
pub(crate) struct VerbsProvider {
    /// The port that `probe` has opened.
    adapter: Option<Adapter>,
}

impl Provider for VerbsProvider {
    fn probe(&mut self, setup: &Setup<'_>) -> Result<String, String> {
        let Setup { bootstrap, settings, hosts, zone, .. } = setup;
        let (me, zones) = (bootstrap.rank(), bootstrap.all_gather(*zone));
        // The ranks of one zone take turns among its ports.
        let turn = (0..me).filter(|&rank| hosts[rank] == hosts[me] && zones[rank] == *zone).count();
        Ok(self.adapter.insert(Adapter::open(settings, *zone, turn)?).subnet())
    }

    fn connect(
        self: Box<Self>,
        setup: &Setup<'_>,
        peers: &[usize],
    ) -> Result<Option<Box<dyn Driver>>> {
        let Setup { bootstrap, settings, pollers, .. } = setup;
        let make_driver = |adapter: Adapter| {
            check_spinning(setup)?;
            adapter.make_driver(setup, peers)
        };
        let adapter = self.adapter.filter(|_| !peers.is_empty());
        let driver = bootstrap.agree(adapter.map(make_driver).transpose())?;

        let no_endpoints = || vec![Vec::new(); bootstrap.ranks()];
        let local = driver.as_ref().map_or_else(no_endpoints, VerbsDriver::endpoints);
        let remote = bootstrap.all_to_all(&local);

        // Receives are posted by now, and nothing is sent until all have agreed.
        bootstrap.agree(driver.as_ref().map_or(Ok(()), |driver| {
            driver.connect(&remote)?;
            driver.start_pollers(settings.idle, pollers)
        }))?;
        bootstrap.agree(driver.as_ref().map_or(Ok(()), VerbsDriver::verify))?;
        Ok(driver.map(|driver| Box::new(driver) as _))
    }
}

/// Refuses pollers that would spin on a worker's CPU.
fn check_spinning(Setup { settings, pollers_have_own_cpus, .. }: &Setup<'_>) -> Result<()> {
    if settings.idle != Idle::Spin || *pollers_have_own_cpus {
        return Ok(());
    }
    let message = format!(
        "RANKWIRE_IDLE=spin needs a CPU for each of the rank's {} workers and {} service threads, \
         and it has fewer. Give it more (mpirun --bind-to none), or use RANKWIRE_IDLE=events.",
        settings.workers, settings.service_threads,
    );
    Err(Error::new(ErrorKind::Config, message))
}
