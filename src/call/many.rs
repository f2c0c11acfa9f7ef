//! Calls to many threads at once.
//!
//! The sender calls its own service thread. The service threads pass the call down a binomial tree
//! of ranks, call their own rank's targets, and pass the replies back up. No worker relays, so one
//! that computes delays only its own copy.
//!
//! A service thread keeps a call until all its targets have answered. That is bounded by the
//! senders' in-flight limits, which in effect shrink as the job grows. Handlers, tasks and borrows wait
//! for no such limit, so their calls count against the service thread's spill limit.

use std::any::type_name;
use std::ops::Range;
use std::panic::Location;

use serde::{Deserialize, Serialize};

use super::arg::{Arg, Wire};
use super::capture::{CapturesNothing, refuse_captures};
use super::fan_out::{RelayedCall, count_spill, fan_out};
use super::in_flight::{MAX_IN_FLIGHT_BYTES, within_limit};
use super::reply::{Reply, decode_value};
use super::request::{handler_for_async, handler_for_requests, request};
use super::state::State;
use super::trampoline::{Scope, Stateless};
use crate::error::{BoxError, Result};
use crate::lane::{Address, DecodeContext, Encoder, Handler};
use crate::protocol::codec::{self, Bytes, CodecError};
use crate::protocol::frame::StateKey;
use crate::worker::{Backpressure, Context, Worker};

/// The most that all senders together may make one service thread keep.
const MAX_RELAYED_BYTES: usize = 128 << 20;
/// About what a service thread needs for a call, besides its argument and results.
const OVERHEAD_BYTES: usize = 2 << 10;
/// The size that is assumed for the results of a call to many, if they have no fixed size and none
/// has come yet.
const UNKNOWN_RESULT_BYTES: usize = 256 << 10;

/// The threads that a call to many goes to. The sender is not left out.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// let ids = w.call_all(rankwire::Targets::Services, |w, ()| w.id(), ());
/// assert_eq!(ids.wait()?, [w.service_of(0)]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Targets {
    /// Every worker.
    Workers,
    /// The worker with this index in every rank.
    WorkerOfEachRank(usize),
    /// Every rank's service thread.
    Services,
}

/// What travels down the tree, ahead of the argument.
#[derive(Clone, Serialize, Deserialize)]
struct RelayHeader {
    origin: usize,
    handler: usize,
    state: u64,
    /// The indices of the targets in each rank.
    indices: Range<usize>,
    /// The ranks to reach, counted on from the origin's. The first is the one that gets this header.
    offsets: Range<usize>,
    /// True if the origin could not wait for room under its in-flight limit.
    is_spill: bool,
}

impl Worker {
    /// As [`send`](Self::send), to many threads. The argument is encoded once, and no rank sends it
    /// to more than log₂(ranks) others. Each target gets its own copy of a `Buffer`.
    ///
    /// One sender's `send_all`s and `call_all`s start at each target in the order made. They take
    /// another path than its direct calls, so they have no order against those.
    #[track_caller]
    pub fn send_all<A, F>(&self, targets: Targets, f: F, a: A)
    where
        A: Arg,
        F: Fn(&Worker, A::Received<'_>) + CapturesNothing,
    {
        refuse_captures!(F);
        send_all_in::<Stateless, A, _>(self, targets, StateKey::NONE, move |w, _, a| f(w, a), a);
    }

    /// As [`send_all`](Self::send_all), with the results in the order of the targets' ids. If any
    /// handler panics, the reply is an error.
    ///
    /// ```
    /// # use rankwire::Targets;
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// let sums = w.call_all(Targets::Workers, |w, n: usize| w.id() + n, 10);
    /// assert_eq!(sums.wait()?, [10, 11, 12]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn call_all<A, R, F>(&self, targets: Targets, f: F, a: A) -> Reply<Vec<R>>
    where
        A: Arg,
        R: Wire,
        F: Fn(&Worker, A::Received<'_>) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        call_all_in::<Stateless, A, R, _>(self, targets, StateKey::NONE, move |w, _, a| f(w, a), a)
    }
}

/// Sends a one-way call to many, in the scope `S`.
#[track_caller]
fn send_all_in<S, A, F>(w: &Worker, targets: Targets, state: StateKey, f: F, a: A)
where
    S: Scope,
    A: Arg,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) + Copy + Send + Sync + 'static,
{
    // The empty replies are what bounds the relays' memory.
    let reply = call_all_in::<S, A, (), _>(
        w,
        targets,
        state,
        move |w, data, a| w.run_guarded(Context::Handler, w.sender(), || f(w, data, a)),
        a,
    );
    reply.then(|w, result| result.err().into_iter().for_each(|error| w.defer(error)));
}

