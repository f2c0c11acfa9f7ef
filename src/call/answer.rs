//! Answers: a call that wants a reply gets exactly one, its result or an error.

use std::any::type_name;
use std::ops::ControlFlow;
use std::panic::{self, AssertUnwindSafe};

use super::arg::{Value, send_prelude};
use super::codec_errors::cannot_encode;
use super::trampoline::{Stateless, send_in};
use crate::error::{BoxError, Error, ErrorKind, Panic, Result, WireError, panic_message};
use crate::lane::{Address, Handler};
use crate::protocol::codec;
use crate::protocol::frame::{self, Run, StateKey};
use crate::worker::{Backpressure, Trampoline, Worker, handler_of};

/// Runs `reply`, which must send the result. If it fails or panics, the error is sent instead.
#[inline(always)]
pub(super) fn answer(w: &Worker, to: usize, token: u32, reply: impl FnOnce() -> Result<()>) {
    match panic::catch_unwind(AssertUnwindSafe(reply)) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => send_error(w, to, token, &error),
        Err(panic) => send_error(w, to, token, &handler_panicked(w, &panic)),
    }
}

/// Answers a call with its result.
#[inline(always)]
pub(super) fn send_result<R: Value>(w: &Worker, to: usize, token: u32, value: R) -> Result<()> {
    let value = send_prelude(w, to, value, Backpressure::Queue);
    let address = Address::new(to, handler_for_results::<R>(), StateKey::URGENT, R::IS_PLAIN);
    let sent = w.append_record(address, Backpressure::Reply, token, |out| {
        let first = if R::HAS_BUFFERS { out.next_block_index() } else { 0 };
        value.pack(out)?;
        if R::HAS_BUFFERS {
            codec::encode(&[first, out.next_block_index()], out.bytes)
        } else {
            Ok(())
        }
    });
    sent.map_err(|error| cannot_encode(w, type_name::<R>(), error))
}

/// Answers a call with an error.
#[cold]
pub(super) fn send_error(w: &Worker, to: usize, token: u32, error: &Error) {
    let fail = |w: &Worker, _: &mut (), (token, fault): (u32, WireError)| {
        if !w.replies().expects(token) {
            return w.reject_frame();
        }
        w.replies().fail(token, fault.into());
        w.run_callbacks();
    };
    let answer = (token, WireError::from(error));
    send_in::<Stateless, (u32, WireError), _>(
        w,
        to,
        StateKey::URGENT,
        fail,
        answer,
        Backpressure::Reply,
    );
}

/// The reply's error for one that a handler has returned. One of this crate already says where it arose.
#[cold]
pub(super) fn handler_failed(w: &Worker, error: BoxError) -> Error {
    let context = format_args!("the handler failed on {}", w.name());
    error
        .downcast()
        .map_or_else(|error| Error::wrap(ErrorKind::Handler, context, error), |own| *own)
}

#[cold]
pub(super) fn handler_panicked(w: &Worker, panic: &Panic) -> Error {
    let message = format!("the handler panicked on {}: {}", w.name(), panic_message(panic));
    Error::new(ErrorKind::Handler, message)
}

/// Passes the token and the bytes of each result to `take`, which returns false for a damaged one.
/// Then it runs the callbacks that they have made ready.
#[inline(always)]
fn each_result(w: &Worker, run: &Run<'_>, take: impl Fn(u32, &[u8]) -> bool) -> ControlFlow<()> {
    let mut records = run.calls;
    for _ in 0..run.count {
        if !frame::next_record(&mut records).is_some_and(|(token, value)| take(token, value)) {
            w.reject_frame();
            break;
        }
    }
    w.run_callbacks();
    ControlFlow::Continue(())
}

/// Returns the entry that takes results of the type `R`.
#[inline(always)]
pub(crate) fn handler_for_results<R: Value>() -> Handler {
    if R::HAS_BUFFERS { handler_of::<ResultsWithBlocks>() } else { handler_of::<Results>() }
}

/// The trampoline of results that hold no buffer.
struct Results;

impl Trampoline for Results {
    fn name() -> &'static str {
        "replies"
    }

    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()> {
        each_result(w, run, |token, value| w.replies().answer(token, value, None))
    }
}

/// The trampoline of results that each end with the range of their blocks' indices.
struct ResultsWithBlocks;

impl Trampoline for ResultsWithBlocks {
    fn name() -> &'static str {
        "replies"
    }

    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()> {
        each_result(w, run, |token, value| {
            let Some((value, indices)) = value.split_last_chunk::<8>() else { return false };
            let [first, end] = bytemuck::cast(*indices);
            let attachments = w.decode_context().attachments.split_off(first..end);
            w.replies().answer(token, value, Some(Box::new(attachments)))
        })
    }
}
