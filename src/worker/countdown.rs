//! Tracking many operations at once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;

use super::replies::Replies;
use super::reply::Promise;
use super::{Reply, Worker};
use crate::error::Error;

/// Counts the operations that have not finished, and keeps the first error among them.
///
/// Clones share the count. [`sent`](Self::sent) and [`finished`](Self::finished) return a
/// [`Reply`], to wait for, await, or give a callback or a timeout.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(4), |w| {
/// let pings = w.countdown();
/// for to in 0..w.size() {
///     pings.add(w.call(to, |_, ()| (), ()));
/// }
/// pings.finished().wait()?;
/// assert_eq!(pings.pending(), 0);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Countdown {
    table: Rc<Replies>,
    count: Rc<RefCell<Count>>,
}

#[derive(Default)]
struct Count {
    pending: usize,
    error: Option<Error>,
    at_zero: Vec<Promise>,
    /// For each lane, the outbox's mark behind the last call that was added.
    marks: HashMap<usize, u64>,
}

/// A promise to keep when lanes have passed these marks.
pub(super) struct Departure(Vec<(usize, u64)>, Promise);

impl Worker {
    /// A countdown at zero.
    pub fn countdown(&self) -> Countdown {
        Countdown { table: self.0.replies.clone(), count: Rc::default() }
    }

    /// Keeps the promises whose calls have left. Returns whether there were any.
    pub(super) fn note_departures(&self) -> bool {
        let has_left = |Departure(marks, _): &mut Departure| {
            self.with_outbox(|outbox| marks.iter().all(|&(to, mark)| outbox.has_passed(to, mark)))
        };
        let left: Vec<_> = self.0.departures.borrow_mut().extract_if(.., has_left).collect();
        let any = !left.is_empty();
        left.into_iter().for_each(|Departure(_, promise)| self.fulfil(promise, Ok(())));
        any
    }
}

impl Countdown {
    /// Counts an operation until its result comes. The value is dropped.
    pub fn add<R: 'static>(&self, reply: Reply<R>) {
        // A callback would keep the value until the next wait.
        if reply.is_ready() {
            let error = reply.take().err();
            let mut count = self.count.borrow_mut();
            return count.error = count.error.take().or(error);
        }
        let mut count = self.count.borrow_mut();
        count.pending += 1;
        if let Some(to) = reply.source() {
            count.marks.insert(to, self.worker().with_outbox(|outbox| outbox.mark(to)));
        }
        let shared = self.count.clone();
        reply.then(move |w, result| {
            let error = result.err();
            let mut count = shared.borrow_mut();
            count.pending -= 1;
            count.error = count.error.take().or(error);
            count.report_zero(w);
        });
    }

    /// The number of operations that have not finished.
    pub fn pending(&self) -> usize {
        self.count.borrow().pending
    }

    /// Flushes, and completes when the calls added so far have left this worker. They then reach
    /// their targets without its help, but need not have run.
    pub fn sent(&self) -> Reply<()> {
        let w = self.worker();
        w.flush();
        let (promise, reply) = w.promise();
        let marks = self.count.borrow().marks.iter().map(|(&to, &mark)| (to, mark)).collect();
        w.0.departures.borrow_mut().push(Departure(marks, promise));
        reply
    }

    /// Completes when the count is next at zero, with the first error since the last such report.
    pub fn finished(&self) -> Reply<()> {
        let w = self.worker();
        let (promise, reply) = w.promise();
        let mut count = self.count.borrow_mut();
        count.at_zero.push(promise);
        count.report_zero(&w);
        reply
    }

    fn worker(&self) -> Worker {
        self.table.worker().expect("a countdown needs its worker, whose body has ended")
    }
}

impl Count {
    fn report_zero(&mut self, w: &Worker) {
        if self.pending == 0 && !self.at_zero.is_empty() {
            let result = self.error.take().map_or(Ok(()), Err);
            self.at_zero.drain(..).for_each(|promise| w.fulfil(promise, result.clone()));
        }
    }
}

impl fmt::Debug for Countdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Countdown").field("pending", &self.pending()).finish_non_exhaustive()
    }
}
