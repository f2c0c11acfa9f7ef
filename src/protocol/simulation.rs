//! Credit, quiescence and phases together, on simulated lanes with seeded random delays.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::butterfly::{Butterfly, Stage, Step};
use super::credit::Window;
use super::quiescence::{Detector, Tally, Verdict};

const PHASES: u32 = 4;

#[derive(Clone, Copy)]
enum Content {
    Call { depth: u32, bytes: usize },
    Message(Tally),
}

#[derive(Clone, Copy)]
struct Packet {
    content: Content,
    phase: u32,
}

impl Packet {
    fn bytes(self) -> usize {
        if let Content::Call { bytes, .. } = self.content { bytes } else { 45 }
    }
}

enum Event {
    Enter,
    Arrive { from: usize, credit: u32, packet: Option<Packet> },
}

#[derive(Default)]
struct Lane {
    backlog: VecDeque<Packet>,
    in_flight: u32,
    /// The credit that the sender of this lane has yet to return to the opposite lane.
    pending_credit: u32,
    last_arrival: u64,
}

struct SimulatedWorker {
    phase: u32,
    tally: Tally,
    detector: Detector,
    /// The current wave: its remaining steps, whether the first one's message was sent, and the sum
    /// so far.
    wave: Option<(VecDeque<Step>, bool, Tally)>,
    messages: VecDeque<(usize, Tally)>,
    held: Vec<(usize, Packet)>,
}

struct Simulation {
    random: fastrand::Rng,
    window: Window,
    workers: Vec<SimulatedWorker>,
    lanes: HashMap<(usize, usize), Lane>,
    events: BTreeMap<(u64, u64), (usize, Event)>,
    now: u64,
    scheduled: u64,
    /// The number of calls that were made and have not run, by phase.
    outstanding: [u64; PHASES as usize],
    trusts_one_wave: bool,
    ended_early: bool,
    stalls: u64,
}

impl Simulation {
    fn run(workers: usize, seed: u64, trusts_one_wave: bool) -> Self {
        let tally = Tally { started: Tally::ORIGIN, finished: Tally::ORIGIN };
        let worker = |_| SimulatedWorker {
            phase: 0,
            tally,
            detector: Detector::default(),
            wave: None,
            messages: VecDeque::new(),
            held: Vec::new(),
        };
        let mut simulation = Self {
            random: fastrand::Rng::with_seed(seed),
            window: Window::new(Some(4096), workers),
            workers: (0..workers).map(worker).collect(),
            lanes: HashMap::new(),
            events: BTreeMap::new(),
            now: 0,
            scheduled: 0,
            outstanding: Default::default(),
            trusts_one_wave,
            ended_early: false,
            stalls: 0,
        };
        (0..workers).for_each(|me| simulation.begin_phase(me));
        while let Some(((time, _), (me, event))) =
            simulation.events.pop_first().filter(|_| !simulation.ended_early)
        {
            assert!(simulation.scheduled < 20_000_000, "the waves never end");
            simulation.now = time;
            simulation.handle(me, event);
        }
        simulation
    }

    /// Returns a random delay. It is mostly short, and now and then long enough for whole waves to
    /// pass.
    fn delay(&mut self) -> u64 {
        let scale = [10, 10, 10, 30, 100, 1000][self.random.usize(..6)];
        1 + self.random.u64(..scale)
    }

    fn schedule(&mut self, time: u64, me: usize, event: Event) {
        self.scheduled += 1;
        self.events.insert((time, self.scheduled), (me, event));
    }

    /// Makes a worker's calls, and schedules its barrier. Phase 2 has no calls, so its barrier
    /// relies on the wave before.
    fn begin_phase(&mut self, me: usize) {
        if self.workers[me].phase != 2 && self.random.usize(..self.workers.len()) < 8 {
            let to = self.random.usize(..self.workers.len());
            let burst = if self.random.u8(..4) == 0 { 20 } else { 1 };
            (0..burst).for_each(|_| self.call(me, to, 6));
        }
        let time = self.now + self.delay();
        self.schedule(time, me, Event::Enter);
    }

    fn call(&mut self, me: usize, to: usize, depth: u32) {
        let worker = &mut self.workers[me];
        worker.tally.started = worker.tally.started.wrapping_add(1);
        self.outstanding[worker.phase as usize] += 1;
        let bytes = self.random.usize(1..=self.window.max_packet_bytes());
        self.send(me, to, Content::Call { depth, bytes });
    }

    fn send(&mut self, me: usize, to: usize, content: Content) {
        let packet = Packet { content, phase: self.workers[me].phase };
        self.lanes.entry((me, to)).or_default().backlog.push_back(packet);
        self.drain(me, to);
    }

