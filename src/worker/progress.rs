//! The progress loop: serve, flush, spin, sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, panic, thread};

use super::outbox::Outbox;
use super::{Stretch, Waiting, Worker};
use crate::error::{ErrorKind, Result};
use crate::sys::sync::lock;

/// More than a lane holds by default, so `poll` runs all that has arrived but still returns under
/// a flood.
const MOST_ROUNDS: usize = 4096;
const POLLS_PER_CLOCK_READING: u64 = 64;
/// The processor's pause takes longer than a poll, so it is left out while a reply may be near.
const POLLS_WITHOUT_PAUSE: u64 = 64;

const LONG_YIELD: Duration = Duration::from_micros(600);
const LONGEST_BAN: Duration = Duration::from_millis(200);
/// Bounds on the pauses between looks at a condition that may change without a call.
const SHORTEST_RECHECK: Duration = Duration::from_micros(100);
const LONGEST_RECHECK: Duration = Duration::from_millis(20);

/// How a thread passes the time before it sleeps.
pub(crate) struct Patience {
    spin_time: Duration,
    /// Other threads need this CPU, so it is yielded from the start.
    crowded: bool,
    no_yields_until: Cell<Option<Instant>>,
}

impl Patience {
    pub fn new(spin_time: Duration, crowded: bool) -> Self {
        Self { spin_time, crowded, no_yields_until: Cell::default() }
    }
}

/// What a wait is for.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    /// From this thread, or from a local task or countdown.
    Reply(Option<usize>),
    Condition,
    Future,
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

impl Awaited {
    /// Other waits must finish first, or a call or a collective would be left half done.
    fn yields_to_deferred_errors(self) -> bool {
        matches!(self, Self::Reply(_) | Self::Condition | Self::Future | Self::Calls)
    }
}

/// A stretch of time without progress.
#[derive(Default)]
struct Lull {
    /// In none of which there was work. While there are none, nothing below is set.
    polls: u64,
    /// Read late, so that short waits never read the clock.
    since: Option<Instant>,
    yielding: bool,
    sleepy: bool,
    /// The wait is on show, for stall reports.
    published: bool,
    reports: u32,
}

