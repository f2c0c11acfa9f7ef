//! The hierarchical schedule of a barrier's wave: up a tree inside each host, through a butterfly
//! among the hosts' leaders, and down the trees again.
//!
//! A host's workers are numbered in the order of their ids, and form a heap whose root is the leader.
//! Only leaders use the network. Values do not combine in id order, so this suits only operations
//! that commute.

use super::butterfly::{Butterfly, Stage, Step};
use super::hosts::Hosts;
use super::shape::Shape;

/// The most children of a worker in its host's tree.
const MAX_CHILDREN: usize = 4;

/// Returns true if the job has several hosts, and one of them has several workers. In any other job,
/// one butterfly among all workers crosses the network no more often.
pub(crate) fn is_hierarchical(hosts: &Hosts, shape: Shape) -> bool {
    hosts.count() > 1 && shape.size() > hosts.count()
}

/// Returns the steps of the worker `id`, in order. Their peers are worker ids. A child folds into its
/// parent, and gets the result at an unfold.
pub(crate) fn steps(hosts: &Hosts, shape: Shape, id: usize) -> impl Iterator<Item = Step> {
    let worker = move |host, nth: usize| {
        shape.id(hosts.ranks_of(host)[nth / shape.workers] as usize, nth % shape.workers)
    };
    let (rank, index) = shape.locate(id);
    let (host, me) = (hosts.of_rank(rank), hosts.position(rank) * shape.workers + index);
    let on_host = hosts.ranks_of(host).len() * shape.workers;
    let local = move |stage, nth, sends: bool| Step {
        stage,
        peer: worker(host, nth),
        sends,
        receives: !sends,
    };

    let children = me * MAX_CHILDREN + 1..on_host.min((me + 1) * MAX_CHILDREN + 1);
    let with_parent = me
        .checked_sub(1)
        .map(|before| before / MAX_CHILDREN)
        .map(|parent| [local(Stage::Fold, parent, true), local(Stage::Unfold, parent, false)]);
    let among_leaders = (me == 0).then(|| Butterfly::new(hosts.count(), host).steps());
    let among_leaders = among_leaders.into_iter().flatten();
    (children.clone().map(move |child| local(Stage::Fold, child, false)))
        .chain(with_parent.into_iter().flatten())
        .chain(among_leaders.map(move |step| Step { peer: worker(step.peer, 0), ..step }))
        .chain(children.map(move |child| local(Stage::Unfold, child, true)))
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use super::*;

    /// Runs all schedules, and returns the workers that each has heard of, in order.
    fn run(schedules: &[Vec<Step>]) -> Vec<Vec<usize>> {
        let mut heard = Vec::from_iter((0..schedules.len()).map(|id| vec![id]));
        let mut left = Vec::from_iter(schedules.iter().cloned().map(VecDeque::from));
        let mut lanes = BTreeMap::<_, VecDeque<_>>::new();
        for id in (0..schedules.len()).cycle().take(100 * schedules.len()) {
            let Some(step) = left[id].front_mut() else { continue };
            if std::mem::take(&mut step.sends) {
                lanes.entry((id, step.peer)).or_default().push_back(heard[id].clone());
            }
            if step.receives {
                let lane = lanes.entry((step.peer, id)).or_default();
                let Some(theirs) = lane.pop_front() else { continue };
                heard[id].retain(|_| step.stage != Stage::Unfold);
                heard[id].extend(theirs);
                heard[id].sort();
            }
            left[id].pop_front();
        }
        assert!(left.iter().all(VecDeque::is_empty) && lanes.values().all(VecDeque::is_empty));
        heard
    }

    #[test]
    fn every_worker_counts_once_and_only_leaders_use_the_network() {
        let layouts: [&[usize]; 4] =
            [&[0, 0, 2], &[0, 1, 2, 0, 1, 0], &[0, 1, 1, 1, 1, 1, 1], &[0, 1, 2, 3, 4, 2, 6, 7]];
        for (lowest, workers) in layouts.into_iter().flat_map(|it| [1, 2, 7].map(|n| (it, n))) {
            let (hosts, shape) = (Hosts::new(lowest), Shape { ranks: lowest.len(), workers });
            let all = Vec::from_iter(0..shape.size());
            let schedules = all.iter().map(|&id| Vec::from_iter(steps(&hosts, shape, id)));
            let schedules = Vec::from_iter(schedules);
            assert!(run(&schedules).iter().all(|heard| *heard == all));
            for (id, steps) in schedules.iter().enumerate() {
                let leader_of = |id: usize| lowest[id / workers] * workers;
                let remote = steps.iter().filter(|step| leader_of(step.peer) != leader_of(id));
                let (remote, rounds) = (remote.count(), hosts.count().ilog2() as usize + 2);
                assert!(remote <= if id == leader_of(id) { rounds } else { 0 });
                assert!(steps.len() - remote <= 2 * (MAX_CHILDREN + 1));
            }
        }
    }

    #[test]
    fn one_host_and_one_worker_on_each_host_are_flat() {
        let check = |lowest: &[usize], workers| {
            is_hierarchical(&Hosts::new(lowest), Shape { ranks: lowest.len(), workers })
        };
        assert!(!check(&[0, 0, 0], 4) && !check(&[0, 1, 2], 1));
        assert!(check(&[0, 1, 0], 1) && check(&[0, 1], 2));
    }
}
