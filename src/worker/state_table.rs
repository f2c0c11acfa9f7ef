//! Where a thread keeps the values of its states, and when it drops them.
//!
//! A value need not be `Send`, so only its own thread can drop it. The runtime's threads and the one
//! that finishes it do so then. Any other does when it next becomes a worker, or when it ends.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};

use super::Rank;
use crate::error::{Panic, panic_message};
use crate::protocol::frame::StateKey;
use crate::sys::erased::Erased;
use crate::sys::sync::lock;

type Entry = (StateKey, Erased);

/// One worker's values on one thread, by slot.
#[derive(Default)]
pub(super) struct Table(pub RefCell<Vec<Option<Entry>>>);

/// A thread's hold on a table. Dropping it drops the values.
struct Kept {
    table: Rc<Table>,
    rank: Weak<Rank>,
    /// The id of the worker or service thread.
    id: usize,
}

thread_local! {
    /// By the runtime's serial number and the worker's index.
    static TABLES: RefCell<HashMap<(u64, usize), Kept>> = RefCell::default();
}

/// The serial numbers of the runtimes that have tables and have not finished.
static UNFINISHED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

impl Table {
    /// Returns the calling thread's table for a worker, and drops those of finished runtimes.
    pub fn of_this_thread(rank: &Arc<Rank>, index: usize) -> Rc<Self> {
        drop(take_tables(|serial| serial != rank.serial && !lock(&UNFINISHED).contains(&serial)));
        let new = || {
            lock(&UNFINISHED).insert(rank.serial);
            let id = rank.local.shape.id(rank.local.rank, index);
            Kept { table: Rc::default(), rank: Arc::downgrade(rank), id }
        };
        TABLES.with_borrow_mut(|tables| {
            tables.entry((rank.serial, index)).or_insert_with(new).table.clone()
        })
    }

    /// Drops the values one by one, since a second panic during the first would abort the process.
    fn clear(&self, mut on_panic: impl FnMut(Panic)) {
        for entry in self.0.take() {
            panic::catch_unwind(AssertUnwindSafe(|| drop(entry))).unwrap_or_else(&mut on_panic);
        }
    }
}

impl Drop for Kept {
    /// It may run while the thread ends, where a panic that escapes aborts the process. After the
    /// runtime has finished there is no job to fail, and the panic is only printed.
    fn drop(&mut self) {
        self.table.clear(|panic| {
            let unfinished = |rank: &Arc<Rank>| lock(&UNFINISHED).contains(&rank.serial);
            if let Some(rank) = self.rank.upgrade().filter(unfinished) {
                rank.crash(self.id, panic);
            }
        });
    }
}

fn take_tables(is_wanted: impl Fn(u64) -> bool) -> Vec<Kept> {
    let take = |tables: &RefCell<HashMap<_, _>>| {
        let tables = &mut *tables.borrow_mut();
        tables.extract_if(|&(serial, _), _| is_wanted(serial)).map(|(_, kept)| kept).collect()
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
        for kept in take_tables(|serial| serial == self.rank.serial) {
            kept.table.clear(|panic| {
                let cause = format!("the Drop of a state panicked: {}", panic_message(&panic));
                self.rank.fail(kept.id, cause.into());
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