impl Worker {
    /// Runs the calls that have arrived, and sends their replies. In a handler it does nothing.
    pub fn poll(&self) {
        if self.may_wait() {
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
        let (seat, station) = (&self.0.seat, &*self.0.rank.station);
        let mut lull = Lull::default();
        let outcome = loop {
            // Armed first, so that everything below is the last look before sleep.
            if lull.sleepy {
                station.bell(seat.index).arm();
            }
            if let Some(failure) = station.failure() {
                break Err(failure.clone());
            }
            if awaited.yields_to_deferred_errors() && self.0.deferred.borrow().is_some() {
                break self.take_deferred();
            }
            if done() {
                break Ok(());
            }
            if lull.sleepy {
                seat.inbox.borrow_mut().prepare_to_sleep();
            }
            // Batches grow while there is work, and leave when there is none.
            if self.serve() || self.ship_all() {
                if lull.polls > 0 {
                    self.end(&lull);
                    lull = Lull::default();
                }
            } else if lull.sleepy {
                self.sleep(awaited, &mut lull);
            } else {
                seat.inbox.borrow().help_networks();
                lull.pause(&seat.patience);
            }
        };
        self.end(&lull);
        self.ship_all();
        outcome
    }

    #[inline]
    fn end(&self, lull: &Lull) {
        if lull.sleepy {
            self.stay_awake(lull.published);
        }
    }

    #[cold]
    fn stay_awake(&self, published: bool) {
        self.0.rank.station.bell(self.index()).disarm();
        if published {
            lock(&self.0.seat.activity.waiting).take();
        }
    }

    /// Does a bounded share of all pending work. Returns whether there was any.
    #[inline]
    fn serve(&self) -> bool {
        let core = &*self.0;
        let mut busy = core.seat.inbox.borrow_mut().poll(self);
        if core.seat.activity.is_blocked() {
            busy |= self.with_outbox(Outbox::drain_all);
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

    /// A reply that has arrived counts as in time, however long this worker was away.
    fn expire_replies(&self) -> bool {
        let now = Instant::now();
        let overdue = self.0.replies.next_deadline().is_some_and(|deadline| deadline <= now);
        if overdue {
            repeat_while_busy(|| self.0.seat.inbox.borrow_mut().poll(self));
            self.0.replies.expire(now);
        }
        overdue
    }

    pub(crate) fn serve_arrived(&self) {
        self.0.seat.inbox.borrow().help_networks();
        repeat_while_busy(|| self.serve());
    }

    #[inline]
    fn ship_all(&self) -> bool {
        self.0.seat.activity.has_unsent() && self.with_outbox(Outbox::flush)
    }

    /// Where no error can be returned, unwinds a body whose job has failed on another worker, so
    /// that it cannot poll or send for ever. The failure that was recorded first is the one reported.
    #[inline]
    pub(super) fn leave_if_job_failed(&self) {
        if self
            .0
            .rank
            .station
            .failure()
            .is_some_and(|failure| failure.kind() != ErrorKind::Transport)
            && !thread::panicking()
        {
            panic::resume_unwind(Box::new("the job has failed"));
        }
    }

    #[cold]
    fn sleep(&self, awaited: Awaited, lull: &mut Lull) {
        let now = Instant::now();
        let since = *lull.since.get_or_insert(now);
        let (waited, activity) = (now - since, &self.0.seat.activity);
        if !std::mem::replace(&mut lull.published, true) {
            let (meeting, tasks) = (self.0.meeting.borrow().clone(), self.0.tasks.len());
            *lock(&activity.waiting) = Some(Waiting { awaited, since, meeting, tasks });
        }
        let stall_time = self.0.rank.settings.stall_time;
        if waited >= stall_time * (lull.reports + 1) {
            lull.reports += 1;
            if !matches!(awaited, Awaited::Calls | Awaited::Time(_)) {
                self.0.rank.note_stall();
            }
        }
        let limits = [
            Some((stall_time * (lull.reports + 1)).saturating_sub(waited)),
            self.0.replies.next_deadline().map(|deadline| deadline - now),
            match awaited {
                Awaited::Condition => Some((waited / 8).clamp(SHORTEST_RECHECK, LONGEST_RECHECK)),
                Awaited::Time(time) => Some(time - now),
                _ => None,
            },
        ];
        let limit = limits.into_iter().flatten().min().expect("there is a stall time");
        let _traced = self.trace(Stretch::Sleep);
        self.0.rank.station.bell(self.index()).sleep(limit);
        activity.sleeps.add(1);
        activity.nanoseconds_asleep.add(now.elapsed().as_nanos() as u64);
    }
}

fn repeat_while_busy(mut round: impl FnMut() -> bool) {
    for _ in 0..MOST_ROUNDS {
        if !round() {
            break;
        }
    }
}

impl Lull {
    #[inline]
    fn pause(&mut self, patience: &Patience) {
        self.polls += 1;
        if self.yielding || patience.crowded || self.polls.is_multiple_of(POLLS_PER_CLOCK_READING) {
            self.take_stock(patience);
        } else if self.polls > POLLS_WITHOUT_PAUSE {
            hint::spin_loop();
        }
    }

    fn take_stock(&mut self, patience: &Patience) {
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        // Even if the job is not crowded, another may share this CPU without our knowing.
        self.yielding = patience.crowded || waited >= patience.spin_time / 4;
        let must_not_yield = patience.no_yields_until.get().is_some_and(|until| now < until);
        self.sleepy = waited >= patience.spin_time || self.yielding && must_not_yield;
        if self.yielding && !self.sleepy {
            thread::yield_now();
            // A thread that computes keeps the CPU for a whole slice, where a sleeper would have
            // been woken ahead of it.
            let took = now.elapsed();
            if took >= LONG_YIELD {
                patience.no_yields_until.set(Some(now + (took * 30).min(LONGEST_BAN)));
            }
        }
    }
}
