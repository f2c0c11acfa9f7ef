//! The collective steps that set up the verbs network.

use super::connector::Listener;
use super::discovery::{self, Discovery};
use super::driver::VerbsDriver;
use super::setup::{Adapter, Timing};
use crate::config::{Connect, Idle};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::memory::{locked_memory, scarce_locked_memory};
use crate::protocol::handshake::Identity;
use crate::transport::net::{Driver, Probed, Provider, Setup};

/// The most ranks of a job that `auto` connects at start.
const MAX_RANKS_AT_START: usize = 64;

/// Sets up the verbs network, which joins the ranks whose ports are on one subnet.
#[derive(Default)]
pub(crate) struct VerbsProvider {
    /// What `probe` has found.
    found: Option<Discovery>,
}

impl Provider for VerbsProvider {
    fn probe(&mut self, setup: &Setup<'_>) -> Result<Probed> {
        let Discovery { port, .. } = self.found.insert(discovery::discover(setup)?);
        Ok(port.as_ref().map(|port| port.kind.to_string()).map_err(Clone::clone))
    }

    fn connect(
        self: Box<Self>,
        setup: &Setup<'_>,
        peers: &[usize],
    ) -> Result<Option<Box<dyn Driver>>> {
        let Discovery { port, identity, sharers, warnings } = self.found.expect("`probe` has run");
        let port = port.ok().filter(|_| !peers.is_empty());
        let adapter = port.map(|port| Adapter { setup, peers, port, sharers });
        let driver = match choose_timing(setup, adapter.as_ref())? {
            Timing::AtStart => connect_at_start(setup, adapter),
            Timing::OnFirstUse => connect_on_first_use(setup, adapter, identity),
        }?;
        if identity.rank == 0 {
            warnings.iter().for_each(|warning| report!(warn, "{warning}"));
        }
        warn_of_locked_memory(setup, driver.is_some());
        // Only now is it certain that the job does not fall back.
        driver.iter().for_each(VerbsDriver::register_heaps);
        Ok(driver.map(|driver| Box::new(driver) as _))
    }
}

/// Decides when the queue pairs are made, alike on all ranks. It fails if the job might run out of
/// them, and has a fallback. Collective.
fn choose_timing(setup: &Setup<'_>, adapter: Option<&Adapter<'_>>) -> Result<Timing> {
    let is_small = || {
        setup.bootstrap.ranks() <= MAX_RANKS_AT_START
            && setup.bootstrap.sum([(!adapter.is_none_or(Adapter::fits_at_start)).into()]) == [0]
    };
    match setup.settings.connect {
        Connect::Start => Ok(Timing::AtStart),
        Connect::FirstUse => Ok(Timing::OnFirstUse),
        Connect::Auto => match setup.bootstrap.agree(adapter.map_or(Ok(()), Adapter::check_room)) {
            Ok(()) if is_small() => Ok(Timing::AtStart),
            Err(error) if setup.has_fallback => Err(error),
            _ => Ok(Timing::OnFirstUse),
        },
    }
}

/// Makes all queue pairs, exchanges them all-to-all, and proves that each works. Collective.
fn connect_at_start(
    setup: &Setup<'_>,
    adapter: Option<Adapter<'_>>,
) -> Result<Option<VerbsDriver>> {
    let Setup { bootstrap, settings, pollers, .. } = setup;
    let make_driver = |adapter: Adapter<'_>| {
        check_spinning(setup)?;
        adapter.make_driver(Timing::AtStart).map(|(driver, _)| driver)
    };
    let driver = bootstrap.agree(adapter.map(make_driver).transpose())?;

    let no_endpoints = || vec![Vec::new(); bootstrap.ranks()];
    let local = driver.as_ref().map_or_else(no_endpoints, VerbsDriver::endpoints);
    let remote = bootstrap.all_to_all(&local);

    // Receives are posted by now, and nothing is sent until all have agreed.
    bootstrap.agree(driver.iter().try_for_each(|driver| driver.connect(&remote)))?;
    bootstrap.agree(driver.iter().try_for_each(VerbsDriver::verify))?;
    bootstrap.agree(driver.iter().try_for_each(|it| it.start_pollers(settings.idle, pollers)))?;
    Ok(driver)
}

/// Gathers the address of each rank's listener, and starts the connector. Collective.
fn connect_on_first_use(
    setup: &Setup<'_>,
    adapter: Option<Adapter<'_>>,
    identity: Identity,
) -> Result<Option<VerbsDriver>> {
    let Setup { bootstrap, settings, pollers, .. } = setup;
    let prepare = |adapter: Adapter<'_>| {
        check_spinning(setup)?;
        let listener = Listener::new(&adapter.port, identity, adapter.first_channel())?;
        Ok((listener, adapter.make_driver(Timing::OnFirstUse)?))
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

/// Warns, on the first rank that has one, of a locked-memory limit that slows the job. Collective.
fn warn_of_locked_memory(Setup { bootstrap, demux, .. }: &Setup<'_>, uses_verbs: bool) {
    let limited = bootstrap.all_gather(uses_verbs && scarce_locked_memory());
    if limited.iter().position(|&is_limited| is_limited) == Some(bootstrap.rank()) {
        report!(
            warn,
            "the locked-memory limit of {} is {}. It bounds that rank's queues and buffers, and slows the \
             large calls of the whole job. Raise it (ulimit -l unlimited, in the environment that mpirun \
             gives the ranks).",
            demux.rank_name(bootstrap.rank()),
            locked_memory(),
        );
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
