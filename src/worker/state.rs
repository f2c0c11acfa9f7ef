//! Data that each worker owns, named alike on all of them.

use std::any::type_name;
use std::cell::RefCell;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::rc::Rc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use slab::Slab;

use super::call::Pace;
use super::dispatch::Scope;
use super::{Arg, Context, Reply, Value, Worker};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::frame::StateKey;
use crate::sys::erased::Erased;

/// A serialised handle has its key in these low bits, and its job's tag in the other 20.
const KEY_BITS: u32 = 44;

/// The bits of a job's number that its handles carry. A `Worker` holds its own by value, so that
/// the compiler can move the comparison out of a loop of sends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct JobTag(u32);

impl JobTag {
    /// The tag of a job's number, or of a serialised handle.
    #[inline]
    pub fn of(bits: u64) -> Self {
        Self((bits >> KEY_BITS) as u32)
    }
}

/// The name of a `T` that every worker has one of, made by [`Worker::state`].
///
/// The handle is `Copy`, and can be sent in a call. The values stay on their threads, so they need
/// no lock and need not be `Send`. The target checks the handle: a call to a state that is gone, or
/// has another type, is an error. So is any use in another job than the one that made it.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
/// let visitors = w.state(Vec::new())?;
/// visitors.send(w, 0, |w, visitors, ()| visitors.push(w.caller()), ());
/// let mine = visitors.into_inner(w)?;
/// assert_eq!(mine.len(), if w.id() == 0 { 3 } else { 0 });
/// # Ok(()) }).unwrap();
/// ```
pub struct State<T> {
    key: StateKey,
    job: JobTag,
    _type: PhantomData<fn() -> T>,
}

