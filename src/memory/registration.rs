//! Committing ranges of the host's mapping, and registering them with an RDMA device.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::error::{Error, ErrorKind, Result};
use crate::platform::simulation;
use crate::sys::mapping::{Mapping, locked_memory_limit};
use crate::units::Size;

/// An RDMA device that can register memory.
pub(crate) trait Registrar: Send + Sync {
    /// Registers a range of `memory`. Other hosts may read it, and may write it only if it is
    /// `exposed`.
    fn register_range(
        &self,
        memory: &Arc<Mapping>,
        range: &Range<usize>,
        exposed: bool,
    ) -> io::Result<Registered>;
}

/// A registration, which lasts as long as any clone.
#[derive(Clone)]
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), allow(dead_code))]
pub(crate) struct Registered {
    pub local_key: u32,
    pub remote_key: RemoteKey,
    pub _owner: Arc<dyn Send + Sync>,
}

/// What a peer needs, besides an address, to reach registered memory. Only the transport that
/// registered the memory gives its bits a meaning.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable, serde::Serialize, serde::Deserialize)]
#[repr(transparent)]
pub(crate) struct RemoteKey(u64);

impl RemoteKey {
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub fn to_bits(self) -> u64 {
        self.0
    }
}

/// Describes the locked-memory limit, for a message.
pub(crate) fn locked_memory() -> String {
    locked_memory_limit().map_or("unlimited".to_owned(), |bytes| Size(bytes).to_string())
}

/// The host's mapping and the rank's device, which together turn a range into usable memory.
pub(super) struct Backing {
    pub mapping: Arc<Mapping>,
    registrar: OnceLock<Box<dyn Registrar>>,
}

impl Backing {
    pub fn new(mapping: Arc<Mapping>) -> Self {
        Self { mapping, registrar: OnceLock::new() }
    }

    pub fn set_registrar(&self, registrar: Box<dyn Registrar>) {
        assert!(self.registrar.set(registrar).is_ok(), "a rank has one device");
    }

    /// Binds a range to a NUMA node, asks for huge pages, and registers it if the rank has a
    /// device.
    pub fn commit(&self, range: &Range<usize>, node: Option<usize>) -> Result<Option<Registered>> {
        node.inspect(|&node| self.mapping.prefer_zone(range.start, range.len(), node));
        // Most simulated ranks touch a few small pages, and there may be thousands of them.
        if !simulation::is_active() {
            self.mapping.prefer_huge_pages(range.start, range.len());
        }
        self.registrar.get().map(|_| self.register(range, false)).transpose()
    }

    pub fn register(&self, range: &Range<usize>, exposed: bool) -> Result<Registered> {
        let registrar = self.registrar.get().expect("only a rank with a device asks");
        registrar.register_range(&self.mapping, range, exposed).map_err(|error| {
            let message = format!(
                "cannot register {} with the RDMA device ({error}): the locked-memory limit is {}. Raise it \
                 (ulimit -l unlimited, in the environment that mpirun gives the ranks), or set RANKWIRE_TRANSPORT=mpi.",
                Size(range.len()),
                locked_memory(),
            );
            Error::new(ErrorKind::Memory, message)
        })
    }
}
