//! Up to two multicast groups in a phase. One worker of each member rank does its part in a task.

use std::cell::Cell;
use std::rc::Rc;

use rankwire::{Buffer, ErrorKind, Group, GroupConfig, Result, Schedule, State, Worker};

use super::phase::{Phase, check_payload, payload, payload_len};

const SCHEDULES: [Schedule; 4] =
    [Schedule::BinomialPipeline, Schedule::Chain, Schedule::BinomialTree, Schedule::Sequential];
/// The most blocks in a message, which bounds the cost of a run.
const MAX_BLOCKS: usize = 6;

/// The messages that a subscription has been given.
type Inbox = State<Vec<Vec<u8>>>;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Root,
    ReceiveAhead,
    ReceiveInto,
    Subscribe,
}

/// This worker's part in one group.
#[derive(Clone)]
struct Part {
    group: Group<u8>,
    role: Role,
    /// The tag and length of each message.
    messages: Vec<(u64, usize)>,
    inbox: Inbox,
    closes: bool,
    is_done: Rc<Cell<bool>>,
}

impl Part {
    async fn run(&self, w: &Worker) -> Result<()> {
        let (group, mut replies) = (&self.group, Vec::new());
        for &(tag, len) in &self.messages {
            match self.role {
                Role::Root => replies.push(group.send(w, w.buffer_from(&payload(tag, len))?)),
                Role::ReceiveAhead => replies.push(group.receive(w)),
                Role::ReceiveInto => {
                    assert_eq!(group.next_len(w).await?, len);
                    let destination = w.buffer(len + tag as usize % 3)?;
                    check_payload(&group.receive_into(w, destination).await?, tag, len);
                }
                Role::Subscribe => {}
            }
        }
        for (reply, &(tag, len)) in replies.into_iter().zip(&self.messages) {
            check_payload(&reply.await?, tag, len);
        }
        let keep = |_: &Worker, inbox: &mut Vec<Vec<u8>>, message: Result<Buffer<u8>>| {
            inbox.push(message.unwrap().to_vec());
        };
        match self.role {
            Role::Root => group.delivered(w).await,
            Role::Subscribe => group.subscribe(w, self.inbox, keep).await,
            _ => Ok(()),
        }
    }
}

pub struct Multicasts {
    inboxes: [Inbox; 2],
    parts: Vec<Part>,
    started: usize,
}

impl Multicasts {
    pub fn new(w: &Worker) -> Result<Self> {
        let inboxes = [w.state(Vec::new())?, w.state(Vec::new())?];
        Ok(Self { inboxes, parts: Vec::new(), started: 0 })
    }

    /// Collective. Makes the phase's groups, and returns the number in which this worker has a part.
    pub fn plan(&mut self, phase: &mut Phase) -> Result<usize> {
        let (w, rng) = (phase.w, &mut phase.common);
        self.started = 0;
        for &inbox in &self.inboxes[..[0, 0, 1, 2][rng.usize(..4)]] {
            let mut ranks: Vec<_> = (0..w.ranks()).collect();
            rng.shuffle(&mut ranks);
            ranks.truncate(rng.usize(1..=w.ranks()).max(rng.usize(1..=w.ranks())));
            let (root, closer) = (ranks[rng.usize(..ranks.len())], ranks[rng.usize(..ranks.len())]);
            let messages: Vec<_> =
                (0..rng.usize(1..=3)).map(|_| (rng.u64(..), payload_len(rng))).collect();
            let longest = messages.iter().map(|&(_, len)| len).fold(1, usize::max);
            let config = GroupConfig::new(ranks.clone())
                .root(root)
                .block_bytes(longest.div_ceil(rng.usize(1..=MAX_BLOCKS)))
                .schedule(SCHEDULES[rng.usize(..SCHEDULES.len())]);
            let group = phase.ledger.collective(w, || w.group(config))?;
            for rank in ranks {
                let role = [Role::ReceiveAhead, Role::ReceiveInto, Role::Subscribe][rng.usize(..3)];
                if (rank, rng.usize(..w.workers())) == (w.rank(), w.index()) {
                    self.parts.push(Part {
                        group: group.clone(),
                        role: if rank == root { Role::Root } else { role },
                        messages: messages.clone(),
                        inbox,
                        closes: rank == closer,
                        is_done: Rc::default(),
                    });
                }
            }
        }
        Ok(self.parts.len())
    }

    /// Starts a part. The body must not wait for it: another member may be held in a collective.
    pub fn step(&mut self, phase: &Phase) {
        let part = self.parts[self.started].clone();
        self.started += 1;
        drop(phase.w.spawn(async move |w| {
            part.run(w).await.unwrap();
            part.is_done.set(true);
        }));
    }

    pub fn check_quiescent(&self) {
        assert!(self.parts.iter().all(|part| part.is_done.get()), "a task outlasted the barrier");
    }

    /// Waits for the messages of subscriptions, which a barrier does not do, and checks them.
    pub fn check_subscriptions(&self, w: &Worker) -> Result<()> {
        for Part { group, messages, inbox, .. } in
            self.parts.iter().filter(|part| part.role == Role::Subscribe)
        {
            w.wait_until(|| inbox.with(w, |inbox| inbox.len() >= messages.len()))?;
            group.unsubscribe(w).wait()?;
            let expected = messages.iter().map(|&(tag, len)| payload(tag, len));
            assert!(inbox.with(w, std::mem::take).into_iter().eq(expected), "in {group:?}");
        }
        Ok(())
    }

    /// Closes the groups that this worker is to close. All members must have done their parts.
    pub fn close(&mut self, w: &Worker) -> Result<()> {
        for Part { group, role, .. } in self.parts.drain(..).filter(|part| part.closes) {
            group.close(w).wait()?;
            let late = match role {
                Role::Root => group.send(w, w.buffer(1)?),
                _ => group.receive(w),
            };
            assert_eq!(late.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        }
        Ok(())
    }
}
