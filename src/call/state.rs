//! Data that each worker owns, named alike on all of them.

use std::any::type_name;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::answer::handler_failed;
use super::arg::{Arg, Value, is_full_for};
use super::capture::{CapturesNothing, refuse_captures};
use super::reply::Reply;
use super::request::call_in;
use super::trampoline::{Scope, send_in};
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::exec::JobTag;
use crate::protocol::frame::StateKey;
use crate::worker::{Backpressure, Context, Worker};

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
        F: Fn(&Worker, &mut T, A::Received<'_>) + CapturesNothing,
    {
        refuse_captures!(F);
        // Worker 0 refuses a foreign handle, whose job may have had more workers. A mask costs a loop
        // of sends no branch.
        let to = to & usize::from(self.is_foreign(w)).wrapping_sub(1);
        send_in::<Self, A, F>(w, to, self.key_in(w), f, a, Backpressure::Wait);
    }

    /// As [`Worker::try_send`], and the handler also gets the target's value.
    #[inline]
    #[track_caller]
    pub fn try_send<A, F>(self, w: &Worker, to: usize, f: F, a: A) -> Result<(), A>
    where
        A: Arg,
        F: Fn(&Worker, &mut T, A::Received<'_>) + CapturesNothing,
    {
        refuse_captures!(F);
        if self.is_foreign(w) {
            self.fail_send(w);
            return Ok(());
        }
        if is_full_for::<A>(w, to) {
            return Err(a);
        }
        send_in::<Self, A, F>(w, to, self.key, f, a, Backpressure::Queue);
        Ok(())
    }

    /// As [`Worker::call`], and the handler also gets the target's value.
    #[inline]
    #[track_caller]
    pub fn call<A, R, F>(self, w: &Worker, to: usize, f: F, a: A) -> Reply<R>
    where
        A: Arg,
        R: Value,
        F: Fn(&Worker, &mut T, A::Received<'_>) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        if self.is_foreign(w) {
            return self.fail_call(w);
        }
        call_in::<Self, A, R, _>(w, to, self.key, move |w, value, a| Ok(f(w, value, a)), a)
    }

    /// As [`Worker::call_fallible`], and the handler also gets the target's value.
    #[inline]
    #[track_caller]
    pub fn call_fallible<A, R, E, F>(self, w: &Worker, to: usize, f: F, a: A) -> Reply<R>
    where
        A: Arg,
        R: Value,
        E: Into<BoxError>,
        F: Fn(&Worker, &mut T, A::Received<'_>) -> Result<R, E> + CapturesNothing,
    {
        refuse_captures!(F);
        if self.is_foreign(w) {
            return self.fail_call(w);
        }
        call_in::<Self, A, R, _>(
            w,
            to,
            self.key,
            move |w, value, a| f(w, value, a).map_err(|error| handler_failed(w, error.into())),
            a,
        )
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
            if w.context() == Context::Handler { Context::Handler } else { Context::Borrow };
        match self.try_with(w, |value| w.within(context, w.sender(), || f(value))) {
            Ok(result) => result,
            Err(error) => panic!("{error}"),
        }
    }

    /// As `with`, but it returns the error, and leaves the context as it is.
    #[inline]
    pub(crate) fn try_with<R>(self, w: &Worker, f: impl FnOnce(&mut T) -> R) -> Result<R> {
        self.check_job(w)?;
        Self::enter(w, self.key, |value| value.map(f))
    }

    /// Whether another job made this handle. An id that was computed for that job may name no
    /// worker of this one, so ask this before a check of the id panics.
    #[inline(always)]
    pub(crate) fn is_foreign(self, w: &Worker) -> bool {
        self.job != w.job_tag()
    }

    #[inline]
    pub(crate) fn check_job(self, w: &Worker) -> Result<()> {
        if self.is_foreign(w) { Err(self.error(w)) } else { Ok(()) }
    }

    /// Fails a one-way call to a foreign handle, at a later wait of this worker.
    #[cold]
    #[inline(never)]
    fn fail_send(self, w: &Worker) {
        w.defer(self.error(w));
    }

    /// Fails a call to a foreign handle.
    #[cold]
    #[inline(never)]
    pub(crate) fn fail_call<R: 'static>(self, w: &Worker) -> Reply<R> {
        Reply::ready(w, Err(self.error(w)))
    }

    /// The key in `w`'s job. For a foreign handle it is `NONE`, which every target refuses.
    #[inline(always)]
    pub(super) fn key_in(self, w: &Worker) -> StateKey {
        if self.is_foreign(w) { StateKey::NONE } else { self.key }
    }

    /// The key, for a client of `job`.
    #[inline]
    pub(super) fn key_of_job(self, job: JobTag) -> Result<StateKey> {
        if self.job == job {
            Ok(self.key)
        } else {
            Err(unusable("a Client", type_name::<T>(), OF_ANOTHER_JOB))
        }
    }

    #[inline(always)]
    fn of_this_job(w: &Worker, key: StateKey) -> Self {
        Self { key, job: w.job_tag(), _type: PhantomData }
    }

    /// Gives the state a name that is the same on every worker that makes the same calls.
    pub(crate) fn reserve(w: &Worker, is_on_service: bool) -> Result<Self> {
        let key = w.state_ids().borrow_mut().reserve(is_on_service).ok_or_else(|| {
            let most = StateKey::MAX_SLOTS;
            let message =
                format!("a job can have {most} states at once: free some with into_inner");
            Error::new(ErrorKind::Usage, message)
        })?;
        Ok(Self::of_this_job(w, key))
    }

    /// Takes back the last `reserve`, as if it had not happened, and drops this thread's value.
    pub(crate) fn unreserve(self, w: &Worker) {
        w.state_ids().borrow_mut().unreserve(self.key);
        self.uninstall(w);
    }

    /// Frees the name, and returns this thread's value.
    pub(crate) fn retire(self, w: &Worker) -> Option<T> {
        w.state_ids().borrow_mut().release(self.key);
        self.uninstall(w)
    }

    /// Gives this thread its value.
    pub(crate) fn install(self, w: &Worker, value: T) {
        w.states().insert(self.key, value);
    }

    pub(crate) fn uninstall(self, w: &Worker) -> Option<T> {
        w.states().remove(self.key)
    }

    /// Whether the service threads have a value too.
    pub(crate) fn is_on_service(self, w: &Worker) -> bool {
        w.state_ids().borrow().is_on_service(self.key)
    }

    /// Fails unless this thread has a value.
    pub(crate) fn check(self, w: &Worker) -> Result<()> {
        self.check_job(w)?;
        w.states().get::<T>(self.key).map(drop).ok_or_else(|| self.error(w))
    }

    /// The error that says why the value cannot be found or borrowed.
    #[cold]
    #[inline(never)]
    fn error(self, w: &Worker) -> Error {
        state_error(w, self.key_in(w), type_name::<T>(), w.states().get::<T>(self.key).is_some())
    }
}

