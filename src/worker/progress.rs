//! The progress loop: serve, flush, spin, sleep.

use std::time::{Duration, Instant};
use std::{mem, panic, thread};

use super::outbox::Outbox;
use super::patience::Lull;
use super::{Activity, Stretch, Waiting, Worker};
use crate::error::{ErrorKind, Result};
use crate::sys::sync::lock;
use crate::transport::Source;

/// How long `poll`, a `send` or a timeout goes on running calls that keep coming. A round that has
/// begun is finished, and runs up to a batch from each lane.
const SERVING_TIME: Duration = Duration::from_millis(10);
/// One in so many waits serves calls even if what it waits for is there.
const WAITS_PER_TURN: u8 = 32;
/// A wait is shown to the watcher once so many of its rounds have found other work.
const BUSY_ROUNDS_UNSHOWN: u32 = 4;
/// Bounds on the pauses between looks at a condition that may change without a call.
const MIN_RECHECK: Duration = Duration::from_micros(100);
const MAX_RECHECK: Duration = Duration::from_millis(20);

/// What a wait is for. One that `has_value` would lose something by ending with another's error.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    /// From this thread, or from a local task or countdown.
    Reply {
        from: Option<usize>,
        has_value: bool,
    },
    Condition,
    Future {
        has_value: bool,
    },
    /// Room on the lane to this thread.
    Lane(usize),
    /// Room for another call to many, or another one-sided transfer.
    Window,
    /// A collective, and in it this worker's message.
    Collective(&'static str, Option<usize>),
    Tasks,
    Time(Instant),
    /// The service thread's next call, which may rightly never come.
    Calls,
}

/// A wait that the watcher can see, until this is dropped.
struct Shown<'a> {
    activity: &'a Activity,
    since: Instant,
    /// The `block_on` that this wait is inside of.
    outer: Option<Waiting>,
}

impl Drop for Shown<'_> {
    #[cold]
    fn drop(&mut self) {
        *lock(&self.activity.waiting) = self.outer;
    }
}

impl Worker {
    /// Runs the calls that have arrived, and sends their replies. It begins no further batch after
    /// about 10 ms. In a handler it does nothing.
    pub fn poll(&self) {
        if self.may_wait() {
            self.0.seat.activity.polls.add(1);
            self.serve_arrived();
            self.leave_if_job_failed();
        }
    }

    /// Sends every batch now. Only calls behind a full lane stay.
    #[inline]
    pub fn flush(&self) {
        self.ship_all();
    }

    /// Runs calls until `done` returns true.
    ///
    /// `done` is tried after each batch of calls. It may also depend on the clock or on other
    /// threads: it is then tried at least every 20 ms.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let greeted = w.state(false)?;
    /// greeted.send(w, 1 - w.id(), |_, greeted, ()| *greeted = true, ());
    /// w.wait_until(|| greeted.with(w, |greeted| *greeted))?;
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn wait_until(&self, done: impl FnMut() -> bool) -> Result<()> {
        self.wait(Awaited::Condition, done)
    }

    /// The body of a service thread. It has nobody to return an error to, so one ends the job.
    pub(crate) fn serve_until(&self, stop: impl FnMut() -> bool) -> Result<()> {
        self.wait(Awaited::Calls, stop)
    }

    #[inline]
    pub(crate) fn wait(&self, awaited: Awaited, mut done: impl FnMut() -> bool) -> Result<()> {
        self.wait_dyn(awaited, &mut done)
    }

    fn wait_dyn(&self, awaited: Awaited, done: &mut dyn FnMut() -> bool) -> Result<()> {
        self.check_may_wait()?;
        self.ship_all();
        if self.is_turn_due() {
            self.serve_once();
        }
        let (seat, local) = (&self.0.seat, &*self.0.rank.local);
        let (mut lull, mut busy_rounds, mut shown) = (Lull::default(), 0u32, None);
        let outcome = loop {
            // Armed first, so that everything below is the last look before sleep.
            if lull.sleepy {
                local.doorbell(seat.index).arm();
            }
            if let Some(failure) = local.failure() {
                break Err(failure.clone());
            }
            if self.0.deferred.is_some() && self.yields_to_deferred(awaited, &shown) {
                break self.take_deferred();
            }
            if done() {
                break Ok(());
            }
            if lull.sleepy {
                let inbox = &mut *seat.inbox.borrow_mut();
                Source::<Self>::prepare_to_sleep(&mut inbox.rings);
                inbox.networks.iter_mut().for_each(|source| source.prepare_to_sleep());
            }
            // Batches grow while there is work, and leave when there is none.
            if self.serve() || self.ship_all() {
                if lull.polls > 0 {
                    self.end(&lull);
                    lull = Lull::default();
                }
                busy_rounds = busy_rounds.wrapping_add(1);
                if busy_rounds == BUSY_ROUNDS_UNSHOWN {
                    self.show(awaited, &mut shown);
                }
            } else if lull.sleepy {
                self.show_once(awaited, &mut lull, &mut shown);
                self.sleep(awaited, &mut lull);
            } else {
                seat.inbox.borrow().networks.iter().for_each(|source| source.progress());
                if lull.pause(&seat.patience) {
                    self.show_once(awaited, &mut lull, &mut shown);
                }
            }
        };
        self.end(&lull);
        self.ship_all();
        outcome
    }

    #[inline]
    fn end(&self, lull: &Lull) {
        if lull.sleepy {
            self.0.rank.local.doorbell(self.index()).disarm();
        }
    }

