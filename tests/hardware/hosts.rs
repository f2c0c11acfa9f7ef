//! Control groups, namespaces and strict overcommit, in the lab's guest.

use std::fs;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::CommunicatorCollectives;
use rankwire::queue::{Queue, QueueConfig};
use rankwire::{Config, ErrorKind, Runtime, Transport};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::common::{Outcome, assert_error, launcher_rank, rerun_under, shell, skip, time_limited};
use crate::harness::{on_first_rank, run, traffic};
use crate::rows;

rows![ON_TWO_RANKS:
    ranks_share_the_memory_of_their_cgroup,
    workers_do_not_spin_their_cpu_quota_away,
    ranks_that_cannot_share_memory_use_the_network,
    a_helper_has_all_cpus_of_its_rank,
    strict_overcommit_gives_errors,
];

const MIB: usize = 1 << 20;

/// Runs `f` in a group below one that has this `limit`, as Slurm does with a task.
fn in_cgroup(file: &str, limit: &str, f: impl FnOnce() -> Outcome) -> Outcome {
    on_first_rank(|| {
        shell(&format!(
            "cd /sys/fs; [ -e cgroup/cgroup.procs ] || mount -t cgroup2 none cgroup; cd cgroup
            echo +memory +cpu >cgroup.subtree_control; mkdir -p {file}.job/task; echo {limit} >{file}.job/{file}"
        ));
    });
    let join = |group: &str| {
        fs::write(format!("/sys/fs/cgroup/{group}/cgroup.procs"), std::process::id().to_string())
    };
    join(&format!("{file}.job/task"))?;
    SimpleCommunicator::world().barrier();
    f()?;
    Ok(join(".")?)
}

fn ranks_share_the_memory_of_their_cgroup() -> Outcome {
    in_cgroup("memory.max", "128M", || {
        run(Config::new(), |w| {
            let most = (w.id() == 0).then(|| w.buffer::<u8>(80 * MIB)).transpose()?;
            w.barrier()?;
            let words = ["cannot allocate 60 MiB", "control group", "of the 128 MiB", "--mem"];
            assert_error(w.buffer::<u8>(60 * MIB), ErrorKind::Memory, &words);
            w.barrier()?;
            drop(most);
            traffic(w)
        })?;
        // Both ask at once, for more than there is for both.
        run(Config::new(), |w| {
            w.barrier()?;
            let buffer = w.buffer::<u8>(70 * MIB);
            assert!(w.all_reduce(usize::from(buffer.is_ok()), |a, b| a + b)? < 2);
            Ok(())
        })?;
        let queue = Queue::create(QueueConfig::new(200 * MIB).largest(64));
        assert_error(queue, ErrorKind::Config, &["control group has 134217728"]);
        Ok(())
    })
}

fn workers_do_not_spin_their_cpu_quota_away() -> Outcome {
    let spins = |config| run(config, traffic).map(|log| !log.0.contains("sleep without spinning"));
    in_cgroup("cpu.max", "150000 100000", || {
        assert!(!spins(Config::new())?);
        assert!(spins(Config::new().spin_time(std::time::Duration::from_micros(100)))?);
        Ok(())
    })?;
    in_cgroup("cpu.max", "200000 100000", || {
        assert!(spins(Config::new())?);
        Ok(())
    })
}

/// As with a container for each rank.
fn ranks_that_cannot_share_memory_use_the_network() -> Outcome {
    let apart = || {
        #[expect(unsafe_code)]
        // SAFETY: only the network namespace changes, and only for this thread.
        let status = unsafe { libc::unshare(libc::CLONE_NEWNET * launcher_rank() as i32) };
        assert_eq!(status, 0);
        let log = run(Config::new().device("^rxe"), traffic)?;
        log.assert_has(["[1] over MPI", "[0] over MPI"][launcher_rank()]);
        assert!(
            launcher_rank() == 1
                || log.0.contains("rank 1 on node0 cannot share memory with rank 0")
        );
        let refusal = Runtime::init(Config::new().transport(Transport::Shm));
        assert_error(refusal, ErrorKind::Startup, &["cannot share memory", "network namespace"]);
        Ok(())
    };
    std::thread::scope(|scope| scope.spawn(apart).join().unwrap())
}

fn a_helper_has_all_cpus_of_its_rank() -> Outcome {
    fn cpus() -> u32 {
        sched_getaffinity(None).as_ref().map_or(0, CpuSet::count)
    }
    let alone = SimpleCommunicator::self_comm();
    let mut runtime = Runtime::with_communicator(&alone, Config::new())?;
    let counts = runtime.run(|w| {
        let of_service = w.call(w.service_of(0), |_, ()| cpus(), ()).wait()?;
        Ok([of_service, w.call_helper(0, |()| cpus(), ()).wait()?])
    })?;
    assert_eq!(counts, [[1, 2]]);
    Ok(runtime.finish()?)
}

fn strict_overcommit_gives_errors() -> Outcome {
    on_first_rank(|| {
        shell(
            "committed=$(awk '/Committed_AS/ { print $2 }' /proc/meminfo); cd /proc/sys/vm
            echo $((committed + 200000)) >overcommit_kbytes; echo 2 >overcommit_memory",
        );
    });
    let words = ["no more memory to commit", "CommitLimit"];
    rankwire::run(Config::new(), |w| {
        if w.id() == 0 {
            assert_error(w.buffer::<u8>(300 * MIB), ErrorKind::Memory, &words);
            let queue = Queue::create(QueueConfig::new(300 * MIB).largest(64));
            assert_error(queue, ErrorKind::Queue, &words);
        }
        w.barrier()?;
        traffic(w)
    })?;
    assert_error(Runtime::init(Config::new().lane_bytes(32 * MIB)), ErrorKind::Startup, &words);
    on_first_rank(|| shell("echo 0 >/proc/sys/vm/overcommit_memory"));
    Ok(())
}

/// As with rootless Apptainer. One child gets the token, and one the descriptor as its standard input.
#[test]
fn a_queue_crosses_user_namespaces_by_its_descriptor() -> Outcome {
    const TOKEN: &str = "TEST_QUEUE_TOKEN";
    match std::env::var(TOKEN).as_deref() {
        Ok("") => return Ok(Queue::attach_fd(std::io::stdin())?.send(b"from inside")?),
        Ok(token) => {
            assert_error(Queue::attach(token), ErrorKind::Queue, &["user namespace", "attach_fd"]);
            assert_error(Queue::attach_fd(std::io::stdin()), ErrorKind::Queue, &["not a"]);
            return Ok(());
        }
        Err(_) => {}
    }
    let unshare = ["unshare", "--map-root-user"];
    if !Command::new("env").args(unshare).arg("true").output()?.status.success() {
        skip("A QUEUE ACROSS USER NAMESPACES WAS NOT TESTED, because unshare is not allowed");
        return Ok(());
    }
    let queue = Queue::create(QueueConfig::new(1000))?;
    let descriptor = queue.as_fd().try_clone_to_owned()?;
    let mut file = std::fs::File::from(descriptor.try_clone()?);
    assert!(std::io::Write::write(&mut file, b"over a borrowed message").is_err());
    for (token, input) in [(queue.token(), Stdio::null()), ("", descriptor.into())] {
        let mut child = time_limited(60, "env");
        child.args(unshare).env(TOKEN, token).stdin(input);
        rerun_under(child).assert_passed();
    }
    assert_eq!(queue.try_receive()?.as_deref(), Some(&b"from inside"[..]));
    Ok(())
}
