//! The protocol between a queue's processes. Nothing here waits, and a process may die between any
//! two steps.
//!
//! A slot goes from `Writing` through `Ready` and `Reading` to `Released`, or ends as `Abandoned`.
//! Readers take no lock. Writers take one to give out a ticket and room, never while they copy, and
//! everything that they change under it takes effect with one store. Whatever a process holds bears
//! its id, so that another can evict it once it is dead.

use std::sync::atomic::compiler_fence;

use super::control::{Blocker, CLOSED, Control, HandleId, OPEN, Slot, UNLOCKED};
use super::layout::{
    FIRST_TICKET, FormatError, Geometry, Phase, Record, SlotState, WriterCursor, check_parity,
    with_parity,
};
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

/// The outcome of one try at an operation.
pub(super) enum Attempt<T> {
    Done(T),
    Closed,
    Blocked(Blocker),
}

/// One handle's view of a queue.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a> {
    pub control: &'a Control,
    pub slots: &'a [Slot],
    pub geometry: &'a Geometry,
    pub me: HandleId,
}

// Records and cursors are Relaxed throughout: a slot's state orders the first, and the lock the
// second. States are stored with Release and loaded with Acquire, which hands the record and the
// message's bytes from writer to reader, and back to the next writer.
impl Ring<'_> {
    /// Initialises an empty queue. The creator calls it before any other process attaches.
    pub fn format(&self) {
        let first = WriterCursor { oldest: FIRST_TICKET, next: FIRST_TICKET, offset: 0, used: 0 };
        store(&self.control.writers.0.cursors[0], first.encode());
        (FIRST_TICKET - self.slots.len() as u64..FIRST_TICKET)
            .for_each(|ticket| self.set_phase(ticket, Phase::Released));
        // Relaxed, both: passing on the token orders them.
        self.control.head.0.store(with_parity(FIRST_TICKET), Relaxed);
        self.control.status.store(OPEN, Relaxed);
    }

    /// Evicts whatever bears a new handle's `owner`. A dead handle left it, and would now look alive.
    pub fn evict_previous_owner(&self) -> Result<(), FormatError> {
        let evict = |blocker: Blocker| {
            if blocker.owner() == Some(self.me.owner) {
                self.evict(blocker);
            }
        };
        // Relaxed: `evict` checks it again.
        match self.control.writers.0.lock.load(Relaxed) {
            UNLOCKED => {}
            serial_word => evict(Blocker::Lock(HandleId::from_serial(serial_word)?)),
        }
        (0..self.slots.len() as u64).try_for_each(|nth| self.state(nth).map(Blocker::of).map(evict))
    }

    /// Tries to reserve the next slot and `len` bytes, at most the largest that the limits allow.
    #[inline(always)]
    pub fn try_reserve(&self, len: usize) -> Result<Attempt<Claim>, FormatError> {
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
                let blocker = self.reclaim(&mut cursor, len)?;
                if !cursor.has_room(len, self.geometry) {
                    return Ok(Attempt::Blocked(blocker));
                }
            }
            let (ticket, record) = (cursor.next, Record { offset: cursor.offset, len });
            self.write_spare_cursor(cursor.advanced(len, self.geometry));
            store(&self.slot(ticket).record, record.encode(ticket));
            self.set_phase(ticket, Phase::Writing);
            self.switch_cursors();
            Ok(Attempt::Done(Claim { ticket, record }))
        })
    }

    #[inline]
    pub fn commit(&self, ticket: u64) {
        self.set_phase(ticket, Phase::Ready);
        self.control.readable.notify_all();
    }

    pub fn abandon(&self, ticket: u64) {
        self.set_phase(ticket, Phase::Abandoned);
        self.control.notify_all();
    }

    /// Tries to take the oldest message that no reader has taken.
    #[inline(always)]
    pub fn try_take(&self) -> Result<Attempt<Claim>, FormatError> {
        // Acquire: pairs with `advance_head`, so that no slot looks older than the head implies.
        let head = || check_parity(self.control.head.0.load(Acquire), "the readers' position");
        let mut closed = self.control.is_closed()?;
        loop {
            let ticket = head()?;
            let state = self.state(ticket)?;
            let behind = (ticket as u32).wrapping_sub(state.ticket) as usize;
            if behind == self.slots.len() {
                if closed {
                    return Ok(Attempt::Closed);
                }
                // If the queue is closed, look again: a last message may have come meanwhile.
                closed = self.control.is_closed()?;
                if !closed {
                    return Ok(Attempt::Blocked(Blocker::None));
                }
            } else if behind != 0 {
                if head()? == ticket {
                    return Err(FormatError::Damaged("a slot's ticket"));
                }
            } else if state.phase == Phase::Writing {
                return Ok(Attempt::Blocked(Blocker::Slot(state)));
            } else if state.phase != Phase::Ready {
                self.advance_head(ticket);
            } else if self.try_set_phase(state, Phase::Reading) {
                self.advance_head(ticket);
                let record = self.record(ticket)?;
                return Ok(Attempt::Done(Claim { ticket, record }));
            }
        }
    }

    #[inline]
    pub fn release(&self, ticket: u64) {
        self.set_phase(ticket, Phase::Released);
        self.control.writable.notify_all();
    }

    pub fn try_close(&self) -> Result<Attempt<()>, FormatError> {
        self.locked(|| {
            self.control.is_closed()?;
            // Release: pairs with `is_closed`.
            self.control.status.store(CLOSED, Release);
            Ok(Attempt::Done(()))
        })
        .inspect(|_| self.control.notify_all())
    }

    /// Removes a blocker whose owner was found dead after it was seen. Returns true if this call
    /// gave up a message.
    pub fn evict(&self, blocker: Blocker) -> bool {
        match blocker {
            Blocker::Lock(HandleId { serial_word, .. }) => {
                // AcqRel: the kernel has shown us the dead holder's stores, and this passes them on.
                let lock = &self.control.writers.0.lock;
                let _ = lock.compare_exchange(serial_word, UNLOCKED, AcqRel, Relaxed);
                false
            }
            Blocker::Slot(state) if self.try_set_phase(state, Phase::Abandoned) => {
                // Relaxed: a statistic.
                self.control.lost.fetch_add(1, Relaxed);
                self.control.notify_all();
                true
            }
            _ => false,
        }
    }

    /// Runs `f` under the writers' lock, unless another thread holds it.
    #[inline(always)]
    fn locked<T>(
        &self,
        f: impl FnOnce() -> Result<Attempt<T>, FormatError>,
    ) -> Result<Attempt<T>, FormatError> {
        let lock = &self.control.writers.0.lock;
        // Acquire and Release: as any lock.
        if let Err(serial_word) =
            lock.compare_exchange(UNLOCKED, self.me.serial_word, Acquire, Relaxed)
        {
            return Ok(Attempt::Blocked(Blocker::Lock(HandleId::from_serial(serial_word)?)));
        }
        let result = f();
        lock.store(UNLOCKED, Release);
        result
    }

    /// Frees finished slots, oldest first, and returns what stopped it.
    fn reclaim(&self, cursor: &mut WriterCursor, len: usize) -> Result<Blocker, FormatError> {
        let (start, mut blocker) = (cursor.oldest, Blocker::None);
        while cursor.oldest < cursor.next
            && (cursor.oldest - start < RECLAIM_BATCH || !cursor.has_room(len, self.geometry))
        {
            let state = self.state(cursor.oldest)?;
            match state.phase {
                _ if state.ticket != cursor.oldest as u32 => {
                    return Err(FormatError::Damaged("a slot's ticket"));
                }
                Phase::Released => {}
                // The readers may not have passed this slot yet.
                Phase::Abandoned => self.advance_head(cursor.oldest),
                _ => {
                    blocker = Blocker::of(state);
                    break;
                }
            }
            let rest = cursor.used.checked_sub(self.record(cursor.oldest)?.len);
            cursor.used = rest.ok_or(FormatError::Damaged("the count of bytes"))?;
            cursor.oldest += 1;
        }
        // The cursor is stored at once, since the records that it came from will be overwritten.
        if cursor.oldest != start {
            self.write_spare_cursor(*cursor);
            self.switch_cursors();
        }
        Ok(blocker)
    }

    #[inline]
    fn cursor(&self) -> Result<WriterCursor, FormatError> {
        let writers = &self.control.writers.0;
        let current = writers.current.load(Relaxed) as usize & 1;
        WriterCursor::decode(load(&writers.cursors[current]), self.geometry)
    }

    #[inline]
    fn write_spare_cursor(&self, cursor: WriterCursor) {
        let writers = &self.control.writers.0;
        store(&writers.cursors[!writers.current.load(Relaxed) as usize & 1], cursor.encode());
    }

    /// Puts the spare cursor in force.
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
    fn advance_head(&self, ticket: u64) {
        // AcqRel, and Acquire on failure: either way, whoever sees the slot reused sees the head moved.
        let head = &self.control.head.0;
        let _ =
            head.compare_exchange(with_parity(ticket), with_parity(ticket + 1), AcqRel, Acquire);
    }

    #[inline]
    pub fn slot(&self, ticket: u64) -> &Slot {
        &self.slots[ticket as usize & (self.slots.len() - 1)]
    }

    #[inline]
    fn state(&self, ticket: u64) -> Result<SlotState, FormatError> {
        SlotState::decode(self.slot(ticket).state.load(Acquire))
    }

    #[inline]
    fn record(&self, ticket: u64) -> Result<Record, FormatError> {
        Record::decode(load(&self.slot(ticket).record), ticket, self.geometry)
    }

    /// Sets the phase of a slot that this handle holds.
    #[inline]
    fn set_phase(&self, ticket: u64, phase: Phase) {
        let state = SlotState { ticket: ticket as u32, owner: self.me.owner, phase };
        self.slot(ticket).state.store(state.encode(), Release);
    }

    /// Takes a slot that others may race for. Returns false if its state is no longer `from`.
    #[inline]
    fn try_set_phase(&self, from: SlotState, phase: Phase) -> bool {
        let to = SlotState { owner: self.me.owner, phase, ..from };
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
