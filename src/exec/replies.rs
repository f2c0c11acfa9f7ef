//! The table of a worker's outstanding replies.
//!
//! An entry is reused only when its `Reply` is gone and its answer has come. Every call gets exactly
//! one answer, so a late one can never complete a newer call.

use std::any::Any;
use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::task::Waker;
use std::time::Instant;

use crate::error::{Error, ErrorKind};
use crate::protocol::shape::Shape;

/// The largest reply whose memory an entry keeps for its next one.
const MAX_KEPT_BYTES: usize = 4096;

/// How a reply has completed. `A` is the type of what comes beside its bytes.
pub(crate) enum Outcome<A> {
    /// The encoded value is in the entry's `bytes`, and these are its attachments.
    Encoded(Option<Box<A>>),
    /// A value that this worker has made itself.
    Value(Box<dyn Any>),
    Failed(Error),
}

type Callback<C> = Box<dyn FnOnce(&C)>;

/// What goes on when a reply completes. `C` is the type of the worker that a callback gets.
pub(crate) enum Continuation<C> {
    Task(Waker),
    Callback(Callback<C>),
}

/// The state of one reply. A `Reply` holds it directly, so only an answer has to look it up. No user
/// code runs, and nothing of the user's is dropped, while anything but `bytes` is borrowed.
pub(crate) struct ReplyEntry<C, A> {
    /// The entry's index, which travels with the call and its answer.
    pub token: u32,
    /// True if an outcome was set, though it may have been taken since.
    is_settled: Cell<bool>,
    /// True while the `Reply` exists.
    is_held: Cell<bool>,
    /// True while an answer has yet to come.
    is_expected: Cell<bool>,
    is_taken: Cell<bool>,
    /// False only if there is no `outcome`, continuation, deadline or cost.
    has_extras: Cell<bool>,
    /// The thread that was called.
    source: Cell<Option<usize>>,
    outcome: Cell<Option<Outcome<A>>>,
    bytes: RefCell<Vec<u8>>,
    continuation: Cell<Option<Continuation<C>>>,
    deadline: Cell<Option<Instant>>,
    /// What the entry adds to `ReplyTable::in_flight` until its answer comes.
    cost: Cell<usize>,
    /// The label under which the size of its answer is noted. Only an entry with a cost has one.
    label: Cell<Option<usize>>,
}

impl<C, A> ReplyEntry<C, A> {
    #[inline]
    pub fn expect_answer(&self) {
        self.is_expected.set(true);
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        self.is_settled.get()
    }

    #[inline]
    pub fn source(&self) -> Option<usize> {
        self.source.get()
    }

    /// Takes the answer, if it is a small value that nothing but a `wait` is waiting for.
    #[inline(always)]
    fn settle_if_plain(&self, value: &[u8]) -> bool {
        let is_plain =
            self.is_held.get() && !self.has_extras.get() && value.len() <= MAX_KEPT_BYTES;
        if is_plain {
            value.clone_into(&mut self.bytes.borrow_mut());
            self.is_expected.set(false);
            self.is_settled.set(true);
        }
        is_plain
    }

    /// Takes a settled entry's outcome, once. Returns `None` if `bytes` are all there is to it.
    #[inline(always)]
    pub fn take(&self) -> Option<Outcome<A>> {
        assert!(!self.is_taken.replace(true), "a Reply was polled after it completed");
        self.has_extras.get().then(|| self.outcome.take())?
    }

    #[inline(always)]
    pub fn bytes(&self) -> Ref<'_, Vec<u8>> {
        self.bytes.borrow()
    }
}

/// The entries, and the deadlines and callbacks that are due for them.
pub(crate) struct ReplyTable<C, A> {
    /// All entries, by token.
    entries: RefCell<Vec<Rc<ReplyEntry<C, A>>>>,
    free: RefCell<Vec<Rc<ReplyEntry<C, A>>>>,
    deadlines: RefCell<BTreeSet<(Instant, u32)>>,
    /// The callbacks that are ready to run, each with the thread that answered.
    callbacks: RefCell<VecDeque<(Callback<C>, Option<usize>)>>,
    /// False only if there is no deadline and no ready callback.
    has_timers_or_callbacks: Cell<bool>,
    /// The cost of unanswered operations that no lane's back-pressure bounds.
    in_flight: Cell<usize>,
    /// The label of the last measured answer, and its size.
    last_measured: Cell<Option<(usize, usize)>>,
}

