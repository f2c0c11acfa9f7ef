//! The values of a worker's states, and the ids that name them.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use slab::Slab;

use super::any_rc::AnyRc;
use crate::error::Panic;
use crate::protocol::frame::StateKey;

/// The bits of a job's number that its states' handles carry. A worker holds its own by value, so
/// that the compiler can move the comparison out of a loop of sends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct JobTag(u32);

impl JobTag {
    /// A serialised handle has its key in so many low bits, and the tag in the other 20.
    const KEY_BITS: u32 = 44;

    /// The tag of a job's number, or of a serialised handle.
    #[inline]
    pub fn of(bits: u64) -> Self {
        Self((bits >> Self::KEY_BITS) as u32)
    }

    /// The serialised form of a handle.
    #[inline]
    pub fn join(self, key: StateKey) -> u64 {
        u64::from(self.0) << Self::KEY_BITS | key.bits()
    }

    /// The parts of a serialised handle.
    #[inline]
    pub fn split(bits: u64) -> (Self, StateKey) {
        (Self::of(bits), StateKey::from_bits(bits & ((1 << Self::KEY_BITS) - 1)))
    }
}

/// The allocator of state keys. Workers that make the same calls get the same keys. It lasts as long
/// as its worker slot, while the values stay with their thread.
pub(crate) struct StateIds {
    /// The keys in use, each with whether the service threads have a value too.
    keys: Slab<(StateKey, bool)>,
    /// The count of states made. It starts just below the wrap, so that every job crosses that.
    generation: u32,
    /// Bits of the job's number that each key's generation is XORed with. They keep apart the keys
    /// of two jobs that happen to have the same tag.
    mask: u32,
}

impl StateIds {
    pub fn new(job: u64) -> Self {
        Self { keys: Slab::new(), generation: u32::MAX - 2, mask: job as u32 }
    }

    /// Takes the next key. Returns `None` if all are in use.
    pub fn reserve(&mut self, is_on_service: bool) -> Option<StateKey> {
        (self.keys.len() < StateKey::MAX_SLOTS).then(|| {
            self.generation = self.generation.wrapping_add(1);
            let key = StateKey::new(self.keys.vacant_key(), self.generation ^ self.mask);
            self.keys.insert((key, is_on_service));
            key
        })
    }

    /// Takes back the last `reserve`, as if it had not happened.
    pub fn unreserve(&mut self, key: StateKey) {
        self.release(key);
        self.generation = self.generation.wrapping_sub(1);
    }

    pub fn release(&mut self, key: StateKey) {
        if self.keys.get(key.slot()).is_some_and(|&(used, _)| used == key) {
            self.keys.remove(key.slot());
        }
    }

    pub fn is_on_service(&self, key: StateKey) -> bool {
        self.keys.get(key.slot()) == Some(&(key, true))
    }
}

/// One worker's values on one thread, by the slot of their key.
#[derive(Default)]
pub(crate) struct StateTable(RefCell<Vec<Option<(StateKey, AnyRc)>>>);

impl StateTable {
    pub fn insert<T: 'static>(&self, key: StateKey, value: T) {
        let mut entries = self.0.borrow_mut();
        if entries.len() <= key.slot() {
            entries.resize_with(key.slot() + 1, || None);
        }
        let _replaced = entries[key.slot()].replace((key, AnyRc::new(RefCell::new(value))));
        // The borrow ends first, since the old value's `Drop` is the program's code.
        drop(entries);
    }

    pub fn remove<T: 'static>(&self, key: StateKey) -> Option<T> {
        let cell = self.get(key)?;
        self.0.borrow_mut()[key.slot()] = None;
        Rc::into_inner(cell).map(RefCell::into_inner)
    }

    /// The value of `key`, if there is one and it is a `T`.
    #[inline(always)]
    pub fn get<T: 'static>(&self, key: StateKey) -> Option<Rc<RefCell<T>>> {
        match self.0.borrow().get(key.slot()) {
            Some(Some((stored, value))) if *stored == key => value.get(),
            _ => None,
        }
    }

    /// Whether `key` has a value of any type.
    pub fn contains(&self, key: StateKey) -> bool {
        matches!(self.0.borrow().get(key.slot()), Some(Some((stored, _))) if *stored == key)
    }

    /// Drops the values one by one, since a second panic during the first would abort the process.
    pub fn clear(&self, mut on_panic: impl FnMut(Panic)) {
        for entry in self.0.take() {
            panic::catch_unwind(AssertUnwindSafe(|| drop(entry))).unwrap_or_else(&mut on_panic);
        }
    }
}
