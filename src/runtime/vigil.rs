//! Reports on start-up and shutdown when they take long, and ends them at the stall limit.
//!
//! Both wait inside MPI, where no stall report can reach.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Instant;

use crate::config::{Config, Settings};
use crate::log::report;
use crate::sys::process::host_name;
use crate::sys::{mpi, stack};

/// The threads that watch one wait. Dropping it ends them.
pub(super) struct Vigil(Vec<(Sender<()>, JoinHandle<()>)>);

impl Vigil {
    /// A bad setting or a lack of threads is left to start-up, which tells all ranks.
    pub fn at_start(config: &Config) -> Self {
        Self::keep(
            &Settings::load(config, false).unwrap_or_default(),
            "for the other ranks to start the runtime. Every rank must come to run, Runtime::init \
             or with_communicator.",
        )
    }

    pub fn at_end(settings: &Settings) -> Self {
        Self::keep(
            settings,
            "for the job to end. All calls have run, so look at the Drop of each state, on every rank.",
        )
    }

    fn keep(&Settings { stall_time, stall_limit, .. }: &Settings, what: &'static str) -> Self {
        let (mut vigil, start) = (Self(Vec::new()), Instant::now());
        let process = || format!("process {} on {}", std::process::id(), host_name());
        vigil.spawn(move |ended| {
            while ended.recv_timeout(stall_time) == Err(RecvTimeoutError::Timeout) {
                report!(warn, "{} has waited {:.1?} {what}", process(), start.elapsed());
            }
        });
        // The limit has its own thread and a bare write, since a stuck thread may block the log.
        if let Some(limit) = stall_limit {
            vigil.spawn(move |ended| {
                if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                    let line = format!(
                        "rankwire: aborting the job: {} has waited RANKWIRE_STALL_LIMIT={limit:?} {what}\n",
                        process(),
                    );
                    let _ = rustix::io::write(std::io::stderr(), line.as_bytes());
                    mpi::abort(None);
                }
            });
        }
        vigil
    }

    /// Starts a thread whose receiver is disconnected when the wait ends.
    fn spawn(&mut self, main: impl FnOnce(Receiver<()>) + Send + 'static) {
        let (end, ended) = mpsc::channel();
        let thread =
            crate::platform::thread::spawn("rankwire-vigil", stack::min_bytes(), move || {
                main(ended)
            });
        self.0.extend(thread.ok().map(|thread| (end, thread)));
    }
}

impl Drop for Vigil {
    fn drop(&mut self) {
        for (end, thread) in self.0.drain(..) {
            drop(end);
            // A panic there has been printed, and there is nothing left to save.
            let _ = thread.join();
        }
    }
}
