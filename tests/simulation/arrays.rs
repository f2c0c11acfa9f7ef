//! Collectives on arrays, and nonblocking ones.

#[path = "../calls/all_forms.rs"]
mod all_forms;

use std::time::Duration;

use all_forms::{on_slices, on_values, shuffled_team};
use rankwire::ErrorKind;
use rankwire::testing::Simulation;

use crate::common::assert_error;

#[test]
fn every_form_agrees_with_its_sequential_result_for_one_to_seventeen_members() {
    for members in 1..=17usize {
        let workers = (1..=3).rfind(|&workers| members.is_multiple_of(workers)).unwrap();
        let (ranks, seed) = (members / workers, members as u64);
        let cluster = Simulation::new(ranks).workers(workers).hosts(ranks.min(2 + members % 3));
        let cluster = if members % 2 == 0 { cluster.round_robin() } else { cluster };
        cluster.seeds(seed..seed + 1).run(|w| {
            let teams = [w.split(0, w.id())?, shuffled_team(w, members)?];
            for (team, len) in teams.iter().zip([5200 / members + 1, 2]) {
                on_slices(w, team, members * 2 / 3, len)?;
                on_values(w, team, members / 3, len * 3 / 2)?;
            }
            Ok(())
        });
    }
}

/// The arrays have checkpoints, and the seeds choose small lanes and slow ranks.
#[test]
fn long_pipelines_neither_stall_nor_mix_their_pieces() {
    for (ranks, seeds) in [(2, 0..3), (3, 3..5), (5, 5..6)] {
        Simulation::new(ranks).seeds(seeds).run(|w| {
            let team = shuffled_team(w, ranks)?;
            on_slices(w, &team, 1, 180_000 / (ranks - 1))
        });
    }
}

#[test]
fn a_blocking_collective_in_the_place_of_a_nonblocking_one_is_everyones_error() {
    let words = ["entered all_reduce", "started a nonblocking all_reduce"];
    for (starters, is_of_all) in [(1, true), (4, true), (2, false)] {
        let cluster = Simulation::new(6).hosts(2).seeds(0..2);
        cluster.expect_error("no later collective can run").run(|w| {
            let (team, add) = (w.split(usize::from(is_of_all || w.id() < 5), 0)?, |a: u8, b| a + b);
            if team.size() > 1 {
                let sum = match w.id() < starters {
                    true => team.nonblocking(w).all_reduce(1, add).wait(),
                    false => team.all_reduce(w, 1, add),
                };
                assert_error(sum, ErrorKind::Mismatch, &words);
            }
            Ok(())
        });
    }
}

#[test]
fn a_member_that_never_starts_a_collective_fails_the_job() {
    for is_of_all in [true, false] {
        let cluster = Simulation::new(2).workers(2).seeds(0..2);
        cluster.expect_error("the barrier at the end of the body, but worker").run(|w| {
            let team = w.split(w.id() / 2, 0)?;
            let later = if is_of_all { w.nonblocking() } else { team.nonblocking(w) };
            drop((w.id() != 3).then(|| later.sync()));
            Ok(())
        });
    }
}

/// Worker 2 stays in the team's gather for seconds after the others have left it, and have started the
/// next collective. Their probes must not take that for a mismatch.
#[test]
fn a_member_that_is_slow_to_leave_a_blocking_collective_is_no_mismatch() {
    for is_of_all in [true, false] {
        let stopped = Duration::from_millis(1)..Duration::from_secs(5);
        Simulation::new(4).hosts(4).seeds(0..4).stop_rank(1, stopped).run(|w| {
            let team = w.split(usize::from(is_of_all || w.id() < 3), 0)?;
            for _ in 0..3 {
                let part = vec![1u8; if w.id() == 1 { 3 << 20 } else { 0 }];
                if team.size() > 1 {
                    team.gather(w, 2, part)?;
                }
                assert_eq!(team.nonblocking(w).all_reduce(1, |a, b| a + b).wait()?, team.size());
            }
            Ok(())
        });
    }
}