/// Calls many in the scope `S`, by way of this rank's service thread.
#[track_caller]
fn call_all_in<S, A, R, F>(
    w: &Worker,
    targets: Targets,
    state: StateKey,
    f: F,
    a: A,
) -> Reply<Vec<R>>
where
    S: Scope,
    A: Arg,
    R: Wire,
    F: Fn(&Worker, &mut S::Data, A::Received<'_>) -> R + Copy + Send + Sync + 'static,
{
    let workers = w.workers();
    let indices = match targets {
        Targets::Workers => 0..workers,
        Targets::WorkerOfEachRank(index) if index < workers => index..index + 1,
        Targets::WorkerOfEachRank(index) => {
            panic!("there is no worker {index} in a rank: each has {workers}")
        }
        Targets::Services => workers..workers + 1,
    };
    let handler = handler_for_requests::<S, A, R, _, true>(move |w, data, a| Ok(f(w, data, a)));
    handler.note_site(Location::caller());
    let handler = handler.id();
    let results = match w.replies().last_measured() {
        _ if !std::mem::needs_drop::<R>() => size_of::<R>() * indices.len() * w.ranks(),
        Some((last, bytes)) if last == handler => bytes,
        _ => UNKNOWN_RESULT_BYTES,
    };
    let header = RelayHeader {
        origin: w.id(),
        handler,
        state: state.bits(),
        indices,
        offsets: 0..w.ranks(),
        is_spill: !w.may_wait(),
    };
    let mut argument = Vec::new();
    let encoded = a.encode(&mut Encoder::inline(&mut argument));
    let bytes = argument.len();
    let encode = |out: &mut Encoder<'_>| {
        encoded.and_then(|()| codec::encode(&(header, Bytes(argument)), out.bytes))
    };
    let service = w.service_of(w.rank());
    let address = Address::new(service, handler_for_async(relay), StateKey::NONE, true);
    within_limit(w, in_flight_cost(w, bytes).max(results), || {
        let reply =
            request(w, address, Backpressure::Wait, type_name::<A>(), encode, decode_results::<R>);
        if std::mem::needs_drop::<R>() {
            w.replies().measure(&reply.entry, handler);
        }
        reply
    })
}

/// What an argument of so many bytes counts for against the in-flight limit. The limits of all
/// threads together then fit in what one service thread may keep.
fn in_flight_cost(w: &Worker, bytes: usize) -> usize {
    let share = MAX_RELAYED_BYTES.min(w.shared().settings.spill_limit / 2) / w.lane_count();
    (bytes + OVERHEAD_BYTES).saturating_mul(MAX_IN_FLIGHT_BYTES.div_ceil(share.max(1)))
}

/// The encoded results of some ranks' targets, back to back.
#[derive(Serialize, Deserialize)]
struct RelayedResults {
    count: usize,
    /// How many of the results come from rank 0 and on, and so belong in front.
    wrapped: usize,
    values: Bytes,
}

fn decode_results<R: Wire>(bytes: &[u8], _: DecodeContext<'_>) -> Result<Vec<R>, CodecError> {
    let RelayedResults { count, wrapped, values } = codec::from_bytes(bytes)?;
    let mut rest = &values.0[..];
    let mut results =
        (0..count).map(|_| codec::decode(&mut rest)).collect::<Result<Vec<R>, _>>()?;
    codec::expect_end(rest.len())?;
    results.rotate_right(wrapped);
    Ok(results)
}

