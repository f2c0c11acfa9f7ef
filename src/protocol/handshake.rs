//! The handshake that connects a queue pair on first use, over datagrams that may be lost, repeated or
//! reordered.
//!
//! Each datagram names the sender's queue pair, and the [`Step`] that the sender has reached:
//!
//! ```text
//! makes its queue pair  -- Request -->  makes its queue pair, and connects it
//! connects, may send   <--  Accept  --
//!                       --  Ready  -->  may send
//! ```
//!
//! So an end sends only once it knows that the other can receive. It repeats its `Request` or `Accept`
//! until it hears of a later step. The ends have no roles: if both begin at once, each answers the
//! other's `Request` with an `Accept`, for the queue pair that it already has.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

/// The mean pause after a datagram. It doubles with each attempt, up to the second value.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// The attempts before a peer may count as silent. Time alone does not tell, since this rank may have
/// been suspended.
const MIN_ATTEMPTS: u32 = 8;
/// The most requests of a rank that wait for an answer, so that the answers find receives.
const MAX_REQUESTS: usize = 32;

/// One of the connections to a rank. Both ends give it the same `nth`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnectionId {
    pub peer: usize,
    pub nth: usize,
}

/// How far the sender of a datagram has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Its queue pair exists.
    Request,
    /// Its queue pair is connected, and so can receive.
    Accept,
    /// It also knows that of the other end.
    Ready,
}

/// What one end of a connection tells the other: its queue pair, and the memory that probes may write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Contact {
    pub sink_address: u64,
    pub sink_key: u32,
    pub queue_pair: u32,
}

/// A datagram of the handshake.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Datagram {
    job: u64,
    contact: Contact,
    from: u32,
    to: u32,
    nth: u32,
    step: u32,
}

/// The two numbers that tell a rank's datagrams from those that were meant for an earlier owner of its
/// address.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    /// A random number that all ranks of the job share.
    pub job: u64,
    pub rank: usize,
}

impl Identity {
    /// Makes this rank's datagram about its end of the connection `id`.
    pub fn encode(self, id: ConnectionId, step: Step, contact: Contact) -> Datagram {
        let (from, to) = (self.rank as u32, id.peer as u32);
        Datagram { job: self.job, contact, from, to, nth: id.nth as u32, step: step as u32 }
    }

    /// Returns a datagram's connection, step and contact, or `None` if it is not for this rank.
    pub fn decode(self, bytes: &[u8]) -> Option<(ConnectionId, Step, Contact)> {
        let Datagram { job, contact, from, to, nth, step } =
            bytemuck::try_pod_read_unaligned(bytes).ok()?;
        let step = *[Step::Request, Step::Accept, Step::Ready].get(step as usize)?;
        let id = ConnectionId { peer: from as usize, nth: nth as usize };
        (job == self.job && to as usize == self.rank).then_some((id, step, contact))
    }
}

/// What a rank does about a datagram, in this order.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Reaction {
    /// Connect the local queue pair to the one that the datagram names.
    pub connect: bool,
    pub answer: Option<Step>,
    /// Let the rank's threads send.
    pub open: bool,
}

/// What a rank does because time has passed.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Due {
    Send(Step),
    /// The peer has been silent for so long, and the handshake is abandoned.
    GiveUp(Duration),
}

/// A datagram that is repeated until it has an answer.
struct Unanswered {
    step: Step,
    since: Duration,
    attempts: u32,
    next_attempt: Duration,
}

/// One rank's handshakes. A connection that nobody has asked for takes no memory. Times count from any
/// fixed moment.
pub(crate) struct Handshakes {
    /// The connections that wait for their turn to send a request.
    queued: VecDeque<ConnectionId>,
    unanswered: BTreeMap<ConnectionId, Unanswered>,
    open: BTreeSet<ConnectionId>,
    abandoned: BTreeSet<ConnectionId>,
    time_limit: Duration,
    /// Varies the pauses, so that ranks whose datagrams overran one peer do not repeat them together.
    jitter: fastrand::Rng,
}

impl Handshakes {
    /// A peer has `time_limit` to answer. `seed` should differ between the ranks.
    pub fn new(time_limit: Duration, seed: u64) -> Self {
        let (queued, unanswered, open, abandoned) = Default::default();
        let jitter = fastrand::Rng::with_seed(seed);
        Self { queued, unanswered, open, abandoned, time_limit, jitter }
    }

    /// Asks for a connection, unless its handshake has begun. `take_due` then returns its request.
    pub fn begin(&mut self, id: ConnectionId) {
        self.queued.push_back(id);
    }

    /// Ends a handshake that cannot succeed. Its datagrams are ignored from now on.
    pub fn abandon(&mut self, id: ConnectionId) {
        self.unanswered.remove(&id);
        self.abandoned.insert(id);
    }

