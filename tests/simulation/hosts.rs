//! Collectives on hosts with several workers: their results, network messages and mismatches.

use std::collections::BTreeSet;
use std::sync::Mutex;

use fastrand::Rng;
use rankwire::testing::Simulation;
use rankwire::{BoxError, ErrorKind, Team, Worker};

use crate::common::assert_error;
use crate::failures::{assert_fails, panic_of};

type Outcome = Result<(), BoxError>;

/// Clusters with a barrier by host: in blocks and round-robin, with even and uneven hosts, with and
/// without a fold among the workers and among the hosts, and with a tree of two levels.
fn layouts() -> impl Iterator<Item = Simulation> {
    let cluster = |ranks, workers, hosts| Simulation::new(ranks).workers(workers).hosts(hosts);
    [
        cluster(3, 1, 2),
        cluster(2, 2, 2),
        cluster(7, 1, 3).round_robin(),
        cluster(4, 2, 3).round_robin(),
        cluster(3, 3, 2).round_robin(),
    ]
    .into_iter()
}

#[test]
fn workers_know_their_hosts_and_make_a_team_for_each() {
    let blocks = Simulation::new(5).workers(2).hosts(3).seeds(0..2);
    for (cluster, hosts) in
        [(blocks.clone(), [0, 0, 1, 1, 2]), (blocks.round_robin(), [0, 1, 2, 0, 1])]
    {
        cluster.run(|w| {
            assert_eq!(w.hosts(), 3);
            assert!((0..w.size()).all(|id| w.host_of(id) == hosts[id / 2]));
            assert_eq!([0, 1, 2, 3, 4].map(|rank| w.host_of(w.service_of(rank))), hosts);
            let team = w.split(w.host_of(w.id()), w.id())?;
            let ids = Vec::from_iter((0..w.size()).filter(|id| hosts[id / 2] == hosts[w.rank()]));
            // Some hosts are in the barrier while others are still in their teams' collectives.
            for _ in 0..3 {
                for _ in 0..=hosts[w.rank()] {
                    assert_eq!(team.all_gather(w, w.id())?, ids);
                }
                w.barrier()?;
            }
            Ok(())
        });
    }
}

#[test]
fn seeds_deal_ranks_both_ways_and_a_failure_says_which() {
    let seen = Mutex::new(BTreeSet::new());
    Simulation::new(4).seeds(0..20).run(|w| {
        seen.lock().unwrap().insert([0, 1, 2, 3].map(|id| w.host_of(id)));
        Ok(())
    });
    let seen = seen.into_inner().unwrap();
    assert!(seen.contains(&[0, 0, 1, 1]) && seen.contains(&[0, 1, 0, 1]), "{seen:?}");

    let cluster = Simulation::new(3).hosts(2).round_robin();
    let message = panic_of(|| cluster.run(|_| Err("no luck".into())));
    assert!(message.contains("on 2 hosts, dealt round-robin"), "{message}");
}

/// Returns each worker's results of all reductions. The brackets of a string show its association.
fn reductions(cluster: &Simulation, seed: u64) -> BTreeSet<(usize, Vec<String>, Vec<u64>)> {
    let results = Mutex::new(BTreeSet::new());
    let outcome = cluster.run_seed(seed, |w| {
        let (word, join) = (|| w.id().to_string(), |a, b| format!("({a} {b})"));
        let mut random = Rng::with_seed(w.id() as u64).fork();
        let mut floats = [(); 16].map(|()| (random.f64() - 0.5) * 10f64.powi(random.i32(0..4)));
        let (float, add) = (floats[0], |a, b| a + b);
        let mut words = vec![w.all_reduce(word(), join)?, w.scan(word(), join)?];
        let mut sums = vec![w.all_reduce(float, add)?, w.scan(float, add)?];
        w.barrier()?;
        words.extend(w.exclusive_scan(word(), join)?);
        words.extend(w.reduce(2, word(), join)?);
        words.extend(w.gather(1, word())?.into_iter().flatten());
        words.push(w.scatter(0, Some((0..w.size()).map(|id| format!("to {id}")).collect()))?);
        words.push(w.broadcast(3, Some(word()))?);
        w.all_reduce_slice(&mut floats, add)?;
        sums.extend(floats);
        if w.size() == 7 {
            assert_eq!(words[0], "(((0 1) (2 3)) ((4 5) 6))");
        }
        let bits = sums.into_iter().map(f64::to_bits).collect();
        results.lock().unwrap().insert((w.id(), words, bits));
        Ok(())
    });
    assert!(outcome.error().is_none(), "{outcome:?}");
    results.into_inner().unwrap()
}

