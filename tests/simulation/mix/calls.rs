//! Chains of calls among workers and service threads, in which each hop is of a random kind.

use std::sync::Arc;

use fastrand::Rng;
use rankwire::{Buffer, Parcel, Ref, Reply, Result, State, Targets, View, Worker};
use serde::{Deserialize, Serialize};

use super::ledger::{Ledger, Origin, Records, Stamp};
use super::phase::{Phase, check_payload, payload, payload_len};

/// How a hop is made. Its target starts the next hop, unless the variant says otherwise.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Kind {
    Send,
    TrySend,
    Ref,
    View,
    Buffer,
    Call,
    /// A call whose handler awaits another before it goes on.
    Async,
    /// A call with a buffer as its reply. The sender's callback goes on.
    Callback,
    /// A call that a local task makes and awaits. The task goes on.
    Task,
    /// A call to a helper of the target's rank. The sender's callback goes on.
    Helper,
    /// A `send_all` that has the hop's target among its targets.
    SendAll,
    CallAll,
}

const KINDS: [Kind; 12] = {
    use Kind::*;
    [Send, TrySend, Ref, View, Buffer, Call, Async, Callback, Task, Helper, SendAll, CallAll]
};

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Hop {
    kind: Kind,
    to: usize,
    tag: u64,
    /// The length of the payload, and of the reply if there is one.
    len: usize,
    /// The number of sends that fill the lane ahead of the hop.
    burst: usize,
}

impl Hop {
    fn draw(w: &Worker, rng: &mut Rng, busiest: usize) -> Self {
        let kind = KINDS[rng.usize(..KINDS.len())];
        let to = match rng.usize(..w.size() + w.ranks()) {
            _ if rng.u8(0..3) == 0 => busiest,
            to => to,
        };
        let to = if kind == Kind::Helper { w.service_of(w.rank_of(to)) } else { to };
        let burst = if rng.u8(0..16) == 0 { rng.usize(20..40) } else { 0 };
        Self { kind, to, tag: rng.u64(..), len: payload_len(rng), burst }
    }

    /// Returns the targets of a call to many, and their ids.
    fn targets(self, w: &Worker) -> (Targets, Vec<usize>) {
        let (ranks, index) = (0..w.ranks(), self.to % w.workers());
        if self.to >= w.size() {
            (Targets::Services, ranks.map(|rank| w.service_of(rank)).collect())
        } else if self.tag.is_multiple_of(2) {
            (Targets::Workers, (0..w.size()).collect())
        } else {
            (Targets::WorkerOfEachRank(index), ranks.map(|r| r * w.workers() + index).collect())
        }
    }

    /// Returns the id of the thread that runs each call of the hop.
    fn arrivals(self, w: &Worker) -> Vec<usize> {
        let mut ids = vec![self.to; self.burst];
        match self.kind {
            Kind::SendAll | Kind::CallAll => ids.extend(self.targets(w).1),
            _ => ids.push(self.to),
        }
        ids
    }
}

/// The hops of a chain that are still to come, with the next one last.
#[derive(Clone, Serialize, Deserialize)]
struct Chain {
    ledger: Ledger,
    /// A state that holds each rank's number.
    rank: State<Arc<usize>>,
    phase: usize,
    epoch: u32,
    hops: Vec<Hop>,
}

/// The argument of a hop's call, apart from the payload.
#[derive(Clone, Serialize, Deserialize)]
struct Head {
    stamp: Stamp,
    hop: Hop,
    rest: Chain,
}

/// A call with its payload in the serde value.
type Owned = (Head, Vec<u8>);

fn record(w: &Worker, Head { stamp, hop, rest }: &Head, bytes: &[u8]) {
    check_payload(bytes, hop.tag, hop.len);
    rest.ledger.receive(w, *stamp);
    rest.ledger.add_arrival(w, rest.phase, hop.tag);
}

fn arrive(w: &Worker, (head, bytes): (Head, &[u8])) {
    record(w, &head, bytes);
    if w.id() == head.hop.to {
        head.rest.go_on(w);
    }
}

