//! The tables behind a worker's execution: replies, tasks, states, and the state of upper layers.
//!
//! They store things and decide nothing about when they run. Where one needs the worker's type, that
//! is a type parameter.

mod any_rc;
mod deferred;
mod extensions;
mod idle;
mod receiver;
mod replies;
mod states;
mod tasks;

pub(crate) use deferred::DeferredError;
pub(crate) use extensions::{RankExtensions, RunExtensions, SlotExtensions};
pub(crate) use idle::{IdleBackoff, IdlePolicy};
pub(crate) use receiver::{Receive, ScopedReceiver};
pub(crate) use replies::{Continuation, Outcome, ReplyEntry, ReplyTable};
pub(crate) use states::{JobTag, StateIds, StateTable};
pub(crate) use tasks::{TaskWaker, Tasks};
