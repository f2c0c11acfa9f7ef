//! Fabrics that lose packets, or do not join all ports.

use std::time::{Duration, Instant};

use rankwire::{Config, Connect, ErrorKind, Runtime, mpi};

use crate::common::{Outcome, assert_error, in_lab, launcher_rank, shell, strict};
use crate::devices::ONE_PORT;
use crate::harness::{assert_connects, job, journal, play, run, traffic, verbs};
use crate::rows;

rows![ON_TWO_HOSTS:
    roce_travels_in_the_lossless_class,
    ports_are_paired_by_their_networks,
    ports_that_do_not_work_leave_the_job_to_mpi,
    a_switch_has_a_smaller_mtu,
    the_first_partition_may_be_a_limited_one,
];

rows![ON_SIX_RANKS: separate_rails_leave_one, one_host_off_the_fabric_leaves_it_to_the_others, connects_are_staggered_and_retried];

fn roce_travels_in_the_lossless_class() -> Outcome {
    play("connectx-roce", "* absent=1\nmlx5_1 absent=0");
    run(Config::new(), traffic)?.assert_over_verbs().assert_warns(&[]);
    assert_connects("class=106 level=0");

    play("connectx-roce", "* absent=1 lossless_class=160\nmlx5_1 absent=0");
    run(verbs().traffic_class(162).service_level(5).ack_timeout(Duration::from_secs(4)), traffic)?;
    assert_connects("class=162 level=5");
    assert_eq!(journal("ready"), ["ready timeout=20"]);
    Ok(())
}

/// The second host's cables are in the other order.
fn ports_are_paired_by_their_networks() -> Outcome {
    let swapped = "node1 mlx5_1 network=2 rail=2\nnode1 mlx5_2 network=1 rail=1";
    play("connectx-roce", &format!("* lossless_class=-1\nmlx5_0 absent=1\n{swapped}"));
    run(Config::new(), traffic)?.assert_over_verbs().assert_warns(&[]);
    assert_connects(["device=mlx5_1", "device=mlx5_2"][launcher_rank()]);
    Ok(())
}

fn ports_that_do_not_work_leave_the_job_to_mpi() -> Outcome {
    for (changes, connect, cause) in [
        ("node1 * rail=1", Connect::FirstUse, "no packet gets through"),
        ("* timeouts=99", Connect::Auto, "timed out"),
    ] {
        play("connectx-infiniband", &format!("{ONE_PORT}{changes}"));
        let words = ["falls back from verbs to MPI", "mlx5_1 port 1", cause, "RANKWIRE_DEVICE"];
        run(Config::new().connect(connect), traffic)?.assert_over_mpi().assert_warns(&words);
    }
    assert_error(Runtime::init(verbs()), ErrorKind::Startup, &["timed out"]);
    Ok(())
}

fn a_switch_has_a_smaller_mtu() -> Outcome {
    play("connectx-infiniband", &format!("{ONE_PORT}node1 * switch_mtu=1024"));
    let words = ["packets of 1024 bytes", "rank 1 on node1", "RANKWIRE_MTU=1024"];
    run(Config::new(), traffic)?.assert_over_verbs().assert_warns(&words);
    run(Config::new().mtu(1024), traffic)?.assert_over_verbs().assert_warns(&[]);
    assert_connects("mtu=1024");
    Ok(())
}

fn the_first_partition_may_be_a_limited_one() -> Outcome {
    play("connectx-infiniband", "mlx5_0 absent=1");
    run(Config::new(), traffic)?.assert_over_verbs().assert_warns(&[]);
    assert_connects("pkey_index=1 grh=0");

    play("connectx-infiniband", "mlx5_0 absent=1\n* pkeys[3]=0x8005");
    run(verbs().pkey(0x8005).connect(Connect::FirstUse), traffic)?;
    assert_connects("pkey_index=3");
    let words = ["is not in RANKWIRE_PKEY=0x0009", "0x7fff, 0x0002, 0x0005"];
    assert_error(Runtime::init(Config::new().pkey(9)), ErrorKind::Startup, &words);
    Ok(())
}

fn separate_rails_leave_one() -> Outcome {
    play("connectx-roce", "* lossless_class=-1\nmlx5_0 absent=1");
    let words = ["ports of 1200 Gb/s in all", "of 2400 Gb/s", "RANKWIRE_DEVICE"];
    run(Config::new(), traffic)?.assert_over_verbs().assert_warns(&words);
    assert_connects("device=mlx5_1");
    Ok(())
}

/// Its two ports on Ethernet do not even reach each other.
fn one_host_off_the_fabric_leaves_it_to_the_others() -> Outcome {
    play("connectx-infiniband", "mlx5_0 absent=1\nnode2 * ethernet=1\nnode2 mlx5_2 rail=1");
    let log = run(Config::new(), traffic)?;
    log.assert_has(
        ["[1, 4] over verbs", "[0, 3] over verbs", "[] over verbs"][launcher_rank() % 3],
    );
    log.assert_warns(&["some pairs of ranks fall back", "rank 2 on node2"]);
    Ok(())
}

fn connects_are_staggered_and_retried() -> Outcome {
    play("broadcom", "* switch_mtu=4096 needs_sge=0 timeouts=2");
    run(Config::new(), traffic)?.assert_over_verbs().assert_warns(&[]);
    let next_host = format!(" host={} ", (launcher_rank() + 1) % 3);
    assert!(journal("connect")[0].contains(&next_host), "{:#?}", journal("connect"));
    Ok(())
}

#[test]
fn a_link_may_be_away_for_five_seconds_and_a_dead_peer_is_reported_in_twenty() {
    in_lab("--nodes 2", || {
        let job = strict::under("connectx-infiniband", job(2)).expect_failure();
        // An empty variable gives the default.
        let job = job.env("RANKWIRE_ACK_TIMEOUT", "");
        job.expect_output("the link was away").expect_output("the dead peer was reported").main(
            || {
                // Without MPI_THREAD_MULTIPLE, there is no fallback.
                let _mpi = mpi::initialize();
                play("connectx-infiniband", &format!("{ONE_PORT}* timeouts=99"));
                assert_error(Runtime::init(Config::new()), ErrorKind::Startup, &["timed out"]);

                play("connectx-infiniband", ONE_PORT);
                // Rank 1 must not end the job first. Soft-RoCE takes 7 retries to mean for ever.
                let config = [Config::new(), Config::new().retries(7)];
                rankwire::run(config[launcher_rank()].clone(), |w| {
                    traffic(w)?;
                    if w.id() == 1 {
                        // The job has no use for this worker, and ends when the other has been told.
                        let _ = w.wait_until(|| false);
                        loop {
                            std::thread::park();
                        }
                    }
                    let call_while_away = |mend: &str| {
                        shell("/bin/ip link set port1 nomaster");
                        let (start, reply) = (Instant::now(), w.call(1, |_, n: u64| n + 1, 1));
                        w.flush();
                        shell(mend);
                        (reply.wait(), start.elapsed())
                    };
                    let (answer, time) =
                        call_while_away("sleep 5; /bin/ip link set port1 master switch");
                    assert!(answer? == 2 && time >= Duration::from_secs(5));
                    println!("the link was away for 5 s, and the call took {time:.1?}");

                    let (answer, time) = call_while_away("true");
                    assert_error(answer.clone(), ErrorKind::Transport, &["rank 1 on node1"]);
                    assert!(time < Duration::from_secs(20), "it took {time:?}");
                    println!("the dead peer was reported after {time:.1?}");
                    Ok(answer.map(drop)?)
                })?;
                Ok(())
            },
        );
    });
}
