//! The buffers that a rank has sent, until their targets have fetched them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Gpu, Loan, Stock};

/// The sender's index, and the target's id.
pub(super) type Lane = (usize, usize);

#[derive(Clone)]
pub(super) enum Cargo {
    InPool(Arc<Loan>),
    /// Copied out to the host, because its pool needed the room.
    Spilled(Gpu, Arc<Vec<u8>>),
}

struct Entry {
    cargo: Cargo,
    lane: Lane,
    /// It is being fetched or spilled.
    is_moving: bool,
}

/// Its methods return what they remove, to be dropped outside the lock.
#[derive(Default)]
pub(super) struct Outgoing {
    /// By id, which is the order of sending.
    entries: BTreeMap<u64, Entry>,
    by_lane: HashMap<Lane, usize>,
    last_id: u64,
    spilled_bytes: usize,
}

impl Outgoing {
    pub fn add(&mut self, loan: Loan, lane: Lane) -> u64 {
        self.last_id += 1;
        let cargo = Cargo::InPool(Arc::new(loan));
        self.entries.insert(self.last_id, Entry { cargo, lane, is_moving: false });
        *self.by_lane.entry(lane).or_default() += 1;
        self.last_id
    }

    pub fn count_on(&self, lane: Lane) -> usize {
        self.by_lane.get(&lane).copied().unwrap_or(0)
    }

    pub fn fetch(&mut self, id: u64) -> Result<Cargo> {
        let gone = || Error::new(ErrorKind::Failed, "a pool buffer left before its transfer");
        let entry = self.entries.get_mut(&id).ok_or_else(gone)?;
        entry.is_moving = true;
        Ok(entry.cargo.clone())
    }

    /// Whether the buffer is of this pool, and nobody else has a handle to it.
    pub fn rests_in(&self, id: u64, stock: &Arc<Stock>) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.resting_in(stock).is_some())
    }

    pub fn remove(&mut self, id: u64) -> Option<(Cargo, Lane)> {
        let Entry { cargo, lane, .. } = self.entries.remove(&id)?;
        *self.by_lane.get_mut(&lane).expect("it was counted") -= 1;
        if let Cargo::Spilled(_, bytes) = &cargo {
            self.spilled_bytes -= bytes.len();
        }
        Some((cargo, lane))
    }

    /// Picks the buffer of a pool that would be fetched last, unless `limit` bytes are spilled.
    pub fn start_spill(&mut self, stock: &Arc<Stock>, limit: usize) -> Option<(u64, Arc<Loan>)> {
        if self.spilled_bytes >= limit {
            return None;
        }
        self.entries.iter_mut().rev().find_map(|(&id, entry)| {
            let loan = entry.resting_in(stock).filter(|loan| loan.memory().pending().is_empty());
            let loan = loan?.clone();
            entry.is_moving = true;
            Some((id, loan))
        })
    }

    pub fn finish_spill(&mut self, id: u64, gpu: Gpu, bytes: Vec<u8>) -> Option<Cargo> {
        let entry = self.entries.get_mut(&id)?;
        self.spilled_bytes += bytes.len();
        Some(std::mem::replace(&mut entry.cargo, Cargo::Spilled(gpu, Arc::new(bytes))))
    }
}

impl Entry {
    fn resting_in(&self, stock: &Arc<Stock>) -> Option<&Arc<Loan>> {
        match &self.cargo {
            Cargo::InPool(loan) if !self.is_moving && Arc::ptr_eq(&loan.stock, stock) => Some(loan),
            _ => None,
        }
    }
}