#[test]
fn strings_and_floats_combine_as_on_one_host() {
    for (ranks, workers) in [(7, 1), (4, 2), (5, 3)] {
        let cluster = Simulation::new(ranks).workers(workers);
        let expected = reductions(&cluster.clone().hosts(1), 0);
        assert_eq!(expected.len(), ranks * workers);
        for hosts in [2, 3] {
            let blocks = cluster.clone().hosts(hosts);
            assert_eq!(reductions(&blocks, 1), expected);
            assert_eq!(reductions(&blocks.round_robin(), hosts as u64), expected);
        }
    }
}

#[test]
fn a_wave_crosses_the_network_once_for_each_host_and_round() {
    const BARRIERS: u64 = 10;
    // The messages of each host's leader in one wave. With five hosts, host 0 folds into host 1.
    let cases: [(_, _, &[u64]); 4] =
        [(3, 4, &[1, 1]), (9, 2, &[2; 4]), (7, 2, &[1, 3, 2, 2, 2]), (8, 1, &[3; 8])];
    for (ranks, workers, of_leaders) in cases {
        let cluster = Simulation::new(ranks).workers(workers).hosts(of_leaders.len());
        cluster.round_robin().seeds(0..2).run(|w| {
            // After this one, each barrier takes one wave.
            w.barrier()?;
            let before = w.stats().messages_sent;
            (0..BARRIERS).try_for_each(|_| w.barrier())?;
            let sent = w.stats().messages_sent - before;
            let expected = of_leaders.get(w.rank()).filter(|_| w.index() == 0).unwrap_or(&0);
            // The remainder allows for messages that only return credit.
            assert_eq!(sent / BARRIERS, *expected, "{sent} messages");
            Ok(())
        });
    }
}

type Collective = fn(&Worker, &Team) -> rankwire::Result<()>;

/// The collectives that may meet a barrier, each with a word of the error. The team has everyone.
const OTHERS: &[(&str, Collective)] = &[
    ("all_reduce", |w, _| w.all_reduce(1, |a, b| a + b).map(drop)),
    ("all_reduce_slice", |w, _| w.all_reduce_slice(&mut [1; 3000], |a, b| a + b)),
    ("broadcast", |w, _| w.broadcast(0, Some(1)).map(drop)),
    ("scan", |w, _| w.scan(1, |a, b| a + b).map(drop)),
    ("gather", |w, _| w.gather(1, 1).map(drop)),
    ("scatter", |w, _| w.scatter(0, Some(vec![1; w.size()])).map(drop)),
    ("all_to_all", |w, _| w.all_to_all(vec![1; w.size()]).map(drop)),
    ("state", |w, _| w.state(()).map(drop)),
    ("another team", |w, all| all.sync(w)),
];

/// Enters a barrier or `other`, which must fail. Then it checks that all are still in step.
fn disagree(w: &Worker, all: &Team, in_barrier: bool, nth: usize) -> Outcome {
    let (word, other) = OTHERS[nth % OTHERS.len()];
    let result = if in_barrier { w.barrier() } else { other(w, all) };
    assert_error(result, ErrorKind::Mismatch, &["entered barrier", word, "but worker"]);
    // Each kind of collective in turn comes first after the wave that was left, and so does a mismatch.
    match nth % 4 {
        0 => w.barrier()?,
        1 => assert_eq!(w.all_reduce(1, |a, b| a + b)?, w.size()),
        2 => assert!(w.all_to_all(vec![w.id(); w.size()])?.into_iter().eq(0..w.size())),
        _ => {}
    }
    Ok(())
}

