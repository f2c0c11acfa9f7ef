//! Setting up the network over MPI.

use std::sync::Arc;

use mpi::Threading;

use super::driver::MpiDriver;
use crate::error::{Error, Result};
use crate::sys::mpi::Comm;
use crate::transport::net::{Driver, Probed, Provider, Setup};

/// Sets up the MPI network, which reaches every rank of a communicator.
pub(crate) struct MpiProvider {
    comm: Arc<Comm>,
}

impl MpiProvider {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self { comm }
    }
}

impl Provider for MpiProvider {
    fn probe(&mut self, _: &Setup<'_>) -> Result<Probed> {
        Ok(Ok("MPI".to_owned()))
    }

    fn check(&self) -> Result<()> {
        match self.comm.threading() {
            Threading::Multiple => Ok(()),
            level => Err(Error::startup(format!(
                "the MPI transport needs MPI_THREAD_MULTIPLE, but MPI runs at the level {level:?}. \
                 Initialise it with mpi::initialize_with_threading(Threading::Multiple)."
            ))),
        }
    }

    fn connect(
        self: Box<Self>,
        setup: &Setup<'_>,
        peers: &[usize],
    ) -> Result<Option<Box<dyn Driver>>> {
        let start = || MpiDriver::start(self.comm, setup);
        let driver = setup.bootstrap.agree((!peers.is_empty()).then(start).transpose())?;
        Ok(driver.map(|driver| Box::new(driver) as _))
    }
}
