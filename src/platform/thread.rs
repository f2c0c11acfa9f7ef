//! Starting and stopping the runtime's threads.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, JoinHandle, Thread};

use super::{parking, simulation};
use crate::error::{Error, Result, panic_message};
use crate::sys::sched;
use crate::units::Size;

/// Starts a thread that logs as the calling one does, and is in its simulation if it has one.
pub(crate) fn spawn(
    name: &str,
    stack_bytes: usize,
    main: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let builder = Builder::new().name(name.to_owned()).stack_size(stack_bytes);
    let main = crate::log::inherit(main);
    let spawned = match simulation::current().map(|me| me.add_thread(name)) {
        None => builder.spawn(main),
        Some(new) => {
            let own = new.clone();
            let spawned = builder.spawn(move || own.run(main));
            spawned.inspect(|real| new.start(real.thread())).inspect_err(|_| new.cancel())
        }
    };
    spawned.map_err(|error| {
        Error::startup(format!(
            "cannot start the thread {name} with a stack of {}: {error}. Raise ulimit -u and \
             ulimit -v, use fewer workers, or lower RANKWIRE_STACK_BYTES.",
            Size(stack_bytes),
        ))
    })
}

/// Waits for a thread to end. A panic of it has been printed, and has failed the job if there was one.
pub(crate) fn join(thread: JoinHandle<()>) {
    simulation::current().inspect(|me| me.join(thread.thread()));
    let _ = thread.join();
}

/// Starts a thread on `cpus` that runs briefly, but must run as soon as it wakes.
///
/// If it panics, `fail_job` gets the words "the thread NAME panicked: MESSAGE". Without the thread,
/// the job would hang.
pub(crate) fn spawn_low_latency(
    name: &'static str,
    cpus: &[usize],
    stack_bytes: usize,
    main: impl FnOnce() + Send + 'static,
    fail_job: impl FnOnce(String) + Send + 'static,
) -> Result<JoinHandle<()>> {
    let cpus = cpus.to_vec();
    spawn(name, stack_bytes, move || {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            sched::pin(&cpus);
            sched::ask_for_short_slices();
            main();
        }));
        if let Err(panic) = outcome {
            fail_job(format!("the thread {name} panicked: {}", panic_message(&panic)));
        }
    })
}

/// Tells the threads of a [`ThreadGroup`] to return.
#[derive(Clone, Default)]
pub(crate) struct StopFlag(Arc<AtomicBool>);

impl StopFlag {
    pub fn is_set(&self) -> bool {
        // Relaxed: the flag guards nothing, and whatever wakes the thread orders it.
        self.0.load(Ordering::Relaxed)
    }
}

/// Background threads that stop together. Dropping the group stops them.
#[derive(Default)]
pub(crate) struct ThreadGroup {
    stop: StopFlag,
    threads: Vec<JoinHandle<()>>,
}

impl ThreadGroup {
    /// The flag that the group's threads must watch.
    pub fn stop_flag(&self) -> StopFlag {
        self.stop.clone()
    }

    /// Takes a thread into the group, and returns a handle for unparking it.
    pub fn add(&mut self, thread: JoinHandle<()>) -> Thread {
        self.threads.push_mut(thread).thread().clone()
    }

    /// Sets the flag, unparks the threads, and waits for them. `wake` rouses those that sleep in
    /// some other way.
    pub fn stop(&mut self, wake: impl FnOnce()) {
        // Relaxed: see `is_set`.
        self.stop.0.store(true, Ordering::Relaxed);
        wake();
        self.threads.iter().for_each(|thread| parking::unpark(thread.thread()));
        self.threads.drain(..).for_each(join);
    }
}

impl Drop for ThreadGroup {
    fn drop(&mut self) {
        self.stop(|| ());
    }
}
