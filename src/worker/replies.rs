//! The table of a worker's outstanding replies.
//!
//! A slot is reused only when its `Reply` is gone and its answer has come. Every call gets exactly
//! one answer, so a late one can never complete a newer call.

use std::any::Any;
use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::{Rc, Weak};
use std::task::Waker;
use std::time::Instant;

use super::activity::Running;
use super::cargo::Attached;
use super::{Context, Core, Worker};
use crate::error::{Error, ErrorKind};
use crate::memory::Allocator;

/// A slot keeps the memory of a reply up to this size for its next one.
const KEPT_BYTES: usize = 4096;

pub(super) enum Outcome {
    /// The encoded value is in the slot's buffer, and these are its blocks.
    Encoded(Option<Box<Attached>>),
    Value(Box<dyn Any>),
    Failed(Error),
}

pub(super) type Callback = Box<dyn FnOnce(&Worker)>;

pub(super) enum Waiter {
    Task(Waker),
    Callback(Callback),
}

/// A `Reply` holds its slot directly, so only an answer has to look it up. No user code runs, and
/// nothing of the user's is dropped, while anything but `bytes` is borrowed.
#[derive(Default)]
pub(super) struct Slot {
    pub token: u32,
    /// An outcome was set, though it may have been taken since.
    settled: Cell<bool>,
    held: Cell<bool>,
    expected: Cell<bool>,
    taken: Cell<bool>,
    /// It may have an `outcome`, a waiter, a deadline or a cost.
    has_extras: Cell<bool>,
    source: Cell<Option<usize>>,
    outcome: Cell<Option<Outcome>>,
    bytes: RefCell<Vec<u8>>,
    waiter: Cell<Option<Waiter>>,
    deadline: Cell<Option<Instant>>,
    /// What it adds to `Replies::in_flight` until its answer comes.
    cost: Cell<usize>,
    /// The label under which the size of its answer is noted. Only a slot with a cost has one.
    label: Cell<Option<usize>>,
}

impl Slot {
    #[inline]
    pub fn expect_answer(&self) {
        self.expected.set(true);
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        self.settled.get()
    }

    #[inline]
    pub fn source(&self) -> Option<usize> {
        self.source.get()
    }

    /// Takes the answer, if it is a small value that nothing but a `wait` is waiting for.
    #[inline(always)]
    fn settle_if_plain(&self, value: &[u8]) -> bool {
        let is_plain = self.held.get() && !self.has_extras.get() && value.len() <= KEPT_BYTES;
        if is_plain {
            value.clone_into(&mut self.bytes.borrow_mut());
            self.expected.set(false);
            self.settled.set(true);
        }
        is_plain
    }

    /// A settled slot's outcome, which can be taken once. `None` if `bytes` are all there is to it.
    #[inline(always)]
    pub fn take(&self) -> Option<Outcome> {
        assert!(!self.taken.replace(true), "a Reply was polled after it completed");
        self.has_extras.get().then(|| self.outcome.take())?
    }

    #[inline(always)]
    pub fn bytes(&self) -> Ref<'_, Vec<u8>> {
        self.bytes.borrow()
    }
}

pub(super) struct Replies {
    worker: Weak<Core>,
    /// By token.
    all: RefCell<Vec<Rc<Slot>>>,
    free: RefCell<Vec<Rc<Slot>>>,
    deadlines: RefCell<BTreeSet<(Instant, u32)>>,
    /// Ready to run, each with the thread that answered.
    callbacks: RefCell<VecDeque<(Callback, Option<usize>)>>,
    /// There may be a deadline or a ready callback.
    chores: Cell<bool>,
    /// The cost of unanswered operations that no lane's back-pressure bounds.
    in_flight: Cell<usize>,
    /// The label of the last measured answer, and its size.
    last_measured: Cell<Option<(usize, usize)>>,
    pub allocator: Allocator,
    /// Stands in for the blocks of an answer that has none.
    pub no_blocks: Attached,
}

impl Replies {
    pub fn new(worker: Weak<Core>, allocator: Allocator) -> Rc<Self> {
        let (all, free, deadlines, callbacks, chores, in_flight, last_measured, no_blocks) =
            Default::default();
        Rc::new(Self {
            worker,
            all,
            free,
            deadlines,
            callbacks,
            chores,
            in_flight,
            last_measured,
            allocator,
            no_blocks,
        })
    }

    /// `None` once the body that made this table has ended.
    #[inline]
    pub fn worker(&self) -> Option<Worker> {
        self.worker.upgrade().map(Worker::of)
    }

    #[inline(always)]
    pub fn open(&self, source: Option<usize>) -> Rc<Slot> {
        let slot = self.free.borrow_mut().pop().unwrap_or_else(|| self.add_slot());
        slot.settled.set(false);
        slot.taken.set(false);
        slot.held.set(true);
        slot.source.set(source);
        slot
    }

    #[cold]
    fn add_slot(&self) -> Rc<Slot> {
        let all = &mut self.all.borrow_mut();
        let token = u32::try_from(all.len()).expect("fewer than 2^32 replies are outstanding");
        all.push_mut(Rc::new(Slot { token, ..Slot::default() })).clone()
    }

    #[inline]
    fn slot(&self, token: u32) -> Rc<Slot> {
        self.all.borrow()[token as usize].clone()
    }

    /// Counts an operation towards `in_flight`, unless its answer has come.
    pub fn charge(&self, slot: &Slot, cost: usize) {
        if slot.expected.get() {
            slot.has_extras.set(true);
            slot.cost.update(|own| own + cost);
            self.in_flight.update(|total| total + cost);
        }
    }

