//! Routed lanes, which share their batches, messages and credit. `protocol::routing` has the scheme.
//!
//! A thread hands its batches and packets to a [`Port`]. The rank's [`Router`] has the gateways, and
//! passes on the messages that come. Any thread that polls does the router's work, and the router
//! thread steps in when none does. A thread's [`RoutedSource`] reads the bundles in its queue.
//!
//! Only calls are routed. The messages of collectives, throttles and the watchers' calls take direct
//! lanes, so they never wait behind calls. A block's bytes go straight to its target too, and only its
//! place among the calls is routed.

mod hop;
mod link;
mod port;
mod receiver;
mod router;
mod source;
mod thread;

pub(super) use link::RoutedLink;
pub(crate) use port::Port;
pub(crate) use receiver::RoutedSink;
pub(crate) use router::{Router, RouterScratch};
pub(super) use source::RoutedSource;
pub(crate) use thread::run_router_thread;
