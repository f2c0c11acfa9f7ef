//! The schedules of large collectives.
//!
//! A collective is a set of [`Flow`]s. Each flow is cut into pieces that fit in a packet, and each
//! piece travels along a tree of its own. A member's part in that tree is the piece's *route*: a few
//! [`Action`]s, done in order. The trees differ from piece to piece, which spreads the load.
//!
//! | Source | Target | Collectives | Tree |
//! | --- | --- | --- | --- |
//! | One | One | Gather, scatter, all-to-all | One message |
//! | One | All | Broadcast, all-gather | Binomial among the hosts, and then inside each |
//! | All | One | Reduce, reduce-scatter | The butterfly's, so values combine in its order |
//! | All | All | All-reduce | The same, and back down |
//!
//! # Bounded memory
//!
//! A member starts the pieces of its own flows, and of all reductions, in order, and at most
//! [`WINDOW`] past the oldest that it has not finished. Any other piece starts when it arrives.
//! An all-reduce's pieces finish only once every member has had them. In other flows, regular
//! *checkpoint* pieces do so too, since an empty message goes back along their tree. So no member
//! gets far ahead of another, and no window can hold up the oldest unfinished piece.

mod route;
mod schedule;
#[cfg(test)]
mod tests;

pub(crate) use route::Action;
pub(crate) use schedule::{Flow, Piece, Schedule, WINDOW};
