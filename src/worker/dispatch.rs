//! Running calls: from a packet to its frame, its runs, and their handlers.

use std::any::type_name;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};

use futures_lite::FutureExt;

use super::handler::{Handler, Trampoline, conjure};
use super::{Arg, Context, View, Wire, Worker};
use crate::error::{BoxError, Error, ErrorKind, Fault, Panic, Result, panic_message};
use crate::protocol::codec::{self, CodecError};
use crate::protocol::frame::{self, StateKey};
use crate::protocol::packet::Flags;
use crate::transport::Sink;

impl Sink for &Worker {
    #[inline]
    fn take(&mut self, from: usize, flags: Flags, bytes: &[u8]) -> bool {
        let activity = &self.0.seat.activity;
        if flags.has(Flags::ODD_PHASE) != activity.odd_phase() {
            // The sender has left a barrier. A worker is still inside it, and must leave first. A
            // service thread takes no part in barriers, and learns of them this way.
            if self.index() < self.workers() {
                return false;
            }
            activity.set_odd_phase(flags.has(Flags::ODD_PHASE));
        }
        if flags.has(Flags::MORE) || !self.0.partial.borrow().is_empty() {
            self.take_piece(from, flags, bytes);
        } else {
            self.take_frame(from, flags, bytes);
        }
        true
    }
}

impl Worker {
    #[inline(never)]
    fn take_piece(&self, from: usize, flags: Flags, bytes: &[u8]) {
        let earlier = self.0.partial.borrow_mut().remove(&from);
        if earlier.is_none() && !flags.has(Flags::MORE) {
            return self.take_frame(from, flags, bytes);
        }
        let mut frame = earlier.unwrap_or_else(|| self.0.mail.borrow_mut().spare.take());
        frame.extend_from_slice(bytes);
        if flags.has(Flags::MORE) {
            self.0.partial.borrow_mut().insert(from, frame);
        } else {
            self.take_frame(from, flags, &frame);
            self.0.mail.borrow_mut().spare.give(frame);
        }
    }

    fn take_frame(&self, from: usize, flags: Flags, mut runs: &[u8]) {
        if flags.has(Flags::COLLECTIVE) {
            return self.0.mail.borrow_mut().deliver(from, runs);
        }
        self.run_guarded(Context::Handler, from, || {
            while !runs.is_empty() {
                let run = frame::next_run(&mut runs).expect("a frame holds whole runs");
                Handler::entry(run.handler).expect("all ranks have the same handlers")(
                    self, run.state, run.calls,
                );
            }
        });
        if self.0.replied.take() {
            self.with_outbox(|outbox| outbox.ship(from));
        }
        self.0.seat.activity.finish_work();
    }

    /// Runs code whose panic has no caller to go to, and so ends the job.
    #[inline]
    pub(super) fn run_guarded(&self, context: Context, caller: usize, f: impl FnOnce()) {
        if let Err(panic) =
            panic::catch_unwind(AssertUnwindSafe(|| self.within(context, caller, f)))
        {
            self.0.rank.crash(self.id(), panic);
        }
    }

    /// Answers a call with an error.
    #[cold]
    fn refuse(&self, to: usize, token: u32, error: &Error) {
        let fail = |w: &Worker, (token, fault): (u32, Fault)| {
            w.0.replies.fail(token, fault.into());
            w.run_callbacks();
        };
        self.send(to, fail, (token, Fault::from(error)));
    }

    /// Tells the caller that its one-way calls did not run.
    #[cold]
    fn bounce(&self, error: &Error) {
        let error = Error::new(error.kind(), format!("one-way calls were dropped: {error}"));
        self.send(self.caller(), |w, fault: Fault| w.defer(fault.into()), Fault::from(&error));
    }

    #[cold]
    pub(crate) fn cannot_decode(&self, type_name: &str, error: &CodecError) -> Error {
        Error::new(
            ErrorKind::Codec,
            format!("{} cannot decode a {type_name}: {error}", self.name()),
        )
    }

    #[cold]
    fn handler_panicked(&self, panic: &Panic) -> Error {
        Error::new(
            ErrorKind::Handler,
            format!("the handler panicked on {}: {}", self.name(), panic_message(panic)),
        )
    }

    /// Makes sure that a call gets exactly one answer: `reply`'s, or an error.
    #[inline(always)]
    fn answer(&self, to: usize, token: u32, reply: impl FnOnce() -> Result<()>) {
        match panic::catch_unwind(AssertUnwindSafe(reply)) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.refuse(to, token, &error),
            Err(panic) => self.refuse(to, token, &self.handler_panicked(&panic)),
        }
    }
}

/// What a handler gets besides its argument: a state, or nothing.
pub(super) trait Scope: 'static {
    type Data;

    fn enter<R>(w: &Worker, key: StateKey, f: impl FnOnce(Result<&mut Self::Data>) -> R) -> R;
}

pub(super) struct Stateless;

impl Scope for Stateless {
    type Data = ();

    #[inline(always)]
    fn enter<R>(_: &Worker, _: StateKey, f: impl FnOnce(Result<&mut ()>) -> R) -> R {
        f(Ok(&mut ()))
    }
}

#[inline(always)]
fn each_record(mut records: &[u8], mut f: impl FnMut(u32, &[u8])) {
    while !records.is_empty() {
        let (token, value) = frame::next_record(&mut records).expect("a run holds whole records");
        f(token, value);
    }
}

