//! The rank's table of exposed regions.

use std::sync::Arc;

use crate::memory::RegionTable;
use crate::worker::Worker;

/// Returns the table of `w`'s rank, which is made on first use. An access through shared memory
/// does not need it, and must not pay for this lookup.
#[inline]
pub(super) fn region_table(w: &Worker) -> &Arc<RegionTable> {
    let rank = w.shared();
    rank.extensions.get_or_init(|| RegionTable::new(&rank.local.memory, rank.job))
}

/// Returns the table of `w`'s rank, if it has been made.
#[inline]
pub(super) fn region_table_if_any(w: &Worker) -> Option<&Arc<RegionTable>> {
    w.shared().extensions.get()
}
