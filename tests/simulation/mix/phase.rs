//! What all kinds of operations share in a phase: random choices, and the ways to take a reply.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use rankwire::{Countdown, Reply, Result, Worker};

use super::ledger::Ledger;

/// A timeout that must not fire.
const TIMEOUT: Duration = Duration::from_secs(30);

/// One worker's view of a phase.
pub struct Phase<'a> {
    pub w: &'a Worker,
    pub ledger: Ledger,
    pub number: usize,
    /// The generator from which all workers draw the same values, in the same order.
    pub common: Rng,
    /// The generator for choices that no other worker needs to know.
    pub own: Rng,
    pub countdown: Countdown,
    /// The number of callbacks and tasks that have yet to check their reply.
    unchecked: Rc<Cell<usize>>,
    /// Waits for replies that were put off, perhaps past collectives and the barrier.
    kept: Vec<Box<dyn FnOnce()>>,
}

impl<'a> Phase<'a> {
    pub fn new(w: &'a Worker, ledger: Ledger, number: usize, mut common: Rng) -> Self {
        let own = (0..w.size()).map(|_| common.fork()).collect::<Vec<_>>().swap_remove(w.id());
        let (countdown, unchecked) = (w.countdown(), Rc::default());
        Self { w, ledger, number, common, own, countdown, unchecked, kept: Vec::new() }
    }

    /// Gives a reply's result to `check`, by one of the ways to wait for it.
    pub fn settle<R: 'static>(&mut self, reply: Reply<R>, check: impl FnOnce(Result<R>) + 'static) {
        self.settle_boxed(reply, Box::new(check));
    }

    fn settle_boxed<R: 'static>(&mut self, mut reply: Reply<R>, check: Box<dyn FnOnce(Result<R>)>) {
        if self.own.u8(0..4) == 0 {
            reply = reply.timeout(TIMEOUT);
        }
        match self.own.u8(0..8) {
            0 => check(reply.wait()),
            1 => check(self.w.block_on(reply).unwrap()),
            2 | 3 => self.kept.push(Box::new(move || check(reply.wait()))),
            way => {
                let unchecked = self.unchecked.clone();
                unchecked.update(|count| count + 1);
                let check = move |result| {
                    check(result);
                    unchecked.update(|count| count - 1);
                };
                match way {
                    4 => self.countdown.add(self.w.spawn(async move |_| check(reply.await))),
                    _ => reply.then(move |_, result| check(result)),
                }
            }
        }
    }

    /// Lets the runtime make progress in one of several ways.
    pub fn progress(&mut self) -> Result<()> {
        match self.own.u8(0..8) {
            0 => self.w.poll(),
            1 => self.w.flush(),
            2 => self.w.catch_up()?,
            3 => self.countdown.sent().wait()?,
            4 => {
                self.countdown.finished().timeout(TIMEOUT).wait()?;
                assert_eq!(self.countdown.pending(), 0);
            }
            5 => self.wait_for_kept()?,
            _ => {}
        }
        Ok(())
    }

    pub fn check_quiescent(&self) {
        assert_eq!(self.unchecked.get(), 0, "callbacks or tasks outlasted the barrier");
        assert_eq!(self.countdown.pending(), 0, "a countdown outlasted the barrier");
    }

    pub fn wait_for_kept(&mut self) -> Result<()> {
        self.kept.drain(..).for_each(|wait| wait());
        self.countdown.finished().wait()
    }
}

/// Draws a payload's length in bytes. Most are small, and a few take the path of large values.
pub fn payload_len(rng: &mut Rng) -> usize {
    match rng.u8(0..100) {
        0..10 => 0,
        10..82 => rng.usize(1..100),
        82..96 => rng.usize(100..2500),
        96..99 => rng.usize(2500..10_000),
        _ => rng.usize(30_000..100_000),
    }
}

/// Returns the payload that belongs to `tag`.
pub fn payload(tag: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(tag).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn check_payload(bytes: &[u8], tag: u64, len: usize) {
    assert_eq!(bytes.len(), len, "the length of payload {tag}");
    assert!(bytes == payload(tag, len), "payload {tag} of {len} bytes is damaged");
}
