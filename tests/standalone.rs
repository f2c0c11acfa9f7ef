//! Jobs of one rank: failures that come back to the caller, `attach`, and allocations.

#[path = "common/allocator.rs"]
mod allocator;
mod common;

use std::panic;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use allocator::ALLOCATIONS;
use common::{Outcome, assert_error, with_time_limit};
use rankwire::{Config, ErrorKind, Runtime, State, View, Worker};

fn config(workers: usize) -> Config {
    Config::new().standalone().workers(workers)
}

#[test]
fn an_error_comes_back_and_stops_the_other_workers() {
    with_time_limit(|| {
        let mut runtime = Runtime::init(config(4))?;
        let result = runtime.run(|w| -> Outcome {
            match w.id() {
                0 => Ok(w.barrier()?),
                1 => loop {
                    w.poll();
                },
                2 => loop {
                    w.send(3, |_, ()| (), ());
                },
                _ => Err(std::io::Error::other("no luck").into()),
            }
        });
        let source = std::error::Error::source(result.as_ref().unwrap_err()).unwrap();
        assert!(source.is::<std::io::Error>());
        assert_error(result, ErrorKind::Failed, &["worker 3", "no luck"]);
        assert_error(runtime.run(|_| Ok(())), ErrorKind::Failed, &["no luck"]);
        assert_error(runtime.finish(), ErrorKind::Failed, &["no luck"]);
        Ok(())
    });
}

#[test]
fn the_payload_of_a_second_panic_cannot_unwind_through_a_poll() {
    struct PanicsOnDrop;
    impl Drop for PanicsOnDrop {
        fn drop(&mut self) {
            panic::resume_unwind(Box::new('d'));
        }
    }
    with_time_limit(|| {
        let has_seen_the_drop = AtomicBool::new(false);
        let body = |w: &Worker| {
            w.send(0, |_, ()| panic::resume_unwind(Box::new(42u8)), ());
            w.send(0, |_, ()| panic::resume_unwind(Box::new(PanicsOnDrop)), ());
            w.flush();
            let polled = panic::catch_unwind(panic::AssertUnwindSafe(|| w.poll()));
            has_seen_the_drop.store(polled.is_err_and(|it| it.is::<char>()), Ordering::Relaxed);
            Ok(())
        };
        let panic = panic::catch_unwind(|| rankwire::run(config(1), body)).unwrap_err();
        assert!(panic.is::<u8>() && !has_seen_the_drop.into_inner());
        Ok(())
    });
}

#[test]
fn a_panic_with_no_caller_continues_on_the_callers_thread() {
    fn boom() {
        panic::resume_unwind(Box::new(42u8));
    }
    with_time_limit(|| {
        let bodies: [fn(&Worker); 6] = [
            |_| boom(),
            |w| w.send(0, |_, ()| boom(), ()),
            |w| w.send(w.service_of(0), |_, ()| boom(), ()),
            |w| w.send_all(rankwire::Targets::Workers, |_, ()| boom(), ()),
            |w| w.call(0, |_, ()| (), ()).then(|_, _| boom()),
            |w| drop(w.spawn(async |_| boom())),
        ];
        for body in bodies {
            let on_worker_1 = |w: &Worker| Ok((w.id() == 1).then(|| body(w)));
            let panic = panic::catch_unwind(|| rankwire::run(config(2), on_worker_1)).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&42u8));
        }
        Ok(())
    });
}

#[test]
fn spilling_past_the_limit_ends_the_job_and_names_the_lane() {
    with_time_limit(|| {
        let flood = |w: &Worker, ()| {
            (0..300).for_each(|_| w.send(0, |_, _| (), View((), &[0u8; 10_000][..])))
        };
        let result =
            rankwire::run(config(1).spill_limit(1 << 20), |w| Ok(w.call(0, flood, ()).wait()?));
        assert_error(result, ErrorKind::Failed, &["lane to worker 0", "RANKWIRE_SPILL_LIMIT"]);
        Ok(())
    });
}

