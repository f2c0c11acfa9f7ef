//! The calling thread's simulation. For a real thread, each function here is one load and a branch.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::scheduler::{SimulatedThread, SwitchPoint};
use crate::error::{Error, ErrorKind, Result};

thread_local! {
    /// True if `CURRENT` is set. Having no destructor, it is cheaper to read.
    static IS_SIMULATED: Cell<bool> = const { Cell::new(false) };
    static CURRENT: RefCell<Option<Rc<SimulatedThread>>> = const { RefCell::new(None) };
    static MAY_SWITCH: Cell<bool> = const { Cell::new(true) };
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

/// Runs `f`, which holds a lock, with no switch at its switch points.
pub(crate) fn without_switches<R>(f: impl FnOnce() -> R) -> R {
    let outer = MAY_SWITCH.replace(false);
    let result = f();
    MAY_SWITCH.set(outer);
    result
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

    /// Passes a switch point, where other threads may run first.
    pub fn switch(&self, point: SwitchPoint) {
        if point == SwitchPoint::Send {
            self.note_send();
        }
        if MAY_SWITCH.get() {
            self.offer_turn(point);
        }
    }
}
