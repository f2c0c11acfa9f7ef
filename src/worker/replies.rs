//! The table of a worker's outstanding replies.
//!
//! A slot is reused only when its `Reply` is gone and its answer has come. Every call gets exactly
//! one answer, so a late one can never complete a newer call.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::rc::{Rc, Weak};
use std::task::Waker;
use std::time::Instant;

use super::cargo::Attached;
use super::{Context, Core, Worker};
use crate::error::{Error, ErrorKind};
use crate::memory::Allocator;

/// A slot keeps a buffer up to this size for its next reply.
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

#[derive(Default)]
struct Slot {
    /// An outcome was set, though it may have been taken since.
    settled: bool,
    held: bool,
    expected: bool,
    outcome: Option<Outcome>,
    bytes: Vec<u8>,
    waiter: Option<Waiter>,
    deadline: Option<Instant>,
    source: Option<usize>,
    /// What it adds to `Replies::in_flight` until its answer comes.
    cost: usize,
}

#[derive(Default)]
struct Slots {
    all: Vec<Slot>,
    free: Vec<u32>,
    deadlines: BTreeSet<(Instant, u32)>,
    /// Ready to run, each with the thread that answered.
    callbacks: VecDeque<(Callback, Option<usize>)>,
}

/// No user code runs, and nothing of the user's is dropped, while `slots` is borrowed.
pub(super) struct Replies {
    worker: Weak<Core>,
    slots: RefCell<Slots>,
    /// There may be a deadline or a ready callback.
    chores: Cell<bool>,
    /// The cost of unanswered operations that no lane's back-pressure bounds.
    in_flight: Cell<usize>,
    pub allocator: Allocator,
    /// Stands in for the blocks of an answer that has none.
    pub no_blocks: Attached,
}

impl Replies {
    pub fn new(worker: Weak<Core>, allocator: Allocator) -> Rc<Self> {
        Rc::new(Self {
            worker,
            slots: RefCell::default(),
            chores: Cell::default(),
            in_flight: Cell::default(),
            allocator,
            no_blocks: Attached::default(),
        })
    }

    /// `None` once the body that made this table has ended.
    #[inline]
    pub fn worker(&self) -> Option<Worker> {
        self.worker.upgrade().map(Worker::of)
    }

    #[inline]
    pub fn open(&self, source: Option<usize>) -> u32 {
        let slots = &mut *self.slots.borrow_mut();
        let token = slots.free.pop().unwrap_or_else(|| {
            slots.all.push(Slot::default());
            u32::try_from(slots.all.len() - 1).expect("fewer than 2^32 replies are outstanding")
        });
        let slot = &mut slots.all[token as usize];
        (slot.settled, slot.held, slot.source) = (false, true, source);
        token
    }

    #[inline]
    pub fn expect_answer(&self, token: u32) {
        self.slots.borrow_mut().all[token as usize].expected = true;
    }

