//! Multicast groups: one body of cases, run over every transport.
#![cfg(feature = "mpi")]

#[path = "../common/mod.rs"]
mod common;
mod groups;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod lab;

use common::events::Log;
use common::suite::{Case, job, run_cases};
use rankwire::{Config, GroupConfig, Transport, Worker};
use tracing::Level;

/// Each needs at least three ranks.
const ALL: &[&[Case]] = &[groups::CASES];

#[test]
fn over_shm_and_mpi() {
    for transport in [Transport::Shm, Transport::Mpi] {
        let config = Config::new().transport(transport);
        job(3, 2).main(|| run_cases(config.clone().lane_bytes(4096), ALL));
        job(6, 1).main(|| run_cases(config.clone(), ALL));
    }
}

#[test]
fn on_hosts_over_tcp() {
    common::suite::on_hosts_over_tcp(ALL, &Config::new());
}

#[test]
fn more_than_65535_blocks() {
    job(3, 1).env("RANKWIRE_TRANSPORT", "shm").run(groups::more_than_65535_blocks);
    job(2, 1).env("RANKWIRE_TRANSPORT", "mpi").run(groups::more_than_65535_blocks);
}

#[test]
fn each_block_is_traced_and_a_stall_is_reported() {
    job(2, 1)
        .env("RANKWIRE_STALL_TIME", "100ms")
        .expect_output("sent a block rank=0 worker=2 group=0 message_number=0 block=2 to=1")
        .expect_output("received a block rank=1 worker=3 group=0 message_number=0 block=2 from=0")
        .expect_output("for rank 1. The root must send")
        .main(|| {
            let log = Log::default();
            let body = |w: &Worker| {
                let group = w.group::<u8>(GroupConfig::new([0, 1]).block_bytes(10))?;
                let sent = (w.rank() == 0).then(|| w.buffer(30)).transpose()?;
                let sent = sent.map(|message| group.send(w, message));
                w.wait_until(|| w.rank() == 1 || log.text().contains("The root must send"))?;
                // Rank 1 receives only once rank 0 has joined it here.
                w.all_reduce((), |(), ()| ())?;
                sent.unwrap_or_else(|| group.receive(w)).wait()?;
                Ok(())
            };
            log.during(Level::TRACE, || rankwire::run(Config::new(), body))?;
            Ok(())
        });
}

#[test]
fn a_slow_subscriber_with_room_for_one_message_gets_them_all() {
    job(2, 1).main(|| {
        let limit = [1 << 30, 2 << 20][common::launcher_rank()];
        rankwire::run(Config::new().memory_limit(limit), |w| {
            let (group, bytes) = (w.group::<u8>(GroupConfig::new(0..2))?, w.state(0)?);
            if w.rank() == 0 {
                for _ in 0..4 {
                    drop(group.send(w, w.buffer(3 << 19)?));
                }
                group.delivered(w).wait()?;
            } else {
                group
                    .subscribe(w, bytes, |_, bytes, message| *bytes += message.unwrap().len())
                    .wait()?;
                std::thread::sleep(std::time::Duration::from_millis(200));
            }
            assert_eq!(bytes.into_inner(w)?, [0, 6 << 20][w.rank()]);
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_subscriber_without_memory_fails_the_group_for_all() {
    job(3, 1).main(|| {
        let limit = if common::launcher_rank() == 2 { 2 << 20 } else { 1 << 30 };
        rankwire::run(Config::new().memory_limit(limit), |w| {
            let (group, errors) = (w.group::<u8>(GroupConfig::new(0..3))?, w.state(Vec::new())?);
            let words = ["the multicast failed on rank 2", "limit is 2 MiB"];
            if w.rank() == 0 {
                common::assert_error(
                    group.send(w, w.buffer(4 << 20)?).wait(),
                    rankwire::ErrorKind::Memory,
                    &words,
                );
                common::assert_error(
                    group.delivered(w).wait(),
                    rankwire::ErrorKind::Memory,
                    &words,
                );
            } else {
                group
                    .subscribe(w, errors, |_, errors, message| errors.push(message.unwrap_err()))
                    .wait()
                    .unwrap_or_else(|error| errors.with(w, |errors| errors.push(error)));
            }
            if w.rank() == 0 {
                // It must not hide the failure from the others.
                group.close(w).wait()?;
            }
            let errors = errors.into_inner(w)?;
            assert_eq!(errors.len(), usize::from(w.rank() > 0));
            errors.into_iter().for_each(|error| {
                common::assert_error::<()>(Err(error), rankwire::ErrorKind::Memory, &words)
            });
            Ok(())
        })?;
        Ok(())
    });
}
