//! The credit of one thread's network lanes.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The lanes whose credit is made together.
const LANES_PER_PAGE: usize = 256;

/// The credit between a local thread and one remote thread. All accesses are Relaxed: the counts
/// guard no memory, and the doorbell's fences order them against sleep.
#[derive(Default)]
pub(super) struct CreditState {
    /// The credit that the lane's packets have cost, wrapping. The outbox's lock guards it.
    pub spent: AtomicU32,
    /// The credit that has come back from the peer, wrapping.
    pub returned: AtomicU32,
    /// The direct accesses to the peer's regions that have no answer. Only the local thread uses it.
    pub accesses: AtomicU32,
    /// Credit not yet returned to the peer. Low 32 bits: bytes consumed. High 32 bits: blocks read.
    pub owed: AtomicU64,
}

/// The credit of each lane, which is made on first use.
pub(super) struct CreditTable(Box<[OnceLock<Box<[CreditState; LANES_PER_PAGE]>>]>);

impl CreditTable {
    pub fn new(lanes: usize) -> Self {
        Self((0..lanes.div_ceil(LANES_PER_PAGE)).map(|_| OnceLock::new()).collect())
    }

    #[inline]
    pub fn of(&self, lane: usize) -> &CreditState {
        let new_page = || Box::new(std::array::from_fn(|_| CreditState::default()));
        &self.0[lane / LANES_PER_PAGE].get_or_init(new_page)[lane % LANES_PER_PAGE]
    }
}
