//! A job that cannot go on ends, and one that is stuck says why.

use std::time::Duration;

use rankwire::testing::Job;
use rankwire::{Config, Runtime};

use crate::common::{LAYERS, is_open_mpi, launcher_rank, layered_error};

fn failing(text: &str) -> Job {
    Job::new(3).workers(2).time_limit(Duration::from_secs(30)).expect_failure().expect_output(text)
}

#[test]
fn one_workers_failure_ends_the_job_while_the_others_wait() {
    failing("aborting the job: worker 3 (rank 1) panicked: in the body").run(|w| {
        assert!(w.id() != 3, "in the body");
        Ok(w.wait_until(|| false)?)
    });
    failing("worker 4 (rank 2) failed: gave up")
        .run(|w| if w.id() == 4 { Err("gave up".into()) } else { Ok(w.barrier()?) });
    failing("worker 5 (rank 2) panicked: in a handler").run(|w| {
        w.send(5, |_, ()| panic!("in a handler"), ());
        Ok(())
    });
    failing("the service thread of rank 1 panicked: in a service").run(|w| {
        w.send(w.service_of(1), |_, ()| panic!("in a service"), ());
        Ok(())
    });
}

#[test]
fn a_bodys_error_is_printed_with_all_its_causes() {
    failing(&format!("failed: {LAYERS}\n")).run(|_| Err(layered_error()));
    let alone = rankwire::run(Config::new().standalone(), |_| Err::<(), _>(layered_error()));
    assert_eq!(format!("{:?}", alone.unwrap_err()), format!("worker 0 (rank 0) failed: {LAYERS}"));
}

#[test]
fn a_rank_that_exits_or_is_killed_ends_the_job() {
    failing("leaving").run(|w| {
        if w.id() == 2 {
            println!("leaving");
            // MPICH's mpirun ends the job too, but may pass a status of 0 on as the job's.
            std::process::exit(if is_open_mpi() { 0 } else { 3 });
        }
        Ok(())
    });
    failing("dying").run(|w| {
        if w.id() == 2 {
            println!("dying");
            rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            )?;
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    failing("the barrier at the end of the body").expect_output("entered barrier").run(|w| {
        if w.id() == 0 {
            w.barrier()?;
        }
        Ok(())
    });
    failing("Runtime::finish").main(|| {
        let mut runtime = Runtime::init(Config::new())?;
        if launcher_rank() == 1 {
            return Err("its input is missing".into());
        }
        Ok(runtime.run(|_| Ok(())).map(drop)?)
    });
    failing("panicked between runs").main(|| {
        let mut runtime = Runtime::init(Config::new())?;
        assert_ne!(launcher_rank(), 1);
        Ok(runtime.run(|_| Ok(())).map(drop)?)
    });
}

#[test]
fn neither_a_held_lock_nor_a_states_drop_hides_a_failure() {
    failing("worker 1 (rank 0) failed: gave up").run(|w| {
        let _held = (w.id() == 0).then(|| std::io::stderr().lock());
        w.barrier()?;
        if w.id() == 1 { Err("gave up".into()) } else { Ok(w.barrier()?) }
    });

    struct Bomb(bool);
    impl Drop for Bomb {
        fn drop(&mut self) {
            assert!(!self.0, "in a drop");
        }
    }
    failing("the Drop of a state panicked").env("RANKWIRE_TRANSPORT", "mpi").main(|| {
        let _mpi = rankwire::mpi::initialize_with_threading(rankwire::mpi::Threading::Multiple);
        rankwire::run(Config::new(), |w| Ok(w.state(Bomb(w.id() == 2)).map(drop)?))?;
        Ok(())
    });
}
