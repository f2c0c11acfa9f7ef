//! An undirected graph whose vertices are numbered without gaps, and dealt out like an array's cells.

use rankwire::Worker;
use rankwire::containers::{Array, Layout, Map};

use crate::common::{Outcome, Progress, agree, share};
use crate::input::Edges;

/// Stands for no vertex, and for no distance.
pub const NONE: usize = usize::MAX;

pub struct Graph {
    /// What the input calls each vertex.
    pub ids: Array<u64>,
    /// The number of each id.
    pub numbers: Map<u64, usize>,
    /// Of this worker's own vertices.
    pub neighbours: Vec<Vec<usize>>,
    /// This worker's share of the input, as two vertices for each edge.
    pub ends: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Visit {
    pub distance: usize,
    pub parent: usize,
}

impl Graph {
    pub fn build(w: &Worker, edges: Edges) -> Outcome<Self> {
        let (ends, declared) = (edges.ends.into_flattened(), share(w, 0..edges.declared_vertices));
        // A vertex takes about this much in all the tables together.
        let room =
            Vec::<[u64; 8]>::new().try_reserve_exact((declared.end - declared.start) as usize);
        let too_many = |_| format!("{} vertices do not fit: add hosts", edges.declared_vertices);
        agree(w, room.map_err(too_many))?;
        let mut progress = Progress::new(w, "building", 2 * ends.len() as u64);
        let numbers = Map::<u64, usize>::new(w)?;
        for (done, id) in (0..).zip(ends.iter().copied().chain(declared.map(|nth| nth + 1))) {
            numbers.update(w, id, |_, _, _, ()| {}, ());
            progress.set(done);
        }
        let ids = Array::new(w, numbers.len(w)?, Layout::Cyclic, |_| 0)?;
        let mut next = w.exclusive_scan(numbers.local_len(w), |a, b| a + b)?.unwrap_or(0);
        numbers.for_each_local(w, |&id, number| {
            *number = next;
            ids.set(w, next, id);
            next += 1;
        })?;
        w.barrier()?;

        let ends: Vec<_> = numbers.get_many(w, ends)?.into_iter().flatten().collect();
        let neighbours = Array::new(w, ids.len(), Layout::Cyclic, |_| Vec::new())?;
        for (nth, &vertex) in ends.iter().enumerate() {
            neighbours.update(
                w,
                vertex,
                |_, _, list, other: usize| list.push(other),
                ends[nth ^ 1],
            );
            progress.set((ends.len() + nth) as u64);
        }
        Ok(Self { ids, numbers, neighbours: neighbours.into_local(w)?, ends })
    }

    /// An array with these values for this worker's own vertices.
    pub fn array<T: 'static>(
        &self,
        w: &Worker,
        own: impl IntoIterator<Item = T>,
    ) -> Outcome<Array<T>> {
        let mut own = own.into_iter();
        Ok(Array::new(w, self.ids.len(), Layout::Cyclic, |_| own.next().expect("one for each"))?)
    }

    /// Searches from all workers' `roots` at once, level by level. Returns this worker's own visits.
    pub fn search(
        &self,
        w: &Worker,
        roots: impl IntoIterator<Item = usize>,
    ) -> Outcome<Vec<Visit>> {
        struct Search {
            parents: Vec<usize>,
            /// The offsets of the vertices that this level has reached.
            reached: Vec<usize>,
        }
        let search =
            w.state(Search { parents: vec![NONE; self.neighbours.len()], reached: vec![] })?;
        let visit = |vertex, parent| {
            let arrive = |_: &Worker, search: &mut Search, (offset, parent): (usize, usize)| {
                if search.parents[offset] == NONE {
                    search.parents[offset] = parent;
                    search.reached.push(offset);
                }
            };
            let (owner, offset) = self.ids.locate(vertex);
            search.send(w, owner, arrive, (offset, parent));
        };
        roots.into_iter().for_each(|root| visit(root, root));

        let vertices: Vec<_> = self.ids.local_indices(w).collect();
        let mut distances = vec![NONE; vertices.len()];
        let (mut progress, mut done) = (Progress::new(w, "searching", vertices.len() as u64), 0);
        for distance in 0.. {
            w.barrier()?;
            let frontier = search.with(w, |search| std::mem::take(&mut search.reached));
            if w.all_reduce(frontier.is_empty(), |a, b| a && b)? {
                break;
            }
            for offset in frontier {
                distances[offset] = distance;
                self.neighbours[offset].iter().for_each(|&other| visit(other, vertices[offset]));
                done += 1;
                progress.set(done);
            }
        }
        let visits = distances.into_iter().zip(search.into_inner(w)?.parents);
        Ok(visits.map(|(distance, parent)| Visit { distance, parent }).collect())
    }

    /// Gives each vertex the least vertex of its component. Each round hooks trees onto lesser
    /// neighbours and flattens them, so even a long path takes only logarithmically many.
    pub fn components(&self, w: &Worker) -> Outcome<Array<usize>> {
        let leaders = self.array(w, self.ids.local_indices(w))?;
        let mut ends = self.ends.clone();
        let mut progress = Progress::new(w, "joining components", ends.len() as u64);
        while !w.all_reduce(ends.is_empty(), |a, b| a && b)? {
            progress.set((self.ends.len() - ends.len()) as u64);
            for &[a, b] in ends.as_chunks().0 {
                leaders.update(w, a.max(b), |_, _, old, new: usize| *old = new.min(*old), a.min(b));
            }
            w.barrier()?;
            loop {
                let near = leaders.with_local(w, |own| own.to_vec());
                let far = leaders.get_many(w, near.iter().copied())?;
                leaders.with_local(w, |own| own.copy_from_slice(&far));
                if w.all_reduce(near == far, |a, b| a && b)? {
                    break;
                }
            }
            let trees = leaders.get_many(w, ends)?;
            ends = trees.as_chunks().0.iter().filter(|[a, b]| a != b).flatten().copied().collect();
        }
        Ok(leaders)
    }
}
