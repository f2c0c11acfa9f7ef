//! Start-up: what is refused, and where threads run.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rankwire::mpi::traits::CommunicatorCollectives;
use rankwire::testing::Job;
use rankwire::{Config, ErrorKind, Runtime, Transport};

use crate::common::{
    Outcome, assert_error, example, is_a_rank, launcher_rank, mpirun, rerun_under, skip, text_of,
    time_limited,
};

#[test]
fn every_rank_stops_and_says_what_is_wrong() {
    Job::new(3).main(|| {
        let _mpi = rankwire::mpi::initialize();
        let on_rank_2 =
            |odd: Config| Runtime::init(if launcher_rank() == 2 { odd } else { Config::new() });
        assert_error(
            on_rank_2(Config::new().workers(2)),
            ErrorKind::Config,
            &["RANKWIRE_WORKERS=1", "rank 2", "RANKWIRE_WORKERS=2"],
        );
        assert_error(
            on_rank_2(Config::new().lane_bytes(8192)),
            ErrorKind::Config,
            &["RANKWIRE_LANE_BYTES=8192"],
        );
        assert_error(
            on_rank_2(Config::new().transport(Transport::Mpi)),
            ErrorKind::Config,
            &["RANKWIRE_TRANSPORT=mpi"],
        );
        assert_error(
            on_rank_2(Config::new().workers(0)),
            ErrorKind::Config,
            &["rank 2", "Config::workers(0)"],
        );
        assert_error(
            Runtime::init(Config::new().transport(Transport::Verbs).device("none")),
            ErrorKind::Startup,
            &["rank 0"],
        );
        assert_error(
            Runtime::init(Config::new().transport(Transport::Mpi)),
            ErrorKind::Startup,
            &["MPI_THREAD_MULTIPLE", "Single"],
        );
        Ok(Runtime::init(Config::new())?.finish()?)
    });
}

#[test]
fn variables_are_checked() {
    Job::new(2)
        .env("RANKWIRE_LANE_BYTES", "lots")
        .expect_failure()
        .expect_output("RANKWIRE_LANE_BYTES=lots is not valid")
        .run(|_| Ok(()));
    Job::new(2)
        .env("RANKWIRE_WORKER", "2")
        .expect_output("Did you mean RANKWIRE_WORKERS?")
        .run(|_| Ok(()));
}

#[test]
fn two_builds_in_one_job_are_refused() {
    // A copy with another build id differs in nothing else, not even in its number of handlers.
    let mut bytes = fs::read(example("hello")).unwrap();
    let note =
        bytes.windows(8).position(|window| window == b"\x03\0\0\0GNU\0").expect("a build id");
    bytes[note + 8] ^= 1;
    let twin = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hello-twin");
    // A file that this process wrote may still be open in another test's child, and cannot run then.
    let draft = twin.with_extension("draft");
    fs::write(&draft, bytes).unwrap();
    assert!(time_limited(60, "install").args([&draft, &twin]).status().unwrap().success());

    let output = mpirun()
        .args(["-n", "1"])
        .arg(example("hello"))
        .args([":", "-n", "1"])
        .arg(twin)
        .output()
        .unwrap();
    assert!(
        !output.status.success() && text_of(&output).contains("rank 1 runs a different build"),
        "{}",
        text_of(&output)
    );
}

#[test]
fn mpi_cannot_start_twice() {
    Job::new(1).main(|| {
        Runtime::init(Config::new())?.finish()?;
        assert_error(Runtime::init(Config::new()), ErrorKind::Startup, &["with_communicator"]);
        Ok(())
    });
}