/// Each `for_*` function takes the handler itself, as the proof that `conjure` needs.
#[inline(always)]
pub(super) fn for_sends<S, A, F>(_: F) -> Handler
where
    S: Scope,
    A: Arg,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) + Copy + Send + Sync + 'static,
{
    Handler::of::<Sends<S, A, F>>()
}

struct Sends<S, A, F>(PhantomData<(S, A, F)>);

impl<S, A, F> Trampoline for Sends<S, A, F>
where
    S: Scope,
    A: Arg,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) + Copy + Send + Sync + 'static,
{
    fn run(w: &Worker, state: StateKey, calls: &[u8]) {
        // A function of its own, so that the compiler knows that `data` has no alias.
        #[inline(never)]
        fn run_all<D, A: Arg>(
            w: &Worker,
            data: &mut D,
            mut calls: &[u8],
            f: impl Fn(&Worker, &mut D, A::Received<'_>),
        ) -> Result<(), CodecError> {
            while !calls.is_empty() {
                let before = calls.len();
                A::decode(&mut calls, |a| f(w, data, a))?;
                if calls.len() == before {
                    calls = &calls[1..];
                }
            }
            Ok(())
        }

        let ran = S::enter(w, state, |data| {
            run_all::<_, A>(w, data?, calls, conjure::<F>())
                .map_err(|error| w.cannot_decode(type_name::<A>(), &error))
        });
        if let Err(error) = ran {
            w.bounce(&error);
        }
    }
}

/// With `RELAYED`, the argument comes inside a [`Relayed`].
#[inline(always)]
pub(super) fn for_calls<S, A, R, F, const RELAYED: bool>(_: F) -> Handler
where
    S: Scope,
    A: Arg,
    R: Wire,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) -> R + Copy + Send + Sync + 'static,
{
    Handler::of::<Calls<S, A, R, F, RELAYED>>()
}

/// The id of the thread that made a call, and its encoded argument, padded to whole words.
pub(super) type Relayed<'a> = View<'a, usize, [u64]>;

struct Calls<S, A, R, F, const RELAYED: bool>(PhantomData<(S, A, R, F)>);

impl<S, A, R, F, const RELAYED: bool> Trampoline for Calls<S, A, R, F, RELAYED>
where
    S: Scope,
    A: Arg,
    R: Wire,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) -> R + Copy + Send + Sync + 'static,
{
    fn run(w: &Worker, state: StateKey, calls: &[u8]) {
        let from = w.caller();
        w.0.replied.set(true);
        S::enter(w, state, |data| {
            let data = match data {
                Ok(data) => data,
                Err(error) => return each_record(calls, |token, _| w.refuse(from, token, &error)),
            };
            let mut call =
                |mut argument: &[u8]| A::decode(&mut argument, |a| conjure::<F>()(w, data, a));
            each_record(calls, |token, mut value| {
                w.answer(from, token, || {
                    let result = if RELAYED {
                        let unwrap = |(origin, words): (usize, &[u64])| {
                            w.within(Context::Handler, origin, || call(bytemuck::cast_slice(words)))
                        };
                        Relayed::decode(&mut value, unwrap).flatten()
                    } else {
                        call(value)
                    };
                    w.reply(
                        from,
                        token,
                        result.map_err(|error| w.cannot_decode(type_name::<A>(), &error))?,
                    )
                });
            });
        });
    }
}

#[inline(always)]
pub(super) fn for_async<A, R, F>(_: F) -> Handler
where
    A: Wire,
    R: Wire,
    F: AsyncFn(&Worker, A) -> Result<R, BoxError> + Copy + Send + Sync + 'static,
{
    Handler::of::<AsyncCalls<A, R, F>>()
}

struct AsyncCalls<A, R, F>(PhantomData<(A, R, F)>);

impl<A, R, F> Trampoline for AsyncCalls<A, R, F>
where
    A: Wire,
    R: Wire,
    F: AsyncFn(&Worker, A) -> Result<R, BoxError> + Copy + Send + Sync + 'static,
{
    fn run(w: &Worker, _: StateKey, calls: &[u8]) {
        let from = w.caller();
        w.0.replied.set(true);
        each_record(calls, |token, value| {
            w.answer(from, token, || {
                let a = codec::from_bytes(value)
                    .map_err(|error| w.cannot_decode(type_name::<A>(), &error))?;
                let own = w.another_handle();
                w.start_task(async move {
                    let (w, f) = (&own, conjure::<F>());
                    let outcome = AssertUnwindSafe(async { f(w, a).await }).catch_unwind().await;
                    w.answer(from, token, || match outcome {
                        Ok(Ok(value)) => w.reply(from, token, value),
                        // One of ours already says where it arose.
                        Ok(Err(error)) => Err(error.downcast::<Error>().map_or_else(
                            |error| {
                                Error::wrap(
                                    ErrorKind::Handler,
                                    format_args!("the handler failed on {}", w.name()),
                                    error,
                                )
                            },
                            |error| *error,
                        )),
                        Err(panic) => Err(w.handler_panicked(&panic)),
                    });
                });
                Ok(())
            });
        });
    }
}

/// Replies.
pub(super) struct Answers;

impl Trampoline for Answers {
    fn run(w: &Worker, _: StateKey, records: &[u8]) {
        each_record(records, |token, value| w.0.replies.answer(token, value));
        w.run_callbacks();
    }
}
