//! Life inside a program that owns MPI.

use std::sync::atomic::{AtomicU32, Ordering};

use rankwire::mpi::collective::SystemOperation;
use rankwire::mpi::topology::{Color, SimpleCommunicator};
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use rankwire::mpi::{self, Threading};
use rankwire::testing::Job;
use rankwire::{Config, Runtime, Transport};

use crate::common::Outcome;

/// A wildcard receive stays posted while the runtime starts, works and ends, twice.
pub fn start_twice_behind_a_wildcard_receive(transport: Transport) -> Outcome {
    let world = SimpleCommunicator::world();
    let mut received = 0;
    mpi::request::scope(|scope| -> Outcome {
        let request = world.any_process().immediate_receive_into(scope, &mut received);
        for _ in 0..2 {
            let mut runtime =
                Runtime::with_communicator(&world, Config::new().workers(2).transport(transport))?;
            let ids = runtime.run(|w| Ok(w.state(w.id())?))?[0];
            runtime.run(|w| {
                let next = (w.id() + 2) % w.size();
                assert_eq!(ids.call(w, next, |_, id, ()| *id, ()).wait()?, next);
                Ok(())
            })?;
            runtime.finish()?;
            assert!(!mpi::environment::is_finalized());
        }
        let request =
            request.test().expect_err("the program received one of the runtime's messages");
        world.barrier();
        world.process_at_rank((world.rank() + 1) % world.size()).send(&77);
        request.wait();
        Ok(())
    })?;
    assert_eq!(received, 77);
    Ok(())
}

/// Rank 0 joins the program's reduction only once rank 1's service thread has seen it begin there.
pub fn ask_a_rank_that_sits_in_mpi(transport: Transport) -> Outcome {
    let world = SimpleCommunicator::world();
    let runtime = Runtime::with_communicator(&world, Config::new().transport(transport))?;
    runtime.attach(0, |w| {
        let stage = w.rank_state(|| AtomicU32::new(0))?;
        let ask = || {
            stage.call(w, w.service_of(1), |_, stage, ()| stage.load(Ordering::SeqCst), ()).wait()
        };
        if w.rank() == 0 {
            while ask()? == 0 {}
            std::thread::sleep(std::time::Duration::from_millis(100));
            assert_eq!(ask()?, 1);
        }
        stage.with(w, |stage| stage.store(1, Ordering::SeqCst));
        let mut total = 0;
        world.all_reduce_into(&1, &mut total, SystemOperation::sum());
        assert_eq!(total, world.size());
        Ok(())
    })?;
    Ok(runtime.finish()?)
}

#[test]
fn the_program_and_the_runtime_share_mpi() {
    for (transport, level) in
        [(Transport::Shm, Threading::Single), (Transport::Mpi, Threading::Multiple)]
    {
        Job::new(3).main(|| {
            let _mpi = mpi::initialize_with_threading(level);
            start_twice_behind_a_wildcard_receive(transport)?;
            ask_a_rank_that_sits_in_mpi(transport)
        });
    }
}

#[test]
fn parts_of_a_job_run_their_own_runtimes() {
    Job::new(5).main(|| {
        let universe = mpi::initialize().unwrap();
        let rank = universe.world().rank();
        let part = universe.world().split_by_color(Color::with_value(rank % 2)).unwrap();
        let mut runtime = Runtime::with_communicator(&part, Config::new())?;
        let ranks = runtime.run(|w| Ok(w.all_gather((rank, w.local_rank()))?))?.concat();
        assert!(ranks.into_iter().eq((rank % 2..5).step_by(2).zip(0..)));
        Ok(runtime.finish()?)
    });
}

#[test]
fn mpi_outlasts_every_runtime() {
    Job::new(2).env("RANKWIRE_TRANSPORT", "mpi").main(|| {
        let (first, mut second) = (Runtime::init(Config::new())?, Runtime::init(Config::new())?);
        first.finish()?;
        assert_eq!(second.run(|w| Ok(w.all_reduce(1, |a, b| a + b)?))?, [2]);
        second.finish()?;
        assert!(mpi::environment::is_finalized());
        Ok(())
    });
    Job::new(2).expect_failure().expect_output("finalised under a live Runtime").main(|| {
        let universe = mpi::initialize().unwrap();
        let _runtime = Runtime::with_communicator(&universe.world(), Config::new())?;
        drop(universe);
        Ok(())
    });
}
