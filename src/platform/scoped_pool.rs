//! Threads that outlive the borrowed closures that they run, so that what a thread keeps for
//! itself survives from one job to the next.
#![allow(unsafe_code)]

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use crossbeam_utils::sync::WaitGroup;

use super::thread;
use crate::error::Result;

type Job<'a> = &'a (dyn Fn(usize) + Sync + 'a);

type Order = (Job<'static>, WaitGroup);

/// Member 0 is whichever thread calls [`ScopedPool::run`]; the others are threads of the crew's own.
#[derive(Default)]
pub(crate) struct ScopedPool {
    members: Vec<(Sender<Order>, JoinHandle<()>)>,
}

impl ScopedPool {
    pub fn add(&mut self, name: &str, stack_bytes: usize) -> Result<()> {
        let index = self.members.len() + 1;
        let (orders, inbox) = mpsc::channel::<Order>();
        let thread = thread::spawn(name, stack_bytes, move || {
            for (job, _running) in inbox {
                job(index);
            }
        })?;
        self.members.push((orders, thread));
        Ok(())
    }

    /// Runs `job(index)` on every member, and returns when all have finished.
    pub fn run(&self, job: Job<'_>) {
        // SAFETY: each member drops its `WaitGroup` only after its last use of the job, and this
        // function neither returns nor unwinds before all have.
        let lent = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        let running = WaitGroup::new();
        let own = panic::catch_unwind(AssertUnwindSafe(|| {
            for (orders, _) in &self.members {
                orders.send((lent, running.clone())).expect("members live as long as the crew");
            }
            job(0);
        }));
        running.wait();
        own.unwrap_or_else(|panic| panic::resume_unwind(panic));
    }
}

impl Drop for ScopedPool {
    fn drop(&mut self) {
        for (orders, thread) in self.members.drain(..) {
            drop(orders);
            // A panic there has been printed, and its job has reported it.
            let _ = thread.join();
        }
    }
}
