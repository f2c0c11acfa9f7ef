//! The progress loop: serve, flush, spin, sleep.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};
use std::{mem, panic, thread};

use super::core::Worker;
use super::rank::exit_with;
use crate::error::{ErrorKind, Result};
use crate::exec::IdleBackoff;
use crate::lane::Outbox;
use crate::metrics::{Awaited, SpanKind, Waiting};
use crate::platform::{backoff, clock, simulation};
use crate::sync::doorbell::{self, Doorbell, Found, Waiter};
use crate::sys::sync::lock;
use crate::transport::LocalRank;

/// How long `poll`, a `send` or a timeout goes on running calls that keep coming. A round that has
/// begun is finished, and runs up to a batch from each lane.
const SERVING_TIME: Duration = Duration::from_millis(10);
/// One in so many waits serves calls even if what it waits for is there.
const WAITS_PER_TURN: u8 = 32;
/// A wait is published once so many of its rounds have found other work.
const BUSY_ROUNDS_UNPUBLISHED: u32 = 4;
/// The pauses between looks at a condition that may change without a call.
const RECHECK_PAUSES: RangeInclusive<Duration> =
    Duration::from_micros(100)..=Duration::from_millis(20);

impl Worker {
    /// Runs the calls that have arrived, and sends their replies. It begins no further batch after
    /// about 10 ms. In a handler it does nothing.
    pub fn poll(&self) {
        if self.may_wait() {
            self.metrics().polls.add(1);
            self.serve_arrived();
            self.unwind_if_job_failed();
        }
    }

