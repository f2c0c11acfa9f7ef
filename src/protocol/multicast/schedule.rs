//! Who sends which block to whom, and in what order.

use std::iter;

/// How the `k` blocks of a message spread among the `n` members of a [`Group`](crate::Group). In
/// one step a member sends at most one block and receives at most one.
///
/// ```
/// let config = rankwire::GroupConfig::new(0..4).schedule(rankwire::Schedule::Chain);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Schedule {
    /// The root sends the whole message to each member in turn: `k (n - 1)` steps.
    Sequential,
    /// Each member passes every block on to the next: `k + n - 2` steps.
    Chain,
    /// The members that have the whole message double in each round: `k ⌈log₂ n⌉` steps.
    BinomialTree,
    /// Blocks spread along all the dimensions of a hypercube at once: `k - 1 + ⌈log₂ n⌉` steps,
    /// which is the least possible.
    #[default]
    BinomialPipeline,
}

/// The transfer of one block between two members. Steps only give an order: there is no barrier
/// between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Move {
    pub step: usize,
    pub from: usize,
    pub to: usize,
    pub block: usize,
}

pub(super) type Moves = Box<dyn Iterator<Item = Move>>;

impl Schedule {
    /// Returns the moves that `me` takes part in. Its sends come in step order, and so do its
    /// receives.
    pub(crate) fn moves(self, n: usize, k: usize, me: usize) -> Moves {
        let whole = move |first: usize, from, to| {
            (0..k).map(move |block| Move { step: first + block, from, to, block })
        };
        match self {
            _ if n < 2 || k == 0 => Box::new(iter::empty()),
            Self::Sequential => {
                let targets = if me == 0 { 1..n } else { me..me + 1 };
                Box::new(targets.flat_map(move |to| whole((to - 1) * k, 0, to)))
            }
            Self::Chain => {
                let senders = me.saturating_sub(1)..(me + 1).min(n - 1);
                Box::new(senders.flat_map(move |from| whole(from, from, from + 1)))
            }
            Self::BinomialTree => {
                let children =
                    (0..usize::BITS).map(move |round| (1 << round, me.saturating_add(1 << round)));
                let children =
                    children.filter(move |&(stride, to)| stride > me && to < n).map(|(_, to)| to);
                let targets = (me > 0).then_some(me).into_iter().chain(children);
                Box::new(
                    targets.flat_map(move |to| {
                        whole(to.ilog2() as usize * k, to - (1 << to.ilog2()), to)
                    }),
                )
            }
            Self::BinomialPipeline => {
                Box::new(Hypercube { dimensions: n.ilog2() as usize, n, k }.moves(me))
            }
        }
    }
}

/// The hypercube of the binomial pipeline. With more members than vertices, the vertices from 1 on
/// are each shared by a pair. In each step one of the two receives for the vertex, and passes its
/// partner the block that it alone has, while the other sends for the vertex.
#[derive(Clone, Copy)]
struct Hypercube {
    dimensions: usize,
    n: usize,
    k: usize,
}

impl Hypercube {
    fn vertices(self) -> usize {
        1 << self.dimensions
    }

    /// Returns the block that a vertex sends across the step's dimension.
    fn block(self, vertex: usize, step: usize) -> Option<usize> {
        let dimension = step % self.dimensions;
        let rotated = (vertex | vertex << self.dimensions) >> dimension & (self.vertices() - 1);
        let block = match rotated {
            0 => step,
            // This vertex's partner is the root, which needs no block.
            1 => return None,
            _ => (step + rotated.trailing_zeros() as usize).checked_sub(self.dimensions)?,
        };
        Some(block.min(self.k - 1))
    }

    /// Returns the vertex's receiver and sender. A pair swaps roles after each step whose bit its
    /// vertex has.
    fn roles(self, vertex: usize, step: usize) -> [usize; 2] {
        let partner = vertex + self.vertices() - 1;
        let this_cycle = vertex & ((1 << (step % self.dimensions)) - 1);
        let swaps = step / self.dimensions * vertex.count_ones() as usize
            + this_cycle.count_ones() as usize;
        match vertex {
            _ if vertex == 0 || partner >= self.n => [vertex, vertex],
            _ if swaps.is_multiple_of(2) => [vertex, partner],
            _ => [partner, vertex],
        }
    }

    fn moves(self, me: usize) -> impl Iterator<Item = Move> {
        let vertex = if me < self.vertices() { me } else { me + 1 - self.vertices() };
        let extra_step = self.k + self.dimensions - 1;
        // The block that each member of a pair has and its partner lacks.
        let mut unshared = [None; 2];
        let of_step = move |step| {
            let transfer =
                |from, to, block: Option<usize>| block.map(|block| Move { step, from, to, block });
            let [receiver, sender] = self.roles(vertex, step);
            let side = |member| usize::from(member != vertex);
            let inside = transfer(receiver, sender, unshared[side(receiver)].take());
            if step == extra_step {
                return [inside, transfer(sender, receiver, unshared[side(sender)].take()), None];
            }
            let across = vertex ^ 1 << (step % self.dimensions);
            let ([their_receiver, their_sender], arrives) =
                (self.roles(across, step), self.block(across, step));
            unshared[side(receiver)] = arrives.filter(|_| receiver != sender);
            [
                inside,
                transfer(sender, their_receiver, self.block(vertex, step)),
                transfer(their_sender, receiver, arrives),
            ]
        };
        (0..=extra_step)
            .flat_map(of_step)
            .flatten()
            .filter(move |found| found.from == me || found.to == me)
    }
}