impl<C, A> ReplyTable<C, A> {
    pub fn new() -> Self {
        Self {
            entries: RefCell::default(),
            free: RefCell::default(),
            deadlines: RefCell::default(),
            callbacks: RefCell::default(),
            has_timers_or_callbacks: Cell::default(),
            in_flight: Cell::default(),
            last_measured: Cell::default(),
        }
    }

    /// Gives out an entry for a reply from the thread `source`, or from this one.
    #[inline(always)]
    pub fn open(&self, source: Option<usize>) -> Rc<ReplyEntry<C, A>> {
        let entry = self.free.borrow_mut().pop().unwrap_or_else(|| self.add_entry());
        entry.is_settled.set(false);
        entry.is_taken.set(false);
        entry.is_held.set(true);
        entry.source.set(source);
        entry
    }

    #[cold]
    fn add_entry(&self) -> Rc<ReplyEntry<C, A>> {
        let entries = &mut self.entries.borrow_mut();
        let token = u32::try_from(entries.len()).expect("fewer than 2^32 replies are outstanding");
        let [is_settled, is_held, is_expected, is_taken, has_extras] = Default::default();
        let (source, outcome, bytes, continuation, deadline, cost, label) = Default::default();
        let entry = ReplyEntry {
            token,
            is_settled,
            is_held,
            is_expected,
            is_taken,
            has_extras,
            source,
            outcome,
            bytes,
            continuation,
            deadline,
            cost,
            label,
        };
        entries.push_mut(Rc::new(entry)).clone()
    }

    #[inline]
    fn entry(&self, token: u32) -> Rc<ReplyEntry<C, A>> {
        self.entries.borrow()[token as usize].clone()
    }

    /// Counts an operation towards `in_flight`, unless its answer has come.
    pub fn charge(&self, entry: &ReplyEntry<C, A>, cost: usize) {
        if entry.is_expected.get() {
            entry.has_extras.set(true);
            entry.cost.update(|own| own + cost);
            self.in_flight.update(|total| total + cost);
        }
    }

    /// Asks for the size of a charged entry's answer to be noted under `label`.
    pub fn measure(&self, entry: &ReplyEntry<C, A>, label: usize) {
        if entry.is_expected.get() {
            entry.label.set(Some(label));
        } else if entry.is_settled() {
            self.last_measured.set(Some((label, entry.bytes().len())));
        }
    }

