//! Typed calls: arguments, replies, states and tasks, on the untyped engine.
//!
//! Each handler has a trampoline, which decodes a run of calls and runs them with the handler inlined.

mod answer;
mod arg;
mod blocking;
mod capture;
mod client;
mod codec_errors;
mod countdown;
mod fan_out;
mod in_flight;
mod many;
mod offload;
mod reply;
mod request;
mod state;
mod task;
mod trampoline;
mod unicast;
mod zst;

pub(crate) use answer::handler_for_results;
pub use arg::{Arg, Parcel, Payload, Ref, Value, View, Wire};
pub use capture::CapturesNothing;
pub(crate) use capture::refuse_captures;
pub use client::{Client, ClientReply};
pub(crate) use codec_errors::{cannot_decode, cannot_encode};
pub use countdown::Countdown;
pub(crate) use in_flight::{bound_finished_accesses, within_limit};
pub use many::Targets;
pub use reply::Reply;
pub(crate) use reply::{Decode, decode_value};
pub(crate) use request::{call_in, handler_for_requests};
pub use state::State;
pub(crate) use task::{spawn_fallible, with_ticks};
pub(crate) use trampoline::{Stateless, handler_for_sends};
#[allow(unused_imports, reason = "only some features send preludes")]
pub(crate) use {
    arg::{Prelude, arrives_as_itself, sealed},
    trampoline::send_in,
};
