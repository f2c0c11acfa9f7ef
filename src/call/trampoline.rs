//! One-way calls: sending one, and the trampoline that runs a run of them with the handler inlined.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::ControlFlow;

use super::arg::{Arg, send_prelude};
use super::codec_errors::{cannot_decode, cannot_encode};
use super::zst::zst_instance;
use crate::error::{Error, Result, WireError};
use crate::lane::{Address, Handler};
use crate::protocol::codec::{self, CodecError};
use crate::protocol::frame::{Run, StateKey};
use crate::worker::{Backpressure, Trampoline, Worker, handler_of};

/// What a handler gets besides its argument: a state, or nothing.
pub(crate) trait Scope: 'static {
    type Data;

    /// Borrows the data that `key` names, for as long as `f` runs.
    fn enter<R>(w: &Worker, key: StateKey, f: impl FnOnce(Result<&mut Self::Data>) -> R) -> R;
}

/// The scope of a handler that gets nothing.
pub(crate) struct Stateless;

impl Scope for Stateless {
    type Data = ();

    #[inline(always)]
    fn enter<R>(_: &Worker, _: StateKey, f: impl FnOnce(Result<&mut ()>) -> R) -> R {
        f(Ok(&mut ()))
    }
}

/// Sends a one-way call of the handler `F`, in the scope `S`.
#[inline(always)]
#[track_caller]
pub(crate) fn send_in<S, A, F>(
    w: &Worker,
    to: usize,
    state: StateKey,
    f: F,
    a: A,
    backpressure: Backpressure,
) where
    S: Scope,
    A: Arg,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) + Copy + Send + Sync + 'static,
{
    let address = Address::new(to, handler_for_sends::<S, A, F>(f), state, A::IS_PLAIN);
    let a = send_prelude(w, to, a, backpressure);
    if let Err(error) = w.append(address, backpressure, |out| a.encode(out)) {
        defer_cannot_encode(w, to, type_name::<A>(), error);
    }
}

/// Reports a call that was not appended. It panics if the cause is the id.
#[cold]
#[inline(never)]
#[track_caller]
fn defer_cannot_encode(w: &Worker, to: usize, type_name: &str, error: CodecError) {
    w.check_id(to);
    w.defer(cannot_encode(w, type_name, error));
}

/// Tells the caller that so many of its one-way calls did not run.
#[cold]
fn nack(w: &Worker, calls: u32, error: &Error) {
    let message = format!("one-way calls were dropped ({calls} in a row): {error:?}");
    let fault = WireError::from(&Error::new(error.kind(), message));
    let defer = |w: &Worker, _: &mut (), fault: WireError| w.defer(fault.into());
    send_in::<Stateless, WireError, _>(
        w,
        w.sender(),
        StateKey::URGENT,
        defer,
        fault,
        Backpressure::Wait,
    );
}

/// Returns the entry for one-way calls of `F`. It takes the handler itself only as the proof that
/// `zst_instance` needs.
#[inline(always)]
pub(crate) fn handler_for_sends<S, A, F>(_: F) -> Handler
where
    S: Scope,
    A: Arg,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) + Copy + Send + Sync + 'static,
{
    handler_of::<OneWayCalls<S, A, F>>()
}

/// The trampoline of one-way calls.
struct OneWayCalls<S, A, F>(PhantomData<(S, A, F)>);

impl<S, A, F> OneWayCalls<S, A, F>
where
    S: Scope,
    A: Arg,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) + Copy + Send + Sync + 'static,
{
    /// Runs the next of the `left` calls until `keep` remain, and returns how many bytes those have.
    ///
    /// It is a function of its own, so that the compiler knows that `data` has no alias.
    #[inline(never)]
    fn run_some(
        w: &Worker,
        data: &mut S::Data,
        mut calls: &[u8],
        mut left: u32,
        keep: u32,
    ) -> Result<usize, Undecoded> {
        while left != keep {
            let run = |a: A::Received<'_>, bytes_left| {
                codec::expect_end(if left == 1 { bytes_left } else { 0 })
                    .map(|()| zst_instance::<F>()(w, data, a))
            };
            A::decode(&mut calls, w.decode_context(), run)
                .flatten()
                .map_err(|error| undecoded(left, error))?;
            left -= 1;
        }
        Ok(calls.len())
    }

    #[inline(always)]
    fn run_all(w: &Worker, data: &mut S::Data, run: &Run<'_>) -> Result<(), Undecoded> {
        if run.count > 1 && w.shared().settings.stall_limit.is_some() {
            return Self::run_in_steps(w, data, run);
        }
        Self::run_some(w, data, run.calls, run.count, 0).map(drop)
    }

    /// Runs the calls one at a time and counts each, so that a batch of slow ones is not taken for
    /// one stuck handler.
    #[cold]
    #[inline(never)]
    fn run_in_steps(w: &Worker, data: &mut S::Data, run: &Run<'_>) -> Result<(), Undecoded> {
        let mut calls = run.calls;
        for keep in (0..run.count).rev() {
            calls = &calls[calls.len() - Self::run_some(w, data, calls, keep + 1, keep)?..];
            w.metrics().steps.add(1);
        }
        Ok(())
    }
}

/// A decoding error, with the number of calls not run: without lengths, those behind a bad one
/// cannot be found. It is boxed so that results travel in registers.
type Undecoded = Box<(u32, CodecError)>;

#[cold]
#[inline(never)]
fn undecoded(calls: u32, error: CodecError) -> Undecoded {
    Box::new((calls, error))
}

impl<S, A, F> Trampoline for OneWayCalls<S, A, F>
where
    S: Scope,
    A: Arg,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) + Copy + Send + Sync + 'static,
{
    fn name() -> &'static str {
        type_name::<F>()
    }

    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()> {
        let ran = S::enter(w, run.state, |data| {
            Self::run_all(w, data.map_err(|error| (run.count, error))?, run)
                .map_err(|failed| (failed.0, cannot_decode(w, type_name::<A>(), failed.1)))
        });
        if let Err((dropped @ 1.., error)) = ran {
            nack(w, dropped, &error);
        }
        ControlFlow::Continue(())
    }
}