#[test]
fn one_large_call_to_many_is_no_spill() {
    with_time_limit(|| {
        let payload = vec![1u8; 3 << 20];
        rankwire::run(config(8).spill_limit(1 << 20), |w| {
            for _ in (0..3).filter(|_| w.id() == 0) {
                w.send_all(
                    rankwire::Targets::Workers,
                    |_, ((), bytes): ((), &[u8])| assert_eq!(bytes.len(), 3 << 20),
                    View((), &payload[..]),
                );
            }
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn attached_threads_keep_their_states_and_finish_drops_them() {
    with_time_limit(|| {
        let (mut runtime, witness) = (Runtime::init(config(2))?, Arc::new(()));
        let attach_twice = |index| -> Outcome<State<Rc<usize>>> {
            let state = runtime.attach(index, |w| Ok(w.state(Rc::new(10 + w.id()))?))?;
            let other = runtime.attach(index, |w| {
                assert_error(
                    runtime.attach(index, |_| Ok(())),
                    ErrorKind::Usage,
                    &["already attached"],
                );
                Ok(state.call(w, 1 - index, |_, value, ()| **value, ()))
            })?;
            assert_eq!(other.wait()?, 11 - index, "a reply outlives its body");
            Ok(state)
        };
        let state = std::thread::scope(|scope| {
            scope.spawn(|| attach_twice(1).unwrap());
            attach_twice(0)
        })?;
        runtime.run(|w| {
            assert_eq!(state.call(w, 0, |_, value, ()| **value, ()).wait()?, 10);
            assert_error(
                state.call(w, 1, |_, _, ()| (), ()).wait(),
                ErrorKind::State,
                &["another thread"],
            );
            w.rank_state(|| witness.clone())?;
            Ok(w.state(witness.clone())?)
        })?;
        assert_eq!(Arc::strong_count(&witness), 4);
        runtime.finish()?;
        assert_eq!(Arc::strong_count(&witness), 1);
        Ok(())
    });
}

/// Panics with its number when dropped, if it has one.
struct Bomb(Option<u8>);

impl Drop for Bomb {
    fn drop(&mut self) {
        if let Some(number) = self.0 {
            panic::resume_unwind(Box::new(number));
        }
    }
}

#[track_caller]
fn assert_panics_with<T>(number: u8, work: impl FnOnce() -> T) {
    let panic = panic::catch_unwind(panic::AssertUnwindSafe(work)).err().expect("no panic");
    assert_eq!(panic.downcast_ref(), Some(&number));
}

#[test]
fn a_panic_in_a_states_drop_continues_in_the_caller_and_spares_the_other_states() {
    with_time_limit(|| {
        for id in 0..3 {
            let witness = Arc::new(());
            assert_panics_with(1, || {
                rankwire::run(config(3), |w| {
                    w.state(Bomb((w.id() == id).then_some(1)))?;
                    w.state(Bomb((w.id() == id).then_some(2)))?;
                    Ok(w.state(witness.clone())?)
                })
            });
            assert_eq!(Arc::strong_count(&witness), 1);
        }
        Ok(())
    });
}

#[test]
fn a_panic_in_a_states_drop_on_the_service_thread_continues_in_the_caller() {
    with_time_limit(|| {
        assert_panics_with(3, || {
            rankwire::run(config(1), |w| {
                let shared = w.rank_state(|| Bomb(None))?;
                // The service thread gets a value that no other thread holds.
                let arm = |_: &Worker, own: &mut Arc<Bomb>, ()| *own = Arc::new(Bomb(Some(3)));
                Ok(shared.call(w, w.service_of(0), arm, ()).wait()?)
            })
        });
        Ok(())
    });
}

#[test]
fn a_panic_in_a_states_drop_when_an_attached_thread_ends_continues_in_finish() {
    with_time_limit(|| {
        let runtime = Runtime::init(config(1))?;
        let attach = || runtime.attach(0, |w| Ok(w.state(Bomb(Some(4)))?));
        std::thread::scope(|scope| scope.spawn(attach).join().unwrap())?;
        assert_panics_with(4, || runtime.finish());
        Ok(())
    });
}

#[test]
#[expect(unsafe_code, reason = "it lends a borrow to a long-lived thread, as rayon does")]
fn a_long_lived_thread_drops_a_finished_runtimes_states_when_it_next_attaches() {
    with_time_limit(|| {
        let ((lend, lent), (give_back, given_back)) = (mpsc::channel(), mpsc::channel());
        std::thread::spawn(move || {
            let witness = Rc::new(());
            for runtime in lent {
                Runtime::attach(runtime, 0, |w| Ok(w.state(witness.clone())?)).unwrap();
                give_back.send(Rc::strong_count(&witness) - 1).unwrap();
            }
        });
        let states_after_attaching = |runtime: &Runtime| {
            // SAFETY: the thread answers, or ends, only after its last use of the runtime.
            lend.send(unsafe { &*std::ptr::from_ref(runtime) }).unwrap();
            given_back.recv().unwrap()
        };
        let (first, second) = (Runtime::init(config(1))?, Runtime::init(config(1))?);
        assert_eq!(states_after_attaching(&first), 1);
        assert_eq!(states_after_attaching(&second), 2, "the first is still live");
        first.finish()?;
        assert_eq!(states_after_attaching(&second), 2, "both are the second's");
        Ok(second.finish()?)
    });
}

#[test]
fn runtimes_run_side_by_side_and_refuse_each_others_states() {
    with_time_limit(|| {
        let together = Barrier::new(4);
        let job = || {
            rankwire::run(config(2), |w| {
                together.wait();
                Ok(w.state(w.id())?)
            })
        };
        let stranger = std::thread::scope(|scope| {
            scope.spawn(|| job().unwrap());
            job()
        })?[0];
        rankwire::run(config(1), |w| {
            w.state(0usize)?;
            assert_error(
                stranger.call(w, 0, |_, _, ()| (), ()).wait(),
                ErrorKind::State,
                &["another job"],
            );
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn calls_and_plain_replies_allocate_nothing() {
    with_time_limit(|| {
        // With no timed flush, both rounds make the same batches.
        rankwire::run(config(1).flush_interval(Duration::from_secs(3600)), |w| {
            let sum = w.state(0u64)?;
            let round = || -> Outcome<usize> {
                let before = ALLOCATIONS.get();
                for n in 0..1000u64 {
                    (0..50).for_each(|_| sum.send(w, 0, |_, sum, n: u64| *sum += n, n));
                    assert_eq!(w.call(0, |_, n: u64| [n; 16], n).wait()?, [n; 16]);
                }
                Ok(ALLOCATIONS.get() - before)
            };
            assert!(round()? > 0, "the first round makes the buffers");
            assert_eq!(round()?, 0);
            Ok(())
        })?;
        Ok(())
    });
}
