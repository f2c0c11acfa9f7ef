//! Sending: appending a call to its lane, and the back-pressure when the lane is full.

use super::core::{Worker, WorkerReplyEntry};
use crate::error::{BoxError, Result};
use crate::lane::{Address, BacklogLimit, Encoder, Outbox};
use crate::metrics::{Awaited, SpanKind};
use crate::protocol::codec::CodecError;
use crate::protocol::frame;
use crate::units::Size;

/// What holds a sender back when its call fills the lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backpressure {
    /// It waits for room, where the context allows. Elsewhere this is `Queue`.
    Wait,
    /// The call is queued, up to the spill limit.
    Queue,
    /// The call is a reply. It is queued, and too many such pause the caller's lane.
    Reply,
    /// The call is queued, since its origin has waited for room: a call to many under its in-flight
    /// limit, or a client for the lane.
    Relay,
}

impl Worker {
    /// Whether any of this thread's calls are queued behind a full lane. It costs one load.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.flags().is_blocked()
    }

    /// Runs the calls that have arrived, and waits until each full lane has taken what was queued
    /// behind it. In a handler or a borrow, it is an error at once.
    ///
    /// Sends inside [`State::with`](crate::State::with) never wait, so a long loop there can queue
    /// without bound. End the borrow when there [is a backlog](Self::has_backlog), and call this:
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let (numbers, sum) = (w.state(vec![1u64; 100_000])?, w.state(0)?);
    /// while numbers.with(w, |numbers| {
    ///     while !w.has_backlog() && let Some(number) = numbers.pop() {
    ///         sum.send(w, 1 - w.id(), |_, sum, number: u64| *sum += number, number);
    ///     }
    ///     !numbers.is_empty()
    /// }) {
    ///     w.catch_up()?;
    /// }
    /// assert_eq!(sum.into_inner(w)?, 100_000);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn catch_up(&self) -> Result<()> {
        self.check_may_wait()?;
        self.poll();
        for to in (0..self.shape().callers()).take_while(|_| self.has_backlog()) {
            let is_clear = || !self.with_outbox(|outbox| outbox.is_full(to));
            if !is_clear() {
                self.wait(Awaited::Lane(to), is_clear)?;
            }
        }
        self.take_deferred()
    }

    /// Appends a call, whose argument `encode` writes. If that fails or panics, nothing is sent.
    #[inline(always)]
    pub(crate) fn append(
        &self,
        address: Address,
        backpressure: Backpressure,
        encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        if self.fast_path.append(address, encode).unwrap_or_else(|| Err(nested_call()))? {
            self.on_full_frame(address.to, backpressure);
        }
        Ok(())
    }

    /// As `append`, for a call that wants a reply, or a reply. It carries that reply's `token`.
    #[inline(always)]
    pub(crate) fn append_record(
        &self,
        address: Address,
        backpressure: Backpressure,
        token: u32,
        encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        self.append(address, backpressure, |out| {
            let start = frame::open_record(out.bytes);
            encode(out)?;
            frame::close_record(out.bytes, start, token);
            Ok(())
        })
    }

    /// As `append_record`, for a call whose reply is `entry`. If encoding fails or panics, no answer is
    /// expected, and releasing the entry frees it.
    #[inline(always)]
    pub(crate) fn append_request(
        &self,
        address: Address,
        backpressure: Backpressure,
        entry: &WorkerReplyEntry,
        encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        self.append_record(address, backpressure, entry.token, |out| {
            encode(out)?;
            entry.expect_answer();
            Ok(())
        })
    }

    /// Gives a full frame more room, or else seals it and bounds what piles up behind the lane: in a
    /// body by serving and waiting, elsewhere by the spill limit.
    #[cold]
    #[inline(never)]
    fn on_full_frame(&self, to: usize, backpressure: Backpressure) {
        if self.with_outbox(|outbox| outbox.extend(to)) {
            return;
        }
        let limit = match backpressure {
            Backpressure::Wait | Backpressure::Queue => BacklogLimit::SpillLimit,
            Backpressure::Reply => BacklogLimit::Replies,
            Backpressure::Relay => BacklogLimit::InFlight,
        };
        self.with_outbox(|outbox| outbox.seal(to, limit));
        // A watcher must not wait for the very rank that it reports on.
        let is_watcher = self.index() == self.shape().watcher_index();
        if backpressure == Backpressure::Wait && self.may_wait() && !is_watcher {
            // Otherwise a flush request during slow handlers would make the next send run them again.
            if self.serve_arrived() {
                self.with_outbox_and_signal(|_| ());
            }
            let is_clear = || !self.has_backlog() || !self.with_outbox(|outbox| outbox.is_full(to));
            // A failure stays set, and shows at the next wait.
            if !is_clear() {
                self.metrics().lane_waits.add(1);
                let _span = self.trace(SpanKind::FullLane { to: to as u32 });
                if self.wait(Awaited::Lane(to), is_clear).is_ok() {
                    return;
                }
            }
            self.unwind_if_job_failed();
        }
        if self.has_backlog() {
            self.check_spill_limit(to);
        }
    }

    /// Ends the job if a call to `last` has taken the backlogs past the spill limit.
    fn check_spill_limit(&self, last: usize) {
        let (rank, limit) = (self.shared(), self.shared().settings.spill_limit);
        let Some((to, bytes)) = self.with_outbox(|outbox| outbox.overflow(limit, last)) else {
            return;
        };
        let message = format!(
            "{} of calls wait for its full lane to {}, and the spill limit is {}. Handlers and tasks \
             never wait for a lane: send from the body, use try_send, or raise RANKWIRE_SPILL_LIMIT.",
            Size(bytes),
            self.shape().name(to),
            Size(limit),
        );
        rank.fail(self.id(), rank.local.failure().cloned().map_or(message.into(), BoxError::from));
        self.unwind_if_job_failed();
    }

    /// Whether the lane to `to` is still full, after it has taken what it can of its backlog.
    #[inline]
    #[track_caller]
    pub(crate) fn is_full(&self, to: usize) -> bool {
        self.check_id(to);
        self.has_backlog()
            && self.with_outbox(|outbox| {
                outbox.drain(to);
                outbox.is_full(to)
            })
    }

    /// Sends what one lane holds, unless it is full.
    #[inline]
    pub(crate) fn flush_lane(&self, to: usize) {
        self.with_outbox(|outbox| outbox.flush_lane(to));
    }

    /// Returns a mark behind every call that has been appended to a lane, for `fulfil_when_sent`.
    pub(crate) fn lane_mark(&self, to: usize) -> u64 {
        self.with_outbox(|outbox| outbox.mark(to))
    }

    /// Ends the frame whose last call is a prelude, and gives the next call a frame to itself.
    #[allow(dead_code, reason = "only some features send preludes")]
    pub(crate) fn seal_prelude(&self, to: usize) {
        self.with_outbox(|outbox| {
            outbox.seal(to, BacklogLimit::SpillLimit);
            outbox.cut_short(to);
        });
    }

    /// As `with_outbox`, after acting on the flusher's signal. That resets the signal, which
    /// otherwise makes every entry take a mutex.
    #[inline]
    pub(super) fn with_outbox_and_signal<R: Default>(&self, f: impl FnOnce(&mut Outbox) -> R) -> R {
        let result = self.core.slot.outbox.enter(true, |outbox, signal| {
            outbox.on_flush_signal(signal);
            f(outbox)
        });
        result.unwrap_or_default()
    }
}

#[cold]
fn nested_call() -> CodecError {
    CodecError::new("a Serialize implementation cannot make calls")
}
