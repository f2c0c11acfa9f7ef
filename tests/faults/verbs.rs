//! Faults of the lab's devices and links. One job goes through many, since starting one is slow.
//!
//! `node0` has `rxe0` and `rxe1`, and `node1` has `rxe2` and `rxe3`.

use std::process::Command;
use std::time::Duration;

use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::CommunicatorCollectives;
use rankwire::mpi::{self, Threading};
use rankwire::testing::Job;
use rankwire::{Buffer, Config, ErrorKind, Idle, Runtime, Transport, Worker};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{Uid, set_thread_res_uid};
use tracing::Level;

use crate::common::events::logged;
use crate::common::{Outcome, assert_error, in_lab, launcher_rank, shell};
use crate::verbs_counts::count_the_work;
use crate::{hosts, inside_mpi, soak, verbs_first_use};

/// Collective, over MPI.
fn change_the_lab(commands: &str) {
    SimpleCommunicator::world().barrier();
    if launcher_rank() == 0 {
        shell(commands);
    }
    SimpleCommunicator::world().barrier();
}

fn verbs() -> Config {
    Config::new().transport(Transport::Verbs)
}

/// Rank 1's second device, and the same of rank 0.
fn second_devices() -> Config {
    verbs().device(["rxe1", "rxe3"][launcher_rank()])
}

/// Returns the log.
fn exchange(config: Config) -> Outcome<String> {
    let (result, log) = logged(Level::INFO, || {
        rankwire::run(config, |w| {
            let echo = w.call(1 - w.id(), |_, bytes: Vec<u8>| bytes, vec![5u8; 200_000]);
            assert!(echo.wait()? == vec![5; 200_000]);
            hosts::exchange(w, 10_000)
        })
    });
    Ok(result.map(|_| log)?)
}

#[track_caller]
fn refused(config: Config, words: &[&str]) {
    assert_error(Runtime::init(config), ErrorKind::Startup, words);
}

fn flood(w: &Worker, calls: u64) -> Outcome {
    let sum = w.state(0)?;
    for n in 0..calls {
        sum.send(w, 1 - w.id(), |_, sum, n: u64| *sum += n, n);
        w.flush();
    }
    assert_eq!(sum.into_inner(w)?, (0..calls).sum::<u64>());
    Ok(())
}

fn settings_choose_a_device_or_are_refused() -> Outcome {
    refused(
        verbs().device("rxe0"),
        &["rank 1 on node1", "rxe2 port 1 is not RANKWIRE_DEVICE=rxe0"],
    );
    refused(Config::new().port(2), &["RANKWIRE_PORT=2"]);
    refused(Config::new().gid(9), &["RANKWIRE_GID=9"]);
    refused(Config::new().transport(Transport::Shm), &["node0", "node1", "different hosts"]);
    let expected =
        ["uses rxe1 port 1, GID 1 (::ffff:10.77.0.2", "uses rxe3 port 1"][launcher_rank()];
    assert!(exchange(second_devices().port(1).gid(1))?.contains(expected));
    Ok(())
}

fn the_program_owns_mpi_and_starts_children() -> Outcome {
    inside_mpi::start_twice_behind_a_wildcard_receive(Transport::Verbs)?;
    inside_mpi::ask_a_rank_that_sits_in_mpi(Transport::Verbs)?;
    hosts::spawn_children_under_traffic(2)
}

fn a_rank_is_late_and_its_polling_is_slow() -> Outcome {
    let idle = [Idle::Events, Idle::Sleep(Duration::from_millis(200))][launcher_rank()];
    let nap = || std::thread::sleep(Duration::from_millis(500) * launcher_rank() as u32);
    nap();
    let mut runtime = Runtime::init(verbs().idle(idle))?;
    nap();
    // More single sends than a send queue or the receive queue holds.
    runtime.run(|w| {
        for n in 0..600 {
            w.send(1, |_, _: u64| (), n);
            w.flush();
        }
        w.barrier()?;
        assert_eq!(w.stats().calls_run, 1200 * w.id() as u64);
        Ok(())
    })?;
    Ok(runtime.finish()?)
}

