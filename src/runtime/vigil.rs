//! Start-up and shutdown wait inside MPI, where no stall report can reach. A thread speaks for it meanwhile.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::world::host_name;
use crate::config::{Config, Settings};
use crate::log::report;
use crate::sys::sched;

/// Dropping it ends the thread.
pub(super) struct Vigil(Option<(Sender<()>, JoinHandle<()>)>);

impl Vigil {
    /// A bad setting or a lack of threads is left to start-up, which tells all ranks.
    pub fn at_start(config: &Config) -> Self {
        Self::keep(
            Settings::load(config, false).unwrap_or_default().stall_time,
            "for the other ranks to start the runtime. Every rank must come to run, Runtime::init \
             or with_communicator.",
        )
    }

    pub fn at_end(settings: &Settings) -> Self {
        Self::keep(
            settings.stall_time,
            "for the job to end. All calls have run, so look at the Drop of each state, on every rank.",
        )
    }

    fn keep(stall_time: Duration, what: &'static str) -> Self {
        let (end, ended) = mpsc::channel();
        let start = Instant::now();
        let thread = sched::spawn("rankwire-vigil", move || {
            while ended.recv_timeout(stall_time) == Err(RecvTimeoutError::Timeout) {
                report!(
                    warn,
                    "process {} on {} has waited {:.1?} {what}",
                    std::process::id(),
                    host_name(),
                    start.elapsed(),
                );
            }
        });
        Self(thread.ok().map(|thread| (end, thread)))
    }
}

impl Drop for Vigil {
    fn drop(&mut self) {
        if let Some((end, thread)) = self.0.take() {
            drop(end);
            // A panic there has been printed, and there is nothing left to save.
            let _ = thread.join();
        }
    }
}
