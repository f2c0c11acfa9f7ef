//! Calls to one thread.

use std::any::type_name;

use super::answer::handler_failed;
use super::arg::{Arg, Value, is_full_for, send_prelude};
use super::capture::{CapturesNothing, refuse_captures};
use super::reply::{self, Reply};
use super::request::{call_in, handler_for_async, request};
use super::trampoline::{Stateless, send_in};
use crate::error::{BoxError, Result};
use crate::lane::Address;
use crate::protocol::frame::StateKey;
use crate::worker::{Backpressure, Worker};

impl Worker {
    /// Runs `f(target, a)` on the thread `to`, with no reply.
    ///
    /// Calls are batched. A batch leaves when it is full, when this thread waits or flushes, or
    /// after the flush interval. In a body, `send` may run this worker's own calls, and it waits
    /// while the lane is full. In a handler it never waits. If the call cannot be encoded or run,
    /// the error comes from this worker's next wait that has no result to lose, such as a barrier.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// w.send(0, |w, text: String| println!("{} says {text}", w.caller()), "hello".to_owned());
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    #[track_caller]
    pub fn send<A, F>(&self, to: usize, f: F, a: A)
    where
        A: Arg,
        F: Fn(&Worker, A::Received<'_>) + CapturesNothing,
    {
        refuse_captures!(F);
        send_in::<Stateless, A, _>(
            self,
            to,
            StateKey::NONE,
            move |w, _, a| f(w, a),
            a,
            Backpressure::Wait,
        );
    }

    /// As [`send`](Self::send), but it neither waits nor runs handlers. If the lane is full, the
    /// argument comes back.
    #[inline]
    #[track_caller]
    pub fn try_send<A, F>(&self, to: usize, f: F, a: A) -> Result<(), A>
    where
        A: Arg,
        F: Fn(&Worker, A::Received<'_>) + CapturesNothing,
    {
        refuse_captures!(F);
        if is_full_for::<A>(self, to) {
            return Err(a);
        }
        send_in::<Stateless, A, _>(
            self,
            to,
            StateKey::NONE,
            move |w, _, a| f(w, a),
            a,
            Backpressure::Queue,
        );
        Ok(())
    }

    /// As [`send`](Self::send), with the handler's result as the reply. If the handler panics, the
    /// reply is an error and the target goes on.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// assert_eq!(w.call(1, |_, (a, b): (u64, u64)| a + b, (1, 2)).wait()?, 3);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    #[track_caller]
    pub fn call<A, R, F>(&self, to: usize, f: F, a: A) -> Reply<R>
    where
        A: Arg,
        R: Value,
        F: Fn(&Worker, A::Received<'_>) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        call_in::<Stateless, A, R, _>(self, to, StateKey::NONE, move |w, _, a| Ok(f(w, a)), a)
    }

    /// As [`call`](Self::call), for a handler that returns a `Result` with any type of error, such as
    /// `anyhow`'s. An `Err` is the reply's error, and has the messages of its causes as its
    /// [`source`](std::error::Error::source)s.
    ///
    /// ```
    /// use anyhow::Context;
    ///
    /// # rankwire::run(rankwire::Config::new().standalone(), |w| {
    /// let reply = w.call_fallible(0, |_, text: String| text.parse::<u8>().context("no port"), "x".to_owned());
    /// let error = anyhow::Error::from(reply.wait().unwrap_err());
    /// assert_eq!(error.root_cause().to_string(), "invalid digit found in string");
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    #[track_caller]
    pub fn call_fallible<A, R, E, F>(&self, to: usize, f: F, a: A) -> Reply<R>
    where
        A: Arg,
        R: Value,
        E: Into<BoxError>,
        F: Fn(&Worker, A::Received<'_>) -> Result<R, E> + CapturesNothing,
    {
        refuse_captures!(F);
        call_in::<Stateless, A, R, _>(
            self,
            to,
            StateKey::NONE,
            move |w, _, a| f(w, a).map_err(|error| handler_failed(w, error.into())),
            a,
        )
    }

    /// As [`call`](Self::call), for a handler that awaits. It starts in its turn, and other
    /// handlers run while it is suspended. An `Err` or a panic is the reply's error.
    ///
    /// A suspended handler holds no room in its lane, so it is the caller that bounds how many there
    /// are, by waiting for their replies.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// let reply = w.call_async(1, async |w, n: u32| Ok(w.call(2, |_, n: u32| n * 2, n).await? + 1), 20);
    /// assert_eq!(reply.wait()?, 41);
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn call_async<A, R, F>(&self, to: usize, f: F, a: A) -> Reply<R>
    where
        A: Value,
        R: Value,
        F: AsyncFn(&Worker, A) -> Result<R, BoxError> + CapturesNothing,
    {
        refuse_captures!(F);
        let address = Address::new(to, handler_for_async(f), StateKey::NONE, A::IS_PLAIN);
        let a = send_prelude(self, to, a, Backpressure::Wait);
        request(
            self,
            address,
            Backpressure::Wait,
            type_name::<A>(),
            |out| a.pack(out),
            reply::decode_value,
        )
    }
}