fn allowed_cpus() -> Vec<usize> {
    let set = rustix::thread::sched_getaffinity(None).unwrap();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

fn check_pins() -> Outcome {
    let allowed = allowed_cpus();
    rankwire::run(Config::new(), |w| {
        let of_service = w.call(w.service_of(w.rank()), |_, ()| allowed_cpus(), ()).wait()?;
        assert!(allowed_cpus().iter().chain(&of_service).all(|cpu| allowed.contains(cpu)));
        if allowed.len() >= w.size() {
            let mut pins = w.all_gather(allowed_cpus())?.concat();
            pins.sort_unstable();
            assert!(pins.is_sorted_by(|a, b| a < b), "{pins:?}");
        }
        Ok(())
    })?;
    assert_eq!(allowed_cpus(), allowed, "the calling thread is given back as it was");
    Ok(())
}

#[test]
fn pins_stay_inside_the_allowed_cpus_and_apart() {
    Job::new(2).main(check_pins);
    Job::new(2).mpirun_args(&["--bind-to", "hwthread"]).main(check_pins);
    Job::new(1).workers(2).main(check_pins);
    Job::new(1)
        .workers(3)
        .mpirun_args(&["--bind-to", "hwthread"])
        .expect_output("--bind-to none")
        .main(check_pins);
}

/// Keeps this thread to the allowed CPUs of one zone, and returns them if there are several.
fn keep_to_one_zone() -> Option<Vec<usize>> {
    let zones = rankwire::internals::system_info(&Config::new(), false).zones;
    let Some(zone) = zones.into_iter().find(|zone| zone.cpus.len() > 1) else {
        skip("SHARES OF CPUS WERE NOT TESTED, because no zone has two");
        return None;
    };
    let mut set = rustix::thread::CpuSet::new();
    zone.cpus.iter().for_each(|&cpu| set.set(cpu));
    rustix::thread::sched_setaffinity(None, &set).unwrap();
    Some(zone.cpus)
}

#[test]
fn a_lone_workers_threads_have_the_whole_rank() {
    if keep_to_one_zone().is_some() {
        Job::new(1).main(|| {
            let all = allowed_cpus();
            let of_child = |_: &_| Ok(std::thread::spawn(allowed_cpus).join().unwrap());
            assert_eq!(rankwire::run(Config::new(), of_child)?, [all]);
            Ok(())
        });
    }
}

#[test]
fn ranks_that_openmp_binds_to_one_cpu_are_told_the_cause() {
    // In a rank, libgomp has left only one.
    if is_a_rank() || keep_to_one_zone().is_some() {
        for pin in ["on", "off"] {
            Job::new(2)
                .env("LD_PRELOAD", "libgomp.so.1")
                .env("OMP_PROC_BIND", "true")
                .env("RANKWIRE_PIN", pin)
                .expect_output("With OMP_PROC_BIND=true, an OpenMP library")
                .run(|_| Ok(()));
        }
    }
}

#[test]
fn without_mpirun_and_ssh_a_job_has_one_rank() {
    const INSIDE: &str = "TEST_WITHOUT_SSH";
    const ISOLATED: &str = "OMPI_MCA_ess_singleton_isolated";
    if let Ok(expected) = std::env::var(INSIDE) {
        assert_eq!(rankwire::run(Config::new(), |w| Ok(w.ranks())).unwrap(), [1]);
        return assert_eq!(std::env::var(ISOLATED).unwrap_or_default(), expected);
    }
    let users_own = [
        ("1", None),
        ("yes", Some(format!("{ISOLATED}=yes"))),
        ("", Some("OMPI_MCA_plm_rsh_agent=/bin/false".to_owned())),
    ];
    for (expected, variable) in users_own {
        let mut env = time_limited(60, "env");
        env.env(INSIDE, expected).env_remove(ISOLATED).arg("PATH=/nonexistent").args(variable);
        rerun_under(env).assert_passed();
    }
}

#[test]
fn the_stall_limit_ends_a_start_or_an_end_that_hangs() {
    struct Hang;
    impl Drop for Hang {
        fn drop(&mut self) {
            // Not even the lock that the log needs may keep the job alive.
            let _held = std::io::stderr().lock();
            loop {
                std::thread::park();
            }
        }
    }
    let job = |what| {
        let job = Job::new(2).env("RANKWIRE_STALL_LIMIT", "5s").env("RANKWIRE_STALL_TIME", "1s");
        let job = job.time_limit(Duration::from_secs(40)).expect_failure();
        job.expect_output(&format!("RANKWIRE_STALL_LIMIT=5s {what}"))
    };
    job("for the other ranks to start").main(|| {
        let _mpi = rankwire::mpi::initialize();
        if launcher_rank() == 1 {
            drop(Hang);
        }
        Ok(Runtime::init(Config::new()).map(drop)?)
    });
    job("for the job to end").main(|| {
        let universe = rankwire::mpi::initialize().unwrap();
        universe.world().barrier();
        Ok(rankwire::run(Config::new(), |w| Ok(w.state(Hang)?)).map(drop)?)
    });
}

#[test]
fn eight_ranks_pass_a_thousand_barriers_on_any_number_of_cores() {
    Job::new(8).run(|w| Ok((0..1000).try_for_each(|_| w.barrier())?));
}

/// As under `taskset -c 1`. At a scheduler slice each, the calls would take minutes.
#[test]
fn two_ranks_on_one_cpu_stay_there_and_take_turns_quickly() {
    Job::new(2).main(|| {
        let (last, mut only) = (*allowed_cpus().last().unwrap(), rustix::thread::CpuSet::new());
        only.set(last);
        rustix::thread::sched_setaffinity(None, &only)?;
        rankwire::run(Config::new(), |w| {
            assert_eq!(allowed_cpus(), [last]);
            let calls = 50_000 * w.id();
            let total = (0..calls).try_fold(0, |n, _| w.call(0, |_, n: usize| n + 1, n).wait())?;
            assert_eq!(total, calls);
            Ok(())
        })?;
        Ok(())
    });
}
