//! Operations that all workers, or all members of a team, enter together.
//!
//! Each follows the same [butterfly](crate::protocol::butterfly) and says in every message what it
//! is. So workers that enter different collectives still meet, and all learn of it.

mod barrier;
mod broadcast;
mod exchange;
#[cfg(feature = "cuda")]
mod gpu;
mod groups;
mod guard;
mod movement;
mod reduction;
mod states;
mod team;
mod whole_job;

pub(crate) use barrier::quiesce;
pub(crate) use exchange::Operation;
pub use team::Team;