/// The service threads' handler, which passes a call down the tree and to its own rank's targets.
/// Everything is sent or queued before the first `await`, which keeps one origin's calls in order.
async fn relay(
    w: &Worker,
    (header, argument): (RelayHeader, Bytes),
) -> Result<RelayedResults, BoxError> {
    let first_rank = w.rank_of(header.origin);
    let backpressure = if header.is_spill { Backpressure::Queue } else { Backpressure::Relay };
    let branch = |offsets: Range<usize>| {
        let service = w.service_of((first_rank + offsets.start) % w.ranks());
        let address = Address::new(service, handler_for_async(relay), StateKey::NONE, true);
        let encode = |out: &mut Encoder<'_>| {
            codec::encode(&RelayHeader { offsets, ..header.clone() }, out.bytes)?;
            codec::encode(&argument, out.bytes)
        };
        request(w, address, backpressure, "relayed call", encode, decode_value::<RelayedResults>)
    };
    let branches: Vec<_> = halves(header.offsets.clone()).map(branch).collect();

    let handler = Handler::with_id(header.handler).ok_or("a relayed call names no handler")?;
    let (state, count) = (StateKey::from_bits(header.state), header.indices.len());
    let call = RelayedCall::new(header.origin, handler, state, header.indices, &argument.0);
    let _spill = header.is_spill.then(|| count_spill(w, header.origin, argument.0.len()));
    drop(argument);

    // An error waits for the other targets too, or the origin would send more while memory is held.
    let wrapped = if w.rank() < first_rank { count } else { 0 };
    let mut outcome = fan_out(w, call).await.map(|values| RelayedResults {
        count,
        wrapped,
        values: Bytes(values),
    });
    for branch in branches.into_iter().rev() {
        let theirs = branch.await;
        outcome = outcome.and_then(|mut results| {
            let RelayedResults { count, wrapped, values } = theirs?;
            results.count += count;
            results.wrapped += wrapped;
            results.values.0.extend(values.0);
            Ok(results)
        });
    }
    Ok(outcome?)
}

/// Splits all but the first of `range` into its upper half, the upper half of the rest, and so on.
fn halves(mut range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let middle = range.start + range.len().div_ceil(2);
        (range.len() > 1).then(|| middle..std::mem::replace(&mut range.end, middle))
    })
}

impl<T: 'static> State<T> {
    /// As [`Worker::send_all`], and each handler also gets its target's value.
    #[track_caller]
    pub fn send_all<A, F>(self, w: &Worker, targets: Targets, f: F, a: A)
    where
        A: Arg,
        F: Fn(&Worker, &mut T, A::Received<'_>) + CapturesNothing,
    {
        refuse_captures!(F);
        send_all_in::<Self, A, F>(w, targets, self.key_in(w), f, a);
    }

    /// As [`Worker::call_all`], and each handler also gets its target's value.
    #[track_caller]
    pub fn call_all<A, R, F>(self, w: &Worker, targets: Targets, f: F, a: A) -> Reply<Vec<R>>
    where
        A: Arg,
        R: Wire,
        F: Fn(&Worker, &mut T, A::Received<'_>) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        call_all_in::<Self, A, R, F>(w, targets, self.key_in(w), f, a)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Visits the tree as the replies are joined, and returns its depth.
    fn visit(range: Range<usize>, order: &mut Vec<usize>) -> u32 {
        order.push(range.start);
        let branches: Vec<_> = halves(range.clone()).collect();
        assert_eq!(branches.len() as u32, range.len().next_power_of_two().ilog2());
        branches.into_iter().rev().map(|branch| 1 + visit(branch, order)).max().unwrap_or(0)
    }

    #[test]
    fn the_tree_reaches_each_rank_once_in_order_at_logarithmic_cost() {
        for ranks in (1..=130).chain([1000, 1024]) {
            let mut order = Vec::new();
            assert!(visit(0..ranks, &mut order) <= ranks.next_power_of_two().ilog2());
            assert!(order.into_iter().eq(0..ranks));
        }
    }
}
