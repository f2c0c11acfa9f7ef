//! Tracking many operations at once.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use super::reply::{Promise, Reply};
use crate::error::Error;
use crate::platform::random::HashMap;
use crate::worker::{Replies, Worker};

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
    replies: Rc<Replies>,
    count: Rc<RefCell<Count>>,
}

/// What the clones of a countdown share.
#[derive(Default)]
struct Count {
    pending: usize,
    error: Option<Error>,
    /// The replies of `finished` that have not completed.
    at_zero: Vec<Promise>,
    /// For each lane, the outbox's mark behind the last call that was added.
    marks: HashMap<usize, u64>,
}

impl Worker {
    /// A countdown at zero.
    pub fn countdown(&self) -> Countdown {
        Countdown { replies: self.replies().clone(), count: Rc::default() }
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
            count.marks.insert(to, self.worker().lane_mark(to));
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
        let (promise, reply) = Promise::new(&w);
        let marks = self.count.borrow().marks.iter().map(|(&to, &mark)| (to, mark)).collect();
        w.fulfil_when_sent(promise.token, marks);
        reply
    }

    /// Completes when the count is next at zero, with the first error since the last such report.
    pub fn finished(&self) -> Reply<()> {
        let w = self.worker();
        let (promise, reply) = Promise::new(&w);
        let mut count = self.count.borrow_mut();
        count.at_zero.push(promise);
        count.report_zero(&w);
        reply
    }

    fn worker(&self) -> Worker {
        self.replies.worker().expect("a countdown needs its worker, whose body has ended")
    }
}

impl Count {
    fn report_zero(&mut self, w: &Worker) {
        if self.pending == 0 && !self.at_zero.is_empty() {
            let result = self.error.take().map_or(Ok(()), Err);
            self.at_zero.drain(..).for_each(|promise| promise.fulfil(w, result.clone()));
        }
    }
}

impl fmt::Debug for Countdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Countdown").field("pending", &self.pending()).finish_non_exhaustive()
    }
}
