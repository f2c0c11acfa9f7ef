//! The protocol between a queue's processes. Nothing here waits, and a process may die between any
//! two steps.
//!
//! A slot goes from `Writing` through `Ready` and `Reading` to `Released`, or ends as `Abandoned`.
//! Readers take no lock. Writers take one to give out a ticket and room, never while they copy, and
//! everything that they change under it takes effect with one store. Whatever a process holds bears
//! its number, so that another can evict it once it is dead.

use std::sync::atomic::compiler_fence;

use super::control::{CLOSED, Control, Member, OPEN, Obstacle, Slot, UNLOCKED};
use super::layout::{Cursor, FIRST_TICKET, Flaw, Geometry, Phase, Record, State, seal, unseal};
use crate::sync::primitives::AtomicU64;
use crate::sync::primitives::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

/// A writer that lacks room frees this many slots if it can, though fewer might do.
const RECLAIM_BATCH: u64 = 64;

/// The sole right to a message's bytes.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub ticket: u64,
    pub record: Record,
}

pub(super) enum Attempt<T> {
    Done(T),
    Closed,
    Blocked(Obstacle),
}

/// A member's view of a queue.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a> {
    pub control: &'a Control,
    pub slots: &'a [Slot],
    pub geometry: &'a Geometry,
    pub me: Member,
}