    pub fn last_measured(&self) -> Option<(usize, usize)> {
        self.last_measured.get()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    /// Whether `token` names an entry whose answer has yet to come.
    pub fn expects(&self, token: u32) -> bool {
        self.entries.borrow().get(token as usize).is_some_and(|entry| entry.is_expected.get())
    }

    /// Some thread whose answer has yet to come.
    pub fn some_source(&self) -> Option<usize> {
        self.entries.borrow().iter().find(|entry| entry.is_expected.get())?.source()
    }

    /// Takes an encoded answer. Returns false if no entry expects it, as in a damaged frame.
    #[inline(always)]
    #[must_use]
    pub fn answer(&self, token: u32, value: &[u8], attachments: Option<Box<A>>) -> bool {
        match self.entries.borrow().get(token as usize).filter(|entry| entry.is_expected.get()) {
            None => return false,
            Some(entry) if attachments.is_none() && entry.settle_if_plain(value) => return true,
            Some(_) => {}
        }
        self.complete(token, Outcome::Encoded(attachments), value);
        true
    }

    /// Answers an entry that has just been opened.
    #[inline(always)]
    pub fn answer_now(&self, entry: &ReplyEntry<C, A>, value: &[u8]) {
        if !entry.settle_if_plain(value) {
            self.complete(entry.token, Outcome::Encoded(None), value);
        }
    }

    #[cold]
    pub fn fail(&self, token: u32, error: Error) {
        self.complete(token, Outcome::Failed(error), &[]);
    }

    /// Takes the one answer that the entry gets. It is discarded if it comes too late.
    pub fn complete(&self, token: u32, outcome: Outcome<A>, bytes: &[u8]) {
        let entry = self.entry(token);
        entry.is_expected.set(false);
        self.in_flight.update(|total| total - entry.cost.take());
        if let Some(label) = entry.label.take() {
            self.last_measured.set(Some((label, bytes.len())));
        }
        if !entry.is_held.get() {
            self.free.borrow_mut().push(entry);
        } else if !entry.is_settled.get() {
            bytes.clone_into(&mut entry.bytes.borrow_mut());
            self.settle(&entry, outcome);
        }
    }

    fn settle(&self, entry: &ReplyEntry<C, A>, outcome: Outcome<A>) {
        entry.is_settled.set(true);
        entry.has_extras.set(true);
        entry.outcome.set(Some(outcome));
        self.clear_deadline(entry);
        if let Some(continuation) = entry.continuation.take() {
            self.notify(entry, continuation);
        }
    }

    fn notify(&self, entry: &ReplyEntry<C, A>, continuation: Continuation<C>) {
        match continuation {
            Continuation::Task(waker) => waker.wake(),
            Continuation::Callback(callback) => {
                self.callbacks.borrow_mut().push_back((callback, entry.source()));
                self.has_timers_or_callbacks.set(true);
            }
        }
    }

    pub fn set_continuation(&self, entry: &ReplyEntry<C, A>, continuation: Continuation<C>) {
        if entry.is_settled() {
            return self.notify(entry, continuation);
        }
        entry.has_extras.set(true);
        entry.continuation.set(Some(continuation));
    }

    /// Notes that the entry's `Reply` is gone.
    #[inline(always)]
    pub fn release(&self, entry: &Rc<ReplyEntry<C, A>>) {
        if entry.has_extras.get() {
            self.release_with_extras(entry)
        } else {
            self.mark_released(entry)
        }
    }

    #[inline(always)]
    fn mark_released(&self, entry: &Rc<ReplyEntry<C, A>>) {
        entry.is_held.set(false);
        if !entry.is_expected.get() {
            self.free.borrow_mut().push(entry.clone());
        }
    }

    #[inline(never)]
    fn release_with_extras(&self, entry: &Rc<ReplyEntry<C, A>>) {
        // These are dropped last, since that may panic or make calls.
        let _of_the_user = (entry.outcome.take(), entry.continuation.take());
        self.clear_deadline(entry);
        entry.has_extras.set(false);
        if entry.bytes.borrow().len() > MAX_KEPT_BYTES {
            entry.bytes.take();
        }
        self.mark_released(entry);
    }

    /// Gives an entry a deadline, unless it has an earlier one.
    pub fn set_deadline(&self, entry: &ReplyEntry<C, A>, deadline: Instant) {
        if !entry.is_settled() && entry.deadline.get().is_none_or(|earlier| deadline < earlier) {
            self.clear_deadline(entry);
            entry.has_extras.set(true);
            entry.deadline.set(Some(deadline));
            self.deadlines.borrow_mut().insert((deadline, entry.token));
            self.has_timers_or_callbacks.set(true);
        }
    }

    fn clear_deadline(&self, entry: &ReplyEntry<C, A>) {
        if let Some(deadline) = entry.deadline.take() {
            self.deadlines.borrow_mut().remove(&(deadline, entry.token));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.borrow().first().map(|&(deadline, _)| deadline)
    }

    #[inline]
    pub fn has_timers_or_callbacks(&self) -> bool {
        self.has_timers_or_callbacks.get()
    }

    /// Fails the replies whose deadlines have passed.
    pub fn expire(&self, now: Instant, shape: Shape) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let entry = self.entry(self.deadlines.borrow().first().expect("one is overdue").1);
            let message = match entry.source() {
                Some(source) => format!("{} did not reply in time", shape.name(source)),
                None => "a local task or a countdown did not finish in time".to_owned(),
            };
            self.settle(&entry, Outcome::Failed(Error::new(ErrorKind::Timeout, message)));
        }
    }

    /// Passes each callback that is ready now to `run`, with the thread that answered. Returns true if
    /// there were any.
    pub fn run_callbacks(&self, mut run: impl FnMut(Callback<C>, Option<usize>)) -> bool {
        let ready = self.callbacks.borrow().len();
        for _ in 0..ready {
            let (callback, source) = self.callbacks.borrow_mut().pop_front().expect("counted");
            run(callback, source);
        }
        let has_more = !self.callbacks.borrow().is_empty() || !self.deadlines.borrow().is_empty();
        self.has_timers_or_callbacks.set(has_more);
        ready > 0
    }

    /// Drops every callback, unrun.
    pub fn abandon(&self) {
        let continuations: Vec<_> =
            self.entries.borrow().iter().filter_map(|entry| entry.continuation.take()).collect();
        drop((continuations, self.callbacks.take()));
    }
}
