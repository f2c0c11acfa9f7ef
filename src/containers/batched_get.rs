//! Batched gets: one call to each owner for each batch, with a few batches in flight at once.

use std::collections::VecDeque;

use crate::{Reply, Result, Wire, Worker};

/// The smallest batch. It is small enough to stay in the cache until its results are put in order.
const MIN_BATCH: usize = 2048;
/// The requests in a batch for each owner. With many owners, batches grow so that each call is
/// still worth making.
const BATCH_PER_OWNER: usize = 256;
const MAX_BATCHES_IN_FLIGHT: usize = 4;

struct Batch<R> {
    /// The owner of each request, in the order of the requests.
    owners: Vec<u32>,
    /// The reply of each owner that got a request.
    replies: Vec<Option<Reply<Vec<R>>>>,
}

/// Groups the requests by their owners, has `ask` send each owner its group, and returns the
/// results in the order of the requests.
#[inline]
pub(super) fn in_batches<Q, R: Wire>(
    w: &Worker,
    mut requests: impl Iterator<Item = (usize, Q)>,
    ask: impl Fn(usize, &Vec<Q>) -> Reply<Vec<R>>,
) -> Result<Vec<R>> {
    let batch_len = MIN_BATCH.max(BATCH_PER_OWNER * w.size());
    let mut results = Vec::with_capacity(requests.size_hint().0);
    let mut groups: Vec<Vec<Q>> = (0..w.size()).map(|_| Vec::new()).collect();
    let mut in_flight = VecDeque::new();
    loop {
        let owners = group_by_owner(requests.by_ref().take(batch_len), &mut groups);
        let is_last = owners.len() < batch_len;
        let send = |(owner, group): (usize, &mut Vec<Q>)| {
            let reply = (!group.is_empty()).then(|| ask(owner, group));
            group.clear();
            reply
        };
        let replies = groups.iter_mut().enumerate().map(send).collect();
        in_flight.push_back(Batch { owners, replies });
        if is_last {
            in_flight.into_iter().try_for_each(|batch| batch.receive(&mut results))?;
            return Ok(results);
        }
        // The other workers may be waiting for this worker's replies.
        w.flush();
        w.poll();
        if in_flight.len() == MAX_BATCHES_IN_FLIGHT {
            in_flight.pop_front().expect("there are several").receive(&mut results)?;
        }
    }
}

#[inline]
fn group_by_owner<Q>(
    requests: impl Iterator<Item = (usize, Q)>,
    groups: &mut [Vec<Q>],
) -> Vec<u32> {
    let place = |(owner, request): (usize, Q)| {
        groups[owner].push(request);
        owner as u32
    };
    requests.map(place).collect()
}

impl<R: Wire> Batch<R> {
    fn receive(self, results: &mut Vec<R>) -> Result<()> {
        let wait = |reply: Option<Reply<Vec<R>>>| {
            Ok(reply.map(Reply::wait).transpose()?.unwrap_or_default().into_iter())
        };
        let mut groups = self.replies.into_iter().map(wait).collect::<Result<Vec<_>>>()?;
        let groups = &mut groups[..];
        let next = |&owner: &u32| groups[owner as usize].next().expect("each question is answered");
        results.extend(self.owners.iter().map(next));
        Ok(())
    }
}