impl<T: 'static> State<T> {
    /// As [`Worker::send`], and the handler also gets the target's value.
    #[inline]
    #[track_caller]
    pub fn send<A, F>(self, w: &Worker, to: usize, f: F, a: A)
    where
        A: Arg,
        F: Fn(&Worker, &mut T, A::Received<'_>) + Copy + Send + Sync + 'static,
    {
        // Worker 0 refuses a foreign handle, whose job may have had more workers. A mask costs a loop
        // of sends no branch.
        let to = to & usize::from(self.is_foreign(w)).wrapping_sub(1);
        w.send_in::<Self, A, F>(to, self.key_in(w), f, a, Pace::Wait);
    }

    /// As [`Worker::try_send`], and the handler also gets the target's value.
    #[inline]
    #[track_caller]
    pub fn try_send<A, F>(self, w: &Worker, to: usize, f: F, a: A) -> Result<(), A>
    where
        A: Arg,
        F: Fn(&Worker, &mut T, A::Received<'_>) + Copy + Send + Sync + 'static,
    {
        if self.is_foreign(w) {
            self.refuse_send(w);
            return Ok(());
        }
        if w.is_full(to) || w.has_lent_enough::<A>(to) {
            return Err(a);
        }
        w.send_in::<Self, A, F>(to, self.key, f, a, Pace::Spill);
        Ok(())
    }

    /// As [`Worker::call`], and the handler also gets the target's value.
    #[inline]
    #[track_caller]
    pub fn call<A, R, F>(self, w: &Worker, to: usize, f: F, a: A) -> Reply<R>
    where
        A: Arg,
        R: Value,
        F: Fn(&Worker, &mut T, A::Received<'_>) -> R + Copy + Send + Sync + 'static,
    {
        if self.is_foreign(w) {
            return self.refuse_call(w);
        }
        w.call_in::<Self, A, R, _>(to, self.key, move |w, value, a| Ok(f(w, value, a)), a)
    }

    /// Borrows this worker's own value. No handler runs meanwhile, so `f` may send but not wait.
    ///
    /// # Panics
    /// If the state is gone, is of another job, or is already borrowed by a `with` or by its own
    /// handler.
    #[inline]
    #[track_caller]
    pub fn with<R>(self, w: &Worker, f: impl FnOnce(&mut T) -> R) -> R {
        let context =
            if w.0.context.get() == Context::Handler { Context::Handler } else { Context::Borrow };
        match self.try_with(w, |value| w.within(context, w.caller(), || f(value))) {
            Ok(result) => result,
            Err(error) => panic!("{error}"),
        }
    }

    #[inline]
    pub(crate) fn try_with<R>(self, w: &Worker, f: impl FnOnce(&mut T) -> R) -> Result<R> {
        self.check_job(w)?;
        Self::enter(w, self.key, |value| value.map(f))
    }

    /// Whether another job made this handle. An id that was computed for that job may name no
    /// worker of this one, so ask this before a check of the id panics.
    #[inline(always)]
    pub(crate) fn is_foreign(self, w: &Worker) -> bool {
        self.job != w.2
    }

    #[inline]
    pub(crate) fn check_job(self, w: &Worker) -> Result<()> {
        if self.is_foreign(w) { Err(self.refusal(w)) } else { Ok(()) }
    }

    /// Fails a one-way call to a foreign handle, at a later wait of this worker.
    #[cold]
    #[inline(never)]
    fn refuse_send(self, w: &Worker) {
        w.defer(self.refusal(w));
    }

    /// Fails a call to a foreign handle.
    #[cold]
    #[inline(never)]
    pub(crate) fn refuse_call<R: 'static>(self, w: &Worker) -> Reply<R> {
        w.ready(Err(self.refusal(w)))
    }

    /// The key in `w`'s job. For a foreign handle it is `NONE`, which every target refuses.
    #[inline(always)]
    pub(super) fn key_in(self, w: &Worker) -> StateKey {
        if self.is_foreign(w) { StateKey::NONE } else { self.key }
    }

    #[inline(always)]
    fn of_this_job(w: &Worker, key: StateKey) -> Self {
        Self { key, job: w.2, _type: PhantomData }
    }

    /// Gives the state a name that is the same on every worker that makes the same calls.
    pub(crate) fn reserve(w: &Worker, on_service: bool) -> Result<Self> {
        let ledger = &mut *w.0.seat.ledger.borrow_mut();
        if ledger.slots.len() >= StateKey::MAX_SLOTS {
            let message = format!(
                "a job can have {} states at once: free some with into_inner",
                StateKey::MAX_SLOTS
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        ledger.generation = ledger.generation.wrapping_add(1);
        let key = StateKey::new(ledger.slots.vacant_key(), ledger.generation ^ ledger.mask);
        ledger.slots.insert((key, on_service));
        Ok(Self::of_this_job(w, key))
    }

    /// Takes back the last `reserve`, as if it had not happened.
    pub(crate) fn unreserve(self, w: &Worker) {
        self.retire(w);
        let ledger = &mut *w.0.seat.ledger.borrow_mut();
        ledger.generation = ledger.generation.wrapping_sub(1);
    }

    /// Frees the name, and returns this thread's value.
    pub(crate) fn retire(self, w: &Worker) -> Option<T> {
        let slots = &mut w.0.seat.ledger.borrow_mut().slots;
        if slots.get(self.key.slot()).is_some_and(|&(key, _)| key == self.key) {
            slots.remove(self.key.slot());
        }
        self.uninstall(w)
    }

    pub(crate) fn install(self, w: &Worker, value: T) {
        let mut entries = w.0.states.0.borrow_mut();
        let slot = self.key.slot();
        if entries.len() <= slot {
            entries.resize_with(slot + 1, || None);
        }
        let _replaced = entries[slot].replace((self.key, Erased::new(RefCell::new(value))));
        drop(entries);
    }

    pub(crate) fn uninstall(self, w: &Worker) -> Option<T> {
        let cell = self.find(w)?;
        w.0.states.0.borrow_mut()[self.key.slot()] = None;
        Rc::into_inner(cell).map(RefCell::into_inner)
    }

    pub(crate) fn check(self, w: &Worker) -> Result<()> {
        self.check_job(w)?;
        self.find(w).map(drop).ok_or_else(|| self.refusal(w))
    }

    pub(crate) fn is_on_service(self, w: &Worker) -> bool {
        w.0.seat.ledger.borrow().slots.get(self.key.slot()) == Some(&(self.key, true))
    }

    #[inline(always)]
    fn find(self, w: &Worker) -> Option<Rc<RefCell<T>>> {
        match w.0.states.0.borrow().get(self.key.slot()) {
            Some(Some((key, value))) if *key == self.key => value.get(),
            _ => None,
        }
    }

    /// Why the value cannot be found or borrowed.
    #[cold]
    #[inline(never)]
    fn refusal(self, w: &Worker) -> Error {
        refusal(w, self.key_in(w), type_name::<T>(), self.find(w).is_some())
    }
}

fn refusal(w: &Worker, key: StateKey, type_name: &str, was_found: bool) -> Error {
    let why = match w.0.states.0.borrow().get(key.slot()) {
        _ if key == StateKey::NONE => {
            "the handle is of another job. Save a state's or a container's values, not its handle, \
             and make it again in this job"
        }
        _ if was_found => "it is already borrowed, by `with` or by its own handler",
        Some(Some((tenant, _))) if *tenant == key => "the state of that name has another type",
        _ if w.index() == w.workers() => {
            "a service thread has only what rank_state made, until into_inner"
        }
        _ => "it was taken by into_inner, or made on another thread or in another job",
    };
    Error::new(ErrorKind::State, format!("{} cannot use this State<{type_name}>: {why}", w.name()))
}

impl<T: 'static> Scope for State<T> {
    type Data = T;

    #[inline(always)]
    fn enter<R>(w: &Worker, key: StateKey, f: impl FnOnce(Result<&mut T>) -> R) -> R {
        let state = Self::of_this_job(w, key);
        let cell = state.find(w);
        let mut value = cell.as_ref().and_then(|cell| cell.try_borrow_mut().ok());
        f(value.as_deref_mut().ok_or_else(|| state.refusal(w)))
    }
}

/// Which names are taken. It moves with a seat, while the values stay with their thread.
pub(super) struct Ledger {
    /// Each with whether the service threads have a value too.
    slots: Slab<(StateKey, bool)>,
    /// Counts the states. It starts just below the wrap, so that every job crosses that.
    generation: u32,
    /// Bits of the job's number that each key's generation is XORed with. They keep apart the keys
    /// of two jobs that happen to have the same tag.
    mask: u32,
}

impl Ledger {
    pub fn new(job: u64) -> Self {
        Self { slots: Slab::new(), generation: u32::MAX - 2, mask: job as u32 }
    }
}

impl<T> State<T> {
    /// The serialised form.
    #[inline]
    pub(crate) fn bits(self) -> u64 {
        u64::from(self.job.0) << KEY_BITS | self.key.bits()
    }
}

impl<T> Clone for State<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for State<T> {}

impl<T> PartialEq for State<T> {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl<T> Eq for State<T> {}

impl<T> Hash for State<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.bits().hash(hasher);
    }
}

impl<T> fmt::Debug for State<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "State<{}>({:#x})", type_name::<T>(), self.bits())
    }
}

impl<T> Serialize for State<T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.bits().serialize(serializer)
    }
}

impl<'de, T> Deserialize<'de> for State<T> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bits = u64::deserialize(deserializer)?;
        let key = StateKey::from_bits(bits & ((1 << KEY_BITS) - 1));
        Ok(Self { key, job: JobTag::of(bits), _type: PhantomData })
    }
}
