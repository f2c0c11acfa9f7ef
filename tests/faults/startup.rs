//! Start-up: what is refused, and where threads run.

use std::fs;
use std::path::Path;

use rankwire::testing::Job;
use rankwire::{Config, ErrorKind, Runtime, Transport};

use crate::common::{Outcome, assert_error, example, launcher_rank, mpirun, text_of, time_limited};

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
            let pins = w.all_gather(allowed_cpus())?.concat();
            assert!(pins.len() == w.size() && pins.is_sorted_by(|a, b| a != b), "{pins:?}");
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
