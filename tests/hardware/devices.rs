//! Which devices a job picks, and their limits.

use std::fs;

use rankwire::{Config, Connect, ErrorKind, Idle, Runtime, Worker};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::common::{Outcome, assert_error, launcher_rank};
use crate::harness::{assert_connects, journal, play, run, traffic, verbs};
use crate::rows;

rows![ON_TWO_HOSTS:
    a_device_may_need_a_scatter_entry,
    each_inline_limit_is_used,
    a_burst_from_many_lanes_finds_receives,
    a_locked_memory_limit_counts_only_where_it_binds,
    queues_count_as_locked_memory,
    unusable_devices_hide_no_good_one_and_are_named,
    omni_path_and_efa_are_left_to_mpi,
    memory_has_relaxed_ordering_and_stays_out_of_forks,
];

// Each of three hosts has a rank in zone 0, and one in zone 1.
rows![ON_SIX_RANKS:
    ranks_share_out_the_fastest_ports_of_a_list,
    a_hosts_ranks_share_the_devices_queue_pairs,
    a_hosts_pollers_have_their_own_interrupts,
];

/// One ConnectX port on a plain fabric.
pub const ONE_PORT: &str = "* absent=1\nmlx5_1 absent=0 pkeys[0]=0xffff\n";

fn is_second_on_host() -> bool {
    launcher_rank() >= 3
}

fn a_device_may_need_a_scatter_entry() -> Outcome {
    play("broadcom", "* switch_mtu=4096 timeouts=0");
    for connect in [Connect::Start, Connect::FirstUse] {
        // The sleep is long enough for a check of the links.
        run(verbs().connect(connect), |w| {
            traffic(w)?;
            std::thread::sleep(std::time::Duration::from_millis(700));
            traffic(w)
        })?;
    }
    Ok(())
}

fn each_inline_limit_is_used() -> Outcome {
    for (limit, fits, too_long) in [(0, None, 0), (96, Some(40), 96), (512, Some(190), 252)] {
        play(
            "connectx-infiniband",
            &format!("{ONE_PORT}* max_inline={limit} mlx5_queues={}", limit / 512),
        );
        rankwire::run(verbs(), |w| {
            let is_inline = |bytes| {
                let before = w.stats().inline_requests;
                w.send(1 - w.id(), |_, _: Vec<u8>| (), vec![0; bytes]);
                w.flush();
                w.stats().inline_requests > before
            };
            assert!(fits.is_none_or(is_inline) && !is_inline(too_long), "with a limit of {limit}");
            Ok(())
        })?;
    }
    Ok(())
}

/// The target's threads all sleep, so only the receives that it has posted take messages.
fn a_burst_from_many_lanes_finds_receives() -> Outcome {
    let refusals =
        || fs::read_to_string("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_rnr_err");
    play("connectx-infiniband", ONE_PORT);
    let (before, pause) = (refusals()?, std::time::Duration::from_millis(1500));
    let idle = [Idle::Events, Idle::Sleep(pause)][launcher_rank()];
    rankwire::run(verbs().workers(4).idle(idle), |w| {
        w.barrier()?;
        if w.rank() == 1 {
            std::thread::sleep(pause);
        }
        for to in (4..8).cycle().take(if w.rank() == 0 { 100 } else { 0 }) {
            w.send(to, |_, ()| (), ());
            w.flush();
        }
        Ok(())
    })?;
    assert_eq!(refusals()?, before, "the times that no receive was posted");
    Ok(())
}

/// Runs `f` on a thread with a locked-memory limit, which it may exceed or not.
fn with_locked_memory(bytes: u64, may_exceed: bool, f: impl FnOnce() -> Outcome + Send) -> Outcome {
    let limit = |current| setrlimit(Resource::Memlock, Rlimit { current, maximum: None });
    limit(Some(bytes))?;
    let limited = || {
        let mut sets = capabilities(None)?;
        sets.effective.set(CapabilitySet::IPC_LOCK, may_exceed);
        set_capabilities(None, sets)?;
        f()
    };
    std::thread::scope(|scope| scope.spawn(limited).join().unwrap())?;
    Ok(limit(None)?)
}

fn a_locked_memory_limit_counts_only_where_it_binds() -> Outcome {
    fn a_large_call_is_read_whole(w: &Worker) -> Outcome {
        let before = w.stats().work_requests;
        w.call(1 - w.id(), |_, _: Vec<u8>| (), vec![1; 1 << 20]).wait()?;
        assert!(w.stats().work_requests - before < 20, "it went in pieces");
        Ok(())
    }
    play("connectx-infiniband", ONE_PORT);
    for (bytes, may_exceed) in [(64 << 30, false), (8 << 20, true)] {
        with_locked_memory(bytes, may_exceed, || {
            run(Config::new(), a_large_call_is_read_whole)?.assert_over_verbs().assert_warns(&[]);
            Ok(())
        })?;
    }
    with_locked_memory(8 << 20, false, || {
        run(Config::new(), traffic)?.assert_over_verbs().assert_warns(&["8 MiB", "ulimit -l"]);
        Ok(())
    })?;
    with_locked_memory(64 << 10, false, || {
        run(Config::new(), traffic)?.assert_over_mpi().assert_warns(&["64 KiB", "ulimit -l"]);
        Ok(())
    })
}