    /// Counts an operation towards `in_flight`, unless its answer has come.
    pub fn charge(&self, token: u32, cost: usize) {
        let slot = &mut self.slots.borrow_mut().all[token as usize];
        if slot.expected {
            slot.cost += cost;
            self.in_flight.update(|total| total + cost);
        }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    #[inline]
    pub fn is_settled(&self, token: u32) -> bool {
        self.slots.borrow().all[token as usize].settled
    }

    #[inline]
    pub fn source(&self, token: u32) -> Option<usize> {
        self.slots.borrow().all[token as usize].source
    }

    #[inline]
    pub fn answer(&self, token: u32, value: &[u8], blocks: Option<Box<Attached>>) {
        self.conclude(token, Outcome::Encoded(blocks), value);
    }

    #[cold]
    pub fn fail(&self, token: u32, error: Error) {
        self.conclude(token, Outcome::Failed(error), &[]);
    }

    /// Takes the one answer that the slot gets. It is discarded if it comes too late.
    #[inline]
    pub fn conclude(&self, token: u32, outcome: Outcome, bytes: &[u8]) {
        let mut slots = self.slots.borrow_mut();
        let slot = &mut slots.all[token as usize];
        slot.expected = false;
        self.in_flight.update(|total| total - mem::take(&mut slot.cost));
        if !slot.held {
            slots.free.push(token);
        } else if !slot.settled {
            slot.bytes.clear();
            slot.bytes.extend_from_slice(bytes);
            drop(slots);
            self.settle(token, outcome);
        }
    }

    #[inline]
    fn settle(&self, token: u32, outcome: Outcome) {
        let mut slots = self.slots.borrow_mut();
        let slot = &mut slots.all[token as usize];
        (slot.settled, slot.outcome) = (true, Some(outcome));
        let waiter = slot.waiter.take();
        slots.clear_deadline(token);
        drop(slots);
        if let Some(waiter) = waiter {
            self.notify(token, waiter);
        }
    }

    fn notify(&self, token: u32, waiter: Waiter) {
        match waiter {
            Waiter::Task(waker) => waker.wake(),
            Waiter::Callback(callback) => {
                let source = self.source(token);
                self.slots.borrow_mut().callbacks.push_back((callback, source));
                self.chores.set(true);
            }
        }
    }

    pub fn set_waiter(&self, token: u32, waiter: Waiter) {
        if self.is_settled(token) {
            return self.notify(token, waiter);
        }
        let _replaced = self.slots.borrow_mut().all[token as usize].waiter.replace(waiter);
    }

    /// Passes a settled slot's outcome and bytes to `read`. They can be taken once.
    #[inline]
    pub fn take<R>(&self, token: u32, read: impl FnOnce(Outcome, &[u8]) -> R) -> R {
        let (outcome, bytes) = {
            let slot = &mut self.slots.borrow_mut().all[token as usize];
            (
                slot.outcome.take().expect("a Reply was polled after it completed"),
                mem::take(&mut slot.bytes),
            )
        };
        let result = read(outcome, &bytes);
        self.slots.borrow_mut().all[token as usize].bytes = bytes;
        result
    }

    /// The slot's `Reply` is gone.
    #[inline]
    pub fn release(&self, token: u32) {
        let mut borrow = self.slots.borrow_mut();
        let slots = &mut *borrow;
        let slot = &mut slots.all[token as usize];
        slot.held = false;
        if !slot.expected {
            slots.free.push(token);
        }
        let is_plain = slot.outcome.is_none() && slot.waiter.is_none() && slot.deadline.is_none();
        if !is_plain || slot.bytes.capacity() > KEPT_BYTES {
            let _leftovers = slots.clear(token);
            drop(borrow);
        }
    }

    /// The earliest of a slot's deadlines counts.
    pub fn set_deadline(&self, token: u32, deadline: Instant) {
        let slots = &mut *self.slots.borrow_mut();
        let slot = &slots.all[token as usize];
        if !slot.settled && slot.deadline.is_none_or(|earlier| deadline < earlier) {
            slots.clear_deadline(token);
            slots.all[token as usize].deadline = Some(deadline);
            slots.deadlines.insert((deadline, token));
            self.chores.set(true);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.slots.borrow().deadlines.first().map(|&(deadline, _)| deadline)
    }

    #[inline]
    pub fn has_chores(&self) -> bool {
        self.chores.get()
    }

    /// Fails the replies whose deadlines have passed.
    pub fn expire(&self, now: Instant) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let &(_, token) = self.slots.borrow().deadlines.first().expect("one is overdue");
            let message = match self.source(token).zip(self.worker()) {
                Some((source, w)) => format!("{} did not reply in time", w.shape().name(source)),
                None => "a local task or a countdown did not finish in time".to_owned(),
            };
            self.settle(token, Outcome::Failed(Error::new(ErrorKind::Timeout, message)));
        }
    }

    /// Drops every callback, unrun.
    pub fn abandon(&self) {
        let mut slots = self.slots.borrow_mut();
        let waiters: Vec<_> = slots.all.iter_mut().filter_map(|slot| slot.waiter.take()).collect();
        let _callbacks = (waiters, mem::take(&mut slots.callbacks));
        drop(slots);
    }
}

impl Slots {
    #[inline(never)]
    fn clear(&mut self, token: u32) -> (Option<Outcome>, Option<Waiter>) {
        self.clear_deadline(token);
        let slot = &mut self.all[token as usize];
        if slot.bytes.capacity() > KEPT_BYTES {
            slot.bytes = Vec::new();
        }
        (slot.outcome.take(), slot.waiter.take())
    }

    #[inline]
    fn clear_deadline(&mut self, token: u32) {
        if let Some(deadline) = self.all[token as usize].deadline.take() {
            self.deadlines.remove(&(deadline, token));
        }
    }
}

impl Worker {
    /// Runs the callbacks that are ready now. Returns whether there were any.
    #[inline]
    pub(super) fn run_callbacks(&self) -> bool {
        let replies = &self.0.replies;
        if !replies.has_chores() {
            return false;
        }
        let ready = replies.slots.borrow().callbacks.len();
        for _ in 0..ready {
            let (callback, source) =
                replies.slots.borrow_mut().callbacks.pop_front().expect("counted");
            self.run_guarded(Context::Handler, source.unwrap_or(self.id()), || callback(self));
            self.0.seat.activity.finish_work();
        }
        let slots = replies.slots.borrow();
        replies.chores.set(!slots.callbacks.is_empty() || !slots.deadlines.is_empty());
        ready > 0
    }
}
