//! The calling thread's simulation. For a real thread, each function here is one load and a branch.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::{panic, thread};

use super::scheduler::SimulatedThread;
use crate::error::{Error, ErrorKind, Result};

thread_local! {
    /// True if `CURRENT` is set. Having no destructor, it is cheaper to read.
    static IS_SIMULATED: Cell<bool> = const { Cell::new(false) };
    static CURRENT: RefCell<Option<Rc<SimulatedThread>>> = const { RefCell::new(None) };
    /// Tells whether the thread may lose its turn at a switch point now. Without one, it never does.
    static MAY_SWITCH: RefCell<Option<Box<dyn Fn() -> bool>>> = const { RefCell::new(None) };
    /// True while the thread has a `KeepsTurn`.
    static KEEPS_TURN: Cell<bool> = const { Cell::new(false) };
}

/// Returns true if the calling thread is simulated.
#[inline]
pub(crate) fn is_active() -> bool {
    IS_SIMULATED.get()
}

/// Returns the calling thread, if it is simulated.
#[inline]
pub(crate) fn current() -> Option<Rc<SimulatedThread>> {
    #[cold]
    #[inline(never)]
    fn get() -> Option<Rc<SimulatedThread>> {
        CURRENT.with_borrow(Option::clone)
    }

    if is_active() { get() } else { None }
}

/// Passes a switch point, where other threads may run first.
///
/// If the simulation has failed, the thread unwinds from here. That stands for the abort of a real
/// job, which ends every thread wherever it is.
#[inline]
pub(crate) fn switch_point() {
    #[cold]
    #[inline(never)]
    fn switch() {
        let Some(me) = current().filter(|_| may_switch()) else { return };
        if me.offer_turn() && !thread::panicking() {
            panic::resume_unwind(Box::new("the simulation has failed"));
        }
    }

    if is_active() {
        switch();
    }
}

fn may_switch() -> bool {
    !KEEPS_TURN.get() && MAY_SWITCH.with_borrow(|test| test.as_ref().is_some_and(|test| test()))
}

/// A guard that makes a thread's switch points count, until it is dropped.
pub(crate) struct Preemption(());

impl Preemption {
    /// Lets a simulated thread lose its turn at each switch point at which `may_switch` is true.
    pub fn enable(may_switch: impl Fn() -> bool + 'static) -> Self {
        MAY_SWITCH.set(Some(Box::new(may_switch)));
        Self(())
    }
}

impl Drop for Preemption {
    fn drop(&mut self) {
        MAY_SWITCH.set(None);
    }
}

/// A guard that lets a thread keep its turn at switch points and yields, as it must while it holds a lock.
/// A thread has one at a time.
pub(crate) struct KeepsTurn(());

impl KeepsTurn {
    pub fn new() -> Self {
        KEEPS_TURN.set(true);
        Self(())
    }
}

impl Drop for KeepsTurn {
    fn drop(&mut self) {
        KEEPS_TURN.set(false);
    }
}

/// Returns an error in a simulation, which cannot have `what`.
pub(crate) fn refuse(what: &str) -> Result<()> {
    if !is_active() {
        return Ok(());
    }
    let message = format!("a Simulation cannot have {what}. Test this part with testing::Job.");
    Err(Error::new(ErrorKind::Usage, message))
}

impl SimulatedThread {
    /// Runs `main` as this thread on the calling one, from its first turn on.
    pub fn run(self, main: impl FnOnce()) {
        /// Passes the turn on for good, even after a panic.
        struct Exit;
        impl Drop for Exit {
            fn drop(&mut self) {
                IS_SIMULATED.set(false);
                CURRENT.take().inspect(|thread| thread.exit());
            }
        }

        drop(self.await_turn());
        CURRENT.set(Some(Rc::new(self)));
        IS_SIMULATED.set(true);
        let _exit = Exit;
        main();
    }

    /// Lets other threads run, because this one has nothing to do.
    pub fn yield_now(&self) {
        if !KEEPS_TURN.get() {
            self.idle();
        }
    }

    /// Passes the switch point behind a packet that was sent. It never unwinds.
    pub fn switch_after_send(&self) {
        self.note_send();
        if may_switch() {
            self.offer_turn();
        }
    }
}
