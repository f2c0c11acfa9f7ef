//! What a thread is doing now, for stall reports.

use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// What a wait is for. It also decides how long the wait sleeps, and whether the error of an earlier
/// `send` ends it: one that `has_value` would lose its result by that.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    /// A reply from the thread `from`, or else from a local task or countdown.
    Reply {
        from: Option<usize>,
        has_value: bool,
    },
    /// The condition of `wait_until`.
    Condition,
    /// The future of `block_on`.
    Future {
        has_value: bool,
    },
    /// Room on the lane to this thread.
    Lane(usize),
    /// Room under the in-flight limit, for another call to many or one-sided access.
    InFlight,
    /// The named collective, and in it the message of this worker.
    Collective(&'static str, Option<usize>),
    Time(Instant),
    /// The service thread's next call, which may rightly never come.
    Calls,
    /// The closure of `offload`, which may rightly compute for any time.
    Offload,
}

/// A wait that has lasted long enough to be published.
#[derive(Clone, Copy)]
pub(crate) struct Waiting {
    pub awaited: Awaited,
    pub since: Instant,
    /// The number of the thread's suspended handlers and local tasks.
    pub tasks: usize,
    /// The id of one suspended handler.
    pub suspended: Option<usize>,
}

/// The program's code that a thread runs from inside the runtime.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Running {
    Handler { id: usize, caller: usize },
    Task,
    Callback,
}

/// A collective that a worker has entered.
#[derive(Clone)]
pub(crate) struct CollectiveInfo {
    pub name: &'static str,
    pub team: u64,
    /// The ids of the team's members, or `None` for all workers.
    pub members: Option<Arc<[usize]>>,
    /// The line of the program that entered it, if any did.
    pub site: Option<&'static Location<'static>>,
}

/// What one thread is doing. The atomics are Relaxed: the thread alone writes them, and the watcher
/// reads them as hints.
#[derive(Default)]
pub(crate) struct Status {
    is_entered: AtomicBool,
    /// The thread itself also reads this, to tell a collective from a part of one.
    is_in_collective: AtomicBool,
    /// A packed `Option<Running>`. A handler has its id plus one in the high half, and its caller in
    /// the low half.
    running: AtomicU64,
    /// The collective that the thread entered last.
    pub collective: Mutex<Option<CollectiveInfo>>,
    pub waiting: Mutex<Option<Waiting>>,
}

impl Status {
    /// Whether some thread is acting as this worker now.
    pub fn is_entered(&self) -> bool {
        self.is_entered.load(Ordering::Relaxed)
    }

    pub fn set_entered(&self, is_entered: bool) {
        self.is_entered.store(is_entered, Ordering::Relaxed);
    }

    #[inline]
    pub fn is_in_collective(&self) -> bool {
        self.is_in_collective.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn set_in_collective(&self, is_inside: bool) {
        self.is_in_collective.store(is_inside, Ordering::Relaxed);
    }

    pub fn running(&self) -> Option<Running> {
        match self.running.load(Ordering::Relaxed) as usize {
            0 => None,
            1 => Some(Running::Task),
            2 => Some(Running::Callback),
            word => Some(Running::Handler { id: (word >> 32) - 1, caller: word as u32 as usize }),
        }
    }

    #[inline]
    pub fn set_running(&self, running: Option<Running>) {
        let word = match running {
            None => 0,
            Some(Running::Task) => 1,
            Some(Running::Callback) => 2,
            Some(Running::Handler { id, caller }) => (id + 1) << 32 | caller,
        };
        self.running.store(word as u64, Ordering::Relaxed);
    }

    /// Publishes `running` for as long as `f` runs.
    pub fn while_running(&self, running: Running, f: impl FnOnce()) {
        let outer = self.running();
        self.set_running(Some(running));
        f();
        self.set_running(outer);
    }
}
