//! The seeded delays of simulated threads.
//!
//! Each seed has a temper of its own. Some keep all threads in step, and others let one fall far
//! behind, since different races need different schedules.

use std::time::Duration;

use fastrand::Rng;

/// The time between two switch points of a thread at full speed, on average.
const STEP: Duration = Duration::from_nanos(100);
/// The longest single delay. It is above the default flush interval, and far below any timeout that
/// a program would set.
const MAX_DELAY: Duration = Duration::from_millis(4);
/// A thread draws a new speed after so many steps, on average.
const STEPS_PER_SPEED: u32 = 48;

/// Returns a delay from 1 µs to [`MAX_DELAY`]. Each power of two is as likely as any other.
pub(crate) fn rare_delay(random: &mut Rng) -> Duration {
    let ceiling = MAX_DELAY / (1 << random.u32(..12));
    Duration::from_nanos(random.u64(ceiling.as_nanos() as u64 / 2..=ceiling.as_nanos() as u64))
}

/// How many times as long as at full speed a thread's steps take.
#[derive(Clone, Copy)]
pub(super) struct Slowdown(u32);

/// The source of all delays of one simulation.
pub(super) struct Delays {
    random: Rng,
    /// What a thread's slowdown is drawn from.
    slowdowns: &'static [u32],
    /// A thread offers its turn at one in so many switch points.
    switch_odds: u32,
    /// One in so many steps takes a [`rare_delay`].
    stall_odds: u32,
}

impl Delays {
    /// Draws a temper for a job of about so many `threads`.
    pub fn new(mut random: Rng, threads: usize) -> Self {
        let slowdowns: [&[u32]; 4] =
            [&[1], &[1, 1, 4, 16], &[1, 1, 1, 30, 300], &[1, 10, 100, 1000]];
        Self {
            slowdowns: slowdowns[random.usize(..4)],
            // In a large job a switch costs more, and threads overlap enough with fewer.
            switch_odds: [1, 2, 4, 8][random.usize(..4)] * (1 + threads as u32 / 128),
            stall_odds: [8, 64, 512][random.usize(..3)],
            random,
        }
    }

    pub fn slowdown(&mut self) -> Slowdown {
        Slowdown(self.slowdowns[self.random.usize(..self.slowdowns.len())])
    }

    /// Returns true if a thread must offer its turn at this switch point.
    pub fn must_switch(&mut self) -> bool {
        self.random.u32(..self.switch_odds) == 0
    }

    /// Returns how long a thread takes to go on, or to wake. Now and then its speed changes.
    pub fn step(&mut self, slowdown: &mut Slowdown) -> Duration {
        if self.random.u32(..STEPS_PER_SPEED) == 0 {
            *slowdown = self.slowdown();
        }
        if self.random.u32(..self.stall_odds) == 0 {
            return rare_delay(&mut self.random);
        }
        STEP * slowdown.0 * self.random.u32(8..=24) / 16
    }
}
