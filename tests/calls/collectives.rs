//! Collectives and teams, against sequential results.

use rankwire::{ErrorKind, Team, Worker};

use crate::common::suite::{far, scaled};
use crate::common::{Outcome, assert_error};

crate::cases![
    among_all_workers,
    among_teams,
    a_team_for_each_host,
    only_a_hosts_leader_uses_the_network_in_a_barrier,
    collectives_keep_serving_calls,
    different_collectives_are_an_error_that_names_both,
    a_wrong_team_of_the_same_members_is_everyones_error,
    one_workers_bad_input_is_everyones_error,
];

crate::cases![FOR_ANY_SIZE: among_all_workers, among_teams];

/// Of unequal lengths. Joining them is not commutative, so it shows any wrong order.
fn word(id: usize) -> String {
    format!("<{}>", id.to_string().repeat(id % 3 + 1))
}

fn join(a: String, b: String) -> String {
    a + &b
}

/// Runs every collective as `$on.name($($w,)? ...)`, among the workers `$ids`.
macro_rules! check_all {
    ($on:expr, $ids:expr, $me:expr $(, $w:expr)?) => {{
        let (ids, me): (&[usize], usize) = ($ids, $me);
        let words: Vec<_> = ids.iter().map(|&id| word(id)).collect();
        let own = || words[me].clone();
        assert_eq!($on.all_reduce($($w,)? own(), join)?, words.concat());
        assert_eq!($on.all_gather($($w,)? own())?, words);
        assert_eq!($on.scan($($w,)? own(), join)?, words[..=me].concat());
        assert_eq!($on.exclusive_scan($($w,)? own(), join)?, (me > 0).then(|| words[..me].concat()));
        for root in (0..ids.len()).step_by(scaled(1, 3)) {
            let is_root = me == root;
            assert_eq!($on.broadcast($($w,)? root, is_root.then(own))?, words[root]);
            assert_eq!($on.reduce($($w,)? root, own(), join)?, is_root.then(|| words.concat()));
            assert_eq!($on.gather($($w,)? root, own())?, is_root.then(|| words.clone()));
            assert_eq!($on.scatter($($w,)? root, is_root.then(|| words.clone()))?, own());
        }

        let parcel = |from: usize, to: usize| vec![(from * 100 + to) as u32; (from + 2 * to) % 4 * scaled(9000, 300)];
        let received = $on.all_to_all($($w,)? (0..ids.len()).map(|to| parcel(me, to)).collect())?;
        assert!(received.into_iter().eq((0..ids.len()).map(|from| parcel(from, me))));
        assert_eq!($on.all_to_all($($w,)? vec![(); ids.len()])?.len(), ids.len());

        // Each element is a map x -> ax + b. Composing them is associative, and no more.
        let compose = |f: [u64; 2], g: [u64; 2]| [f[0].wrapping_mul(g[0]), f[1].wrapping_mul(g[0]).wrapping_add(g[1])];
        let map = |member: usize, i: usize| [(2 * member + i + 3) as u64, (member * i + 1) as u64];
        for len in [0, 1, scaled(30_001, 501)] {
            let mut maps: Vec<_> = (0..len).map(|i| map(me, i)).collect();
            $on.all_reduce_slice($($w,)? &mut maps, compose)?;
            assert!(maps.into_iter().eq((0..len).map(|i| (0..ids.len()).map(|member| map(member, i)).reduce(compose).unwrap())));
        }
        let sum = $on.all_reduce($($w,)? 0.1 * 7f64.powi(me as i32), |a, b| a + b)?;
        assert!($on.all_gather($($w,)? sum.to_bits())?.iter().all(|&bits| bits == sum.to_bits()));
    }};
}

fn among_all_workers(w: &Worker) -> Outcome {
    check_all!(w, &(0..w.size()).collect::<Vec<_>>(), w.id());
    Ok(())
}

fn among_teams(w: &Worker) -> Outcome {
    fn check(w: &Worker, team: &Team, ids: &[usize]) -> Outcome {
        assert!((0..team.size()).map(|index| team.member(index)).eq(ids.iter().copied()));
        assert_eq!(team.member(team.index()), w.id());
        check_all!(team, ids, team.index(), w);
        Ok(team.sync(w)?)
    }

    let color = |id: usize| usize::from(id.is_multiple_of(3));
    let ids: Vec<_> = (0..w.size()).rev().filter(|&id| color(id) == color(w.id())).collect();
    let team = w.split(color(w.id()), w.size() - w.id())?;
    check(w, &team, &ids)?;
    let half = team.split(w, team.index() % 2, 0)?;
    check(w, &half, &ids.iter().copied().skip(team.index() % 2).step_by(2).collect::<Vec<_>>())
}

