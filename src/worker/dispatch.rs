//! The trampolines: each runs a run of calls with its handler inlined, and sees to the answers.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::panic::{self, AssertUnwindSafe};

use futures_lite::FutureExt;

use super::call::Pace;
use super::cargo::Attached;
use super::handler::{Handler, Trampoline, conjure};
use super::outbox::Address;
use super::{Arg, Context, Value, View, Worker};
use crate::error::{BoxError, Error, ErrorKind, Fault, Panic, Result, panic_message};
use crate::protocol::codec::{self, CodecError};
use crate::protocol::frame::{self, Run, StateKey};

impl Worker {
    /// Answers a call with its result.
    #[inline(always)]
    fn reply<R: Value>(&self, to: usize, token: u32, value: R) -> Result<()> {
        let handler = if R::HAS_BUFFERS {
            Handler::of::<AnswersWithBlocks>()
        } else {
            Handler::of::<Answers>()
        };
        let value = self.send_ahead(to, value, Pace::Spill);
        let address = Address::new(to, handler, StateKey::URGENT);
        let sent = self.append_record(address, Pace::Reply, token, |out| {
            let first = if R::HAS_BUFFERS { out.attached() } else { 0 };
            value.pack(out)?;
            if R::HAS_BUFFERS { codec::encode(&[first, out.attached()], out.bytes) } else { Ok(()) }
        });
        sent.map_err(|error| self.cannot_encode(type_name::<R>(), error))
    }

    /// Answers a call with an error.
    #[cold]
    fn refuse(&self, to: usize, token: u32, error: &Error) {
        let fail = |w: &Worker, _: &mut (), (token, fault): (u32, Fault)| {
            w.0.replies.fail(token, fault.into());
            w.run_callbacks();
        };
        let answer = (token, Fault::from(error));
        self.send_in::<Stateless, (u32, Fault), _>(to, StateKey::URGENT, fail, answer, Pace::Reply);
    }

    /// Tells the caller that its one-way calls did not run.
    #[cold]
    fn bounce(&self, calls: u32, error: &Error) {
        let error = Error::new(
            error.kind(),
            format!("one-way calls were dropped ({calls} in a row): {error:?}"),
        );
        self.send(self.caller(), |w, fault: Fault| w.defer(fault.into()), Fault::from(&error));
    }

    #[cold]
    pub(crate) fn cannot_decode(&self, type_name: &str, error: CodecError) -> Error {
        Error::wrap(
            ErrorKind::Codec,
            format_args!("{} cannot decode a {type_name}", self.name()),
            error.into_inner(),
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
fn each_record(w: &Worker, run: &Run<'_>, f: impl FnMut(u32, &[u8])) {
    let _never_breaks = each_record_until(w, run, || false, f);
}

/// Passes on calls that want a reply, until the lane must pause.
#[inline(always)]
fn each_request(w: &Worker, run: &Run<'_>, f: impl FnMut(u32, &[u8])) -> ControlFlow<()> {
    w.0.replied.set(true);
    each_record_until(w, run, || w.must_pause(w.caller()), f)
}

#[inline(always)]
fn each_record_until(
    w: &Worker,
    run: &Run<'_>,
    stop: impl Fn() -> bool,
    mut f: impl FnMut(u32, &[u8]),
) -> ControlFlow<()> {
    let mut records = run.calls;
    for left in (0..run.count).rev() {
        if stop() {
            w.pause_at(run, left + 1, records);
            return ControlFlow::Break(());
        }
        let Some((token, value)) = frame::next_record(&mut records) else {
            w.reject_frame();
            break;
        };
        f(token, value);
    }
    ControlFlow::Continue(())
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

impl<S, A, F> Sends<S, A, F>
where
    S: Scope,
    A: Arg,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) + Copy + Send + Sync + 'static,
{
    /// Runs the next of the `left` calls until `keep` remain, and returns how many bytes those have.
    ///
    /// A function of its own, so that the compiler knows that `data` has no alias.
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
                    .map(|()| conjure::<F>()(w, data, a))
            };
            A::decode(&mut calls, w.source(), run)
                .flatten()
                .map_err(|error| undecoded(left, error))?;
            left -= 1;
        }
        Ok(calls.len())
    }

    #[inline(always)]
    fn run_all(w: &Worker, data: &mut S::Data, run: &Run<'_>) -> Result<(), Undecoded> {
        if run.count > 1 && w.0.rank.settings.stall_limit.is_some() {
            return Self::run_in_steps(w, data, run);
        }
        Self::run_some(w, data, run.calls, run.count, 0).map(drop)
    }

    /// Counts each call, so that a batch of slow ones is not taken for one stuck handler.
    #[cold]
    #[inline(never)]
    fn run_in_steps(w: &Worker, data: &mut S::Data, run: &Run<'_>) -> Result<(), Undecoded> {
        let mut calls = run.calls;
        for keep in (0..run.count).rev() {
            calls = &calls[calls.len() - Self::run_some(w, data, calls, keep + 1, keep)?..];
            w.0.seat.activity.steps.add(1);
        }
        Ok(())
    }
}

