//! The memory that a simulated rank has registered, and the RDMA copies to and from it.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use crate::memory::{Registered, Registrar, RemoteKey};
use crate::sys::copy::copy_racing;
use crate::sys::mapping::Mapping;
use crate::sys::sync::lock;
use crate::transport::net::{Direction, RdmaTransfer};

struct Registration {
    memory: Arc<Mapping>,
    range: Range<usize>,
    is_writable: bool,
}

/// A rank's registrations, by their keys. No key is used twice, so a stale one is always noticed.
#[derive(Default)]
pub(super) struct Registrations(Mutex<Vec<Weak<Registration>>>);

impl Registrar for Arc<Registrations> {
    fn register_range(
        &self,
        memory: &Arc<Mapping>,
        range: &Range<usize>,
        exposed: bool,
    ) -> io::Result<Registered> {
        let (memory, range) = (memory.clone(), range.clone());
        let registration = Arc::new(Registration { memory, range, is_writable: exposed });
        let mut all = lock(&self.0);
        let remote_key = RemoteKey::from_bits(all.len() as u64);
        all.push(Arc::downgrade(&registration));
        Ok(Registered { local_key: 0, remote_key, _owner: registration })
    }
}

impl Registrations {
    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    /// Does the copy of another rank's transfer. Returns `None` where a device would refuse it: for
    /// a stale key, a range outside the registration, or a write that this does not allow.
    pub fn serve(&self, transfer: &RdmaTransfer) -> Option<()> {
        let RdmaTransfer { direction, block, range, remote, .. } = transfer;
        let registration = lock(&self.0).get(remote.key.to_bits() as usize)?.upgrade()?;
        let Registration { memory, range: registered, is_writable } = &*registration;
        let offset = (remote.address as usize).checked_sub(memory.at(0, 0).addr().get())?;
        if offset < registered.start || offset.checked_add(range.len())? > registered.end {
            return None;
        }
        assert!(range.start <= range.end && range.end <= block.len());
        // SAFETY: inside the block, as just checked.
        let (ours, theirs) =
            (memory.at(offset, range.len()), unsafe { block.start().add(range.start) });
        let (from, into) = match direction {
            Direction::Read => (ours, theirs),
            Direction::Write => is_writable.then_some((theirs, ours))?,
        };
        // SAFETY: the registration and the transfer keep both ranges mapped, and two hosts share no
        // mapping. As for a device, nobody holds a reference to the bytes that a transfer writes.
        unsafe { copy_racing(into.as_ptr(), from.as_ptr(), range.len()) };
        Some(())
    }
}