    /// Sends every batch now. Only calls behind a full lane stay.
    #[inline]
    pub fn flush(&self) {
        self.flush_all();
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

    /// Runs calls until `done` returns true. It ends early if the job fails, and for some kinds of
    /// `awaited` with the error of an earlier `send`.
    #[inline]
    pub(crate) fn wait(&self, awaited: Awaited, mut done: impl FnMut() -> bool) -> Result<()> {
        self.wait_dyn(awaited, &mut done)
    }

    /// Does what a wait does whose result is there already.
    #[inline]
    pub(crate) fn pass_wait(&self) -> Result<()> {
        if self.can_skip_wait() {
            return Ok(());
        }
        self.wait(Awaited::Reply { from: None, has_value: true }, || true)
    }

    /// Returns true, and counts a wait, if one whose result is there would have nothing to do.
    #[inline(always)]
    pub(crate) fn can_skip_wait(&self) -> bool {
        let core = &*self.core;
        let can_skip = core.waits_left.get() > 1
            && self.may_wait()
            && !self.flags().has_unsent()
            && !core.deferred.is_some()
            && self.shared().local.failure().is_none();
        core.waits_left.update(|waits| waits - u8::from(can_skip));
        can_skip
    }

    fn wait_dyn(&self, awaited: Awaited, done: &mut dyn FnMut() -> bool) -> Result<()> {
        self.check_may_wait()?;
        self.flush_all();
        if self.is_turn_due() {
            self.serve_once();
        }
        let (idle, published) = (&mut IdleBackoff::default(), &mut None);
        let local = &*self.shared().local;
        let outcome = doorbell::wait(&mut WorkerWait {
            w: self,
            local,
            awaited,
            done,
            idle,
            busy_rounds: 0,
            published,
        });
        self.flush_all();
        outcome
    }

    /// Counts a wait. Returns true if calls must be served now, even if it need not wait.
    #[inline]
    pub(crate) fn is_turn_due(&self) -> bool {
        self.core.waits_left.update(|waits| waits.wrapping_sub(1));
        self.core.waits_left.get() == 0 && self.restart_turn()
    }

    /// Starts the count of waits again, and returns true if a turn is due. A simulated thread comes
    /// here at every wait, so that others may run between any two of its one-sided accesses.
    #[cold]
    #[inline(never)]
    fn restart_turn(&self) -> bool {
        self.core.waits_left.set(waits_per_turn());
        simulation::current().is_none_or(|me| {
            simulation::switch_point();
            me.random().is_multiple_of(WAITS_PER_TURN.into())
        })
    }

    /// Does one round of the progress loop, where the context allows.
    #[cold]
    pub(crate) fn serve_once(&self) {
        if self.may_wait() {
            self.serve();
        }
    }

    /// Does rounds for as long as there is work, up to `SERVING_TIME`. Returns true if there was any.
    pub(crate) fn serve_arrived(&self) -> bool {
        self.progress_networks();
        let busy = self.serve();
        if busy {
            repeat_while_busy(clock::now(), || self.serve());
        }
        busy
    }

    /// Does one round: a bounded share of all pending work. Returns true if there was any.
    #[inline]
    pub(super) fn serve(&self) -> bool {
        let core = &*self.core;
        let mut busy = self.poll_inbox();
        if core.slot.flags.is_blocked() {
            busy |= self.with_outbox(Outbox::drain_all);
        }
        if !core.paused.is_empty() {
            busy |= self.resume_lanes(Self::dispatch_some);
        }
        if core.replies.has_timers_or_callbacks() {
            busy |= self.expire_replies() | self.run_callbacks();
        }
        if !core.tasks.is_empty() {
            busy |= self.run_tasks();
        }
        if !core.local_completions.borrow().is_empty() {
            busy |= self.poll_local_completions();
        }
        busy
    }

    /// Fails the replies that are overdue, and returns true if there were any. One that has arrived
    /// counts as in time, however long this worker was away, unless it is behind slow calls.
    fn expire_replies(&self) -> bool {
        let now = clock::now();
        let is_overdue = self.replies().next_deadline().is_some_and(|deadline| deadline <= now);
        if is_overdue {
            repeat_while_busy(now, || self.poll_inbox());
            self.replies().expire(now, self.shape());
        }
        is_overdue
    }

    /// Polls the tasks that are ready now. Returns true if there were any.
    fn run_tasks(&self) -> bool {
        let (tasks, mut any) = (&self.core.tasks, false);
        for key in tasks.take_ready() {
            any = true;
            match tasks.handlers_caller(key).filter(|&caller| self.must_pause(caller)) {
                Some(caller) => self.core.paused.push_task(caller, key),
                None => self.poll_task(key),
            }
        }
        if any {
            self.flush();
        }
        any
    }

    /// Flushes every lane. Returns true if it sent anything.
    #[inline]
    pub(super) fn flush_all(&self) -> bool {
        self.flags().has_unsent() && self.with_outbox(Outbox::flush)
    }

    /// Unwinds a body whose job has failed on another worker, where no error can be returned, so
    /// that it cannot poll or send for ever. The failure that was recorded first is the one reported.
    /// A program that cannot unwind prints it, and exits.
    #[inline]
    pub(crate) fn unwind_if_job_failed(&self) {
        if let Some(failure) = self.shared().local.failure()
            && failure.kind() != ErrorKind::Transport
            && !thread::panicking()
        {
            if cfg!(panic = "abort") {
                exit_with(failure);
            }
            panic::resume_unwind(Box::new("the job has failed"));
        }
    }
}

/// The waits after which a worker next comes to `restart_turn`.
pub(super) fn waits_per_turn() -> u8 {
    if simulation::is_active() { 1 } else { WAITS_PER_TURN }
}

fn repeat_while_busy(start: Instant, mut round: impl FnMut() -> bool) {
    while round() && clock::since(start) < SERVING_TIME {}
}

/// One wait of a worker. What cold code changes is borrowed, so that the rest can stay in registers.
struct WorkerWait<'a, 'w> {
    w: &'w Worker,
    local: &'w LocalRank,
    awaited: Awaited,
    done: &'a mut dyn FnMut() -> bool,
    idle: &'a mut IdleBackoff,
    /// The rounds that have found other work, wrapping.
    busy_rounds: u32,
    published: &'a mut Option<Published<'w>>,
}

/// A wait that the watcher can see, until this is dropped.
struct Published<'a> {
    w: &'a Worker,
    since: Instant,
    /// The `block_on` that this wait is inside of.
    outer: Option<Waiting>,
}

impl Drop for Published<'_> {
    #[cold]
    fn drop(&mut self) {
        *lock(&self.w.metrics().status.waiting) = self.outer;
    }
}

impl Waiter for WorkerWait<'_, '_> {
    type Output = Result<()>;