/// The network lab deals its ranks round-robin, so a team's ids have gaps there.
fn a_team_for_each_host(w: &Worker) -> Outcome {
    let host = w.host_of(w.id());
    let team = w.split(host, w.id())?;
    let words = (0..w.size()).filter(|&id| w.host_of(id) == host).map(word);
    assert_eq!(team.all_reduce(w, word(w.id()), join)?, words.collect::<String>());
    assert_eq!(w.all_reduce(usize::from(team.index() == 0), |a, b| a + b)?, w.hosts());
    Ok(())
}

fn only_a_hosts_leader_uses_the_network_in_a_barrier(w: &Worker) -> Outcome {
    let (before, barriers) = (w.stats().messages_sent, 10);
    (0..barriers).try_for_each(|_| w.barrier())?;
    let sent = w.stats().messages_sent - before;
    // These workers' peers are in their own rank, whichever transport joins the ranks of a host.
    if w.hosts() > 1 && w.rank() == 0 && w.index() > 0 {
        assert!(sent < barriers, "{sent} messages are more than returned credit");
    }
    Ok(())
}

fn collectives_keep_serving_calls(w: &Worker) -> Outcome {
    let mut answers = 0;
    if w.id() == 0 {
        for to in 1..w.size() {
            answers += w.call(to, |_, ()| 1, ()).wait()?;
        }
    }
    assert_eq!(w.broadcast(0, Some(answers))?, w.size() - 1);
    Ok(())
}

fn different_collectives_are_an_error_that_names_both(w: &Worker) -> Outcome {
    let add = |a: u32, b: u32| a + b;
    let odd = far(w) == 0;
    let mismatch = |result: rankwire::Result<()>, words: &[&str]| {
        assert_error(result, ErrorKind::Mismatch, words)
    };

    mismatch(
        if odd { w.barrier() } else { w.all_reduce(1, add).map(drop) },
        &["barrier", "all_reduce", "worker"],
    );
    mismatch(
        if odd { w.gather(0, 1).map(drop) } else { w.state(1).map(drop) },
        &["gather", "state"],
    );
    mismatch(
        if odd { w.all_to_all(vec![0; w.size()]).map(drop) } else { w.rank_state(|| 1).map(drop) },
        &["all_to_all", "rank_state"],
    );
    mismatch(w.broadcast(usize::from(odd), Some(1)).map(drop), &["broadcast", "root"]);
    mismatch(
        if odd { w.all_gather(1u32).map(drop) } else { w.all_gather(1f32).map(drop) },
        &["another type"],
    );
    mismatch(w.all_reduce_slice(&mut [1; 2][usize::from(odd)..], add), &["length"]);

    // All are still in step, and still agree on the names of states.
    let state = w.state(w.id())?;
    assert_eq!(state.call(w, far(w), |_, id, ()| *id, ()).wait()?, far(w));
    Ok(())
}

fn a_wrong_team_of_the_same_members_is_everyones_error(w: &Worker) -> Outcome {
    let (team, add) = (w.split(0, w.id())?, |a: usize, b| a + b);
    let first = if far(w) == 0 { w.all_reduce(1000, add) } else { team.all_reduce(w, 1000, add) };
    assert_error(first, ErrorKind::Mismatch, &["another team"]);
    assert_eq!((team.all_reduce(w, 1, add)?, w.all_reduce(2, add)?), (w.size(), 2 * w.size()));
    Ok(())
}

/// The last worker uses `w` where the others use their team. The job cannot end well.
pub fn a_wrong_team_of_other_members_gives_no_wrong_sum(w: &Worker) -> Outcome {
    let (team, add) = (w.split(usize::from(w.id() >= 2), w.id())?, |a: usize, b| a + b);
    let first = if far(w) == 0 { w.all_reduce(1000, add) } else { team.all_reduce(w, 1000, add) };
    let sums = [
        (first, (w.id() < 2).then_some(2000)),
        (team.all_reduce(w, 1, add), (w.id() < 2).then_some(2)),
        (w.all_reduce(1, add), None),
    ];
    for (sum, right) in sums {
        match sum {
            Ok(sum) => assert_eq!(Some(sum), right),
            error => assert_error(error, ErrorKind::Mismatch, &["another team"]),
        }
    }
    Ok(())
}

fn one_workers_bad_input_is_everyones_error(w: &Worker) -> Outcome {
    assert_error(w.broadcast::<u8>(1, None), ErrorKind::Usage, &["worker 1", "passed None"]);
    assert_error(w.scatter(0, Some(vec![1])), ErrorKind::Usage, &["worker 0", "1 values"]);
    assert_error(
        w.all_to_all(vec![1; w.size() + usize::from(w.id() == 2)]),
        ErrorKind::Usage,
        &["worker 2", "all_to_all"],
    );
    Ok(w.barrier()?)
}
