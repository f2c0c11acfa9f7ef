//! The rank's table of exposed regions.

use std::sync::Arc;

use crate::memory::RegionTable;
use crate::worker::Worker;

/// The table of `w`'s rank, which is made on first use.
#[inline]
pub(super) fn regions(w: &Worker) -> &Arc<RegionTable> {
    let rank = w.shared();
    rank.extensions.get_or_init(|| RegionTable::new(&rank.local.memory, rank.job))
}

/// The table of `w`'s rank, if it has been made.
#[inline]
pub(super) fn regions_if_any(w: &Worker) -> Option<&Arc<RegionTable>> {
    w.shared().extensions.get()
}
