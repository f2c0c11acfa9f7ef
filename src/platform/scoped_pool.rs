//! A pool of threads that run borrowed closures and outlive them, so that what a thread keeps for
//! itself survives from one run to the next.
#![allow(unsafe_code)]

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use crossbeam_utils::sync::WaitGroup;

use super::thread;
use crate::error::Result;

/// The closure of one run. Its argument is the member's index.
type Work<'a> = &'a (dyn Fn(usize) + Sync + 'a);

/// What a member is sent: the closure, and a guard to drop when it has returned.
type Assignment = (Work<'static>, WaitGroup);

/// Threads that all run the same closure. Member 0 is whichever thread calls [`ScopedPool::run`], and
/// the pool owns the others.
#[derive(Default)]
pub(crate) struct ScopedPool {
    members: Vec<(Sender<Assignment>, JoinHandle<()>)>,
}

impl ScopedPool {
    /// Starts the thread of one more member.
    pub fn add(&mut self, name: &str, stack_bytes: usize) -> Result<()> {
        let index = self.members.len() + 1;
        let (sender, receiver) = mpsc::channel::<Assignment>();
        let thread = thread::spawn(name, stack_bytes, move || {
            for (work, _running) in receiver {
                work(index);
            }
        })?;
        self.members.push((sender, thread));
        Ok(())
    }

    /// Runs `work(index)` on every member, and returns when all have finished.
    pub fn run(&self, work: Work<'_>) {
        // SAFETY: each member drops its `WaitGroup` only after its last use of the work, and this
        // function neither returns nor unwinds before all have.
        let erased = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        let running = WaitGroup::new();
        let own = panic::catch_unwind(AssertUnwindSafe(|| {
            for (sender, _) in &self.members {
                sender.send((erased, running.clone())).expect("members live as long as the pool");
            }
            work(0);
        }));
        running.wait();
        own.unwrap_or_else(|panic| panic::resume_unwind(panic));
    }
}

impl Drop for ScopedPool {
    fn drop(&mut self) {
        for (sender, thread) in self.members.drain(..) {
            drop(sender);
            // A panic of the thread has been printed, and the run in which it happened has reported it.
            let _ = thread.join();
        }
    }
}
