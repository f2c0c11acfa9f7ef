//! The control words that a queue's processes share, and the ids by which they hold its parts.

use super::layout::{FormatError, MAX_HANDLES, Phase, SlotState, check_parity, with_parity};
use crate::sync::event_count::EventCount;
use crate::sync::primitives::AtomicU64;
use crate::sync::primitives::Ordering::{Acquire, Relaxed};

pub(super) const UNLOCKED: u64 = 0;

pub(super) const OPEN: u64 = u64::from_le_bytes(*b"open....");
pub(super) const CLOSED: u64 = u64::from_le_bytes(*b"closed!!");
const DAMAGED: u64 = 0;

/// A value in cache lines of its own, so that readers and writers do not contend for them.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct CacheAligned<T>(pub T);

/// The words that only writers use.
#[derive(Default)]
#[repr(C)]
pub(super) struct Writers {
    /// The writers' lock: [`UNLOCKED`], or its holder's [`HandleId::serial_word`].
    pub lock: AtomicU64,
    /// The index of the cursor in force, in the low bit. The other cursor is the spare.
    pub current: AtomicU64,
    pub cursors: [[AtomicU64; 5]; 2],
}

/// The control words of a queue's file.
#[derive(Default)]
#[repr(C)]
pub(super) struct Control {
    /// The queue's status: [`OPEN`], or [`CLOSED`], which is set under the writers' lock. Anything
    /// else is damage.
    pub status: AtomicU64,
    /// How many serial numbers were given out.
    serials: AtomicU64,
    /// How many slots were taken from dead processes.
    pub lost: AtomicU64,
    pub writers: CacheAligned<Writers>,
    /// The ticket that readers try next, with parity. It passes a ticket before its slot is reused.
    pub head: CacheAligned<AtomicU64>,
    pub readable: EventCount,
    pub writable: EventCount,
}

/// The descriptor of one message: an encoded [`SlotState`], and an encoded record.
#[derive(Default)]
#[repr(C)]
pub(super) struct Slot {
    pub state: AtomicU64,
    pub record: [AtomicU64; 3],
}

/// The identity of one handle to a queue.
#[derive(Clone, Copy)]
pub(super) struct HandleId {
    /// The handle's serial number, with parity. No other handle ever gets it.
    pub serial_word: u64,
    /// The low bits of that number. No two live handles have the same.
    pub owner: u32,
}

/// What another handle holds that keeps an operation from going on.
#[derive(Clone, Copy)]
pub(super) enum Blocker {
    /// The queue is simply empty, or full.
    None,
    /// That handle holds the writers' lock. Unlocking wakes nobody.
    Lock(HandleId),
    /// The slot that is needed next is being written or read.
    Slot(SlotState),
}

impl Blocker {
    pub fn owner(self) -> Option<u32> {
        match self {
            Self::None => None,
            Self::Lock(HandleId { owner, .. }) | Self::Slot(SlotState { owner, .. }) => Some(owner),
        }
    }

    /// The blocker that a slot in this state is, if any.
    pub fn of(state: SlotState) -> Self {
        let held = matches!(state.phase, Phase::Writing | Phase::Reading);
        if held { Self::Slot(state) } else { Self::None }
    }
}

impl HandleId {
    pub fn from_serial(serial_word: u64) -> Result<Self, FormatError> {
        let serial = check_parity(serial_word, "the writers' lock")?;
        Ok(Self { serial_word, owner: serial as u32 % MAX_HANDLES })
    }
}

impl Control {
    /// Returns a new id. The caller must still make sure that no live handle has the same `owner`.
    pub fn next_handle_id(&self) -> HandleId {
        // Relaxed: only its uniqueness matters.
        let serial = self.serials.fetch_add(1, Relaxed);
        HandleId { serial_word: with_parity(serial), owner: serial as u32 % MAX_HANDLES }
    }

    pub fn lost(&self) -> u64 {
        // Relaxed: a statistic.
        self.lost.load(Relaxed)
    }

    #[inline]
    pub fn is_closed(&self) -> Result<bool, FormatError> {
        // Acquire: whoever sees it closed sees every slot that was reserved before.
        match self.status.load(Acquire) {
            OPEN => Ok(false),
            CLOSED => Ok(true),
            _ => Err(FormatError::Damaged("its status, or a part that was reported before")),
        }
    }

    /// Makes all other handles fail too, rather than wait for a process that cannot go on.
    pub fn mark_damaged(&self) {
        // Relaxed: it publishes nothing else.
        self.status.store(DAMAGED, Relaxed);
        self.notify_all();
    }

    /// Wakes all sleeping readers and writers.
    pub fn notify_all(&self) {
        self.readable.notify_all();
        self.writable.notify_all();
    }
}
