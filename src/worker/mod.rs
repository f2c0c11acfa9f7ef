//! The engine: a thread's view of the job, which appends calls, runs them, and waits.
//!
//! It knows nothing of arguments or results. To it a call is an address and some bytes, and a
//! handler is a [`Trampoline`]. Its fields are private to this folder, and the layers above use its
//! `pub(crate)` methods. Each file calls only those before it in this order:
//!
//! | File | Job |
//! | --- | --- |
//! | `rank` | What a rank's threads share, and failing the job |
//! | `flusher` | The timed flush |
//! | `thread_states` | Where a thread keeps its states, and when it drops them |
//! | `core` | The types, and who may wait |
//! | `registry` | Adding trampolines to the table of handlers |
//! | `deferred` | The errors of one-way calls |
//! | `executor` | Running tasks and callbacks |
//! | `paused` | Holding calls back while their replies cannot leave |
//! | `receive` | From packets to trampolines |
//! | `progress` | Polling and waiting |
//! | `send` | Appending calls, with back-pressure |
//! | `p2p` | The messages of collectives |
//! | `stats` | The public counters |
//! | `slot` | Making a thread a worker |
//! | `shared` | The worker that a rank's clients take turns at |
//! | `shared_progress` | Who serves that worker, and how a client waits |
//! | `shared_calls` | A client's calls, with back-pressure |

mod core;
mod deferred;
mod executor;
mod flusher;
mod p2p;
mod paused;
mod progress;
mod rank;
mod receive;
mod registry;
mod send;
mod shared;
mod shared_calls;
mod shared_progress;
mod slot;
mod stats;
mod thread_states;

pub use self::core::Worker;
pub(crate) use self::core::{Context, Replies, WorkerReplyEntry, WorkerSlot};

pub(crate) use flusher::Flusher;
#[cfg(feature = "mpi")]
pub(crate) use rank::announce_abort;
pub(crate) use rank::{Rank, exit_with};
pub(crate) use receive::DamagedFrames;
pub(crate) use registry::{Trampoline, handler_of};
pub(crate) use send::Backpressure;
pub(crate) use shared::{SharedSettings, SharedWorker};
pub(crate) use shared_calls::Answer;
pub use stats::Stats;
pub(crate) use thread_states::StateCleanup;
