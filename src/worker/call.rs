//! Making calls.

use std::any::type_name;
use std::thread::Thread;

use super::dispatch::{self, Scope, Stateless};

use super::cargo::Output;
use super::outbox::{Address, Outbox};
use super::reply::{self, Decode};
use super::route::Bound;
use super::{Arg, Awaited, Reply, Stretch, Value, Worker};
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::protocol::codec::CodecError;
use crate::protocol::frame::{self, StateKey};
use crate::sync::biased_lock::Signal;
use crate::units::Size;

/// Whether a call that fills its lane may wait for the target, where the context allows, and what
/// bounds it otherwise.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pace {
    Wait,
    Spill,
    Reply,
    /// A step of a call to many.
    Relay,
}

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
        F: Fn(&Worker, A::Received<'_>) + Copy + Send + Sync + 'static,
    {
        self.send_in::<Stateless, A, _>(to, StateKey::NONE, move |w, _, a| f(w, a), a, Pace::Wait);
    }

    /// As [`send`](Self::send), but it neither waits nor runs handlers. If the lane is full, the
    /// argument comes back.
    #[inline]
    #[track_caller]
    pub fn try_send<A, F>(&self, to: usize, f: F, a: A) -> Result<(), A>
    where
        A: Arg,
        F: Fn(&Worker, A::Received<'_>) + Copy + Send + Sync + 'static,
    {
        if self.is_full(to) || self.has_lent_enough::<A>(to) {
            return Err(a);
        }
        self.send_in::<Stateless, A, _>(to, StateKey::NONE, move |w, _, a| f(w, a), a, Pace::Spill);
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
        F: Fn(&Worker, A::Received<'_>) -> R + Copy + Send + Sync + 'static,
    {
        self.call_in::<Stateless, A, R, _>(to, StateKey::NONE, move |w, _, a| Ok(f(w, a)), a)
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
        F: AsyncFn(&Worker, A) -> Result<R, BoxError> + Copy + Send + Sync + 'static,
    {
        let address = Address::new(to, dispatch::for_async(f), StateKey::NONE);
        let a = self.send_ahead(to, a, Pace::Wait);
        self.request(address, Pace::Wait, type_name::<A>(), |out| a.pack(out), reply::decode_value)
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn send_in<S, A, F>(&self, to: usize, state: StateKey, f: F, a: A, pace: Pace)
    where
        S: Scope,
        A: Arg,
        F: Fn(&Worker, &mut S::Data, A::Received<'_>) + Copy + Send + Sync + 'static,
    {
        self.check_id(to);
        let address = Address::new(to, dispatch::for_sends::<S, A, F>(f), state);
        let a = self.send_ahead(to, a, pace);
        if let Err(error) = self.append(address, pace, |out| a.encode(out)) {
            self.defer_cannot_encode(type_name::<A>(), error);
        }
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn call_in<S, A, R, F>(&self, to: usize, state: StateKey, f: F, a: A) -> Reply<R>
    where
        S: Scope,
        A: Arg,
        R: Value,
        F: Fn(&Worker, &mut S::Data, A::Received<'_>) -> Result<R> + Copy + Send + Sync + 'static,
    {
        let address = Address::new(to, dispatch::for_calls::<S, A, R, F, false>(f), state);
        let a = self.send_ahead(to, a, Pace::Wait);
        self.request(
            address,
            Pace::Wait,
            type_name::<A>(),
            |out| a.encode(out),
            reply::decode_value,
        )
    }

    /// Sends a record that carries the token of a new reply.
    #[inline(always)]
    #[track_caller]
    pub(super) fn request<R>(
        &self,
        address: Address,
        pace: Pace,
        argument_type: &str,
        encode: impl FnOnce(&mut Output<'_>) -> Result<(), CodecError>,
        decode: Decode<R>,
    ) -> Reply<R> {
        self.check_id(address.to);
        let replies = &self.0.replies;
        let reply = Reply::new(replies, Some(address.to), decode);
        let (slot, token) = (&*reply.slot, reply.slot.token);
        // If encoding panics, no answer is expected, and dropping the reply frees its slot.
        let sent = self.append_record(address, pace, token, |out| {
            encode(out)?;
            slot.expect_answer();
            Ok(())
        });
        if let Err(error) = sent {
            replies.fail(token, self.cannot_encode(argument_type, error));
        }
        reply
    }

    #[inline(always)]
    pub(super) fn append_record(
        &self,
        address: Address,
        pace: Pace,
        token: u32,
        encode: impl FnOnce(&mut Output<'_>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        self.append(address, pace, |out| {
            let start = frame::open_record(out.bytes);
            encode(out)?;
            frame::close_record(out.bytes, start, token);
            Ok(())
        })
    }

    #[inline(always)]
    fn append(
        &self,
        address: Address,
        pace: Pace,
        encode: impl FnOnce(&mut Output<'_>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        if self.append_to_lane(address, encode).unwrap_or_else(|| Err(nested_call()))? {
            self.seal_and_keep_pace(address.to, pace);
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    pub(super) fn hear(&self, news: Signal, outbox: &mut Outbox, to: usize) {
        self.answer_flusher(news, outbox);
        // A sender too slow to fill a frame must still run its own calls now and then.
        if news == Signal::Requested {
            outbox.cut_short(to);
        }
    }

    /// As `with_outbox`, and resets the flusher's signal, which makes every entry take a mutex.
    #[inline]
    pub(super) fn with_outbox_heard(&self, f: impl FnOnce(&mut Outbox)) {
        self.0.seat.outbox.enter(true, |outbox, news| {
            self.answer_flusher(news, outbox);
            f(outbox);
        });
    }

    #[inline]
    fn answer_flusher(&self, news: Signal, outbox: &mut Outbox) {
        match news {
            Signal::None => {}
            Signal::Requested => _ = outbox.flush(),
            Signal::Parked => self.0.rank.flusher.get().into_iter().for_each(Thread::unpark),
        }
    }

    /// Bounds what piles up: in a body by serving and waiting, elsewhere by the spill limit.
    #[cold]
    #[inline(never)]
    fn seal_and_keep_pace(&self, to: usize, pace: Pace) {
        if self.with_outbox(|outbox| outbox.extend(to)) {
            return;
        }
        let bound = match pace {
            Pace::Wait | Pace::Spill => Bound::SpillLimit,
            Pace::Reply => Bound::Replies,
            Pace::Relay => Bound::Window,
        };
        self.with_outbox(|outbox| outbox.seal(to, bound));
        // A watcher must not wait for the very rank that it reports on.
        if pace == Pace::Wait && self.may_wait() && self.index() != self.shape().watcher_index() {
            // Otherwise a knock during slow handlers would make the very next send run them again.
            if self.serve_arrived() {
                self.with_outbox_heard(|_| ());
            }
            let is_clear = || {
                !self.0.seat.activity.is_blocked() || !self.with_outbox(|outbox| outbox.is_full(to))
            };
            // A failure stays set, and shows at the next wait.
            if !is_clear() {
                self.0.seat.activity.lane_waits.add(1);
                let _traced = self.trace(Stretch::FullLane { to: to as u32 });
                if self.wait(Awaited::Lane(to), is_clear).is_ok() {
                    return;
                }
            }
            self.leave_if_job_failed();
        }
        let limit = self.0.rank.settings.spill_limit;
        if self.0.seat.activity.is_blocked()
            && let Some((lane, bytes)) = self.with_outbox(|outbox| outbox.overflow(limit))
        {
            let message = format!(
                "{} of calls wait for its full lane to {}, and the spill limit is {}. Handlers and tasks \
                 never wait for a lane: send from the body, use try_send, or raise RANKWIRE_SPILL_LIMIT.",
                Size(bytes),
                self.shape().name(lane),
                Size(limit),
            );
            self.0.rank.fail(
                self.id(),
                self.0.rank.local.failure().cloned().map_or(message.into(), BoxError::from),
            );
            self.leave_if_job_failed();
        }
    }

    #[inline]
    #[track_caller]
    pub(super) fn is_full(&self, to: usize) -> bool {
        self.check_id(to);
        self.0.seat.activity.is_blocked()
            && self.with_outbox(|outbox| {
                outbox.drain(to);
                outbox.is_full(to)
            })
    }

    /// Reaches the outbox without adding to it. Inside a `Serialize`, it gives the default instead.
    #[inline]
    pub(super) fn with_outbox<R: Default>(&self, f: impl FnOnce(&mut Outbox) -> R) -> R {
        self.0.seat.outbox.enter(false, |outbox, _| f(outbox)).unwrap_or_default()
    }

    #[cold]
    #[inline(never)]
    fn defer_cannot_encode(&self, type_name: &str, error: CodecError) {
        self.defer(self.cannot_encode(type_name, error));
    }

    #[cold]
    pub(crate) fn cannot_encode(&self, type_name: &str, error: CodecError) -> Error {
        Error::wrap(
            ErrorKind::Codec,
            format_args!("{} cannot encode a {type_name}", self.name()),
            error.into_inner(),
        )
    }
}

#[cold]
fn nested_call() -> CodecError {
    CodecError::new("a Serialize implementation cannot make calls")
}
