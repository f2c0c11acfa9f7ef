//! The collectives of states and containers, when one worker fails or is late.

use std::thread;
use std::time::Duration;

use rankwire::containers::{Array, Counter, Layout};
use rankwire::{Config, ErrorKind, Runtime};
use tracing::Level;

use crate::common::events::Log;
use crate::common::suite::compute_until;
use crate::common::{assert_error, with_time_limit};

#[test]
fn an_into_inner_that_fails_on_one_worker_fails_on_all() {
    with_time_limit(|| {
        let mut runtime = Runtime::init(Config::new().standalone().workers(2))?;
        let make = |index| runtime.attach(index, |w| Ok((w.state(1)?, w.rank_state(|| 1)?)));
        // Worker 1's values end with this thread.
        let (lost, shared) = thread::scope(|scope| {
            scope.spawn(|| make(1).unwrap());
            make(0)
        })?;
        runtime.run(|w| {
            let taken = lost.into_inner(w);
            let next = w.state(w.id())?;
            assert_eq!(w.all_gather(next)?, [next; 2]);
            assert_eq!(next.call(w, 1 - w.id(), |_, id, ()| *id, ()).wait()?, 1 - w.id());
            assert_error(taken, ErrorKind::State, &["worker 1", "another thread"]);
            assert_error(shared.into_inner(w), ErrorKind::State, &["worker 1", "another thread"]);
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_stall_report_names_the_line_that_called_a_container() {
    with_time_limit(|| {
        let log = Log::default();
        let config = Config::new().standalone().workers(2).stall_time(Duration::from_millis(20));
        log.during(Level::WARN, || {
            rankwire::run(config, |w| {
                /// Worker 1 enters only when a report has named the line where worker 0 waits.
                macro_rules! late {
                    ($collective:expr) => {{
                        let place = format!("{}:{}", file!(), line!());
                        compute_until(|| w.id() == 0 || log.text().contains(&place));
                        $collective?
                    }};
                }
                let array = late!(Array::new(w, 10, Layout::Block, |index| index));
                late!(array.reduce(w, |_, &cell| cell, usize::max));
                late!(array.top_k(w, 1, usize::cmp));
                late!(array.into_local(w));
                let counter = late!(Counter::<u8>::new(w));
                late!(counter.len(w));
                late!(counter.total(w));
                late!(counter.most_common(w, 1));
                drop(late!(counter.into_local(w)));
                Ok(())
            })
        })?;
        Ok(())
    });
}
