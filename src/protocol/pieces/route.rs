//! One member's part in the tree of one piece.

use crate::protocol::butterfly::Butterfly;
use crate::protocol::hosts::Hosts;

/// One message of a piece, with the member at its other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Send(usize),
    /// The peer's bytes replace this member's.
    Receive(usize),
    /// The peer's items are combined with this member's, the lower member's first.
    Combine(usize),
    /// Sends an empty message, which says that a checkpoint has passed.
    Acknowledge(usize),
    AwaitAcknowledgement(usize),
}

impl Action {
    pub fn peer(self) -> usize {
        use Action::*;
        let (Send(peer)
        | Receive(peer)
        | Combine(peer)
        | Acknowledge(peer)
        | AwaitAcknowledgement(peer)) = self;
        peer
    }

    pub fn is_outgoing(self) -> bool {
        matches!(self, Self::Send(_) | Self::Acknowledge(_))
    }
}

/// Appends the way back along the same tree, with `send` and `receive` as its actions.
pub(super) fn add_return(
    route: &mut Vec<Action>,
    send: fn(usize) -> Action,
    receive: fn(usize) -> Action,
) {
    for nth in (0..route.len()).rev() {
        let action = route[nth];
        route.push(if action.is_outgoing() { receive } else { send }(action.peer()));
    }
}

/// Returns the route by which the butterfly's vertex `owner` gets all members' items combined, and
/// passes them to `target`, if there is one.
///
/// A vertex of two members is served by each in turn, so neither has more to send than a member that
/// is a vertex alone. The turn follows the parity of the bits of `turn`, and so not the owner's bits.
pub(super) fn reduction(
    butterfly: Butterfly,
    me: usize,
    owner: usize,
    target: Option<usize>,
    turn: usize,
) -> Vec<Action> {
    let serving = |vertex| {
        let members = butterfly.members_of(vertex);
        let in_turn = members[turn.count_ones() as usize % 2];
        target.filter(|target| members.contains(target)).unwrap_or(in_turn)
    };
    let vertex = butterfly.vertex(me);
    if serving(vertex) != me {
        return vec![Action::Send(serving(vertex))];
    }
    let neighbour = butterfly.members_of(vertex).into_iter().find(|&member| member != me);
    let mut route = Vec::from_iter(neighbour.map(Action::Combine));
    let levels = (vertex ^ owner).trailing_zeros().min(butterfly.dimensions());
    route.extend((0..levels).map(|bit| Action::Combine(serving(vertex ^ 1 << bit))));
    if vertex != owner {
        route.push(Action::Send(serving(vertex ^ 1 << levels)));
    }
    match target.filter(|&target| target != serving(owner)) {
        Some(target) if vertex == owner => route.push(Action::Send(target)),
        Some(target) if target == me => route.push(Action::Receive(serving(owner))),
        _ => {}
    }
    route
}

/// Returns the route by which a piece of `source` reaches all members, and enters each host once.
/// `hosts` groups the members.
pub(super) fn spread(hosts: &Hosts, me: usize, source: usize, turn: usize) -> Vec<Action> {
    // Each host has one member that takes this source's pieces from the network.
    let entry_position = |host| hosts.position(source) % hosts.ranks_of(host).len();
    let entry = |host| hosts.ranks_of(host)[entry_position(host)] as usize;
    let (host, mut route) = (hosts.of_rank(me), Vec::new());
    if entry(host) == me {
        add_tree(&mut route, hosts.count(), [hosts.of_rank(source), host], turn, entry);
    }
    let neighbours = hosts.ranks_of(host);
    let positions = [entry_position(host), hosts.position(me)];
    add_tree(&mut route, neighbours.len(), positions, turn, |at| neighbours[at] as usize);
    route
}

/// Appends the part of the node `me` in a tree from the node `head` to all `nodes`. The head sends to
/// one other, a new one at each `turn`, which is the root of a binomial tree of the rest. So each node
/// sends about one piece for each that it receives.
fn add_tree(
    route: &mut Vec<Action>,
    nodes: usize,
    [head, me]: [usize; 2],
    turn: usize,
    member_at: impl Fn(usize) -> usize,
) {
    let others = nodes - 1;
    let member = |place: usize| member_at((head + 1 + (turn + place) % others) % nodes);
    if me == head {
        return route.extend((others > 0).then(|| Action::Send(member(0))));
    }
    let place = ((me + others - head) % nodes + others - turn % others) % others;
    let parent = place.checked_ilog2().map_or(member_at(head), |bit| member(place - (1 << bit)));
    route.push(Action::Receive(parent));
    let children = (place.checked_ilog2().map_or(0, |bit| bit + 1)..).map(|bit| place + (1 << bit));
    route.extend(children.take_while(|&child| child < others).map(member).map(Action::Send));
}
