//! Monte-Carlo tree search of any [`Game`], in one tree whose nodes are spread over all workers.
//!
//! Descents start at the root in waves. A node deals those that reach it out to its moves by UCB, and
//! makes one call for each move that it chose. It answers its own caller once, with the sum of their
//! results. Until then the descents count as lost, which steers other waves elsewhere.

use fastrand::Rng;
use futures::stream::{self, StreamExt};
use rankwire::{State, Wire, Worker};
use serde::{Deserialize, Serialize};

use crate::common::{Outcome, Progress, check, mix, sum};

/// A position of a game in which two players take turns, and one of them wins.
pub trait Game: Wire + Clone {
    type Move: Wire + Copy;

    /// Whether the player to move has lost.
    fn is_lost(&self) -> bool;

    /// Unless the position is lost, there is at least one.
    fn moves(&self) -> Vec<Self::Move>;

    fn after(&self, choice: Self::Move) -> Self;

    /// Plays at random to the end, and says whether the player to move won.
    fn play_out(&self, random: &mut Rng) -> bool;
}

/// A new node is judged by so many playouts, which makes it worth a call.
const PLAYOUTS_PER_LEAF: u32 = 16;
const DESCENTS_PER_WAVE: u32 = 16;
const WAVES_PER_WORKER: usize = 8;
/// No more than this part of a search is under way at once, or it would learn too late.
const MIN_ROUNDS: u32 = 16;
const EXPLORATION: f32 = 0.25;
const ROOT: u64 = 0;

/// What some descents found, for the player to move.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    /// The sum of the descents' shares of wins.
    wins: f32,
    playouts: u64,
    /// Whether that player wins against any defence, if that is known.
    proof: Option<bool>,
}

/// A move, as the player who makes it sees it.
#[derive(Clone, Copy, Default)]
struct Edge {
    /// With those that are under way: the virtual loss.
    descents: u32,
    wins: f64,
    proof: Option<bool>,
    /// The two terms of the upper confidence bound, which change more rarely than they are read.
    mean: f32,
    doubt: f32,
}

impl Edge {
    fn refresh(&mut self) {
        let is_lost = self.proof == Some(false);
        self.mean = if is_lost { -1e9 } else { self.wins as f32 / self.descents as f32 };
        self.doubt = (self.descents as f32).sqrt().recip();
    }
}

struct Node<G: Game> {
    /// In random order, from the second visit on.
    moves: Vec<G::Move>,
    /// Of the first moves: those that have been tried.
    edges: Vec<Edge>,
    descents: u32,
    lost_moves: usize,
    proof: Option<bool>,
}

impl<G: Game> Node<G> {
    /// Picks a move for one descent.
    fn select(&mut self) -> usize {
        self.descents += 1;
        let mut best = (self.edges.len(), f32::MIN);
        if self.edges.len() < self.moves.len() {
            self.edges.push(Edge::default());
        } else {
            let weight = EXPLORATION * (self.descents as f32).ln().sqrt();
            for (nth, edge) in self.edges.iter().enumerate() {
                let bound = edge.mean + weight * edge.doubt;
                if bound > best.1 {
                    best = (nth, bound);
                }
            }
        }
        self.edges[best.0].descents += 1;
        self.edges[best.0].refresh();
        best.0
    }

    /// Takes in what the opponent found after a move, and returns this player's wins.
    fn learn(&mut self, nth: usize, descents: u32, theirs: Tally) -> f32 {
        let (edge, wins) = (&mut self.edges[nth], descents as f32 - theirs.wins);
        edge.wins += f64::from(wins);
        if let (None, Some(they_win)) = (edge.proof, theirs.proof) {
            edge.proof = Some(!they_win);
            self.lost_moves += usize::from(they_win);
            if !they_win || self.lost_moves == self.moves.len() {
                self.proof = Some(!they_win);
            }
        }
        edge.refresh();
        wins
    }
}

/// One worker's nodes, by a hash of the moves that lead to them.
struct Tree<G: Game> {
    nodes: foldhash::HashMap<u64, Node<G>>,
    random: Rng,
    playouts: u64,
}