fn empty_and_oversized_transfers() -> Outcome {
    rankwire::run(verbs(), |w| {
        let exposed = w.expose(w.buffer::<u8>(8)?)?;
        let region = w.all_gather(exposed.region())?[1 - w.id()];
        for _ in 0..2 {
            region.put(w, 8, &[]).wait()?;
            assert!(region.get(w, 0..0).wait()?.is_empty());
        }
        // Soft-RoCE's largest message is 8 MiB.
        let sent = w.buffer_from(&vec![3u8; [(8 << 20) + 1, 0][w.id()]])?;
        let (len, sum) = (sent.len(), |_: &Worker, bytes: Buffer<u8>| {
            bytes.iter().map(|&byte| usize::from(byte)).sum::<usize>()
        });
        assert_eq!(w.call(1 - w.id(), sum, sent).wait()?, 3 * len);
        Ok(w.barrier()?)
    })?;
    Ok(())
}

fn many_lanes_get_many_receives() -> Outcome {
    let (result, log) =
        logged(Level::INFO, || rankwire::run(verbs().workers(12), |w| Ok(w.barrier()?)));
    result?;
    assert!(log.contains("and 4096 receives"), "{log}");
    Ok(())
}

/// The smaller link drops a larger packet.
fn ports_have_unequal_mtus() -> Outcome {
    change_the_lab("/bin/ip link set eth3 mtu 1500; /bin/ip link set port3 mtu 1500");
    exchange(second_devices()).map(drop)
}

/// Link-local, since the lab's one kernel would route between global addresses over its loopback.
fn a_port_has_only_ipv6() -> Outcome {
    change_the_lab("for k in 1 3; do /bin/ip -4 address flush dev eth$k; done");
    // The kernel updates the GID table a moment later.
    crate::common::suite::compute_until(|| {
        let table = format!("/sys/class/infiniband/rxe{}/ports/1/gids", 1 + 2 * launcher_rank());
        let gids = (0..4).flat_map(|index| std::fs::read_to_string(format!("{table}/{index}")));
        let gids: String = gids.collect();
        gids.contains("fe80:") && !gids.contains(":ffff:0a4d:")
    });
    assert!(exchange(second_devices())?.contains("RoceV2LinkLocal"));
    let unlike = || verbs().device(["rxe0", "rxe3"][launcher_rank()]);
    assert!(exchange(unlike())?.contains("RoceV2LinkLocal"));
    refused(unlike().gid([1, 0][launcher_rank()]), &["RoceV2OverIpv4", "rank 1 on node1"]);
    Ok(())
}

fn two_percent_of_packets_are_lost() -> Outcome {
    change_the_lab("for k in 0 2; do tc qdisc add dev port$k root netem loss 2%; done");
    rankwire::run(verbs(), |w| {
        let dropped = || {
            let shown = Command::new("tc").args(["-s", "qdisc", "show", "dev", "port2"]).output();
            !String::from_utf8(shown.unwrap().stdout).unwrap().contains("dropped 0,")
        };
        loop {
            flood(w, 50)?;
            hosts::exchange(w, 20_000)?;
            if w.broadcast(0, (w.id() == 0).then(dropped))? {
                return Ok(());
            }
        }
    })?;
    change_the_lab("for k in 0 2; do tc qdisc del dev port$k root; done");
    Ok(())
}

/// Root may lock any amount, so this part of rank 1 is another user.
fn locked_memory_is_limited() -> Outcome {
    let limit = |bytes| setrlimit(Resource::Memlock, Rlimit { current: bytes, maximum: None });
    let limited = || -> Outcome {
        let is_limited = launcher_rank() == 1;
        if is_limited {
            let nobody = Uid::from_raw(65534);
            set_thread_res_uid(nobody, nobody, nobody)?;
        }
        limit(is_limited.then_some(64 << 10))?;
        refused(
            verbs(),
            &["rank 1 on node1", "cannot register 192 KiB", "limit is 64 KiB", "ulimit -l"],
        );
        limit(is_limited.then_some(8 << 20))?;
        exchange(verbs())?;
        limit(is_limited.then_some(256 << 10))?;
        rankwire::run(verbs(), |w| flood(w, 300))?;
        Ok(limit(None)?)
    };
    std::thread::scope(|scope| scope.spawn(limited).join().unwrap())
}

