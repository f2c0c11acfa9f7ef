//! What a simulation cannot do is a clear error, and what it can do is not mistaken for that.

use std::sync::Mutex;
use std::time::Duration;
use std::{env, thread};

use rankwire::queue::{Queue, QueueConfig};
use rankwire::testing::Simulation;
use rankwire::{Config, ErrorKind, Runtime, View, Worker};

use crate::common::{assert_error, text_of, time_limited};
use crate::failures::{assert_fails, panic_of};

#[test]
fn devices_queues_and_other_runtimes_are_refused() {
    Simulation::new(2).seeds(0..1).run(|w| {
        let cure = "testing::Job";
        assert_error(Runtime::init(Config::new()), ErrorKind::Usage, &["a runtime", cure]);
        assert_error(Queue::create(QueueConfig::new(4096)), ErrorKind::Usage, &["a queue", cure]);
        assert_error(Queue::attach("any"), ErrorKind::Usage, &["a queue", cure]);
        #[cfg(feature = "cuda")]
        {
            assert_error(w.nearest_gpu(), ErrorKind::Usage, &["cannot have a GPU", cure]);
            assert_error(rankwire::gpu::Gpu::new(0), ErrorKind::Usage, &["cannot have a GPU"]);
        }
        Ok(w.barrier()?)
    });
}

#[test]
fn a_cluster_that_makes_no_sense_is_refused() {
    let (two, zero) = (Simulation::new(2), Duration::ZERO);
    let cases = [
        (Simulation::new(0), "at least one rank"),
        (Simulation::new(usize::MAX), "can have 8192 threads"),
        (two.clone().hosts(3), "1 to 2 hosts, not 3"),
        (two.clone().workers(0), "Config::workers(0) is not valid"),
        (two.clone().seeds(5..5), "needs a seed"),
        (two.clone().cut_link(0, 1, zero), "needs Simulation::hosts"),
        (two.clone().hosts(2).cut_link(0, 2, zero), "no link between 0 and 2"),
        (two.clone().stop_rank(2, zero..zero), "no rank 2"),
        (two.hosts(2).config(Config::new().transport(rankwire::Transport::Shm)), "different hosts"),
    ];
    for (cluster, words) in cases {
        let message = panic_of(|| cluster.run(|_| Ok(())));
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn ranks_lie_on_their_hosts_in_blocks() {
    Simulation::new(5).hosts(2).workers(3).seeds(0..1).run(|w| {
        assert_eq!((w.ranks(), w.workers(), w.local_rank()), (5, 3, [0, 1, 2, 0, 1][w.rank()]));
        Ok(())
    });
    assert_eq!(Simulation::current_seed(), None);
}

#[test]
fn a_handler_may_send_while_it_holds_a_lock() {
    Simulation::new(1).workers(3).seeds(0..10).time_limit(Duration::from_secs(20)).run(|w| {
        let shared = w.rank_state(|| Mutex::new(vec![0u8; 20_000]))?;
        for to in 0..w.size() {
            let relay = |w: &Worker, shared: &mut std::sync::Arc<Mutex<Vec<u8>>>, ()| {
                let bytes = shared.lock().unwrap();
                w.send(0, |_, _: ((), &[u8])| (), View((), &bytes[..]));
                w.flush();
            };
            shared.send(w, to, relay, ());
        }
        Ok(())
    });
}

#[test]
fn a_long_computation_that_polls_is_no_deadlock() {
    Simulation::new(3).seeds(0..2).run(|w| {
        (0..300_000 * w.id()).for_each(|_| w.poll());
        Ok(())
    });
}

#[test]
fn a_body_may_spin_on_a_full_lane_or_on_its_region() {
    let config = Config::new().lane_bytes(4096);
    Simulation::new(2).seeds(0..6).config(config).time_limit(Duration::from_secs(20)).run(|w| {
        let exposed = w.expose(w.buffer_from(&[0u64])?)?;
        let regions = w.all_gather(exposed.region())?;
        let mut flag = [0];
        if w.id() == 0 {
            for number in 0..2000u64 {
                while w.try_send(1, |_, _: u64| (), number).is_err() {}
            }
            while flag == [0] {
                w.flush();
                exposed.read(0, &mut flag)?;
            }
        } else {
            w.wait_until(|| w.stats().calls_run >= 2000)?;
            regions[0].put(w, 0, &[1]).wait()?;
        }
        Ok(w.barrier()?)
    });
}

#[test]
fn a_lock_that_is_held_across_a_wait_fails_at_the_time_limit() {
    let cluster = Simulation::new(2).time_limit(Duration::from_secs(1));
    let lock = Mutex::new(());
    let outcome = cluster.run_seed(0, |w| {
        let _held = lock.lock();
        Ok(w.barrier()?)
    });
    let words = ["time limit of 1s", "worker", "stays in the program's own code", "a lock"];
    assert_error(Err::<(), _>(outcome.error().unwrap().clone()), ErrorKind::Failed, &words);
}

#[test]
fn an_endless_job_fails_at_the_time_limit() {
    let cluster = Simulation::new(2).time_limit(Duration::from_millis(50));
    assert_fails(cluster, ErrorKind::Failed, &["passed its time limit"], |w| {
        loop {
            w.barrier()?;
        }
    });
}

#[test]
#[ignore = "it ends its process, for the test that runs it"]
fn child_that_never_returns() {
    Simulation::new(1).time_limit(Duration::from_millis(100)).run(|_| {
        loop {
            thread::park();
        }
    });
}

#[test]
fn a_body_that_never_returns_ends_the_process() {
    let mut child = time_limited(120, env::current_exe().unwrap());
    child.args(["--ignored", "--exact", "limits::child_that_never_returns"]);
    let output = child.env_remove("RANKWIRE_SEED").output().unwrap();
    let text = text_of(&output);
    assert_eq!(output.status.code(), Some(101), "{text}");
    assert!(text.contains("the simulation of seed 0 has threads that do not return"), "{text}");
}