impl<G: Game> Tree<G> {
    /// Returns what the descents that end here found, and for each move that the others take its
    /// place, the position after it, and their number.
    fn enter(
        &mut self,
        key: u64,
        position: &G,
        mut descents: u32,
    ) -> (Tally, Vec<(usize, G, u32)>) {
        let mut tally = Tally::default();
        let node = self.nodes.entry(key).or_insert_with(|| {
            let proof = position.is_lost().then_some(false);
            Node { moves: Vec::new(), edges: Vec::new(), descents: 0, lost_moves: 0, proof }
        });
        if let Some(wins) = node.proof {
            return (
                Tally { wins: (descents * u32::from(wins)) as f32, proof: node.proof, ..tally },
                vec![],
            );
        }
        if node.descents == 0 {
            let won =
                (0..PLAYOUTS_PER_LEAF).filter(|_| position.play_out(&mut self.random)).count();
            (tally.wins, tally.playouts) =
                (won as f32 / PLAYOUTS_PER_LEAF as f32, PLAYOUTS_PER_LEAF.into());
            self.playouts += tally.playouts;
            (node.descents, descents) = (1, descents - 1);
        }
        if descents > 0 && node.moves.is_empty() {
            node.moves = position.moves();
            self.random.shuffle(&mut node.moves);
        }
        let mut branches: Vec<(usize, G, u32)> = Vec::new();
        for _ in 0..descents {
            let nth = node.select();
            match branches.iter_mut().find(|branch| branch.0 == nth) {
                Some(branch) => branch.2 += 1,
                None => branches.push((nth, position.after(node.moves[nth]), 1)),
            }
        }
        (tally, branches)
    }
}

type Descent<G> = (State<Tree<G>>, u64, G, u32);

/// Runs on the owner of the node `key`. The root's is worker 0.
async fn descend<G: Game>(
    w: &Worker,
    (tree, key, position, descents): Descent<G>,
) -> Outcome<Tally> {
    let (mut tally, branches) = tree.with(w, |tree| tree.enter(key, &position, descents));
    let call = |(nth, position, descents): (usize, G, u32)| {
        let child = mix(mix(key) ^ nth as u64);
        let owner = (child % w.size() as u64) as usize;
        (nth, descents, w.call_async(owner, descend::<G>, (tree, child, position, descents)))
    };
    for (nth, descents, reply) in branches.into_iter().map(call).collect::<Vec<_>>() {
        let theirs = reply.await?;
        tree.with(w, |tree| {
            let node = tree.nodes.get_mut(&key).expect("nodes are never removed");
            tally.wins += node.learn(nth, descents, theirs);
            (tally.playouts, tally.proof) = (tally.playouts + theirs.playouts, node.proof);
        });
    }
    Ok(tally)
}

#[derive(Serialize, Deserialize)]
pub struct Verdict<Move> {
    pub best: Move,
    /// The share of wins after that move.
    pub chance: f32,
    /// Whether the player to move wins against any defence, if that was proved.
    pub proof: Option<bool>,
    pub playouts: u64,
}

/// Collective. Searches a position that is not lost, for about so many playouts or until it is solved.
pub fn search<G: Game>(
    w: &Worker,
    position: &G,
    playouts: u32,
    seed: u64,
) -> Outcome<Verdict<G::Move>> {
    let random = Rng::with_seed(mix(seed) ^ mix(w.id() as u64));
    let tree = w.state(Tree::<G> { nodes: Default::default(), random, playouts: 0 })?;
    let reported = (w.id() == 0).then(|| send_waves(w, tree, position, playouts)).transpose()?;
    let tree = tree.into_inner(w)?;
    let playouts = sum(w, tree.playouts)?;
    check(w, reported.is_none_or(|n| n == playouts), "the root has heard of every playout")?;

    let verdict = reported.map(|_| {
        let root = &tree.nodes[&ROOT];
        let merit = |(_, edge): &(_, &Edge)| {
            (edge.proof == Some(true), edge.proof.is_none(), edge.descents, edge.wins as u64)
        };
        let best = root.moves.iter().zip(&root.edges).max_by_key(merit);
        let (&best, edge) = best.expect("the first wave tries a move");
        Verdict { best, chance: edge.mean.max(0.0), proof: root.proof, playouts }
    });
    Ok(w.broadcast(0, verdict)?)
}

/// Keeps several waves under way, so that no worker is idle. Returns their playouts.
fn send_waves<G: Game>(
    w: &Worker,
    tree: State<Tree<G>>,
    position: &G,
    playouts: u32,
) -> Outcome<u64> {
    let waves = playouts.div_ceil(DESCENTS_PER_WAVE * PLAYOUTS_PER_LEAF);
    let at_once = (WAVES_PER_WORKER * w.size()).min(waves.div_ceil(MIN_ROUNDS) as usize);
    let mut progress = Progress::new(w, "searching", waves.into());
    let is_open = |_: &_| tree.with(w, |tree| tree.nodes.get(&ROOT)?.proof).is_none();
    let wave = |_| w.call_async(0, descend::<G>, (tree, ROOT, position.clone(), DESCENTS_PER_WAVE));
    let waves = stream::iter((0..waves).take_while(is_open).map(wave));
    let mut under_way = waves.buffer_unordered(at_once).enumerate();
    w.block_on(async {
        let mut playouts = 0;
        while let Some((done, tally)) = under_way.next().await {
            playouts += tally?.playouts;
            progress.set(done as u64);
        }
        Ok(playouts)
    })?
}
