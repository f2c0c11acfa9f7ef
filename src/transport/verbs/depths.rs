//! The sizes of a rank's queues, within the limits of its device.
//!
//! A completion queue has room for every request that could end in it: all receives of its poller, and
//! all sends of its queue pairs, since after an error unsignalled sends complete too.

use crate::error::{Error, Result};
use crate::memory::locked_memory;

const SEND_DEPTH: usize = 128;
const MIN_SEND_DEPTH: usize = 4;
/// The bytes that an entry of a send queue and of a receive queue pin, with their completions. These
/// are mlx5's, which rounds each queue up to a power of two.
const SEND_ENTRY_BYTES: usize = 512 + 128;
const RECEIVE_ENTRY_BYTES: usize = 64 + 128;
/// The queue pairs of a poller's first completion queue, where they are made on first use.
const FIRST_SHARERS: usize = 64;

/// A rank's limits: its share of the device's queue pairs, the entries of each kind of queue, and its
/// locked memory.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub queue_pairs: usize,
    pub sends: usize,
    pub receives: usize,
    pub completions: usize,
    pub locked_bytes: Option<usize>,
}

impl Limits {
    /// The longest send queues of which `total` fit a quarter of the locked memory.
    fn sends_in_memory(self, total: usize) -> usize {
        let entries = self.locked_bytes.map(|bytes| bytes / 4 / total / SEND_ENTRY_BYTES);
        entries.unwrap_or(SEND_DEPTH).checked_ilog2().map_or(0, |power| 1 << power)
    }

    /// Checks that `total` queue pairs fit the device and the locked memory.
    pub fn check_room(self, device: &str, total: usize) -> Result<()> {
        let fits = total <= self.queue_pairs && self.sends_in_memory(total) >= MIN_SEND_DEPTH;
        if fits { Ok(()) } else { Err(self.refuse(device, total)) }
    }

    fn refuse(self, device: &str, total: usize) -> Error {
        let Self { queue_pairs, completions, .. } = self;
        Error::startup(format!(
            "may need {total} queue pairs, which is too many: its share of {device} is {queue_pairs}, a \
             completion queue has {completions} entries, and the locked-memory limit is {}. Use fewer \
             ranks with more workers each, lower RANKWIRE_QUEUE_PAIRS, or set RANKWIRE_CONNECT=first-use \
             if each rank talks to few others.",
            locked_memory(),
        ))
    }
}

/// The number of entries in each send queue and shared receive queue, and of queue pairs on each
/// completion queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct Depths {
    pub send: usize,
    pub receive: usize,
    min_sharers: usize,
    max_sharers: usize,
}

impl Depths {
    /// Shortens the queues until the `total` queue pairs fit, with `sharers` on each completion queue.
    pub fn at_start(
        device: &str,
        limits: Limits,
        wanted_receives: usize,
        total: usize,
        sharers: usize,
    ) -> Result<Self> {
        limits.check_room(device, total)?;
        let Limits { sends, receives, completions, .. } = limits;
        let receive = wanted_receives.min(receives).min(completions / 2);
        let send = SEND_DEPTH.min(sends).min((completions - receive) / sharers);
        let send = send.min(limits.sends_in_memory(total));
        if send < MIN_SEND_DEPTH {
            return Err(limits.refuse(device, total));
        }
        Ok(Self { send, receive, min_sharers: sharers, max_sharers: sharers })
    }

    /// Keeps the queues as long as the locked memory allows, and lets a completion queue serve up to `sharers` queue pairs.
    pub fn on_first_use(
        device: &str,
        limits: Limits,
        wanted_receives: usize,
        total: usize,
        sharers: usize,
    ) -> Result<Self> {
        let sends = limits.sends.min(limits.sends_in_memory(total).max(MIN_SEND_DEPTH));
        let limits = Limits { sends, ..limits };
        let of_one = Self::at_start(device, limits, wanted_receives, 1, 1)?;
        let max_sharers = sharers.min((limits.completions - of_one.receive) / of_one.send);
        Ok(Self { min_sharers: FIRST_SHARERS.min(max_sharers), max_sharers, ..of_one })
    }

    /// The bytes that so many queue pairs pin.
    pub fn send_queue_bytes(self, queue_pairs: usize) -> usize {
        queue_pairs * self.send * SEND_ENTRY_BYTES
    }

    /// The bytes that the receive queues of so many pollers pin, without their buffers.
    pub fn receive_queue_bytes(self, pollers: usize) -> usize {
        pollers * self.receive * RECEIVE_ENTRY_BYTES
    }

    /// The queue pairs and the entries of a poller's next completion queue, once it has `made` queue
    /// pairs. Each doubles the poller's room, so there are few to poll, and little of them is unused.
    pub fn next_completion_queue(self, made: usize) -> (usize, usize) {
        let sharers = made.clamp(self.min_sharers, self.max_sharers);
        (sharers, self.receive + sharers * self.send)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits {
        queue_pairs: 1000,
        sends: 4096,
        receives: 4096,
        completions: 32767,
        locked_bytes: None,
    };

    #[test]
    fn queues_shrink_to_the_device_or_the_job_is_refused() {
        let fit = |limits, total| {
            Depths::at_start("a", limits, 256, total, total).map(|fit| (fit.send, fit.receive))
        };
        assert_eq!(fit(LIMITS, 2).unwrap(), (128, 256));
        assert_eq!(fit(LIMITS, 1000).unwrap(), (32, 256));
        assert_eq!(fit(Limits { sends: 16, receives: 64, ..LIMITS }, 2).unwrap(), (16, 64));
        let locked = Limits { locked_bytes: Some(8 << 20), ..LIMITS };
        assert_eq!([25, 26, 800].map(|total| fit(locked, total).unwrap().0), [128, 64, 4]);
        for (limits, total) in
            [(LIMITS, 1001), (locked, 900), (Limits { completions: 1024, ..LIMITS }, 500)]
        {
            let error = fit(limits, total).unwrap_err().to_string();
            assert!(error.contains("fewer ranks with more workers"));
        }
    }

    #[test]
    fn completion_queues_grow_with_the_connections_up_to_the_devices_limit() {
        let next = |sharers, made| {
            Depths::on_first_use("a", LIMITS, 256, sharers, sharers)
                .unwrap()
                .next_completion_queue(made)
        };
        assert_eq!([0, 64, 128, 256].map(|made| next(100_000, made).0), [64, 64, 128, 253]);
        assert_eq!(next(100_000, 5000), (253, 32640));
        assert_eq!([next(3, 0), next(1, 500)], [(3, 640), (1, 384)]);
    }
}
