//! Operations that all workers, or all members of a team, enter together.
//!
//! Each begins with the same [recursive doubling](crate::protocol::butterfly), and names itself in
//! every message of those rounds. So workers that enter different collectives still exchange messages,
//! and all learn of the mismatch. Only a barrier's waves may take another way, host by host. `wave`
//! explains how a mismatch is found then.
//!
//! Small data travels in the rounds. Large data follows them, [in pieces](crate::protocol::pieces).
//!
//! A collective is an `async fn` on a `Channel`. A worker runs it to its end in one poll, since its
//! channel waits in place. For the nonblocking form, the rank's service thread polls it beside others.
//!
//! Each file uses only those before it in this order:
//!
//! | File | Job |
//! | --- | --- |
//! | `operation` | The kinds of collective |
//! | `history` | What a worker keeps between collectives |
//! | `team` | Who takes part |
//! | `guard` | Entering, leaving and failing |
//! | `channel` | Sending and receiving, on a worker or on the service thread |
//! | `signature` | What the members must agree on |
//! | `rounds` | Running the rounds, and finding mismatches |
//! | `array` | The memory of a flow, and combining items |
//! | `pipeline` | Moving the pieces of large flows |
//! | `exchange` | Moving parts: small ones in the rounds, and large ones after them |
//! | `reduction`, `movement` | The collectives on values |
//! | `slice_reduction`, `slice_movement` | Those on slices |
//! | `wave` | Summing a barrier's counts host by host |
//! | `client_gate` | Holding the calls of clients back during a barrier |
//! | `barrier`, `split` | Those collectives |
//! | `whole_job`, `whole_job_slices` | The collectives as methods of `Worker` |
//! | `service` | Running nonblocking collectives |
//! | `start` | Starting one, and watching it |
//! | `nonblocking` | Their public methods |
//! | `states`, `groups`, `gpu` | Making states, multicast groups and GPU pools |

mod array;
mod barrier;
mod channel;
mod client_gate;
mod exchange;
#[cfg(feature = "cuda")]
mod gpu;
mod groups;
mod guard;
mod history;
mod movement;
mod nonblocking;
mod operation;
mod pipeline;
mod reduction;
mod rounds;
mod service;
mod signature;
mod slice_movement;
mod slice_reduction;
mod split;
mod start;
mod states;
mod team;
mod wave;
mod whole_job;
mod whole_job_slices;

pub(crate) use barrier::quiesce;
pub use nonblocking::Nonblocking;
pub(crate) use operation::Operation;
pub(crate) use service::serve_nonblocking;
pub use team::Team;
pub(crate) use whole_job::{agree, agree_after_barrier};