#[test]
fn a_barrier_and_another_collective_are_everyones_error() {
    for cluster in layouts() {
        cluster.seeds(0..3).run(|w| {
            let all = w.split(0, w.id())?;
            let mut common = Rng::with_seed(Simulation::current_seed().unwrap()).fork();
            for odd in 0..w.size() {
                disagree(w, &all, w.id() == odd, common.usize(..36))?;
                disagree(w, &all, w.id() != odd, common.usize(..36))?;
            }
            for nth in 0..OTHERS.len() {
                disagree(w, &all, common.u32(1..(1 << w.size()) - 1) >> w.id() & 1 == 1, nth)?;
            }
            disagree(w, &all, w.host_of(w.id()) == 1, common.usize(..36))
        });
    }
}

#[test]
fn collectives_that_are_not_barriers_are_everyones_error() {
    for cluster in layouts() {
        cluster.seeds(0..2).run(|w| {
            let states = [w.state(1)?, w.state(2)?];
            for odd in 0..w.size() {
                let which = usize::from(w.id() == odd);
                assert_error(w.broadcast(which, Some(1)), ErrorKind::Mismatch, &["root"]);
                assert_error(states[which].into_inner(w), ErrorKind::Mismatch, &["another state"]);
                let result = [|w: &Worker, _| w.barrier(), into_inner][which](w, states[0]);
                assert_error(result, ErrorKind::Mismatch, &["barrier", "into_inner"]);
            }
            assert_eq!(states[1].into_inner(w)?, 2);
            Ok(())
        });
    }

    fn into_inner(w: &Worker, state: rankwire::State<i32>) -> rankwire::Result<()> {
        state.into_inner(w).map(drop)
    }
}

/// The worker that ends its body fails the job, so another may see that failure first.
#[test]
fn a_body_that_ends_early_is_named() {
    let barrier: Collective = |w, _| w.barrier();
    for cluster in layouts() {
        for (word, other) in [("entered barrier", barrier), OTHERS[0]] {
            let words = ["the barrier at the end of the body", word];
            assert_fails(cluster.clone(), ErrorKind::Mismatch, &words, |w| {
                let all = w.split(0, w.id())?;
                if w.id() != Simulation::current_seed().unwrap() as usize % w.size() {
                    return Err(other(w, &all).unwrap_err().into());
                }
                Ok(())
            });
        }
    }
}

/// The team has all workers in reverse, or all but worker 0. One member enters a barrier in place of
/// the team's collective, or all but one do.
#[test]
fn a_barrier_and_a_team_with_other_rounds_end_all_collectives() {
    for cluster in layouts() {
        for seed in 0..8 {
            let errors = Mutex::new(Vec::new());
            let outcome = cluster.run_seed(seed, |w| {
                let has_everyone = seed & 1 == 0;
                let team = w.split(usize::from(has_everyone || w.id() > 0), w.size() - w.id())?;
                let odd = Rng::with_seed(seed).fork().usize(1..w.size());
                let in_barrier = team.size() == 1 || (w.id() == odd) == (seed & 2 == 0);
                let result = if in_barrier { w.barrier() } else { team.sync(w) };
                errors.lock().unwrap().push(result);
                // The job fails at the first body that ends, so none does before all have a result.
                Ok(w.wait_until(|| errors.lock().unwrap().len() == w.size())?)
            });
            let job = outcome.error().cloned().map_or(Ok(()), Err);
            for result in errors.into_inner().unwrap().into_iter().chain([job]) {
                let words = ["entered barrier", "entered sync", "no later collective can run"];
                assert_error(result, ErrorKind::Mismatch, &words);
            }
        }
    }
}

#[test]
fn a_stall_report_names_the_worker_that_a_wave_lacks() {
    let words = [
        "not entered barrier: worker 5\n",
        "workers 0-4, 6-7: waiting in barrier at tests/simulation/hosts.rs",
    ];
    let cluster = Simulation::new(4).workers(2).hosts(2).round_robin();
    assert_fails(cluster, ErrorKind::Failed, &words, |w| match w.id() {
        5 => Ok(w.block_on(std::future::pending())?),
        _ => Ok(w.barrier()?),
    });
}
