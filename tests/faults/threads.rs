//! Panics on threads that run no body.

use std::fmt::Debug;
use std::time::Duration;

use rankwire::Config;
use rankwire::mpi::{self, Threading};
use rankwire::testing::Job;
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::common::launcher_rank;
use crate::hosts::forbid;

fn failing(text: &str) -> Job {
    Job::new(2).time_limit(Duration::from_secs(30)).expect_failure().expect_output(text)
}

/// A log that panics when the thread of this name says that it cannot be pinned.
struct PanicOn(&'static str);

impl<S: Subscriber> Layer<S> for PanicOn {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            let is_that_thread = std::thread::current().name() == Some(self.0);
            assert!(!is_that_thread || !format!("{value:?}").contains("cannot pin"), "in the log");
        });
    }
}

#[test]
fn a_panic_on_a_thread_of_the_runtime_ends_the_job() {
    for thread in ["rankwire-flush", "rankwire-mpi", "rankwire-serve", "rankwire-watch"] {
        let job = failing(&format!("thread {thread} panicked: in the log"));
        job.expect_output("aborting the job").env("RANKWIRE_TRANSPORT", "mpi").main(|| {
            let _mpi = mpi::initialize_with_threading(Threading::Multiple);
            if launcher_rank() == 1 {
                forbid(&[libc::SYS_sched_setaffinity])?;
            }
            let _log = tracing::subscriber::set_default(
                tracing_subscriber::registry().with(PanicOn(thread)),
            );
            rankwire::run(Config::new(), |w| Ok(w.wait_until(|| false)?))?;
            Ok(())
        });
    }
}

struct Bomb(bool);

impl Drop for Bomb {
    fn drop(&mut self) {
        assert!(!self.0, "in a drop");
    }
}

#[test]
fn a_state_whose_drop_panics_on_worker_1_aborts_the_job_with_a_message() {
    failing("aborting the job: worker 3 (rank 1) failed: the Drop of a state panicked: in a drop")
        .workers(2)
        .run(|w| Ok(w.state(Bomb(w.id() == 3)).map(drop)?));
}
