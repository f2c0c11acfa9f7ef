//! Buffers and exposed regions: one body of cases, run over every transport.

mod buffers;
#[path = "../common/mod.rs"]
mod common;
mod footprint;
mod handles;
mod limits;
mod regions;
mod release;

use common::suite::{Case, run_cases};
use common::{assert_error, with_time_limit};
use rankwire::{Buffer, Config, ErrorKind, Routing, Worker};

/// Each needs at least four workers, and two in each rank.
const ALL: &[&[Case]] = &[buffers::CASES, regions::CASES];

/// How a worker reaches another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Path {
    Shared,
    Verbs,
    Mpi,
}

fn path_to(w: &Worker, id: usize) -> Path {
    let (ours, theirs) = (w.rank(), w.rank_of(id));
    match std::env::var("RANKWIRE_TRANSPORT").as_deref() {
        _ if ours == theirs => Path::Shared,
        Ok("shm") => Path::Shared,
        Ok("verbs") => Path::Verbs,
        Ok("mpi") => Path::Mpi,
        // The jobs of `on_three_transports` and `on_hosts_over_tcp`.
        _ if ours % 3 == theirs % 3 => Path::Shared,
        _ if ours == 2 || theirs == 2 || common::is_in_net_lab() => Path::Mpi,
        _ => Path::Verbs,
    }
}

#[test]
fn standalone() {
    with_time_limit(|| run_cases(Config::new().standalone().workers(4), ALL));
}

#[test]
fn routed_in_one_rank() {
    with_time_limit(|| run_cases(Config::new().standalone().workers(4).routing(Routing::All), ALL));
}

#[test]
fn the_limit_is_an_error_with_the_figures_and_binds_only_buffers() {
    with_time_limit(|| {
        rankwire::run(Config::new().standalone().memory_limit(8 << 20), |w| {
            let held = w.buffer::<u8>(6 << 20)?;
            assert_error(
                w.buffer::<u8>(4 << 20),
                ErrorKind::Memory,
                &["4 MiB", "6 MiB in use", "limit is 8 MiB", "RANKWIRE_MEMORY_LIMIT"],
            );
            assert_error(w.buffer::<u64>(usize::MAX), ErrorKind::Memory, &["limit is 8 MiB"]);
            assert_eq!(
                w.call(0, |_, bytes: Vec<u8>| bytes, vec![1u8; 20 << 20]).wait()?.len(),
                20 << 20
            );
            drop(held);
            assert_eq!(w.buffer::<u8>(8 << 20)?.len(), 8 << 20);
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_buffer_outlives_its_runtime_and_can_join_another() {
    with_time_limit(|| {
        let config = Config::new().standalone();
        let (old, exposed) = rankwire::run(config.clone(), |w| {
            Ok((w.buffer_from(&[1u32, 2, 3])?, w.expose(w.buffer_from(&[4u32])?)?))
        })?
        .remove(0);
        let mut word = [0];
        exposed.read(0, &mut word)?;
        assert_eq!((&*old, word), (&[1, 2, 3][..], [4]));
        rankwire::Runtime::init(config)?.attach(0, |w| {
            let _same_slot = w.expose(w.buffer::<u32>(1)?)?;
            assert_error(exposed.region().get(w, ..).wait(), ErrorKind::Region, &["another job"]);
            assert_error(exposed.release(w).wait(), ErrorKind::Usage, &["another job"]);
            assert_eq!(*w.call(0, |_, buffer: Buffer<u32>| buffer, old).wait()?, [1, 2, 3]);
            Ok(())
        })?;
        Ok(())
    });
}

#[cfg(feature = "mpi")]
mod ranks {
    use super::*;
    use crate::common::suite::{job, with_default_and_smallest_lanes};

    #[test]
    fn over_shm() {
        with_default_and_smallest_lanes(
            &job(3, 2).env("RANKWIRE_TRANSPORT", "shm"),
            ALL,
            &Config::new(),
        );
    }

    #[test]
    fn over_mpi() {
        with_default_and_smallest_lanes(
            &job(3, 2).env("RANKWIRE_TRANSPORT", "mpi"),
            ALL,
            &Config::new(),
        );
        job(2, 1)
            .env("RANKWIRE_TRANSPORT", "mpi")
            .main(buffers::a_target_at_its_limit_refuses_the_call);
        job(3, 1)
            .env("RANKWIRE_TRANSPORT", "mpi")
            .env("RANKWIRE_SPILL_LIMIT", "1M")
            .run(regions::many_gets_stay_within_the_owners_spill_limit);
    }

    #[test]
    fn on_hosts_over_tcp() {
        common::suite::on_hosts_over_tcp(ALL, &Config::new());
    }

    #[test]
    fn routed_on_hosts_over_tcp() {
        common::suite::on_hosts_over_tcp(ALL, &Config::new().routing(Routing::All));
    }

    #[test]
    fn payloads_over_two_and_four_gibibytes() {
        job(2, 1).env("RANKWIRE_TRANSPORT", "shm").run(buffers::huge_payloads_arrive_intact);
    }
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod lab {
    use super::*;
    use crate::common::in_lab;
    use crate::common::suite::{job, on_three_transports, with_default_and_smallest_lanes};

    #[test]
    fn over_verbs_with_two_zones() {
        in_lab("--nodes 2 --numa 2", || {
            let verbs = |workers| job(2, workers).env("RANKWIRE_TRANSPORT", "verbs");
            with_default_and_smallest_lanes(
                &verbs(2).expect_output("pages lie in the zones [0, 1, 0, 1]"),
                ALL,
                &Config::new(),
            );
            verbs(1).main(|| {
                let _mpi = rankwire::mpi::initialize();
                buffers::a_target_at_its_limit_refuses_the_call()?;
                buffers::a_later_buffer_never_takes_the_room_of_an_earlier_call()?;
                rankwire::run(Config::new(), regions::transfers_above_the_ports_largest_message)?;
                Ok(())
            });
        });
    }

    #[test]
    fn over_all_three_transports_at_once() {
        on_three_transports(ALL, &regions::CASES[..2]);
    }
}
