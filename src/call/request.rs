//! Calls that want a reply: sending one, and the trampolines that run and answer them.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;

use futures_lite::FutureExt;

use super::answer::{answer, handler_failed, handler_panicked, send_error, send_result};
use super::arg::{Arg, Value, View, send_prelude};
use super::codec_errors::{cannot_decode, cannot_encode};
use super::reply::{Decode, Reply, decode_value};
use super::trampoline::Scope;
use super::zst::zst_instance;
use crate::error::{BoxError, Result};
use crate::lane::{Address, Encoder, Handler};
use crate::protocol::codec::{self, CodecError};
use crate::protocol::frame::{self, Run, StateKey};
use crate::worker::{Backpressure, Context, Trampoline, Worker, handler_of};

/// Calls the handler `f` in the scope `S`. Its error is the reply's.
#[inline(always)]
#[track_caller]
pub(crate) fn call_in<S, A, R, F>(w: &Worker, to: usize, state: StateKey, f: F, a: A) -> Reply<R>
where
    S: Scope,
    A: Arg,
    R: Value,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) -> Result<R> + Copy + Send + Sync + 'static,
{
    let address =
        Address::new(to, handler_for_requests::<S, A, R, F, false>(f), state, A::IS_PLAIN);
    let a = send_prelude(w, to, a, Backpressure::Wait);
    request(w, address, Backpressure::Wait, type_name::<A>(), |out| a.encode(out), decode_value)
}

/// Opens a reply, and sends a record that carries its token.
#[inline(always)]
#[track_caller]
pub(super) fn request<R>(
    w: &Worker,
    address: Address,
    backpressure: Backpressure,
    argument_type: &str,
    encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    decode: Decode<R>,
) -> Reply<R> {
    w.check_id(address.to);
    let replies = w.replies();
    let reply = Reply::new(replies, Some(address.to), decode);
    if let Err(error) = w.append_request(address, backpressure, &reply.entry, encode) {
        replies.fail(reply.entry.token, cannot_encode(w, argument_type, error));
    }
    reply
}

/// Passes the token and the argument of each call to `f`, until the lane must pause.
#[inline(always)]
fn each_request(w: &Worker, run: &Run<'_>, mut f: impl FnMut(u32, &[u8])) -> ControlFlow<()> {
    w.note_replies();
    let mut records = run.calls;
    for left in (0..run.count).rev() {
        if w.must_pause(w.sender()) {
            w.pause_at(run, left + 1, records);
            return ControlFlow::Break(());
        }
        let Some((token, argument)) = frame::next_record(&mut records) else {
            w.reject_frame();
            break;
        };
        f(token, argument);
    }
    ControlFlow::Continue(())
}

/// Returns the entry for calls of `F` that want a reply. The handler's error is the reply's. With
/// `RELAYED`, the argument comes inside a [`Relayed`].
///
/// It takes the handler itself only as the proof that `zst_instance` needs.
#[inline(always)]
pub(crate) fn handler_for_requests<S, A, R, F, const RELAYED: bool>(_: F) -> Handler
where
    S: Scope,
    A: Arg,
    R: Value,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) -> Result<R> + Copy + Send + Sync + 'static,
{
    handler_of::<Requests<S, A, R, F, RELAYED>>()
}

/// The argument of a call that a service thread passes on: the id of the thread that made it and the
/// length of its encoded argument, then that argument in whole words, which keeps it aligned.
pub(super) type Relayed<'a> = View<'a, (usize, usize), [u64]>;

/// The trampoline of calls that want a reply.
struct Requests<S, A, R, F, const RELAYED: bool>(PhantomData<(S, A, R, F)>);

impl<S, A, R, F, const RELAYED: bool> Trampoline for Requests<S, A, R, F, RELAYED>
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
        let from = w.sender();
        S::enter(w, run.state, |data| {
            let data = match data {
                Ok(data) => data,
                Err(error) => {
                    return each_request(w, run, |token, _| send_error(w, from, token, &error));
                }
            };
            let mut call = |mut argument: &[u8]| {
                let run = |a: A::Received<'_>, left| {
                    codec::expect_end(left).map(|()| zst_instance::<F>()(w, data, a))
                };
                A::decode(&mut argument, w.decode_context(), run).flatten()
            };
            each_request(w, run, |token, mut value| {
                answer(w, from, token, || {
                    let result = if RELAYED {
                        let unwrap = |((origin, len), words): ((usize, usize), &[u64]), _| {
                            w.within(Context::Handler, origin, || {
                                call(&bytemuck::cast_slice(words)[..len])
                            })
                        };
                        Relayed::decode(&mut value, w.decode_context(), unwrap).flatten()
                    } else {
                        call(value)
                    };
                    send_result(
                        w,
                        from,
                        token,
                        result.map_err(|error| cannot_decode(w, type_name::<A>(), error))??,
                    )
                });
            })
        })
    }
}

/// As [`handler_for_requests`], for an async handler.
#[inline(always)]
pub(super) fn handler_for_async<A, R, F>(_: F) -> Handler
where
    A: Value,
    R: Value,
    F: AsyncFn(&Worker, A) -> Result<R, BoxError> + Copy + Send + Sync + 'static,
{
    handler_of::<AsyncRequests<A, R, F>>()
}

/// The trampoline of async handlers, which starts a task for each call.
struct AsyncRequests<A, R, F>(PhantomData<(A, R, F)>);

impl<A, R, F> Trampoline for AsyncRequests<A, R, F>
where
    A: Value,
    R: Value,
    F: AsyncFn(&Worker, A) -> Result<R, BoxError> + Copy + Send + Sync + 'static,
{
    fn name() -> &'static str {
        type_name::<F>()
    }

    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()> {
        let from = w.sender();
        each_request(w, run, |token, value| {
            answer(w, from, token, || {
                let a = decode_value(value, w.decode_context())
                    .map_err(|error| cannot_decode(w, type_name::<A>(), error))?;
                let own = w.clone_handle();
                w.start_task(Some(run.handler), async move {
                    let (w, f) = (&own, zst_instance::<F>());
                    let outcome = AssertUnwindSafe(async { f(w, a).await }).catch_unwind().await;
                    answer(w, from, token, || match outcome {
                        Ok(Ok(value)) => send_result(w, from, token, value),
                        Ok(Err(error)) => Err(handler_failed(w, error)),
                        Err(panic) => Err(handler_panicked(w, &panic)),
                    });
                });
                Ok(())
            });
        })
    }
}
