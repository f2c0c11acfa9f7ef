//! The last step of a call to many: from a service thread to the targets in its rank.
//!
//! The service thread keeps one copy of each call, and each target takes the calls in order, a few
//! at a time. So a target that computes costs no memory of its own, and delays no other.

use std::collections::BTreeMap;
use std::ops::Range;

use futures_channel::oneshot;

use super::call::Pace;
use super::cargo::Output;
use super::dispatch::Relayed;
use super::handler::Handler;
use super::outbox::Address;
use super::{Arg, View, Worker};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::frame::StateKey;
use crate::units::Size;

/// What the unanswered calls to one target may count for. A single call may be larger.
const TARGET_WINDOW_BYTES: usize = 1 << 20;
/// What the smallest call counts for.
const MIN_COST: usize = 4 << 10;

/// A call, and the indices of its targets.
pub(super) struct Delivery {
    origin: usize,
    handler: Handler,
    state: StateKey,
    indices: Range<usize>,
    /// The argument's `len` bytes, in whole words, which keeps it aligned.
    words: Vec<u64>,
    len: usize,
}

struct Pending {
    delivery: Delivery,
    unanswered: usize,
    /// The encoded results that are not empty, and the errors, by the target's index.
    answers: BTreeMap<usize, Result<Vec<u8>>>,
    done: oneshot::Sender<Result<Vec<u8>>>,
}

#[derive(Clone, Copy, Default)]
struct Target {
    /// The number of the first call that it has not been sent.
    next: u64,
    in_flight: usize,
}

#[derive(Default)]
pub(super) struct FanOut {
    /// By number, which gives their order.
    pending: BTreeMap<u64, Pending>,
    count: u64,
    /// By index.
    targets: Vec<Target>,
    /// What the unanswered calls of handlers, tasks and borrows count for.
    spill_bytes: usize,
    /// The largest of them, which may have any size.
    largest_spill: usize,
}

/// One call's part of those bytes, until it is dropped.
pub(super) struct Spill<'a>(&'a Worker, usize);

impl Drop for Spill<'_> {
    fn drop(&mut self) {
        let fan_out = &mut *self.0.0.fan_out.borrow_mut();
        fan_out.spill_bytes -= self.1;
        fan_out.largest_spill = fan_out.largest_spill.min(fan_out.spill_bytes);
    }
}

impl Delivery {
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

impl Worker {
    /// Queues a call behind the earlier ones. Gives its targets' encoded results back to back, or the
    /// error of the first that failed.
    pub(super) fn fan_out(&self, delivery: Delivery) -> impl Future<Output = Result<Vec<u8>>> {
        let (indices, (done, outcome)) = (delivery.indices.clone(), oneshot::channel());
        let fan_out = &mut *self.0.fan_out.borrow_mut();
        let pending =
            Pending { delivery, unanswered: indices.len(), answers: BTreeMap::new(), done };
        fan_out.pending.insert(fan_out.count, pending);
        fan_out.count += 1;
        fan_out.targets.resize(self.workers() + 1, Target::default());
        indices.for_each(|index| fan_out.feed(self, index));
        let failed = |_| Error::new(ErrorKind::Failed, "the job failed during a call to many");
        async move { outcome.await.map_err(failed)? }
    }

    /// Counts a call with an argument of `len` bytes against the spill limit. Past it, the job ends.
    pub(super) fn count_relayed_spill(&self, origin: usize, len: usize) -> Spill<'_> {
        let (bytes, limit) = (len + size_of::<Pending>(), self.0.rank.settings.spill_limit);
        let fan_out = &mut *self.0.fan_out.borrow_mut();
        fan_out.spill_bytes += bytes;
        fan_out.largest_spill = fan_out.largest_spill.max(bytes);
        if fan_out.spill_bytes - fan_out.largest_spill > limit {
            let message = format!(
                "{} of calls to many, the last from {}, wait for their targets, and the spill limit \
                 is {}. Handlers and tasks never wait for them: send from the body, await each \
                 call_all, or raise RANKWIRE_SPILL_LIMIT.",
                Size(fan_out.spill_bytes),
                self.shape().name(origin),
                Size(limit),
            );
            self.0.rank.fail(self.id(), message.into());
        }
        Spill(self, bytes)
    }
}

impl FanOut {
    /// Sends a target as many calls as it has room for. Each answer makes room for more.
    fn feed(&mut self, w: &Worker, index: usize) {
        let (to, target) = (w.shape().id(w.rank(), index), &mut self.targets[index]);
        for (&number, Pending { delivery, .. }) in self.pending.range(target.next..) {
            if delivery.indices.contains(&index) {
                let cost = delivery.len.max(MIN_COST);
                if target.in_flight > 0 && target.in_flight + cost > TARGET_WINDOW_BYTES {
                    return;
                }
                target.in_flight += cost;
                let argument: Relayed<'_> = View((delivery.origin, delivery.len), &delivery.words);
                let address = Address::new(to, delivery.handler, delivery.state);
                let encode = |out: &mut Output<'_>| argument.encode(out);
                w.request(address, Pace::Relay, "relayed call", encode, |bytes, _| {
                    Ok(bytes.to_vec())
                })
                .then(move |w, answer| {
                    let fan_out = &mut *w.0.fan_out.borrow_mut();
                    fan_out.targets[index].in_flight -= cost;
                    fan_out.record(number, index, answer);
                    fan_out.feed(w, index);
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