    /// Takes a datagram in which the peer says that it has reached the step `theirs`.
    pub fn receive(&mut self, id: ConnectionId, theirs: Step, now: Duration) -> Reaction {
        if self.abandoned.contains(&id) {
            return Reaction::default();
        }
        let unanswered = self.unanswered.get(&id).map(|unanswered| unanswered.step);
        match (unanswered.or(self.open.contains(&id).then_some(Step::Ready)), theirs) {
            (None | Some(Step::Request), Step::Request) => {
                let next_attempt = now + pause(1, &mut self.jitter);
                let accept =
                    Unanswered { step: Step::Accept, since: now, attempts: 1, next_attempt };
                self.unanswered.insert(id, accept);
                Reaction { connect: true, answer: Some(Step::Accept), open: false }
            }
            (Some(Step::Accept), Step::Request) => {
                Reaction { answer: Some(Step::Accept), ..Reaction::default() }
            }
            (Some(mine @ (Step::Request | Step::Accept)), Step::Accept)
            | (Some(mine @ Step::Accept), Step::Ready) => {
                self.unanswered.remove(&id);
                self.open.insert(id);
                let answer = (theirs == Step::Accept).then_some(Step::Ready);
                Reaction { connect: mine == Step::Request, answer, open: true }
            }
            (Some(Step::Ready), Step::Accept) => {
                Reaction { answer: Some(Step::Ready), ..Reaction::default() }
            }
            // A late copy, or an answer to something that this rank never sent.
            _ => Reaction::default(),
        }
    }

    /// Returns all that is due at `now`. Call it after `begin` and `receive`, and at `next_due`.
    pub fn take_due(&mut self, now: Duration) -> Vec<(ConnectionId, Due)> {
        let mut due = Vec::new();
        let is_silent = |_: &ConnectionId, each: &mut Unanswered| {
            each.next_attempt <= now
                && each.attempts >= MIN_ATTEMPTS
                && now - each.since >= self.time_limit
        };
        for (id, silent) in self.unanswered.extract_if(.., is_silent) {
            self.abandoned.insert(id);
            due.push((id, Due::GiveUp(now - silent.since)));
        }
        self.start_requests(now);
        for (&id, each) in self.unanswered.iter_mut().filter(|(_, each)| each.next_attempt <= now) {
            each.attempts += 1;
            each.next_attempt = now + pause(each.attempts, &mut self.jitter);
            due.push((id, Due::Send(each.step)));
        }
        due
    }

    /// The time at which something is due next, if no datagram comes.
    pub fn next_due(&self) -> Option<Duration> {
        self.unanswered.values().map(|each| each.next_attempt).min()
    }

    /// Makes the requests of queued connections due, as far as there is room for them.
    fn start_requests(&mut self, now: Duration) {
        let mut requests =
            self.unanswered.values().filter(|each| each.step == Step::Request).count();
        while requests < MAX_REQUESTS
            && let Some(id) = self.queued.pop_front()
        {
            let has_ended = self.open.contains(&id) || self.abandoned.contains(&id);
            if !has_ended && !self.unanswered.contains_key(&id) {
                let request =
                    Unanswered { step: Step::Request, since: now, attempts: 0, next_attempt: now };
                self.unanswered.insert(id, request);
                requests += 1;
            }
        }
    }
}

