//! Batched gets: one call to each owner for each batch, with a few batches under way at once.

use std::collections::VecDeque;

use crate::{Reply, Result, Wire, Worker};

/// Small enough that a batch stays in the cache until its answers are put in order.
const MIN_BATCH: usize = 2048;
/// With many owners, batches grow so that each call is still worth making.
const BATCH_PER_OWNER: usize = 256;
const BATCHES_UNDER_WAY: usize = 4;

struct Batch<R> {
    /// Of each question, in the order asked.
    owners: Vec<u32>,
    /// By owner.
    replies: Vec<Option<Reply<Vec<R>>>>,
}

/// Sorts the questions by their owners, has `ask` send each owner its share, and returns the
/// answers in the order of the questions.
#[inline]
pub(super) fn in_batches<Q, R: Wire>(
    w: &Worker,
    mut questions: impl Iterator<Item = (usize, Q)>,
    ask: impl Fn(usize, &Vec<Q>) -> Reply<Vec<R>>,
) -> Result<Vec<R>> {
    let batch_len = MIN_BATCH.max(BATCH_PER_OWNER * w.size());
    let mut answers = Vec::with_capacity(questions.size_hint().0);
    let mut shares: Vec<Vec<Q>> = (0..w.size()).map(|_| Vec::new()).collect();
    let mut under_way = VecDeque::new();
    loop {
        let owners = sort_by_owner(questions.by_ref().take(batch_len), &mut shares);
        let is_last = owners.len() < batch_len;
        let send = |(owner, share): (usize, &mut Vec<Q>)| {
            let reply = (!share.is_empty()).then(|| ask(owner, share));
            share.clear();
            reply
        };
        let replies = shares.iter_mut().enumerate().map(send).collect();
        under_way.push_back(Batch { owners, replies });
        if is_last {
            under_way.into_iter().try_for_each(|batch| batch.receive(&mut answers))?;
            return Ok(answers);
        }
        // The other workers may be waiting for this one's answers.
        w.flush();
        w.poll();
        if under_way.len() == BATCHES_UNDER_WAY {
            under_way.pop_front().expect("there are several").receive(&mut answers)?;
        }
    }
}

#[inline]
fn sort_by_owner<Q>(
    questions: impl Iterator<Item = (usize, Q)>,
    shares: &mut [Vec<Q>],
) -> Vec<u32> {
    let place = |(owner, question): (usize, Q)| {
        shares[owner].push(question);
        owner as u32
    };
    questions.map(place).collect()
}

impl<R: Wire> Batch<R> {
    fn receive(self, answers: &mut Vec<R>) -> Result<()> {
        let wait = |reply: Option<Reply<Vec<R>>>| {
            Ok(reply.map(Reply::wait).transpose()?.unwrap_or_default().into_iter())
        };
        let mut shares = self.replies.into_iter().map(wait).collect::<Result<Vec<_>>>()?;
        let shares = &mut shares[..];
        let next = |&owner: &u32| shares[owner as usize].next().expect("each question is answered");
        answers.extend(self.owners.iter().map(next));
        Ok(())
    }
}
