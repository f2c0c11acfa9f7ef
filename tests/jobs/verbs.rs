//! Jobs across the lab's hosts.

use std::process::Command;
use std::time::Duration;

use rankwire::testing::Job;
use rankwire::{Config, ErrorKind, Runtime, Transport};

use crate::common::{Outcome, assert_error, in_lab, launcher_rank};
use crate::{examples, inside_mpi};

fn job() -> Job {
    Job::new(2).time_limit(Duration::from_secs(200)).env("RANKWIRE_LOG", "info")
}

fn exchange(config: Config) -> Outcome {
    rankwire::run(config, |w| {
        let echo = w.call(1 - w.id(), |_, bytes: Vec<u8>| bytes, vec![5u8; 200_000]);
        assert_eq!(echo.wait()?, vec![5; 200_000]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn programs_run_across_two_hosts() {
    in_lab("--nodes 2", || {
        job().main(|| {
            let _mpi = rankwire::mpi::initialize();
            inside_mpi::start_twice_behind_a_wildcard_receive(Transport::Verbs)?;
            inside_mpi::ask_a_rank_that_sits_in_mpi(Transport::Verbs)
        });
        examples::wordcount_agrees_with_a_sequential_count();
        examples::halo_agrees_with_its_sequential_run();
    });
}

#[test]
fn devices_ports_and_gids_are_chosen_or_refused() {
    in_lab("--nodes 2 --devices 2", || {
        job()
            .expect_output("uses rxe1 port 1, GID 1 (::ffff:10.77.0.2")
            .expect_output("uses rxe3 port 1")
            .main(|| {
                let _mpi = rankwire::mpi::initialize();
                let refused = |config, words: &[&str]| {
                    assert_error(Runtime::init(config), ErrorKind::Startup, words)
                };
                refused(
                    Config::new().device("rxe0"),
                    &["rank 1 on node1", "rxe2 port 1 is not RANKWIRE_DEVICE=rxe0"],
                );
                refused(Config::new().port(2), &["RANKWIRE_PORT=2"]);
                refused(Config::new().gid(9), &["RANKWIRE_GID=9"]);
                refused(
                    Config::new().transport(Transport::Shm),
                    &["node0", "node1", "different hosts"],
                );
                exchange(Config::new().device(["rxe1", "rxe3"][launcher_rank()]).port(1).gid(1))
            });
        // Two ranks on each host share out its two devices.
        let spread =
            (0..4).fold(Job::new(4), |job, device| job.expect_output(&format!("uses rxe{device}")));
        spread
            .env("RANKWIRE_LOG", "info")
            .time_limit(Duration::from_secs(200))
            .run(|w| Ok(w.all_to_all(vec![1; 4]).map(drop)?));
    });
}

#[test]
fn a_pulled_cable_ends_the_job_and_names_the_peer() {
    in_lab("--nodes 2", || {
        job()
            .env("RANKWIRE_RETRIES", "2")
            .expect_failure()
            .expect_output("the wait said: rank 0 on node0 lost its connection to rank 1 on node1")
            .run(|w| {
                if w.id() == 0 {
                    w.call(1, |_, ()| (), ()).wait()?;
                    assert!(
                        Command::new("/bin/ip")
                            .args(["link", "set", "port1", "nomaster"])
                            .status()?
                            .success()
                    );
                    println!("the wait said: {}", w.call(1, |_, ()| (), ()).wait().unwrap_err());
                }
                Ok(w.wait_until(|| false)?)
            });
    });
}
