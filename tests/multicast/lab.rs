//! Over verbs, with link counters and a real fault.

use std::process::Command;

use rankwire::{Config, ErrorKind, GroupConfig, Transport, Worker};

use crate::ALL;
use crate::common::suite::{job, run_cases};
use crate::common::{Outcome, in_lab};
use crate::groups::{pass, pattern};

/// The bytes that each host's device has sent and received, as its switch port counts them.
fn link_bytes(hosts: usize) -> Vec<[usize; 2]> {
    let read = |host, counter| {
        std::fs::read_to_string(format!("/sys/class/net/port{host}/statistics/{counter}")).unwrap()
    };
    (0..hosts)
        .map(|host| {
            ["rx_bytes", "tx_bytes"].map(|counter| read(host, counter).trim().parse().unwrap())
        })
        .collect()
}

/// What each link carried during `work`, as multiples of `len`.
fn measure(
    w: &Worker,
    hosts: usize,
    len: usize,
    work: impl FnOnce() -> Outcome,
) -> Outcome<Vec<[f64; 2]>> {
    let before = link_bytes(hosts);
    w.barrier()?;
    work()?;
    w.barrier()?;
    let multiples = |(before, after): (&[usize; 2], [usize; 2])| {
        [0, 1].map(|way| (after[way] - before[way]) as f64 / len as f64)
    };
    Ok(before.iter().zip(link_bytes(hosts)).map(multiples).collect())
}

#[test]
fn on_three_hosts() {
    in_lab("--nodes 3", || {
        job(3, 1).main(|| run_cases(Config::new().transport(Transport::Verbs), ALL));
        job(6, 2).run(|w| {
            const LEN: usize = 4 << 20;
            let expected = pattern(1, LEN);
            let links = measure(w, 3, LEN, || { assert!(w.broadcast(0, (w.id() == 0).then(|| expected.clone()))? == expected); Ok(()) })?;
            if w.id() == 0 {
                println!("a broadcast to four workers on each host: sent and received {links:.3?} times the message");
                assert!(links[1..].iter().all(|[_, received]| (1.0..1.2).contains(received)));
            }
            Ok(())
        });
    });
}

#[test]
fn on_five_hosts() {
    in_lab("--nodes 5", || {
        job(5, 1).main(|| {
            let _mpi = rankwire::mpi::initialize();
            run_cases(Config::new().transport(Transport::Verbs), ALL)?;
            rankwire::run(Config::new(), |w| {
                const LEN: usize = 8 << 20;
                let group = w.group(GroupConfig::new(0..5).block_bytes(128 << 10))?;
                let links = measure(w, 5, LEN, || pass(w, &group, 1, LEN))?;
                if w.id() == 0 {
                    println!(
                        "the root of a five-host pipeline sent {:.3} times the message",
                        links[0][0]
                    );
                    assert!((1.0..=1.1).contains(&links[0][0]));
                }
                Ok(())
            })?;
            Ok(())
        });
    });
}

/// The chain is 0, 1, 2, 3, 4, and rank 2's cable is pulled. Rank 4 has no business with rank 2.
#[test]
fn a_relays_link_fails_in_the_middle_of_a_message() {
    in_lab("--nodes 5", || {
        let told = (0..5)
            .fold(job(5, 1), |job, rank| job.expect_output(&format!("rank {rank} was told once")));
        told.env("RANKWIRE_RETRIES", "3").expect_failure().run(|w| {
            const LEN: usize = 64 << 20;
            let group = w.group::<u8>(
                GroupConfig::new(0..5).schedule(rankwire::Schedule::Chain).block_bytes(64 << 10),
            )?;
            let errors = w.state(Vec::new())?;
            let error = match w.rank() {
                0 => {
                    drop(group.send(w, w.buffer_unfilled(LEN)?));
                    crate::common::suite::compute_until(|| link_bytes(5)[4][1] > 1 << 20);
                    assert!(
                        Command::new("/bin/ip")
                            .args(["link", "set", "port2", "nomaster"])
                            .status()?
                            .success()
                    );
                    group.delivered(w).wait().unwrap_err()
                }
                4 => {
                    group
                        .subscribe(w, errors, |_, errors, message| {
                            errors.push(message.map(drop).unwrap_err())
                        })
                        .wait()?;
                    // The news that the whole job has failed ends a wait, but no poll.
                    let is_told = || errors.with(w, |errors| !errors.is_empty());
                    while w.wait_until(is_told).is_err() && !is_told() {
                        w.poll();
                        std::thread::yield_now();
                    }
                    // Ranks 1 and 3 both report it.
                    let start = std::time::Instant::now();
                    let _ = w.wait_until(|| start.elapsed().as_millis() > 700);
                    assert_eq!(errors.with(w, |errors| errors.len()), 1);
                    errors.with(w, |errors| errors.remove(0))
                }
                _ => group.receive(w).wait().map(drop).unwrap_err(),
            };
            assert!(
                error.kind() == ErrorKind::Transport
                    && error.to_string().contains("rank 2 on node2"),
                "{error}"
            );
            println!("rank {} was told once: {error}", w.rank());
            loop {
                std::thread::park();
            }
        });
    });
}
