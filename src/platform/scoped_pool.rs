//! A pool of threads that run borrowed closures and outlive them, so that what a thread keeps for
//! itself survives from one run to the next.
#![allow(unsafe_code)]

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::parking::Condvar;
use super::thread;
use crate::error::Result;
use crate::sys::sync::lock;

/// The closure of one run. Its argument is the member's index.
type Work<'a> = &'a (dyn Fn(usize) + Sync + 'a);

/// What a member is told to do.
enum Order {
    Run(Work<'static>),
    Exit,
}

/// What a member shares with the pool.
#[derive(Default)]
struct Member {
    state: Mutex<MemberState>,
    /// Notified by both sides. They never wait at once.
    changed: Condvar,
}

#[derive(Default)]
struct MemberState {
    order: Option<Order>,
    /// True from an order until the member has carried it out.
    is_busy: bool,
}

impl Member {
    fn set(&self, order: Option<Order>) {
        *lock(&self.state) = MemberState { is_busy: order.is_some(), order };
        self.changed.notify_all();
    }
}

/// Threads that all run the same closure. Member 0 is whichever thread calls [`ScopedPool::run`], and
/// the pool owns the others.
#[derive(Default)]
pub(crate) struct ScopedPool {
    members: Vec<(Arc<Member>, JoinHandle<()>)>,
}

impl ScopedPool {
    /// Starts the thread of one more member.
    pub fn add(&mut self, name: &str, stack_bytes: usize) -> Result<()> {
        let (index, member) = (self.members.len() + 1, Arc::<Member>::default());
        let own = member.clone();
        let thread = thread::spawn(name, stack_bytes, move || {
            while let Order::Run(work) = own.changed.wait_for(&own.state, |it| it.order.take()) {
                // A panic has been printed, and the run finds that this member left no result.
                // Dropping its payload could panic again.
                std::mem::forget(panic::catch_unwind(AssertUnwindSafe(|| work(index))));
                own.set(None);
            }
        })?;
        self.members.push((member, thread));
        Ok(())
    }

    /// Runs `work(index)` on every member, and returns when all have finished.
    pub fn run(&mut self, work: Work<'_>) {
        self.run_beside(work, || work(0));
    }

    /// As `run`, but the calling thread runs `own` in place of `work(0)`.
    pub fn run_beside<R>(&mut self, work: Work<'_>, own: impl FnOnce() -> R) -> R {
        // SAFETY: each member stays busy until after its last use of the work, and this function
        // neither returns nor unwinds while one is. No other run can be under way.
        let erased = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        let own = panic::catch_unwind(AssertUnwindSafe(|| {
            self.members.iter().for_each(|(member, _)| member.set(Some(Order::Run(erased))));
            own()
        }));
        for (member, _) in &self.members {
            member.changed.wait_for(&member.state, |state| (!state.is_busy).then_some(()));
        }
        own.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}

impl Drop for ScopedPool {
    fn drop(&mut self) {
        for (member, handle) in self.members.drain(..) {
            member.set(Some(Order::Exit));
            thread::join(handle);
        }
    }
}