/// An error, with the number of calls not run: without lengths, those behind a bad one cannot be
/// found. It is boxed so that results travel in registers.
type Undecoded = Box<(u32, CodecError)>;

#[cold]
#[inline(never)]
fn undecoded(calls: u32, error: CodecError) -> Undecoded {
    Box::new((calls, error))
}

impl<S, A, F> Trampoline for Sends<S, A, F>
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
                .map_err(|failed| (failed.0, w.cannot_decode(type_name::<A>(), failed.1)))
        });
        if let Err((dropped @ 1.., error)) = ran {
            w.bounce(dropped, &error);
        }
        ControlFlow::Continue(())
    }
}

/// With `RELAYED`, the argument comes inside a [`Relayed`]. The handler's error is the reply's.
#[inline(always)]
pub(super) fn for_calls<S, A, R, F, const RELAYED: bool>(_: F) -> Handler
where
    S: Scope,
    A: Arg,
    R: Value,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) -> Result<R> + Copy + Send + Sync + 'static,
{
    Handler::of::<Calls<S, A, R, F, RELAYED>>()
}

/// The id of the thread that made a call and the length of its encoded argument, then that
/// argument in whole words, which keeps it aligned.
pub(super) type Relayed<'a> = View<'a, (usize, usize), [u64]>;

struct Calls<S, A, R, F, const RELAYED: bool>(PhantomData<(S, A, R, F)>);

impl<S, A, R, F, const RELAYED: bool> Trampoline for Calls<S, A, R, F, RELAYED>
where
    S: Scope,
    A: Arg,
    R: Value,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) -> Result<R> + Copy + Send + Sync + 'static,
{
    fn name() -> &'static str {
        type_name::<F>()
    }

    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()> {
        let from = w.caller();
        S::enter(w, run.state, |data| {
            let data = match data {
                Ok(data) => data,
                Err(error) => {
                    return each_request(w, run, |token, _| w.refuse(from, token, &error));
                }
            };
            let mut call = |mut argument: &[u8]| {
                let run = |a: A::Received<'_>, left| {
                    codec::expect_end(left).map(|()| conjure::<F>()(w, data, a))
                };
                A::decode(&mut argument, w.source(), run).flatten()
            };
            each_request(w, run, |token, mut value| {
                w.answer(from, token, || {
                    let result = if RELAYED {
                        let unwrap = |((origin, len), words): ((usize, usize), &[u64]), _| {
                            w.within(Context::Handler, origin, || {
                                call(&bytemuck::cast_slice(words)[..len])
                            })
                        };
                        Relayed::decode(&mut value, w.source(), unwrap).flatten()
                    } else {
                        call(value)
                    };
                    w.reply(
                        from,
                        token,
                        result.map_err(|error| w.cannot_decode(type_name::<A>(), error))??,
                    )
                });
            })
        })
    }
}

#[inline(always)]
pub(super) fn for_async<A, R, F>(_: F) -> Handler
where
    A: Value,
    R: Value,
    F: AsyncFn(&Worker, A) -> Result<R, BoxError> + Copy + Send + Sync + 'static,
{
    Handler::of::<AsyncCalls<A, R, F>>()
}

struct AsyncCalls<A, R, F>(PhantomData<(A, R, F)>);

impl<A, R, F> Trampoline for AsyncCalls<A, R, F>
where
    A: Value,
    R: Value,
    F: AsyncFn(&Worker, A) -> Result<R, BoxError> + Copy + Send + Sync + 'static,
{
    fn name() -> &'static str {
        type_name::<F>()
    }

    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()> {
        let from = w.caller();
        each_request(w, run, |token, value| {
            w.answer(from, token, || {
                let a = super::reply::decode_value(value, w.source())
                    .map_err(|error| w.cannot_decode(type_name::<A>(), error))?;
                let own = w.another_handle();
                w.start_task(Some(run.handler), async move {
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
        })
    }
}

/// Replies.
struct Answers;

impl Trampoline for Answers {
    fn name() -> &'static str {
        "replies"
    }

    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()> {
        each_record(w, run, |token, value| w.0.replies.answer(token, value, None));
        w.run_callbacks();
        ControlFlow::Continue(())
    }
}

/// Replies that each end with the range of their blocks' indices.
struct AnswersWithBlocks;

impl Trampoline for AnswersWithBlocks {
    fn name() -> &'static str {
        "replies"
    }

    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()> {
        each_record(w, run, |token, value| {
            let (value, indices) = value.split_last_chunk::<8>().expect("`reply` added them");
            let [first, end] = bytemuck::cast(*indices);
            let blocks: Attached = w.0.attached.split_off(first..end);
            w.0.replies.answer(token, value, Some(Box::new(blocks)));
        });
        w.run_callbacks();
        ControlFlow::Continue(())
    }
}