/// The pause after so many attempts.
fn pause(attempts: u32, jitter: &mut fastrand::Rng) -> Duration {
    let mean = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(attempts - 1)).min(MAX_PAUSE);
    mean.mul_f64(0.75 + jitter.f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: ConnectionId = ConnectionId { peer: 1, nth: 0 };
    const MILLISECOND: Duration = Duration::from_millis(1);

    /// Ranks on a network that loses, repeats and delays datagrams.
    struct Job {
        ranks: Vec<Handshakes>,
        random: fastrand::Rng,
        loss: f64,
        now: Duration,
        /// Each datagram with its time of arrival and its target.
        in_flight: Vec<(Duration, usize, Datagram)>,
        /// The ends that are connected and that are open, each as its rank and its id there.
        connected: BTreeSet<(usize, ConnectionId)>,
        open: BTreeSet<(usize, ConnectionId)>,
    }

    fn other_end((rank, id): (usize, ConnectionId)) -> (usize, ConnectionId) {
        (id.peer, ConnectionId { peer: rank, ..id })
    }

    impl Job {
        fn new(ranks: u64, loss: f64, seed: u64) -> Self {
            let ranks =
                (0..ranks).map(|rank| Handshakes::new(Duration::MAX, seed + rank)).collect();
            let (now, in_flight, connected, open) = Default::default();
            let random = fastrand::Rng::with_seed(seed);
            Self { ranks, random, loss, now, in_flight, connected, open }
        }

        fn send(&mut self, rank: usize, id: ConnectionId, step: Step) {
            let datagram = Identity { job: 7, rank }.encode(id, step, Contact::default());
            for _ in 0..self.random.usize(1..=2) {
                let arrival = self.now + MILLISECOND * self.random.u32(0..60);
                if self.random.f64() >= self.loss {
                    self.in_flight.push((arrival, id.peer, datagram));
                }
            }
        }

        fn deliver(&mut self, rank: usize, datagram: Datagram) {
            let identity = Identity { job: 7, rank };
            let (id, step, _) = identity.decode(bytemuck::bytes_of(&datagram)).unwrap();
            let Reaction { connect, answer, open } = self.ranks[rank].receive(id, step, self.now);
            assert!(!connect || self.connected.insert((rank, id)), "connected twice");
            answer.into_iter().for_each(|step| self.send(rank, id, step));
            if open {
                let ends = [(rank, id), other_end((rank, id))];
                assert!(ends.iter().all(|end| self.connected.contains(end)), "opened too early");
                assert!(self.open.insert((rank, id)), "opened twice");
            }
        }

        /// Goes on to the next event. Returns false if there is none.
        fn step(&mut self) -> bool {
            for rank in 0..self.ranks.len() {
                for (id, due) in self.ranks[rank].take_due(self.now) {
                    let Due::Send(step) = due else { panic!("there is no time limit") };
                    self.send(rank, id, step);
                }
            }
            let timers = self.ranks.iter().filter_map(Handshakes::next_due);
            let Some(next) = timers.chain(self.in_flight.iter().map(|each| each.0)).min() else {
                return false;
            };
            self.now = next;
            let arrived = Vec::from_iter(self.in_flight.extract_if(.., |each| each.0 <= next));
            arrived.into_iter().for_each(|(_, rank, datagram)| self.deliver(rank, datagram));
            true
        }
    }

    #[test]
    fn what_is_asked_for_opens_once_at_both_ends_whatever_the_network_does() {
        for seed in 0..600 {
            let mut job = Job::new(3, [0.0, 0.3, 0.8][seed as usize % 3], seed);
            let mut wanted = BTreeSet::new();
            for _ in 0..6 {
                let rank = job.random.usize(0..3);
                let peer = (rank + job.random.usize(1..3)) % 3;
                let mine = (rank, ConnectionId { peer, nth: job.random.usize(0..2) });
                let ends = [mine, other_end(mine)];
                wanted.extend(ends);
                for &(rank, id) in &ends[..job.random.usize(1..=2)] {
                    job.ranks[rank].begin(id);
                    (0..job.random.usize(0..3)).for_each(|_| _ = job.step());
                }
            }
            assert!((0..10_000).any(|_| !job.step()), "seed {seed} never falls silent");
            assert_eq!((&job.open, &job.connected), (&wanted, &wanted), "seed {seed}");
        }
    }

    #[test]
    fn a_rank_that_wants_many_connections_asks_for_a_few_at_a_time() {
        let mut job = Job::new(101, 0.0, 0);
        (1..=100).for_each(|peer| job.ranks[0].begin(ConnectionId { peer, nth: 0 }));
        assert_eq!(job.ranks[0].take_due(Duration::ZERO).len(), MAX_REQUESTS);
        while job.step() {}
        assert_eq!(job.open.len(), 200);
    }

    #[test]
    fn a_silent_peer_is_given_up_after_the_time_limit_and_enough_attempts() {
        let limit = Duration::from_secs(60);
        // Returns the attempts and the time, on a rank that wakes so much too late each time.
        let give_up = |lateness| {
            let (mut rank, mut now, mut attempts) = (Handshakes::new(limit, 0), Duration::ZERO, 0);
            rank.begin(ID);
            while rank.take_due(now) == [(ID, Due::Send(Step::Request))] {
                (now, attempts) = (rank.next_due().unwrap() + lateness, attempts + 1);
            }
            assert_eq!(rank.next_due(), None);
            assert_eq!(rank.receive(ID, Step::Request, now), Reaction::default());
            (attempts, now)
        };
        let (attempts, time) = give_up(Duration::ZERO);
        assert!((55..80).contains(&attempts) && (limit..limit + 2 * MAX_PAUSE).contains(&time));
        assert_eq!(give_up(10 * limit).0, MIN_ATTEMPTS);
    }

    #[test]
    fn stray_datagrams_change_nothing() {
        let contact = Contact { sink_address: 7, sink_key: 8, queue_pair: 9 };
        let datagram = Identity { job: 7, rank: 1 }.encode(
            ConnectionId { peer: 0, ..ID },
            Step::Accept,
            contact,
        );
        let (bytes, me) = (bytemuck::bytes_of(&datagram), Identity { job: 7, rank: 0 });
        assert_eq!(me.decode(bytes), Some((ID, Step::Accept, contact)));
        assert_eq!(Identity { job: 8, ..me }.decode(bytes), None);
        assert_eq!(Identity { rank: 2, ..me }.decode(bytes), None);
        assert_eq!(me.decode(&bytes[1..]), None);
        assert_eq!(me.decode(bytemuck::bytes_of(&Datagram { step: 3, ..datagram })), None);

        let mut rank = Handshakes::new(Duration::MAX, 0);
        for step in [Step::Accept, Step::Ready] {
            assert_eq!(rank.receive(ID, step, Duration::ZERO), Reaction::default());
        }
    }
}
