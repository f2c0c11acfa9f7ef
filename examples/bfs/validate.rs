//! Checks that only the right distances and the right components can pass.

use rankwire::Worker;
use rankwire::containers::Array;

use crate::common::{Outcome, check};
use crate::graph::{Graph, NONE, Visit};

pub fn search(w: &Worker, graph: &Graph, root: usize, visits: &[Visit]) -> Outcome {
    let distances = graph.array(w, visits.iter().map(|visit| visit.distance))?;
    let at_ends = distances.get_many(w, graph.ends.iter().copied())?;
    let is_short = |&[a, b]: &[usize; 2]| a.abs_diff(b) <= 1;
    check(w, at_ends.as_chunks().0.iter().all(is_short), "no edge skips a level")?;

    let own = || graph.ids.local_indices(w).zip(visits).zip(&graph.neighbours);
    let reached = || own().filter(|&((vertex, visit), _)| vertex == root || visit.distance != NONE);
    let parents = reached().map(|((_, visit), _)| visit.parent.min(distances.len() - 1));
    let at_parents = distances.get_many(w, parents)?;
    let has_parent = reached().zip(at_parents).all(|(((vertex, visit), neighbours), above)| {
        match visit.distance.checked_sub(1) {
            None => vertex == root,
            Some(level) => vertex != root && above == level && neighbours.contains(&visit.parent),
        }
    });
    check(w, has_parent, "every vertex but the root has a neighbour one level up as its parent")?;
    Ok(distances.into_local(w).map(drop)?)
}

pub fn components(w: &Worker, graph: &Graph, leaders: Array<usize>) -> Outcome {
    let at_ends = leaders.get_many(w, graph.ends.iter().copied())?;
    check(w, at_ends.as_chunks().0.iter().all(|[a, b]| a == b), "no edge joins two components")?;

    let own = graph.ids.local_indices(w).zip(leaders.with_local(w, |own| own.to_vec()));
    let visits = graph.search(w, own.filter_map(|(a, b)| (a == b).then_some(a)))?;
    check(w, visits.iter().all(|visit| visit.distance != NONE), "every component is connected")
}
