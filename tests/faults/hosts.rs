//! Hosts that forbid, lack or share things.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rankwire::mpi::traits::{Communicator, CommunicatorCollectives};
use rankwire::testing::Job;
use rankwire::{Buffer, Config, ErrorKind, Runtime, Transport, Worker, mpi};
use rustix::process::{Signal, getpid, kill_process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tracing::Level;

use crate::common::events::logged;
use crate::common::{Outcome, assert_error, launcher_rank, rerun_under, skip};

/// Small calls that only the flusher sends, a buffer of `words`, and a put.
pub fn exchange(w: &Worker, words: usize) -> Outcome {
    let (next, greeted) = ((w.id() + 1) % w.size(), w.state(false)?);
    greeted.send(w, next, |_, greeted, ()| *greeted = true, ());
    while !greeted.with(w, |greeted| *greeted) {
        w.poll();
        std::thread::yield_now();
    }
    let numbers: Vec<u64> = (0..words as u64).map(|n| n * 31 + w.id() as u64).collect();
    let echo = w.call(next, |_, buffer: Buffer<u64>| buffer, w.buffer_from(&numbers)?).wait()?;
    assert!(*echo == numbers[..]);
    let exposed = w.expose(echo)?;
    let region = w.all_gather(exposed.region())?[next];
    region.put(w, 0, &[7, 8]).wait()?;
    assert_eq!(*region.get(w, 0..2).wait()?, [7, 8]);
    w.barrier()?;
    Ok(exposed.release(w).wait().map(drop)?)
}

/// As a container does, for this thread and those that it starts.
pub fn forbid(calls: &[i64]) -> Outcome {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let refusal = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

#[test]
fn a_container_forbids_placement_and_other_optional_calls() {
    Job::new(2).workers(2).main(|| {
        let _mpi = mpi::initialize();
        forbid(&[
            libc::SYS_mbind,
            libc::SYS_get_mempolicy,
            libc::SYS_set_mempolicy,
            libc::SYS_process_vm_readv,
            libc::SYS_process_vm_writev,
            libc::SYS_membarrier,
            libc::SYS_sched_setattr,
        ])?;
        let (result, notices) =
            logged(Level::WARN, || rankwire::run(Config::new(), |w| exchange(w, 1 << 20)));
        let notices = notices.lines().filter(|line| !line.contains("--bind-to none"));
        assert!(notices.clone().count() <= 1, "{:?}", Vec::from_iter(notices));
        Ok(result.map(drop)?)
    });
}

#[test]
fn ranks_of_one_host_that_cannot_share_memory_are_told_the_cure() {
    Job::new(2).main(|| {
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
        universe.world().barrier();
        std::thread::scope(|scope| {
            let confined = scope.spawn(|| -> Outcome {
                if launcher_rank() == 1 {
                    forbid(&[libc::SYS_connect])?;
                }
                let words = ["rank 1 on", "cannot share memory", "RANKWIRE_TRANSPORT"];
                let shm = Config::new().transport(Transport::Shm);
                assert_error(Runtime::init(shm), ErrorKind::Startup, &words);
                let (result, log) =
                    logged(Level::WARN, || rankwire::run(Config::new(), |w| exchange(w, 1000)));
                result?;
                assert_eq!(log.matches("cannot share memory").count(), 1 - launcher_rank());
                Ok(())
            });
            confined.join().unwrap()
        })
    });
}

/// Runs `body` with a `/dev/shm` of 16 MB and a temporary folder that nothing else uses.
fn with_small_private_dev_shm(body: impl FnOnce()) {
    const INSIDE: &str = "TEST_WITH_PRIVATE_DEV_SHM";
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let under = |program: &[&str]| {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-ec"]);
        unshare.args([r#"mount -t tmpfs -o size=16m shm /dev/shm; exec "$@""#, "sh"]).args(program);
        unshare.env(INSIDE, "1").env("TMPDIR", "/dev/shm");
        unshare
    };
    if under(&["true"]).output().is_ok_and(|output| output.status.success()) {
        rerun_under(under(&[])).assert_passed();
    } else {
        skip("A SMALL /dev/shm WAS NOT TESTED, because this user cannot make namespaces");
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let with_contents = |entry: fs::DirEntry| {
        [entry.path().display().to_string()].into_iter().chain(names_in(&entry.path()))
    };
    entries.flat_map(with_contents).collect()
}

#[test]
fn a_small_dev_shm_is_enough_and_a_kill_leaves_nothing_in_it() {
    with_small_private_dev_shm(|| {
        Job::new(2).workers(2).run(|w| exchange(w, 4 << 20));
        // From the first steps of start-up to the middle of the run.
        for delay in [0, 2, 20, 200].map(Duration::from_millis) {
            Job::new(2).workers(2).expect_failure().expect_output("killing").main(|| {
                let universe = mpi::initialize().unwrap();
                let pids = format!("/dev/shm/pid-{}", std::process::id());
                fs::write(pids, "")?;
                universe.world().barrier();
                if universe.world().rank() == 0 {
                    std::thread::spawn(move || {
                        println!("killing");
                        std::thread::sleep(delay);
                        kill_process(getpid(), Signal::KILL)
                    });
                }
                rankwire::run(Config::new(), |w| (0..).try_for_each(|_| exchange(w, 1000)))?;
                Ok(())
            });
        }
        let left = names_in(Path::new("/dev/shm"));
        let (pids, others): (Vec<_>, Vec<_>) = left.iter().partition(|name| name.contains("/pid-"));
        let is_mpis = |name: &str| {
            ["ompi", "vader", "pmix", "mpich", "ucx"].iter().any(|word| name.contains(word))
        };
        assert!(pids.len() == 8 && others.iter().all(|name| is_mpis(name)), "{left:?}");
        // The shared memory has no name, so it goes with the last process that maps it.
        crate::common::suite::compute_until(|| {
            let maps = |name: &&String| name.replace("/dev/shm/pid-", "/proc/") + "/maps";
            pids.iter().all(|name| fs::read(maps(name)).unwrap_or_default().is_empty())
        });
    });
}

#[test]
fn two_jobs_at_once_do_not_meet() {
    use crate::common::{example, mpirun, text_of};

    let halo = || mpirun().args(["-n", "2"]).arg(example("halo")).args(["64", "2000"]).output();
    std::thread::scope(|scope| {
        for job in [scope.spawn(halo), scope.spawn(halo)] {
            let output = job.join().unwrap().unwrap();
            assert!(output.status.success() && text_of(&output).contains("equal"), "{output:?}");
        }
    });
}

/// What a child process finds its descriptors to be.
fn inherited() -> Outcome<BTreeSet<String>> {
    let listing = Command::new("ls").args(["-l", "/proc/self/fd"]).output()?;
    assert!(listing.status.success());
    let text = String::from_utf8(listing.stdout)?;
    let entries = text.lines().filter_map(|line| line.split_once(" -> "));
    let is_its_own = |(entry, target): &(&str, &str)| {
        target.starts_with("/proc/") || [" 0", " 1", " 2"].iter().any(|fd| entry.ends_with(fd))
    };
    Ok(entries.filter(|entry| !is_its_own(entry)).map(|(_, target)| target.to_owned()).collect())
}

/// MPI must have started, since some of its own descriptors do reach a child.
pub fn spawn_children_under_traffic(children: usize) -> Outcome {
    let before = inherited()?;
    rankwire::run(Config::new(), |w| {
        let next = (w.id() + 1) % w.size();
        for child in 0..children as u32 {
            let echo = |_| {
                w.buffer_from(&[child; 20_000])
                    .map(|buffer| w.call(next, |_, buffer: Buffer<u32>| buffer, buffer))
            };
            let echoes = (0..3).map(echo).collect::<Result<Vec<_>, _>>()?;
            w.flush();
            assert_eq!(inherited()?, before);
            for echo in echoes {
                assert!(*echo.wait()? == [child; 20_000]);
            }
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn child_processes_get_no_descriptor_and_disturb_no_data() {
    Job::new(2).workers(2).main(|| {
        let _mpi = mpi::initialize();
        spawn_children_under_traffic(20)
    });
}