    /// Whether a wait ends with the error of an earlier `send`.
    #[cold]
    fn yields_to_deferred(&self, awaited: Awaited, shown: &Option<Shown<'_>>) -> bool {
        match awaited {
            // What it waits for may depend on the call that failed, so it does not wait for ever.
            Awaited::Reply { has_value: true, .. } | Awaited::Future { has_value: true } => {
                self.log_deferred();
                let stall_time = self.0.rank.settings.stall_time;
                shown.as_ref().is_some_and(|shown| shown.since.elapsed() >= stall_time)
            }
            Awaited::Reply { .. }
            | Awaited::Future { .. }
            | Awaited::Condition
            | Awaited::Calls => true,
            // These must finish first, or a call or a collective would be left half done.
            _ => false,
        }
    }

    #[inline]
    fn show_once<'a>(&'a self, awaited: Awaited, lull: &mut Lull, shown: &mut Option<Shown<'a>>) {
        if !mem::replace(&mut lull.published, true) {
            self.show(awaited, shown);
        }
    }

    /// Lets the watcher see the wait, or brings what it sees up to date.
    #[cold]
    fn show<'a>(&'a self, awaited: Awaited, shown: &mut Option<Shown<'a>>) {
        let (activity, tasks) = (&*self.0.seat.activity, &self.0.tasks);
        let mut waiting = lock(&activity.waiting);
        let begin = || Shown { activity, since: Instant::now(), outer: *waiting };
        let since = shown.get_or_insert_with(begin).since;
        *waiting =
            Some(Waiting { awaited, since, tasks: tasks.len(), suspended: tasks.some_handler() });
    }

    /// Counts a wait. Returns true if calls must be served now, even if it need not wait.
    #[inline]
    pub(super) fn is_turn_due(&self) -> bool {
        self.0.waits.update(|waits| waits.wrapping_add(1));
        self.0.waits.get().is_multiple_of(WAITS_PER_TURN)
    }

    /// One round of the progress loop, where the context allows.
    #[cold]
    pub(super) fn serve_once(&self) {
        if self.may_wait() {
            self.serve();
        }
    }

    /// Does a bounded share of all pending work. Returns whether there was any.
    #[inline]
    fn serve(&self) -> bool {
        let core = &*self.0;
        let mut busy = self.poll_inbox();
        if core.seat.activity.is_blocked() {
            busy |= self.with_outbox(Outbox::drain_all);
        }
        if !core.paused.is_empty() {
            busy |= self.resume_lanes();
        }
        if core.replies.has_chores() {
            busy |= self.expire_replies() | self.run_callbacks();
        }
        if !core.tasks.is_empty() {
            busy |= self.run_tasks();
        }
        if !core.departures.borrow().is_empty() {
            busy |= self.note_departures();
        }
        busy
    }

    /// A reply that has arrived counts as in time, however long this worker was away, unless it is
    /// behind slow calls.
    fn expire_replies(&self) -> bool {
        let now = Instant::now();
        let overdue = self.0.replies.next_deadline().is_some_and(|deadline| deadline <= now);
        if overdue {
            repeat_while_busy(now, || self.poll_inbox());
            self.0.replies.expire(now);
        }
        overdue
    }

    #[inline]
    fn poll_inbox(&self) -> bool {
        let inbox = &mut *self.0.seat.inbox.borrow_mut();
        inbox.rings.poll(self) | inbox.networks.as_mut().is_some_and(|source| source.poll(self))
    }

    /// Returns true if there was any work.
    pub(crate) fn serve_arrived(&self) -> bool {
        self.0.seat.inbox.borrow().networks.iter().for_each(|source| source.progress());
        let busy = self.serve();
        if busy {
            repeat_while_busy(Instant::now(), || self.serve());
        }
        busy
    }

    #[inline]
    fn ship_all(&self) -> bool {
        self.0.seat.activity.has_unsent() && self.with_outbox(Outbox::flush)
    }

    /// Where no error can be returned, unwinds a body whose job has failed on another worker, so
    /// that it cannot poll or send for ever. The failure that was recorded first is the one reported.
    /// A program that cannot unwind prints it, and exits.
    #[inline]
    pub(super) fn leave_if_job_failed(&self) {
        if let Some(failure) = self.0.rank.local.failure()
            && failure.kind() != ErrorKind::Transport
            && !thread::panicking()
        {
            if cfg!(panic = "abort") {
                super::rank::exit_with(failure);
            }
            panic::resume_unwind(Box::new("the job has failed"));
        }
    }

    #[cold]
    fn sleep(&self, awaited: Awaited, lull: &mut Lull) {
        let now = Instant::now();
        let since = *lull.since.get_or_insert(now);
        let (waited, activity) = (now - since, &self.0.seat.activity);
        let limits = [
            Some(self.0.rank.settings.stall_time),
            self.0.replies.next_deadline().map(|deadline| deadline - now),
            match awaited {
                Awaited::Condition => Some((waited / 8).clamp(MIN_RECHECK, MAX_RECHECK)),
                Awaited::Time(time) => Some(time - now),
                _ => None,
            },
        ];
        let limit = limits.into_iter().flatten().min().expect("there is a stall time");
        let _traced = self.trace(Stretch::Sleep);
        self.0.rank.local.doorbell(self.index()).sleep(limit);
        activity.sleeps.add(1);
        activity.nanoseconds_asleep.add(now.elapsed().as_nanos() as u64);
    }
}

fn repeat_while_busy(start: Instant, mut round: impl FnMut() -> bool) {
    while round() && start.elapsed() < SERVING_TIME {}
}
