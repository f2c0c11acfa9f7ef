//! The words that a queue's processes share, and who holds what.

use super::bell::Bell;
use super::layout::{Flaw, OWNERS, Phase, State, seal, unseal};
use crate::sync::primitives::AtomicU64;
use crate::sync::primitives::Ordering::{Acquire, Relaxed};

pub(super) const UNLOCKED: u64 = 0;

pub(super) const OPEN: u64 = u64::from_le_bytes(*b"open....");
pub(super) const CLOSED: u64 = u64::from_le_bytes(*b"closed!!");
const DAMAGED: u64 = 0;

/// Keeps what different sides write out of each other's cache lines.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub T);

#[derive(Default)]
#[repr(C)]
pub(super) struct Writers {
    /// [`UNLOCKED`], or the holder's sealed serial number.
    pub lock: AtomicU64,
    /// Its low bit picks the cursor in force. The other one is scratch space.
    pub current: AtomicU64,
    pub cursors: [[AtomicU64; 5]; 2],
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Control {
    /// [`OPEN`], or [`CLOSED`], which is set under the writers' lock. Anything else is damage.
    pub status: AtomicU64,
    /// How many serial numbers were given out.
    serials: AtomicU64,
    /// How many slots were taken from the dead.
    pub lost: AtomicU64,
    pub writers: Apart<Writers>,
    /// The sealed ticket that readers try next. It passes a ticket before its slot is reused.
    pub head: Apart<AtomicU64>,
    pub readable: Bell,
    pub writable: Bell,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Slot {
    pub state: AtomicU64,
    pub record: [AtomicU64; 3],
}

/// One attachment to a queue.
#[derive(Clone, Copy)]
pub(super) struct Member {
    /// Its serial number, sealed. It is never used again.
    pub badge: u64,
    /// The low bits of that number. No two live members have the same.
    pub owner: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    /// The queue is simply empty, or full.
    Nobody,
    /// No bell rings when this one clears.
    Lock(Member),
    Slot(State),
}

impl Obstacle {
    pub fn owner(self) -> Option<u32> {
        match self {
            Self::Nobody => None,
            Self::Lock(Member { owner, .. }) | Self::Slot(State { owner, .. }) => Some(owner),
        }
    }

    pub fn of(state: State) -> Self {
        let held = matches!(state.phase, Phase::Writing | Phase::Reading);
        if held { Self::Slot(state) } else { Self::Nobody }
    }
}

impl Member {
    pub fn with_badge(badge: u64) -> Result<Self, Flaw> {
        let serial = unseal(badge, "the writers' lock")?;
        Ok(Self { badge, owner: serial as u32 % OWNERS })
    }
}

impl Control {
    /// A candidate: the caller must still make sure that no live member has the same `owner`.
    pub fn next_member(&self) -> Member {
        // Relaxed: only its uniqueness matters.
        let serial = self.serials.fetch_add(1, Relaxed);
        Member { badge: seal(serial), owner: serial as u32 % OWNERS }
    }

    pub fn lost(&self) -> u64 {
        // Relaxed: a statistic.
        self.lost.load(Relaxed)
    }

    #[inline]
    pub fn is_closed(&self) -> Result<bool, Flaw> {
        // Acquire: whoever sees it closed sees every slot that was reserved before.
        match self.status.load(Acquire) {
            OPEN => Ok(false),
            CLOSED => Ok(true),
            _ => Err(Flaw::Damaged("its status, or a part that was reported before")),
        }
    }

    /// Makes the others fail too, rather than wait for a process that cannot go on.
    pub fn mark_damaged(&self) {
        // Relaxed: it publishes nothing else.
        self.status.store(DAMAGED, Relaxed);
        self.ring_both();
    }

    pub fn ring_both(&self) {
        self.readable.ring();
        self.writable.ring();
    }
}