// Records and cursors are Relaxed throughout: a slot's state orders the first, and the lock the
// second. States are stored with Release and loaded with Acquire, which hands the record and the
// message's bytes from writer to reader, and back to the next writer.
impl Ring<'_> {
    /// For the creator, before anyone else attaches.
    pub fn format(&self) {
        let first = Cursor { oldest: FIRST_TICKET, next: FIRST_TICKET, offset: 0, used: 0 };
        store(&self.control.writers.0.cursors[0], first.encode());
        (FIRST_TICKET - self.slots.len() as u64..FIRST_TICKET)
            .for_each(|ticket| self.set(ticket, Phase::Released));
        // Relaxed, both: passing on the token orders them.
        self.control.head.0.store(seal(FIRST_TICKET), Relaxed);
        self.control.status.store(OPEN, Relaxed);
    }

    /// For a new member: what bears its `owner` was left by a dead one, and would now look alive.
    pub fn evict_namesake(&self) -> Result<(), Flaw> {
        let evict = |obstacle: Obstacle| {
            if obstacle.owner() == Some(self.me.owner) {
                self.evict(obstacle);
            }
        };
        // Relaxed: `evict` checks it again.
        match self.control.writers.0.lock.load(Relaxed) {
            UNLOCKED => {}
            badge => evict(Obstacle::Lock(Member::with_badge(badge)?)),
        }
        (0..self.slots.len() as u64)
            .try_for_each(|nth| self.state(nth).map(Obstacle::of).map(evict))
    }

    /// `len` is at most the largest that the limits allow.
    #[inline(always)]
    pub fn try_reserve(&self, len: usize) -> Result<Attempt<Claim>, Flaw> {
        self.locked(|| {
            if self.control.is_closed()? {
                return Ok(Attempt::Closed);
            }
            let mut cursor = self.cursor()?;
            if self.state(cursor.next)?.ticket == cursor.next as u32 {
                // A writer died just before its last step.
                self.switch_cursors();
                cursor = self.cursor()?;
            }
            if !cursor.has_room(len, self.geometry) {
                let obstacle = self.reclaim(&mut cursor, len)?;
                if !cursor.has_room(len, self.geometry) {
                    return Ok(Attempt::Blocked(obstacle));
                }
            }
            let (ticket, record) = (cursor.next, Record { offset: cursor.offset, len });
            self.draft_cursor(cursor.advanced(len, self.geometry));
            store(&self.slot(ticket).record, record.encode(ticket));
            self.set(ticket, Phase::Writing);
            self.switch_cursors();
            Ok(Attempt::Done(Claim { ticket, record }))
        })
    }

    #[inline]
    pub fn commit(&self, ticket: u64) {
        self.set(ticket, Phase::Ready);
        self.control.readable.ring();
    }

    pub fn abandon(&self, ticket: u64) {
        self.set(ticket, Phase::Abandoned);
        self.control.ring_both();
    }

    #[inline(always)]
    pub fn try_take(&self) -> Result<Attempt<Claim>, Flaw> {
        // Acquire: pairs with `pass`, so that no slot looks older than the head implies.
        let head = || unseal(self.control.head.0.load(Acquire), "the readers' position");
        let mut closed = self.control.is_closed()?;
        loop {
            let ticket = head()?;
            let state = self.state(ticket)?;
            let behind = (ticket as u32).wrapping_sub(state.ticket) as usize;
            if behind == self.slots.len() {
                if closed {
                    return Ok(Attempt::Closed);
                }
                // If it is closed, look again: a last message may have come meanwhile.
                closed = self.control.is_closed()?;
                if !closed {
                    return Ok(Attempt::Blocked(Obstacle::Nobody));
                }
            } else if behind != 0 {
                if head()? == ticket {
                    return Err(Flaw::Damaged("a slot's ticket"));
                }
            } else if state.phase == Phase::Writing {
                return Ok(Attempt::Blocked(Obstacle::Slot(state)));
            } else if state.phase != Phase::Ready {
                self.pass(ticket);
            } else if self.change(state, Phase::Reading) {
                self.pass(ticket);
                let record = self.record(ticket)?;
                return Ok(Attempt::Done(Claim { ticket, record }));
            }
        }
    }

    #[inline]
    pub fn release(&self, ticket: u64) {
        self.set(ticket, Phase::Released);
        self.control.writable.ring();
    }

    pub fn try_close(&self) -> Result<Attempt<()>, Flaw> {
        self.locked(|| {
            self.control.is_closed()?;
            // Release: pairs with `is_closed`.
            self.control.status.store(CLOSED, Release);
            Ok(Attempt::Done(()))
        })
        .inspect(|_| self.control.ring_both())
    }

    /// Removes an obstacle whose owner was found dead after it was seen. Returns whether this call
    /// gave up a message.
    pub fn evict(&self, obstacle: Obstacle) -> bool {
        match obstacle {
            Obstacle::Lock(Member { badge, .. }) => {
                // AcqRel: the kernel has shown us the dead holder's stores, and this passes them on.
                let lock = &self.control.writers.0.lock;
                let _ = lock.compare_exchange(badge, UNLOCKED, AcqRel, Relaxed);
                false
            }
            Obstacle::Slot(state) if self.change(state, Phase::Abandoned) => {
                // Relaxed: a statistic.
                self.control.lost.fetch_add(1, Relaxed);
                self.control.ring_both();
                true
            }
            _ => false,
        }
    }

    #[inline(always)]
    fn locked<T>(&self, f: impl FnOnce() -> Result<Attempt<T>, Flaw>) -> Result<Attempt<T>, Flaw> {
        let lock = &self.control.writers.0.lock;
        // Acquire and Release: as any lock.
        if let Err(badge) = lock.compare_exchange(UNLOCKED, self.me.badge, Acquire, Relaxed) {
            return Ok(Attempt::Blocked(Obstacle::Lock(Member::with_badge(badge)?)));
        }
        let result = f();
        lock.store(UNLOCKED, Release);
        result
    }

    /// Frees finished slots, oldest first, and returns what stopped it.
    fn reclaim(&self, cursor: &mut Cursor, len: usize) -> Result<Obstacle, Flaw> {
        let (start, mut obstacle) = (cursor.oldest, Obstacle::Nobody);
        while cursor.oldest < cursor.next
            && (cursor.oldest - start < RECLAIM_BATCH || !cursor.has_room(len, self.geometry))
        {
            let state = self.state(cursor.oldest)?;
            match state.phase {
                _ if state.ticket != cursor.oldest as u32 => {
                    return Err(Flaw::Damaged("a slot's ticket"));
                }
                Phase::Released => {}
                // Perhaps no reader has been here.
                Phase::Abandoned => self.pass(cursor.oldest),
                _ => {
                    obstacle = Obstacle::of(state);
                    break;
                }
            }
            let rest = cursor.used.checked_sub(self.record(cursor.oldest)?.len);
            cursor.used = rest.ok_or(Flaw::Damaged("the count of bytes"))?;
            cursor.oldest += 1;
        }
        // At once, since the records that it was worked out from are about to be overwritten.
        if cursor.oldest != start {
            self.draft_cursor(*cursor);
            self.switch_cursors();
        }
        Ok(obstacle)
    }

    #[inline]
    fn cursor(&self) -> Result<Cursor, Flaw> {
        let writers = &self.control.writers.0;
        let current = writers.current.load(Relaxed) as usize & 1;
        Cursor::decode(load(&writers.cursors[current]), self.geometry)
    }

    #[inline]
    fn draft_cursor(&self, cursor: Cursor) {
        let writers = &self.control.writers.0;
        store(&writers.cursors[!writers.current.load(Relaxed) as usize & 1], cursor.encode());
    }

    #[inline]
    fn switch_cursors(&self) {
        let current = &self.control.writers.0.current;
        // The fences keep this store in its place in the program, since a kill may come anywhere.
        compiler_fence(SeqCst);
        current.store(current.load(Relaxed) ^ 1, Relaxed);
        compiler_fence(SeqCst);
    }

    /// Moves the head past `ticket`, unless another thread has.
    #[inline]
    fn pass(&self, ticket: u64) {
        // AcqRel, and Acquire on failure: either way, whoever sees the slot reused sees the head moved.
        let head = &self.control.head.0;
        let _ = head.compare_exchange(seal(ticket), seal(ticket + 1), AcqRel, Acquire);
    }

    #[inline]
    pub fn slot(&self, ticket: u64) -> &Slot {
        &self.slots[ticket as usize & (self.slots.len() - 1)]
    }

    #[inline]
    fn state(&self, ticket: u64) -> Result<State, Flaw> {
        State::decode(self.slot(ticket).state.load(Acquire))
    }

    #[inline]
    fn record(&self, ticket: u64) -> Result<Record, Flaw> {
        Record::decode(load(&self.slot(ticket).record), ticket, self.geometry)
    }

    #[inline]
    fn set(&self, ticket: u64, phase: Phase) {
        let state = State { ticket: ticket as u32, owner: self.me.owner, phase };
        self.slot(ticket).state.store(state.encode(), Release);
    }

    #[inline]
    fn change(&self, from: State, phase: Phase) -> bool {
        let to = State { owner: self.me.owner, phase, ..from };
        let word = &self.slot(from.ticket.into()).state;
        word.compare_exchange(from.encode(), to.encode(), AcqRel, Acquire).is_ok()
    }
}

#[inline]
fn load<const N: usize>(words: &[AtomicU64; N]) -> [u64; N] {
    std::array::from_fn(|nth| words[nth].load(Relaxed))
}

#[inline]
fn store<const N: usize>(words: &[AtomicU64; N], values: [u64; N]) {
    words.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
}