    #[inline]
    fn doorbell(&self) -> Doorbell<'_> {
        self.local.doorbell(self.w.index())
    }

    #[inline(always)]
    fn look(&mut self, is_last: bool) -> Found<Result<()>> {
        let w = self.w;
        if let Some(failure) = self.local.failure() {
            return Found::Done(Err(failure.clone()));
        }
        if w.core.deferred.is_some() && yields_to_deferred(w, self.awaited, self.published) {
            return Found::Done(w.take_deferred());
        }
        if (self.done)() {
            return Found::Done(Ok(()));
        }
        if is_last {
            w.prepare_inbox_to_sleep();
        }
        // Batches grow while there is work, and leave when there is none.
        if !w.serve() && !w.flush_all() {
            return Found::Nothing;
        }
        self.note_work();
        Found::Work
    }

    #[inline(always)]
    fn pause(&mut self) -> bool {
        if self.w.poll_networks_idly(self.idle) {
            self.note_work();
        } else if self.idle.pause(&self.w.core.slot.idle_policy) {
            self.publish_once();
        }
        self.idle.is_sleepy
    }

    #[inline(always)]
    fn sleep(&mut self) {
        self.publish_once();
        sleep(self.w, self.awaited, self.idle);
    }
}

impl WorkerWait<'_, '_> {
    /// Ends the idle period, and publishes a wait that other work keeps busy.
    #[inline(always)]
    fn note_work(&mut self) {
        if self.idle.polls > 0 {
            *self.idle = IdleBackoff::default();
        }
        self.busy_rounds = self.busy_rounds.wrapping_add(1);
        if self.busy_rounds == BUSY_ROUNDS_UNPUBLISHED {
            publish(self.w, self.awaited, self.published);
        }
    }

    /// Publishes the wait, once in each idle period.
    #[inline(always)]
    fn publish_once(&mut self) {
        if !mem::replace(&mut self.idle.is_published, true) {
            publish(self.w, self.awaited, self.published);
        }
    }
}

/// Lets the watcher see a wait, or brings what it sees up to date.
#[cold]
fn publish<'a>(w: &'a Worker, awaited: Awaited, published: &mut Option<Published<'a>>) {
    let (mut waiting, tasks) = (lock(&w.metrics().status.waiting), &w.core.tasks);
    let begin = || Published { w, since: clock::now(), outer: *waiting };
    let since = published.get_or_insert_with(begin).since;
    *waiting =
        Some(Waiting { awaited, since, tasks: tasks.len(), suspended: tasks.some_handler() });
}

/// Whether a wait ends with the error of an earlier `send`.
#[cold]
fn yields_to_deferred(w: &Worker, awaited: Awaited, published: &Option<Published<'_>>) -> bool {
    match awaited {
        // What it waits for may depend on the call that failed, so it does not wait for ever.
        Awaited::Reply { has_value: true, .. } | Awaited::Future { has_value: true } => {
            w.log_deferred();
            let stall_time = w.shared().settings.stall_time;
            published.as_ref().is_some_and(|published| clock::since(published.since) >= stall_time)
        }
        Awaited::Reply { .. } | Awaited::Future { .. } | Awaited::Condition | Awaited::Calls => {
            true
        }
        // These must finish first, or a call or a collective would be left half done.
        _ => false,
    }
}

/// Sleeps on the armed doorbell, until it rings or something is due that cannot ring it.
#[cold]
fn sleep(w: &Worker, awaited: Awaited, idle: &mut IdleBackoff) {
    let now = clock::now();
    let waited = now - *idle.since.get_or_insert(now);
    let limits = [
        Some(w.shared().settings.stall_time),
        w.replies().next_deadline().map(|deadline| deadline - now),
        match awaited {
            Awaited::Condition => Some(backoff::proportional(waited, RECHECK_PAUSES)),
            Awaited::Time(time) => Some(time - now),
            _ => None,
        },
    ];
    let limit = limits.into_iter().flatten().min().expect("there is a stall time");
    let _span = w.trace(SpanKind::Sleep);
    w.shared().local.doorbell(w.index()).sleep(limit);
    w.metrics().sleeps.add(1);
    w.metrics().nanoseconds_asleep.add(clock::since(now).as_nanos() as u64);
}
