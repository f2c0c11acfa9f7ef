//! Recursive doubling: the butterfly pattern of messages that collectives follow.
//!
//! Members pair up along each dimension of a hypercube. When their number is no power of two, the
//! first few even members fold into their odd neighbours beforehand, and are served by them
//! afterwards. At each step a member stands for a contiguous range of members, so values combine
//! in member order.

/// The stage of recursive doubling that a step belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Fold,
    Swap { bit: u32 },
    Unfold,
}

/// One member's part in one round. The member sends before it receives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub stage: Stage,
    pub peer: usize,
    pub sends: bool,
    pub receives: bool,
}

/// One member's schedule of recursive doubling.
#[derive(Clone, Copy)]
pub(crate) struct Butterfly {
    me: usize,
    dimensions: u32,
    folded: usize,
}

impl Butterfly {
    pub fn new(members: usize, me: usize) -> Self {
        let dimensions = members.ilog2();
        Self { me, dimensions, folded: members - (1 << dimensions) }
    }

    /// Returns this member's steps, in order.
    #[inline]
    pub fn steps(self) -> impl Iterator<Item = Step> {
        let paired = self.me < 2 * self.folded;
        let is_folded = paired && self.me.is_multiple_of(2);
        let with_neighbour = move |stage, sends: bool| {
            paired.then_some(Step { stage, peer: self.me ^ 1, sends, receives: !sends })
        };
        let swaps = (0..if is_folded { 0 } else { self.dimensions }).map(move |bit| Step {
            stage: Stage::Swap { bit },
            peer: self.member(self.vertex(self.me) ^ (1 << bit)),
            sends: true,
            receives: true,
        });
        let fold = with_neighbour(Stage::Fold, is_folded);
        fold.into_iter().chain(swaps).chain(with_neighbour(Stage::Unfold, !is_folded))
    }

    /// Returns true if an item that is held here and bound for `destination` leaves at this step.
    pub fn forwards(self, step: Step, destination: usize) -> bool {
        match step.stage {
            Stage::Fold => true,
            Stage::Swap { bit } => {
                (self.vertex(destination) ^ self.vertex(self.me)) >> bit & 1 == 1
            }
            Stage::Unfold => destination == step.peer,
        }
    }

    /// Returns true if this step's message has the partial result of a reduction to `destination`, or
    /// to all members if that is `None`.
    pub fn sends_partial(self, step: Step, destination: Option<usize>) -> bool {
        let Some(destination) = destination else { return true };
        match step.stage {
            // It has left earlier if a lower bit differs.
            Stage::Swap { bit } => {
                (self.vertex(destination) ^ self.vertex(self.me)).trailing_zeros() == bit
            }
            _ => self.forwards(step, destination),
        }
    }

    /// As `sends_partial`, for the message of the step's peer.
    pub fn receives_partial(self, step: Step, destination: Option<usize>) -> bool {
        Self { me: step.peer, ..self }.sends_partial(Step { peer: self.me, ..step }, destination)
    }

    /// Returns true if this member has no step after `step`.
    pub fn is_last(self, step: Step) -> bool {
        match step.stage {
            Stage::Fold => false,
            Stage::Swap { bit } => bit + 1 == self.dimensions && self.me >= 2 * self.folded,
            Stage::Unfold => true,
        }
    }

    pub fn dimensions(self) -> u32 {
        self.dimensions
    }

    /// Returns the two members that fold into a vertex of the hypercube, or its one member twice.
    pub fn members_of(self, vertex: usize) -> [usize; 2] {
        [self.member(vertex) - usize::from(vertex < self.folded), self.member(vertex)]
    }

    pub fn vertex(self, member: usize) -> usize {
        if member < 2 * self.folded { member / 2 } else { member - self.folded }
    }

    fn member(self, vertex: usize) -> usize {
        if vertex < self.folded { 2 * vertex + 1 } else { vertex + self.folded }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_match_their_peers_in_logarithmic_rounds() {
        for members in (1..=70).chain([1000, 1024]) {
            for me in 0..members {
                let steps: Vec<_> = Butterfly::new(members, me).steps().collect();
                assert!(steps.len() <= members.ilog2() as usize + 2);
                for (nth, &step) in steps.iter().enumerate() {
                    assert_eq!(Butterfly::new(members, me).is_last(step), nth + 1 == steps.len());
                    let mut theirs = Butterfly::new(members, step.peer).steps();
                    let peer_step = theirs.find(|peer_step| peer_step.stage == step.stage).unwrap();
                    assert_eq!(
                        (peer_step.peer, peer_step.sends, peer_step.receives),
                        (me, step.receives, step.sends)
                    );
                }
            }
        }
    }

    #[test]
    fn forwarding_reaches_every_destination() {
        for members in 1..=20usize {
            let swaps = (0..members.ilog2()).map(|bit| Stage::Swap { bit });
            let stages: Vec<_> =
                [Stage::Fold].into_iter().chain(swaps).chain([Stage::Unfold]).collect();
            for (source, destination) in (0..members * members).map(|i| (i / members, i % members))
            {
                let end = stages.iter().fold(source, |holder, &stage| {
                    let butterfly = Butterfly::new(members, holder);
                    let step = butterfly.steps().find(|step| step.stage == stage && step.sends);
                    step.filter(|&step| butterfly.forwards(step, destination))
                        .map_or(holder, |step| step.peer)
                });
                assert_eq!(end, destination, "{members} members, from {source}");
            }
        }
    }
}
