//! Lanes: the ordered streams of frames from one thread to another.
//!
//! On the sending side, calls are appended to an open frame, which is sealed and handed to a link,
//! or queued behind a full one. In a routed job, most go into a batch for their host instead.
//!
//! On the receiving side, packets are put together into frames again,
//! and frames that must wait are held. Nothing here runs a handler or waits.

mod address;
mod batches;
mod fast_path;
mod flags;
mod frames;
mod handler_ref;
mod mailbox;
mod outbox;
mod paused;
mod payload;
mod pool;
mod reassembly;
mod routed;
mod sender;
mod table;

pub(crate) use address::Address;
pub(crate) use fast_path::FastPath;
pub(crate) use flags::ThreadFlags;
pub(crate) use handler_ref::{Handler, HandlerEntry, HandlerTable, build_identity};
pub(crate) use mailbox::Mailbox;
pub(crate) use outbox::{FlusherHandle, Outbox};
pub(crate) use paused::{HeldFrame, PausedLanes};
pub(crate) use payload::{Attachments, Blocks, PreludeItems};
pub use payload::{DecodeContext, Encoder};
pub(crate) use pool::VecPool;
pub(crate) use reassembly::Reassembly;
pub(crate) use sender::BacklogLimit;
