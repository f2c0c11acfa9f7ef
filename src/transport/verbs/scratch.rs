//! Registered memory whose content nobody wants, for probes and flushes.

use std::io;
use std::sync::Arc;

use crate::protocol::handshake::Contact;
use crate::sys::mapping::Mapping;
use crate::sys::verbs::{Device, Endpoint, Registration, RemoteAccess, Sge};

/// A rank's scratch memory: a source that nothing writes, and a sink that nothing reads.
pub(super) struct Scratch {
    memory: Arc<Mapping>,
    registration: Registration,
}

impl Scratch {
    /// The size of the source, and of the sink: a full packet on any path.
    pub const BYTES: usize = Endpoint::MAX_MTU as usize;

    pub fn new(device: &Arc<Device>) -> io::Result<Arc<Self>> {
        let memory = Arc::new(Mapping::private(2 * Self::BYTES)?);
        let registration =
            device.register(&memory, 0, 2 * Self::BYTES, RemoteAccess::ReadAndWrite)?;
        Ok(Arc::new(Self { memory, registration }))
    }

    pub fn source(&self, len: usize) -> Sge {
        self.span(0, len)
    }

    pub fn sink(&self, len: usize) -> Sge {
        self.span(Self::BYTES, len)
    }

    /// What a peer needs to connect to the local queue pair with this number, and to probe it.
    pub fn contact(&self, queue_pair: u32) -> Contact {
        let sink_address = self.sink(Self::BYTES).start as u64;
        Contact { sink_address, sink_key: self.registration.remote_key(), queue_pair }
    }

    fn span(&self, offset: usize, len: usize) -> Sge {
        assert!(len <= Self::BYTES);
        Sge { start: self.memory.at(offset, len).as_ptr(), len, key: self.registration.local_key() }
    }
}
