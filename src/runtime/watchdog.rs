//! The watchdog: it reports a start-up or a shutdown that takes long, and ends it at the stall limit.
//!
//! Both wait inside MPI, where no stall report can reach.

use std::time::Duration;

use crate::config::{Config, Settings};
use crate::log::report;
use crate::platform::clock::StallTimer;
use crate::platform::parking;
use crate::platform::thread::{self, ThreadGroup};
use crate::sys::process::host_name;
use crate::sys::{mpi, stack};

/// The threads that time one wait. Dropping the watchdog ends them.
pub(super) struct Watchdog(ThreadGroup);

impl Watchdog {
    /// Times start-up. A bad setting or a lack of threads is left to start-up, which tells all ranks.
    pub fn at_start(config: &Config) -> Self {
        Self::start(
            &Settings::load(config, false).unwrap_or_default(),
            "for the other ranks to start the runtime. Every rank must come to run, Runtime::init \
             or with_communicator.",
        )
    }

    /// Times shutdown.
    pub fn at_end(settings: &Settings) -> Self {
        Self::start(
            settings,
            "for the job to end. All calls have run, so look at the Drop of each state, on every rank.",
        )
    }

    /// Starts timing a wait. `what` continues the sentence "process 7 on node1 has waited 10s ...".
    fn start(&Settings { stall_time, stall_limit, .. }: &Settings, what: &'static str) -> Self {
        let mut watchdog = Self(ThreadGroup::default());
        let process = || format!("process {} on {}", std::process::id(), host_name());
        watchdog.every(stall_time, move |waited| {
            report!(warn, "{} has waited {waited:.1?} {what}", process());
        });
        // The limit has its own thread and a bare write, since a stuck thread may block the log.
        if let Some(limit) = stall_limit {
            watchdog.every(limit, move |_| {
                let line = format!(
                    "rankwire: aborting the job: {} has waited RANKWIRE_STALL_LIMIT={limit:?} {what}\n",
                    process(),
                );
                let _ = rustix::io::write(std::io::stderr(), line.as_bytes());
                mpi::abort(None);
            });
        }
        watchdog
    }

    /// Starts a thread that calls `action` once in each `period`, with the time waited so far.
    fn every(&mut self, period: Duration, action: impl Fn(Duration) + Send + 'static) {
        let (stop, mut timer) = (self.0.stop_flag(), StallTimer::start(period));
        let main = move || {
            while !stop.is_set() {
                match timer.take_due() {
                    Some(waited) => action(waited),
                    None => parking::park_timeout(timer.remaining()),
                }
            }
        };
        if let Ok(thread) = thread::spawn("rankwire-vigil", stack::min_bytes(), main) {
            self.0.add(thread);
        }
    }
}
