//! The registrations that a rank keeps of other ranks' heaps, to send their blocks to other hosts.
//!
//! A registration pins the pages that were there when it was made. If their owner discards them, the
//! next block at that address has other pages, and a later discard epoch. So a registration serves
//! only the blocks of the epoch that it was made for.
//!
//! One that a transfer uses is never removed. A poller thus never drops the last handle, which would
//! make it wait for the deregistration.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::layout::DiscardEpoch;
use super::registration::Registered;
use crate::sys::sync::lock;

/// The most registrations that are kept, since they are searched one by one.
const MAX_ENTRIES: usize = 128;

struct Entry {
    range: Range<usize>,
    epoch: DiscardEpoch,
    registered: Registered,
    /// Whether it has been asked for since the last idle trim.
    is_recent: bool,
}

/// The kept registrations.
#[derive(Default)]
pub(super) struct NeighbourRegistrations {
    /// The one that was used last is at the end.
    entries: Mutex<Vec<Entry>>,
    /// Held until removed entries are deregistered, so that whoever wants room waits for that.
    removing: Mutex<()>,
}

impl NeighbourRegistrations {
    /// Returns a registration that covers a part of a live block of this epoch.
    pub fn find(&self, part: &Range<usize>, epoch: DiscardEpoch) -> Option<Registered> {
        let mut entries = lock(&self.entries);
        let nth = entries.iter().rposition(|entry| {
            entry.epoch == epoch && entry.range.start <= part.start && part.end <= entry.range.end
        })?;
        entries[nth].is_recent = true;
        entries[nth..].rotate_left(1);
        entries.last().map(|entry| entry.registered.clone())
    }

    /// Keeps a new registration, and removes those whose pages its epoch shows to be discarded.
    pub fn add(&self, range: Range<usize>, epoch: DiscardEpoch, registered: Registered) {
        self.remove_unused(|entry, _, _| {
            entry.epoch != epoch && entry.range.start < range.end && range.start < entry.range.end
        });
        lock(&self.entries).push(Entry { range, epoch, registered, is_recent: true });
    }

    /// Removes the oldest until at most `max_bytes` are kept. Returns the bytes that are left,
    /// which may be more if transfers use them.
    pub fn shrink_to(&self, max_bytes: usize) -> usize {
        self.remove_unused(|_, count, bytes| count > MAX_ENTRIES || bytes > max_bytes)
    }

    /// Removes those that have not been asked for since the last call.
    pub fn trim_idle(&self) {
        self.remove_unused(|entry, _, _| !std::mem::take(&mut entry.is_recent));
    }

    /// Deregisters the entries that no transfer uses and that `select` accepts, oldest first. `select`
    /// is also given the number and the bytes of those that are left. Returns those bytes.
    fn remove_unused(&self, mut select: impl FnMut(&mut Entry, usize, usize) -> bool) -> usize {
        let _removing = lock(&self.removing);
        let mut entries = lock(&self.entries);
        let mut count = entries.len();
        let mut bytes = entries.iter().map(|entry| entry.range.len()).sum();
        let is_removed = |entry: &mut Entry| {
            let is_removed =
                Arc::strong_count(&entry.registered._owner) == 1 && select(entry, count, bytes);
            if is_removed {
                (count, bytes) = (count - 1, bytes - entry.range.len());
            }
            is_removed
        };
        let removed: Vec<_> = entries.extract_if(.., is_removed).collect();
        // Deregistration is slow, so `find` need not wait for it.
        drop(entries);
        drop(removed);
        bytes
    }
}