fn arrive_owned(w: &Worker, rank: &mut Arc<usize>, (head, bytes): Owned) {
    assert_eq!(**rank, w.rank());
    arrive(w, (head, &bytes));
}

/// Records a call after which the caller goes on, and returns the payload as a buffer.
fn echo(w: &Worker, (head, bytes): (Head, &[u8])) -> Buffer<u8> {
    record(w, &head, bytes);
    w.buffer_from(bytes).unwrap()
}

impl Chain {
    /// Makes the next hop, if there is one, from a handler, a callback or a task.
    fn go_on(self, w: &Worker) {
        if let Some((hop, reply)) = self.advance(w, Origin::Handler) {
            reply.then(move |_, bytes| check_payload(&bytes.unwrap(), hop.tag, hop.len));
        }
    }

    /// Makes the next hop. Returns its reply if that is left for the caller to check.
    fn advance(mut self, w: &Worker, origin: Origin) -> Option<(Hop, Reply<Vec<u8>>)> {
        let hop = self.hops.pop()?;
        for _ in 0..hop.burst {
            let filler = Hop { kind: Kind::View, len: 150, ..hop };
            Self { hops: Vec::new(), ..self }.send(w, origin, filler);
        }
        if hop.kind == Kind::Task {
            drop(w.spawn(async move |w| {
                let stamp = self.ledger.begin_send(w, Some(hop.to), Origin::Handler, self.epoch);
                let (head, bytes) =
                    (Head { stamp, hop, rest: self.clone() }, payload(hop.tag, hop.len));
                let reply = w.call(hop.to, echo, View(head, &bytes[..]));
                self.ledger.end_send(w, stamp);
                check_payload(&reply.await.unwrap(), hop.tag, hop.len);
                self.go_on(w);
            }));
            return None;
        }
        if hop.kind == Kind::Helper {
            let help = |records: &Records, (phase, hop): (usize, Hop)| {
                records.add_helper_arrival(phase, hop.tag);
                payload(hop.tag, hop.len)
            };
            let reply = self.ledger.0.call_helper(w, w.rank_of(hop.to), help, (self.phase, hop));
            reply.then(move |w, bytes| {
                check_payload(&bytes.unwrap(), hop.tag, hop.len);
                self.go_on(w);
            });
            return None;
        }
        self.send(w, origin, hop).map(|reply| (hop, reply))
    }

    /// Makes one stamped call, which carries the rest of the chain.
    fn send(mut self, w: &Worker, origin: Origin, hop: Hop) -> Option<Reply<Vec<u8>>> {
        let (ledger, rank, Hop { to, tag, len, .. }) = (self.ledger, self.rank, hop);
        let is_to_many = matches!(hop.kind, Kind::SendAll | Kind::CallAll);
        let stamp = ledger.begin_send(w, (!is_to_many).then_some(to), origin, self.epoch);
        self.epoch = stamp.epoch;
        let (head, bytes) = (Head { stamp, hop, rest: self.clone() }, payload(tag, len));
        let mut reply = None;
        match hop.kind {
            Kind::Send => rank.send(w, to, arrive_owned, (head, bytes)),
            Kind::TrySend => {
                if let Err(refused) = rank.try_send(w, to, arrive_owned, (head, bytes)) {
                    rank.send(w, to, arrive_owned, refused);
                }
            }
            Kind::Ref => rank.send(w, to, arrive_owned, Ref(&(head, bytes))),
            Kind::View => w.send(to, arrive, View(head, &bytes[..])),
            Kind::Buffer => {
                let unpack = |w: &Worker, Parcel(head, buffer): Parcel<Head, Buffer<u8>>| {
                    arrive(w, (head, &buffer))
                };
                w.send(to, unpack, Parcel(head, w.buffer_from(&bytes).unwrap()));
            }
            Kind::Call => {
                let answer = |w: &Worker, _: &mut Arc<usize>, (head, bytes): (Head, &[u8])| {
                    arrive(w, (head, bytes));
                    bytes.to_vec()
                };
                reply = Some(rank.call(w, to, answer, View(head, &bytes[..])));
            }
            Kind::Async => {
                let answer = async |w: &Worker, (head, bytes): Owned| {
                    record(w, &head, &bytes);
                    let other = head.hop.tag as usize % (w.size() + w.ranks());
                    assert_eq!(w.call(other, |w, ()| w.id(), ()).await?, other);
                    head.rest.go_on(w);
                    Ok(bytes)
                };
                reply = Some(w.call_async(to, answer, (head, bytes)));
            }
            Kind::Callback => w.call(to, echo, View(head, &bytes[..])).then(move |w, buffer| {
                check_payload(&buffer.unwrap(), tag, len);
                self.go_on(w);
            }),
            Kind::SendAll => w.send_all(hop.targets(w).0, arrive, View(head, &bytes[..])),
            Kind::CallAll => {
                let answer = |w: &Worker, call: (Head, &[u8])| {
                    arrive(w, call);
                    w.id()
                };
                let (targets, ids) = hop.targets(w);
                w.call_all(targets, answer, View(head, &bytes[..]))
                    .then(move |_, results| assert_eq!(results.unwrap(), ids));
            }
            Kind::Task | Kind::Helper => unreachable!("`advance` makes these"),
        }
        ledger.end_send(w, stamp);
        reply
    }
}

