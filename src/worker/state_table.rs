//! Where a thread keeps the values of its states.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::protocol::frame::StateKey;
use crate::sys::erased::Erased;

type Entry = (StateKey, Erased);

/// One worker's values on one thread, by slot.
#[derive(Default)]
pub(super) struct Table(pub RefCell<Vec<Option<Entry>>>);

thread_local! {
    /// By runtime and worker index. A value need not be `Send`, so between runs it waits here.
    static TABLES: RefCell<HashMap<(u64, usize), Rc<Table>>> = RefCell::default();
}

impl Table {
    pub fn of_this_thread(runtime: u64, index: usize) -> Rc<Self> {
        TABLES.with_borrow_mut(|tables| tables.entry((runtime, index)).or_default().clone())
    }
}

/// Drops the values that the calling thread keeps for a runtime.
pub(crate) fn drop_thread_states(runtime: u64) {
    let take = |tables: &RefCell<HashMap<_, _>>| {
        tables.borrow_mut().extract_if(|&(owner, _), _| owner == runtime).collect::<Vec<_>>()
    };
    drop(TABLES.try_with(take));
}