fn no_packet_gets_through_at_start() -> Outcome {
    change_the_lab("/bin/ip link set port2 nomaster");
    let first_devices = verbs().device(["rxe0", "rxe2"][launcher_rank()]).gid(1);
    refused(first_devices, &["no packet gets through", "RANKWIRE_DEVICE"]);
    Ok(())
}

fn a_ranks_ports_are_down() -> Outcome {
    change_the_lab("/bin/ip link set eth2 down; /bin/ip link set eth3 down");
    refused(verbs(), &["rank 1 on node1", "rxe2 port 1 is down", "Use auto"]);
    let log = exchange(Config::new())?;
    assert!(launcher_rank() == 1 || log.contains("fall back from verbs to MPI: rank 1 on node1"));
    Ok(())
}

#[test]
fn awkward_devices_work_or_are_refused_with_the_cure() {
    macro_rules! named {
        ($($case:ident),* $(,)?) => { [$((stringify!($case), $case as fn() -> Outcome)),*] };
    }
    let cases = named![
        settings_choose_a_device_or_are_refused,
        the_program_owns_mpi_and_starts_children,
        a_rank_is_late_and_its_polling_is_slow,
        empty_and_oversized_transfers,
        many_lanes_get_many_receives,
        locked_memory_is_limited,
        two_percent_of_packets_are_lost,
        // These leave the lab changed.
        ports_have_unequal_mtus,
        a_port_has_only_ipv6,
        no_packet_gets_through_at_start,
        a_ranks_ports_are_down,
    ];
    in_lab("--nodes 2 --devices 2", || {
        // Two ranks on each host share out its two devices.
        let spread =
            (0..4).fold(Job::new(4), |job, device| job.expect_output(&format!("uses rxe{device}")));
        let spread = spread.env("RANKWIRE_LOG", "info").time_limit(Duration::from_secs(200));
        spread.run(|w| Ok(w.all_to_all(vec![1; 4]).map(drop)?));

        Job::new(2).time_limit(Duration::from_secs(400)).main(|| {
            let _mpi = mpi::initialize_with_threading(Threading::Multiple);
            for (name, case) in cases {
                let start = std::time::Instant::now();
                case().map_err(|error| format!("{name}: {error}"))?;
                println!("{name} passed in {:.1?}", start.elapsed());
            }
            Ok(())
        });
    });
}

#[test]
fn over_verbs_a_soak_counted_work_first_use_and_a_pulled_cable() {
    let time_limit = soak::time_limit().as_secs() + 300;
    in_lab(&format!("--nodes 3 --timeout {time_limit}"), || {
        soak::job(2).main(|| {
            let _mpi = mpi::initialize();
            // Each timed flush is one more request, so the emulator's speed would decide the count.
            let untimed = verbs().workers(1).flush_interval(Duration::from_secs(10));
            rankwire::run(untimed, count_the_work)?;
            soak::soak(Transport::Verbs)?;
            soak::start_and_stop(Transport::Verbs)
        });

        verbs_first_use::on_three_hosts();

        // Only worker 0 has a call pending. Rank 2 has no business with rank 1, and is told too.
        let told = (0..6)
            .fold(soak::job(3), |job, id| job.expect_output(&format!("worker {id} was told")));
        told.env("RANKWIRE_RETRIES", "3").expect_failure().run(|w| {
            // The cable may be pulled before the others have left this barrier.
            let error = w.barrier().and_then(|()| match w.id() {
                0 => {
                    shell("/bin/ip link set port1 nomaster");
                    w.call(2, |_, ()| (), ()).wait()
                }
                3 | 5 => w.barrier(),
                _ => w.wait_until(|| false),
            });
            assert_error(error, ErrorKind::Transport, &["lost its connection", "rank 1 on node1"]);
            println!("worker {} was told", w.id());
            loop {
                std::thread::park();
            }
        });
    });
}