    fn drain(&mut self, me: usize, to: usize) {
        loop {
            let lane = self.lanes.entry((me, to)).or_default();
            let Some(&packet) = lane.backlog.front() else { return };
            let cost = self.window.cost(packet.bytes());
            if !self.window.admits(lane.in_flight, cost) {
                return self.stalls += 1;
            }
            lane.in_flight += cost;
            assert!(lane.in_flight <= 4096);
            lane.backlog.pop_front();
            self.transmit(me, to, Some(packet));
        }
    }

    fn transmit(&mut self, me: usize, to: usize, packet: Option<Packet>) {
        let time = self.now + self.delay();
        let lane = self.lanes.entry((me, to)).or_default();
        lane.last_arrival = lane.last_arrival.max(time);
        let (time, credit) = (lane.last_arrival, std::mem::take(&mut lane.pending_credit));
        self.schedule(time, to, Event::Arrive { from: me, credit, packet });
    }

    fn handle(&mut self, me: usize, event: Event) {
        match event {
            Event::Enter => self.start_wave(me),
            Event::Arrive { from, credit, packet } => {
                self.lanes.entry((me, from)).or_default().in_flight -= credit;
                self.drain(me, from);
                packet.into_iter().for_each(|packet| self.take(me, from, packet));
            }
        }
        self.advance(me);
    }

    fn take(&mut self, me: usize, from: usize, packet: Packet) {
        if packet.phase % 2 != self.workers[me].phase % 2 {
            return self.workers[me].held.push((from, packet));
        }
        assert_eq!(packet.phase, self.workers[me].phase, "one bit did not tell the phases apart");
        match packet.content {
            Content::Message(tally) => self.workers[me].messages.push_back((from, tally)),
            Content::Call { depth, .. } => {
                for _ in 0..if depth == 0 { 0 } else { self.random.u8(..3) } {
                    let to = self.random.usize(..self.workers.len());
                    self.call(me, to, depth - 1);
                }
                let tally = &mut self.workers[me].tally;
                tally.finished = tally.finished.wrapping_add(1);
                self.outstanding[packet.phase as usize] -= 1;
            }
        }
        let lane = self.lanes.entry((me, from)).or_default();
        lane.pending_credit += self.window.cost(packet.bytes());
        if self.window.must_return(lane.pending_credit) {
            self.transmit(me, from, None);
        }
    }

    fn start_wave(&mut self, me: usize) {
        let steps = Butterfly::new(self.workers.len(), me).steps().collect();
        self.workers[me].wave = Some((steps, false, self.workers[me].tally));
    }

    fn advance(&mut self, me: usize) {
        let Some((mut steps, mut sent, mut sum)) = self.workers[me].wave.take() else { return };
        while let Some(&step) = steps.front() {
            if step.sends && !std::mem::replace(&mut sent, true) {
                self.send(me, step.peer, Content::Message(sum));
            }
            if step.receives {
                let worker = &mut self.workers[me];
                let at = worker.messages.iter().position(|&(from, _)| from == step.peer);
                let Some((_, theirs)) = at.and_then(|at| worker.messages.remove(at)) else {
                    return worker.wave = Some((steps, sent, sum));
                };
                sum = if step.stage == Stage::Unfold { theirs } else { sum.plus(theirs) };
            }
            steps.pop_front();
            sent = false;
        }

        let worker = &mut self.workers[me];
        if worker.detector.judge(sum) != Verdict::Quiet
            && !(self.trusts_one_wave && sum.unfinished() == 0)
        {
            let time = self.now + self.delay();
            return self.schedule(time, me, Event::Enter);
        }
        self.ended_early |= self.outstanding[worker.phase as usize] > 0;
        worker.phase += 1;
        if worker.phase < PHASES && !self.ended_early {
            std::mem::take(&mut worker.held)
                .into_iter()
                .for_each(|(from, packet)| self.take(me, from, packet));
            self.begin_phase(me);
        }
    }
}

#[test]
fn barriers_are_never_early_and_never_stuck() {
    let mut stalls = 0;
    let sizes =
        (1..=9).map(|workers| (workers, 200)).chain([(33, 20), (100, 5), (1000, 1), (1024, 1)]);
    for (workers, seeds) in sizes {
        for seed in 0..seeds {
            let end = Simulation::run(workers, seed, false);
            assert!(!end.ended_early, "early, with {workers} workers and seed {seed}");
            assert!(
                end.workers.iter().all(|worker| worker.phase == PHASES),
                "stuck, with {workers} workers and seed {seed}"
            );
            stalls += end.stalls;
        }
    }
    assert!(stalls > 1000, "credit hardly ever ran out, so it was not tested");
}

/// Shows that the simulation is harsh enough to catch an early barrier.
#[test]
fn one_balanced_wave_is_not_enough() {
    assert!((0..2000).any(|seed| Simulation::run(4, seed, true).ended_early));
}