const OF_ANOTHER_JOB: &str = "the handle is of another job. Save a state's or a container's values, not \
                              its handle, and make it again in this job";

#[cold]
fn unusable(user: impl fmt::Display, type_name: &str, why: &str) -> Error {
    Error::new(ErrorKind::State, format!("{user} cannot use this State<{type_name}>: {why}"))
}

fn state_error(w: &Worker, key: StateKey, type_name: &str, was_found: bool) -> Error {
    let why = match key {
        StateKey::NONE => OF_ANOTHER_JOB,
        _ if was_found => "it is already borrowed, by `with` or by its own handler",
        _ if w.states().contains(key) => "the state of that name has another type",
        _ if w.index() == w.workers() => {
            "a service thread has only what rank_state made, until into_inner"
        }
        _ => "it was taken by into_inner, or made on another thread or in another job",
    };
    unusable(w.name(), type_name, why)
}

impl<T: 'static> Scope for State<T> {
    type Data = T;

    #[inline(always)]
    fn enter<R>(w: &Worker, key: StateKey, f: impl FnOnce(Result<&mut T>) -> R) -> R {
        let state = Self::of_this_job(w, key);
        let cell = w.states().get::<T>(key);
        let mut value = cell.as_ref().and_then(|cell| cell.try_borrow_mut().ok());
        f(value.as_deref_mut().ok_or_else(|| state.error(w)))
    }
}

impl<T> State<T> {
    /// The serialised form.
    #[inline]
    pub(crate) fn bits(self) -> u64 {
        self.job.join(self.key)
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
        let (job, key) = JobTag::split(u64::deserialize(deserializer)?);
        Ok(Self { key, job, _type: PhantomData })
    }
}

#[cfg(test)]
mod tests {
    use std::any::type_name_of_val;

    use crate::lane::Handler;
    use crate::metrics::Running;
    use crate::{Config, Targets, Worker};

    /// The name that a report would give the handler that is running.
    fn running_name(w: &Worker) -> String {
        let Some(Running::Handler { id, .. }) = w.metrics().status.running() else { panic!() };
        Handler::name(id).to_owned()
    }

    /// The names come from the compiler, which may change how it spells our wrappers.
    #[test]
    fn every_kind_of_call_names_the_programs_handler() {
        fn plain(w: &Worker, (): ()) -> String {
            running_name(w)
        }
        fn with_state(w: &Worker, _: &mut u8, (): ()) -> String {
            running_name(w)
        }
        fn one_way(w: &Worker, (): ()) {
            assert_eq!(running_name(w), type_name_of_val(&one_way));
        }
        crate::run(Config::new().standalone(), |w| {
            let state = w.state(0u8)?;
            assert_eq!(w.call(0, plain, ()).wait()?, type_name_of_val(&plain));
            assert_eq!(w.call_all(Targets::Workers, plain, ()).wait()?, [type_name_of_val(&plain)]);
            assert_eq!(state.call(w, 0, with_state, ()).wait()?, type_name_of_val(&with_state));
            w.send(0, one_way, ());
            w.send_all(Targets::Workers, one_way, ());
            Ok(())
        })
        .unwrap();
    }
}