    /// Asks for the size of a charged slot's answer to be noted under `label`.
    pub fn measure(&self, slot: &Slot, label: usize) {
        if slot.expected.get() {
            slot.label.set(Some(label));
        } else if slot.is_settled() {
            self.last_measured.set(Some((label, slot.bytes().len())));
        }
    }

    pub fn last_measured(&self) -> Option<(usize, usize)> {
        self.last_measured.get()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    #[inline(always)]
    pub fn answer(&self, token: u32, value: &[u8], blocks: Option<Box<Attached>>) {
        if blocks.is_some() || !self.all.borrow()[token as usize].settle_if_plain(value) {
            self.conclude(token, Outcome::Encoded(blocks), value);
        }
    }

    #[cold]
    pub fn fail(&self, token: u32, error: Error) {
        self.conclude(token, Outcome::Failed(error), &[]);
    }

    /// Takes the one answer that the slot gets. It is discarded if it comes too late.
    pub fn conclude(&self, token: u32, outcome: Outcome, bytes: &[u8]) {
        let slot = self.slot(token);
        slot.expected.set(false);
        self.in_flight.update(|total| total - slot.cost.take());
        if let Some(label) = slot.label.take() {
            self.last_measured.set(Some((label, bytes.len())));
        }
        if !slot.held.get() {
            self.free.borrow_mut().push(slot);
        } else if !slot.settled.get() {
            bytes.clone_into(&mut slot.bytes.borrow_mut());
            self.settle(&slot, outcome);
        }
    }

    fn settle(&self, slot: &Slot, outcome: Outcome) {
        slot.settled.set(true);
        slot.has_extras.set(true);
        slot.outcome.set(Some(outcome));
        self.clear_deadline(slot);
        slot.waiter.take().into_iter().for_each(|waiter| self.notify(slot, waiter));
    }

    fn notify(&self, slot: &Slot, waiter: Waiter) {
        match waiter {
            Waiter::Task(waker) => waker.wake(),
            Waiter::Callback(callback) => {
                self.callbacks.borrow_mut().push_back((callback, slot.source()));
                self.chores.set(true);
            }
        }
    }

    pub fn set_waiter(&self, slot: &Slot, waiter: Waiter) {
        if slot.is_settled() {
            return self.notify(slot, waiter);
        }
        slot.has_extras.set(true);
        slot.waiter.set(Some(waiter));
    }

    /// The slot's `Reply` is gone.
    #[inline(always)]
    pub fn release(&self, slot: &Rc<Slot>) {
        if slot.has_extras.get() { self.release_with_extras(slot) } else { self.let_go(slot) }
    }

    #[inline(always)]
    fn let_go(&self, slot: &Rc<Slot>) {
        slot.held.set(false);
        if !slot.expected.get() {
            self.free.borrow_mut().push(slot.clone());
        }
    }

    #[inline(never)]
    fn release_with_extras(&self, slot: &Rc<Slot>) {
        // Dropped last, since that may panic or make calls.
        let _of_the_user = (slot.outcome.take(), slot.waiter.take());
        self.clear_deadline(slot);
        slot.has_extras.set(false);
        if slot.bytes.borrow().len() > KEPT_BYTES {
            slot.bytes.take();
        }
        self.let_go(slot);
    }

    /// The earliest of a slot's deadlines counts.
    pub fn set_deadline(&self, slot: &Slot, deadline: Instant) {
        if !slot.is_settled() && slot.deadline.get().is_none_or(|earlier| deadline < earlier) {
            self.clear_deadline(slot);
            slot.has_extras.set(true);
            slot.deadline.set(Some(deadline));
            self.deadlines.borrow_mut().insert((deadline, slot.token));
            self.chores.set(true);
        }
    }

    fn clear_deadline(&self, slot: &Slot) {
        if let Some(deadline) = slot.deadline.take() {
            self.deadlines.borrow_mut().remove(&(deadline, slot.token));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.borrow().first().map(|&(deadline, _)| deadline)
    }

    #[inline]
    pub fn has_chores(&self) -> bool {
        self.chores.get()
    }

    /// Fails the replies whose deadlines have passed.
    pub fn expire(&self, now: Instant) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let slot = self.slot(self.deadlines.borrow().first().expect("one is overdue").1);
            let message = match slot.source().zip(self.worker()) {
                Some((source, w)) => format!("{} did not reply in time", w.shape().name(source)),
                None => "a local task or a countdown did not finish in time".to_owned(),
            };
            self.settle(&slot, Outcome::Failed(Error::new(ErrorKind::Timeout, message)));
        }
    }

    /// Drops every callback, unrun.
    pub fn abandon(&self) {
        let waiters: Vec<_> =
            self.all.borrow().iter().filter_map(|slot| slot.waiter.take()).collect();
        drop((waiters, self.callbacks.take()));
    }
}

impl Worker {
    /// Runs the callbacks that are ready now. Returns whether there were any.
    #[inline(always)]
    pub(super) fn run_callbacks(&self) -> bool {
        self.0.replies.has_chores() && self.run_ready_callbacks()
    }

    #[inline(never)]
    fn run_ready_callbacks(&self) -> bool {
        let Replies { callbacks, deadlines, chores, .. } = &*self.0.replies;
        let ready = callbacks.borrow().len();
        for _ in 0..ready {
            let (callback, source) = callbacks.borrow_mut().pop_front().expect("counted");
            self.0.seat.activity.while_running(Running::Callback, || {
                self.run_guarded(Context::Handler, source.unwrap_or(self.id()), || callback(self))
            });
            self.0.seat.activity.finish_work();
        }
        chores.set(!callbacks.borrow().is_empty() || !deadlines.borrow().is_empty());
        ready > 0
    }
}
