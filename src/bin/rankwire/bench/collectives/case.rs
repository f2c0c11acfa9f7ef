//! What both sides of a comparison share: the arrays, the check, and the way of timing.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::Outcome;

pub const ROOT: usize = 0;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub enum Operation {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    Gather,
    AllGather,
    Scatter,
    AllToAll,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Case {
    pub operation: Operation,
    /// If true, the members' parts are half of `items` and one and a half times that, in turn.
    pub is_uneven: bool,
    /// The length of the array, or of each part if the operation has parts.
    pub items: usize,
}

/// One member's memory for a case. An operation that works in place has only an output.
pub struct Arrays {
    case: Case,
    me: usize,
    pub input: Vec<f32>,
    pub output: Vec<f32>,
    /// The length of each member's part.
    pub counts: Vec<usize>,
    /// The length of this member's, once for each member.
    pub own_counts: Vec<usize>,
}

/// The item that a member starts with at an index. Sums of these are exact.
fn item(member: usize, index: usize) -> f32 {
    ((member * 7 + index) % 251) as f32
}

impl Arrays {
    pub fn new(case: Case, me: usize, members: usize) -> Self {
        use Operation::*;
        let halves = |member: usize| if case.is_uneven { 1 + member % 2 * 2 } else { 2 };
        let counts: Vec<_> = (0..members).map(|member| case.items * halves(member) / 2).collect();
        let (own, all) = (counts[me], counts.iter().sum());
        let at_root = if me == ROOT { all } else { 0 };
        let (input, output) = match case.operation {
            AllReduce | Reduce | Broadcast => (0, case.items),
            ReduceScatter => (all, own),
            Gather => (own, at_root),
            AllGather => (own, all),
            Scatter => (at_root, own),
            AllToAll => (all, own * members),
        };
        let [input, output] = [input, output].map(|len| (0..len).map(|at| item(me, at)).collect());
        Self { case, me, input, output, counts, own_counts: vec![own; members] }
    }

    /// Checks the output of the first operation on these arrays.
    pub fn check(&self) -> Outcome {
        use Operation::*;
        let (me, members) = (self.me, 0..self.counts.len());
        let start: usize = self.counts[..me].iter().sum();
        let sum = |at| members.clone().map(|member| item(member, at)).sum();
        let part_of = |member, start, len| (start..start + len).map(move |at| item(member, at));
        let len = self.output.len();
        let expected: Vec<f32> = match self.case.operation {
            Reduce if me != ROOT => part_of(me, 0, len).collect(),
            Gather if me != ROOT => Vec::new(),
            AllReduce | Reduce => (0..len).map(sum).collect(),
            ReduceScatter => (start..start + len).map(sum).collect(),
            Broadcast => part_of(ROOT, 0, len).collect(),
            Scatter => part_of(ROOT, start, len).collect(),
            Gather | AllGather => {
                members.flat_map(|member| part_of(member, 0, self.counts[member])).collect()
            }
            AllToAll => {
                members.flat_map(|member| part_of(member, start, self.counts[me])).collect()
            }
        };
        if self.output == expected {
            Ok(())
        } else {
            Err("a collective gave a wrong result".into())
        }
    }
}

impl Case {
    /// Returns the seconds that this member spends in so many operations. If they have a root, all
    /// members `synchronize` before each, or the root could run ahead of the others.
    pub fn time(
        self,
        steps: u64,
        mut synchronize: impl FnMut() -> Outcome,
        mut operate: impl FnMut() -> Outcome,
    ) -> Outcome<f64> {
        use Operation::*;
        let has_root = matches!(self.operation, Reduce | Broadcast | Gather | Scatter);
        let (batches, operations) = if has_root { (steps, 1) } else { (1, steps) };
        // The other side has had the caches.
        operate()?;
        (0..batches).try_fold(0.0, |seconds, _| {
            synchronize()?;
            let start = Instant::now();
            (0..operations).try_for_each(|_| operate())?;
            Ok(seconds + start.elapsed().as_secs_f64())
        })
    }
}