/// One worker's chains, and the model of the calls that all chains make in its rank.
pub struct Calls {
    empty: Chain,
    to_start: Vec<Vec<Hop>>,
    /// The target and tag of each call of the phase.
    expected: Vec<(usize, u64)>,
}

impl Calls {
    pub fn new(w: &Worker, ledger: Ledger) -> Result<Self> {
        let rank = w.rank_state(|| w.rank())?;
        let empty = Chain { ledger, rank, phase: 0, epoch: 0, hops: Vec::new() };
        Ok(Self { empty, to_start: Vec::new(), expected: Vec::new() })
    }

    /// Draws all workers' chains, and returns the number of this worker's, which is at least one.
    pub fn plan(&mut self, phase: &mut Phase) -> usize {
        let (w, rng) = (phase.w, &mut phase.common);
        let busiest = rng.usize(..w.size() + w.ranks());
        self.expected.clear();
        for id in 0..w.size() {
            for _ in 0..rng.usize(1..=3) {
                let len = if rng.u8(0..4) == 0 { rng.usize(2..=5) } else { 1 };
                let hops: Vec<_> = (0..len).map(|_| Hop::draw(w, rng, busiest)).collect();
                for hop in &hops {
                    self.expected.extend(hop.arrivals(w).into_iter().map(|to| (to, hop.tag)));
                }
                if id == w.id() {
                    self.to_start.push(hops);
                }
            }
        }
        self.expected.sort_unstable();
        self.to_start.len()
    }

    /// Starts a chain, from the body or from a borrow.
    pub fn step(&mut self, phase: &mut Phase) {
        let (w, hops) = (phase.w, self.to_start.pop().unwrap());
        let chain = Chain { phase: phase.number, hops, ..self.empty };
        let started = match phase.own.u8(0..5) {
            0 => self.empty.rank.with(w, |_| chain.advance(w, Origin::Handler)),
            _ => chain.advance(w, Origin::Body),
        };
        if let Some((hop, reply)) = started {
            match phase.own.u8(0..6) {
                0 => drop(reply),
                1 => phase.countdown.add(reply),
                _ => phase
                    .settle(reply, move |bytes| check_payload(&bytes.unwrap(), hop.tag, hop.len)),
            }
        }
    }

    /// Checks that each call to this worker, and to its service thread, has run exactly once.
    pub fn check(&self, phase: &Phase) {
        let w = phase.w;
        for id in [w.id()].into_iter().chain((w.index() == 0).then(|| w.service_of(w.rank()))) {
            let expected: Vec<_> =
                self.expected.iter().filter(|(to, _)| *to == id).map(|(_, tag)| *tag).collect();
            let arrivals = phase.ledger.take_arrivals(w, id, phase.number);
            assert_eq!(arrivals, expected, "the calls to {id} in phase {}", phase.number);
        }
    }
}