/// At 64 KiB each, the queue pairs alone would fill the limit.
fn queues_count_as_locked_memory() -> Outcome {
    play("connectx-infiniband", &format!("{ONE_PORT}* late_writes=0"));
    with_locked_memory(6 << 20, false, || run(verbs().queue_pairs(96), traffic).map(drop))
}

fn unusable_devices_hide_no_good_one_and_are_named() -> Outcome {
    play("unusable", "");
    run(Config::new(), traffic)?.assert_over_verbs().assert_warns(&[]);
    assert_connects("device=mlx4_0");

    play("unusable", "mlx4_0 absent=1\nefa_0 absent=1");
    let reasons = ["irdma0 has no shared receive queue", "cxgb4_0 is iWARP"];
    run(Config::new(), traffic)?.assert_over_mpi().assert_warns(&reasons);
    Ok(())
}

fn omni_path_and_efa_are_left_to_mpi() -> Outcome {
    play("connectx-infiniband", &format!("{ONE_PORT}* driver=hfi1"));
    run(Config::new(), traffic)?.assert_over_mpi().assert_warns(&[]);
    run(verbs(), traffic)?.assert_over_verbs();

    play("unusable", "* absent=1\nefa_0 absent=0");
    run(Config::new(), traffic)?.assert_over_mpi().assert_warns(&[]);
    assert_error(Runtime::init(verbs()), ErrorKind::Startup, &["efa_0 has no reliable-connected"]);
    Ok(())
}

fn memory_has_relaxed_ordering_and_stays_out_of_forks() -> Outcome {
    fn expose_and_release(w: &Worker) -> Outcome {
        let buffer = w.expose(w.buffer::<u8>(100_000)?)?.release(w).wait()?;
        let (maps, address) = (fs::read_to_string("/proc/self/smaps")?, buffer.as_ptr().addr());
        let ends_behind = |line: &str| {
            let end = line.split_once('-').and_then(|(_, rest)| rest.split(' ').next());
            end.and_then(|end| usize::from_str_radix(end, 16).ok()).is_some_and(|end| end > address)
        };
        let mut own = maps.lines().skip_while(|line| !ends_behind(line));
        assert!(own.find(|line| line.starts_with("VmFlags:")).unwrap().contains(" dc"));
        Ok(())
    }
    play("connectx-infiniband", ONE_PORT);
    run(verbs(), expose_and_release)?;
    assert_eq!(journal("")[0], "fork_init");
    for line in journal("register") {
        assert!(line.contains("relaxed=1") != line.contains("writable=1"), "{line}");
    }
    play("connectx-infiniband", &format!("{ONE_PORT}* old_library=1"));
    run(verbs(), expose_and_release).map(drop)
}

fn ranks_share_out_the_fastest_ports_of_a_list() -> Outcome {
    let uses = |config, changes, devices: [&str; 2]| -> Outcome {
        play("connectx-roce", &format!("* rail=0 lossless_class=-1\n{changes}"));
        run(config, traffic)?.assert_over_verbs().assert_warns(&[]);
        assert_connects(&format!("device={}", devices[usize::from(is_second_on_host())]));
        Ok(())
    };
    uses(Config::new(), "", ["mlx5_1", "mlx5_3"])?;
    uses(Config::new(), "mlx5_1 zone=1\nmlx5_2 zone=1", ["mlx5_2", "mlx5_1"])?;
    uses(Config::new().device("^mlx5_1,mlx5_3:1"), "", ["mlx5_2", "mlx5_4"])
}

/// Each rank needs four.
fn a_hosts_ranks_share_the_devices_queue_pairs() -> Outcome {
    play("connectx-infiniband", &format!("{ONE_PORT}* max_qp=7"));
    let words = ["may need 4 queue pairs", "share of mlx5_1 is 3", "fewer ranks"];
    run(Config::new(), traffic)?.assert_over_mpi().assert_warns(&words);
    play("connectx-infiniband", &format!("{ONE_PORT}* max_qp=8"));
    run(Config::new(), traffic)?.assert_over_verbs().assert_warns(&[]);
    Ok(())
}

fn a_hosts_pollers_have_their_own_interrupts() -> Outcome {
    play("connectx-infiniband", ONE_PORT);
    run(verbs().service_threads(2), traffic)?;
    let (queues, first) = (journal("cq"), 2 * usize::from(is_second_on_host()));
    assert_eq!(
        queues[queues.len() - 2..],
        [first, first + 1].map(|nth| format!("cq vector={nth}"))
    );
    Ok(())
}
