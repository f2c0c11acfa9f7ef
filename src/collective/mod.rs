//! Operations that all workers, or all members of a team, enter together.
//!
//! Each follows the same [recursive doubling](crate::protocol::butterfly), and names itself in every
//! message. So workers that enter different collectives still exchange messages, and all learn of
//! the mismatch. Only a barrier's waves may take another way, host by host. `wave` explains how a
//! mismatch is found then.
//!
//! Each file uses only those before it in this order:
//!
//! | File | Job |
//! | --- | --- |
//! | `operation` | The kinds of collective |
//! | `history` | What a worker keeps between collectives |
//! | `team` | Who takes part |
//! | `guard` | Entering, leaving and failing |
//! | `rounds` | Running the rounds, and finding mismatches |
//! | `reduction` | Reductions and scans |
//! | `movement` | Gather, scatter and all-to-all |
//! | `wave` | Summing a barrier's counts host by host |
//! | `broadcast`, `barrier`, `split` | Those collectives |
//! | `whole_job` | The collectives as methods of `Worker` |
//! | `states`, `groups`, `gpu` | Making states, multicast groups and GPU pools |

mod barrier;
mod broadcast;
#[cfg(feature = "cuda")]
mod gpu;
mod groups;
mod guard;
mod history;
mod movement;
mod operation;
mod reduction;
mod rounds;
mod split;
mod states;
mod team;
mod wave;
mod whole_job;

pub(crate) use barrier::quiesce;
pub(crate) use operation::Operation;
pub use team::Team;
