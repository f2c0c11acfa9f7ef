//! The last step of a call to many: from a service thread to the targets in its rank.
//!
//! The service thread keeps one copy of each call, and each target takes the calls in order, a few
//! at a time. So a target that computes costs no memory of its own, and delays no other.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use futures_channel::oneshot;

use super::arg::{Arg, View};
use super::request::{Relayed, request};
use crate::error::{Error, ErrorKind, Result};
use crate::lane::{Address, Encoder, Handler};
use crate::protocol::frame::StateKey;
use crate::units::Size;
use crate::worker::{Backpressure, Worker};

/// The most that the unanswered calls to one target may count for. A single call may be larger.
const MAX_TARGET_BYTES: usize = 1 << 20;
/// What the smallest call counts for.
const MIN_COST: usize = 4 << 10;

/// A call, and the indices of its targets.
pub(super) struct RelayedCall {
    origin: usize,
    handler: Handler,
    state: StateKey,
    indices: Range<usize>,
    /// The argument's `len` bytes, in whole words, which keeps it aligned.
    words: Vec<u64>,
    len: usize,
}

/// A call that some targets have yet to answer.
struct Pending {
    call: RelayedCall,
    unanswered: usize,
    /// The encoded results that are not empty, and the errors, by the target's index.
    answers: BTreeMap<usize, Result<Vec<u8>>>,
    done: oneshot::Sender<Result<Vec<u8>>>,
}

/// How far one target has come.
#[derive(Clone, Copy, Default)]
struct Target {
    /// The number of the first call that it has not been sent.
    next: u64,
    in_flight: usize,
}

/// The calls to many that a service thread is passing to the threads of its rank.
#[derive(Default)]
struct FanOut {
    /// The calls by number, which gives their order.
    pending: BTreeMap<u64, Pending>,
    /// The number of the next call.
    count: u64,
    /// The targets, by index.
    targets: Vec<Target>,
    /// What the unanswered calls of handlers, tasks and borrows count for.
    spill_bytes: usize,
    /// The largest of those calls. It does not count, so that one may have any size.
    max_spill_bytes: usize,
}

/// Counts one call's bytes against the spill limit, until it is dropped.
pub(super) struct SpillGuard<'a>(&'a Worker, usize);

impl Drop for SpillGuard<'_> {
    fn drop(&mut self) {
        let fan_out = &mut *state(self.0).borrow_mut();
        fan_out.spill_bytes -= self.1;
        fan_out.max_spill_bytes = fan_out.max_spill_bytes.min(fan_out.spill_bytes);
    }
}

impl RelayedCall {
    pub fn new(
        origin: usize,
        handler: Handler,
        state: StateKey,
        indices: Range<usize>,
        argument: &[u8],
    ) -> Self {
        let (words, len) = (bytemuck::pod_collect_to_vec(argument), argument.len());
        Self { origin, handler, state, indices, words, len }
    }
}

/// The calling service thread's `FanOut`.
fn state(w: &Worker) -> &RefCell<FanOut> {
    w.run_extensions().get_or_default()
}

/// Queues a call behind the earlier ones. Gives its targets' encoded results back to back, or the
/// error of the first that failed.
pub(super) fn fan_out(w: &Worker, call: RelayedCall) -> impl Future<Output = Result<Vec<u8>>> {
    let (indices, (done, outcome)) = (call.indices.clone(), oneshot::channel());
    let fan_out = &mut *state(w).borrow_mut();
    let pending = Pending { call, unanswered: indices.len(), answers: BTreeMap::new(), done };
    fan_out.pending.insert(fan_out.count, pending);
    fan_out.count += 1;
    fan_out.targets.resize(w.workers() + 1, Target::default());
    indices.for_each(|index| fan_out.send_to(w, index));
    let failed = |_| Error::new(ErrorKind::Failed, "the job failed during a call to many");
    async move { outcome.await.map_err(failed)? }
}

/// Counts a call with an argument of `len` bytes against the spill limit. Past it, the job ends.
pub(super) fn count_spill(w: &Worker, origin: usize, len: usize) -> SpillGuard<'_> {
    let (bytes, limit) = (len + size_of::<Pending>(), w.shared().settings.spill_limit);
    let fan_out = &mut *state(w).borrow_mut();
    fan_out.spill_bytes += bytes;
    fan_out.max_spill_bytes = fan_out.max_spill_bytes.max(bytes);
    if fan_out.spill_bytes - fan_out.max_spill_bytes > limit {
        let message = format!(
            "{} of calls to many, the last from {}, wait for their targets, and the spill limit \
             is {}. Handlers and tasks never wait for them: send from the body, await each \
             call_all, or raise RANKWIRE_SPILL_LIMIT.",
            Size(fan_out.spill_bytes),
            w.shape().name(origin),
            Size(limit),
        );
        w.shared().fail(w.id(), message.into());
    }
    SpillGuard(w, bytes)
}

impl FanOut {
    /// Sends a target as many calls as it has room for. Each answer makes room for more.
    fn send_to(&mut self, w: &Worker, index: usize) {
        let (to, target) = (w.shape().id(w.rank(), index), &mut self.targets[index]);
        for (&number, Pending { call, .. }) in self.pending.range(target.next..) {
            if call.indices.contains(&index) {
                let cost = call.len.max(MIN_COST);
                if target.in_flight > 0 && target.in_flight + cost > MAX_TARGET_BYTES {
                    return;
                }
                target.in_flight += cost;
                let argument: Relayed<'_> = View((call.origin, call.len), &call.words);
                let address = Address::new(to, call.handler, call.state, false);
                let encode = |out: &mut Encoder<'_>| argument.encode(out);
                request(w, address, Backpressure::Relay, "relayed call", encode, |bytes, _| {
                    Ok(bytes.to_vec())
                })
                .then(move |w, answer| {
                    let fan_out = &mut *state(w).borrow_mut();
                    fan_out.targets[index].in_flight -= cost;
                    fan_out.record(number, index, answer);
                    fan_out.send_to(w, index);
                });
            }
            target.next = number + 1;
        }
    }

    fn record(&mut self, number: u64, index: usize, answer: Result<Vec<u8>>) {
        let pending = self.pending.get_mut(&number).expect("it stays until all have answered");
        if !answer.as_ref().is_ok_and(Vec::is_empty) {
            pending.answers.insert(index, answer);
        }
        pending.unanswered -= 1;
        if pending.unanswered == 0
            && let Some(Pending { answers, done, .. }) = self.pending.remove(&number)
        {
            let results: Result<Vec<_>> = answers.into_values().collect();
            // Nobody waits if the job has failed.
            let _ = done.send(results.map(|results| results.concat()));
        }
    }
}
