//! The collective steps that set up the verbs network.

use super::driver::VerbsDriver;
use super::setup::{Adapter, Timing};
use crate::config::{Connect, Idle};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::random;
use crate::transport::net::{Driver, Provider, Setup};

/// The most ranks of a job that `auto` connects at start.
const MAX_RANKS_AT_START: usize = 64;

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
        let adapter = self.adapter.filter(|_| !peers.is_empty());
        let driver = match choose_timing(setup, adapter.as_ref(), peers) {
            Timing::AtStart => connect_at_start(setup, adapter, peers),
            Timing::OnFirstUse => connect_on_first_use(setup, adapter, peers),
        }?;
        Ok(driver.map(|driver| Box::new(driver) as _))
    }
}

/// Decides when the queue pairs are made, alike on all ranks. Collective.
fn choose_timing(setup: &Setup<'_>, adapter: Option<&Adapter>, peers: &[usize]) -> Timing {
    let fits_everywhere = || {
        let fits = adapter.is_none_or(|adapter| adapter.fits_at_start(setup, peers));
        setup.bootstrap.sum([(!fits).into()]) == [0]
    };
    match setup.settings.connect {
        Connect::Start => Timing::AtStart,
        Connect::Auto if setup.bootstrap.ranks() <= MAX_RANKS_AT_START && fits_everywhere() => {
            Timing::AtStart
        }
        Connect::Auto | Connect::FirstUse => Timing::OnFirstUse,
    }
}

/// Makes all queue pairs, exchanges them all-to-all, and proves that each works. Collective.
fn connect_at_start(
    setup: &Setup<'_>,
    adapter: Option<Adapter>,
    peers: &[usize],
) -> Result<Option<VerbsDriver>> {
    let Setup { bootstrap, settings, pollers, .. } = setup;
    let make_driver = |adapter: Adapter| {
        check_spinning(setup)?;
        adapter.make_driver(setup, peers, Timing::AtStart).map(|(driver, _)| driver)
    };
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
    Ok(driver)
}

/// Gathers the address of each rank's listener, and starts the connector. Collective.
fn connect_on_first_use(
    setup: &Setup<'_>,
    adapter: Option<Adapter>,
    peers: &[usize],
) -> Result<Option<VerbsDriver>> {
    let Setup { bootstrap, settings, pollers, .. } = setup;
    let [job] = bootstrap.sum([if bootstrap.rank() == 0 { random::nonce() } else { 0 }]);
    let prepare = |adapter: Adapter| {
        check_spinning(setup)?;
        let listener = adapter.listen(job, bootstrap.rank())?;
        Ok((listener, adapter.make_driver(setup, peers, Timing::OnFirstUse)?))
    };
    let prepared = bootstrap.agree(adapter.map(prepare).transpose())?;

    let mine =
        prepared.as_ref().map(|(listener, (driver, _))| driver.endpoint_of(listener.number()));
    let listeners = bootstrap.all_gather(mine);

    let started = prepared.map(|(listener, (driver, factory))| {
        driver.start_pollers(settings.idle, pollers)?;
        driver.start_connector(listener, listeners, factory, pollers[0].cpus)?;
        Ok(driver)
    });
    bootstrap.agree(started.transpose())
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
