//! Where a thread keeps the values of its states, and when it drops them.
//!
//! A value need not be `Send`, so only its own thread can drop it. The runtime's threads and the one
//! that finishes it do so then. Any other does when it next becomes a worker, or when it ends.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};

use super::rank::Rank;
use crate::error::{Panic, panic_message};
use crate::exec::StateTable;
use crate::platform::random::HashMap;
use crate::sys::sync::lock;

/// A table that this thread owns. Dropping it drops the values.
struct OwnedTable {
    table: Rc<StateTable>,
    rank: Weak<Rank>,
    /// The id of the worker or service thread.
    id: usize,
}

thread_local! {
    /// The thread's tables, by the runtime's serial number and the worker's index.
    static TABLES: RefCell<HashMap<(u64, usize), OwnedTable>> = RefCell::default();
}

/// The serial numbers of the runtimes that have tables and have not finished.
static UNFINISHED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// Returns the calling thread's table for a worker, and drops those of finished runtimes.
pub(super) fn table_for(rank: &Arc<Rank>, index: usize) -> Rc<StateTable> {
    drop(take_tables(|serial| serial != rank.serial && !lock(&UNFINISHED).contains(&serial)));
    let new = || {
        lock(&UNFINISHED).insert(rank.serial);
        let id = rank.local.shape.id(rank.local.rank, index);
        OwnedTable { table: Rc::default(), rank: Arc::downgrade(rank), id }
    };
    TABLES.with_borrow_mut(|tables| {
        tables.entry((rank.serial, index)).or_insert_with(new).table.clone()
    })
}

impl Drop for OwnedTable {
    /// Drops the values. This may run while the thread ends, where a panic that escapes aborts the
    /// process. After the runtime has finished there is no job to fail, and the panic is only
    /// printed.
    fn drop(&mut self) {
        self.table.clear(|panic| {
            let unfinished = |rank: &Arc<Rank>| lock(&UNFINISHED).contains(&rank.serial);
            if let Some(rank) = self.rank.upgrade().filter(unfinished) {
                rank.crash(self.id, panic);
            }
        });
    }
}

fn take_tables(is_wanted: impl Fn(u64) -> bool) -> Vec<OwnedTable> {
    let take = |tables: &RefCell<HashMap<_, _>>| {
        let tables = &mut *tables.borrow_mut();
        tables.extract_if(|&(serial, _), _| is_wanted(serial)).map(|(_, owned)| owned).collect()
    };
    TABLES.try_with(take).unwrap_or_default()
}

/// Drops a runtime's states at its end, on each thread that calls it, and keeps the first panic.
pub(crate) struct StateCleanup {
    rank: Arc<Rank>,
    panic: Mutex<Option<Panic>>,
}

impl StateCleanup {
    pub fn new(rank: Arc<Rank>) -> Self {
        Self { rank, panic: Mutex::default() }
    }

    /// Drops the calling thread's values. A panic fails the job at once, since other ranks may be
    /// waiting for this one inside MPI.
    pub fn drop_own_states(&self) {
        for owned in take_tables(|serial| serial == self.rank.serial) {
            owned.table.clear(|panic| {
                let cause = format!("the Drop of a state panicked: {}", panic_message(&panic));
                self.rank.fail(owned.id, cause.into());
                lock(&self.panic).get_or_insert(panic);
            });
        }
    }

    pub fn take_panic(&self) -> Option<Panic> {
        lock(&self.panic).take()
    }
}

impl Drop for StateCleanup {
    /// Lets the threads that still have values of this runtime drop them.
    fn drop(&mut self) {
        lock(&UNFINISHED).remove(&self.rank.serial);
    }
}
