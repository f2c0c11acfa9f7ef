//! The sizes of a rank's queues, within the limits of its device.
//!
//! A completion queue has room for every request that could end in it: all receives of its poller, and
//! all sends of its queue pairs, since after an error unsignalled sends complete too.

use crate::error::{Error, Result};

const SEND_DEPTH: usize = 128;
pub(super) const MIN_SEND_DEPTH: usize = 4;
/// The queue pairs of a poller's first completion queue, where they are made on first use.
const FIRST_SHARERS: usize = 64;

/// A device's limits: the number of queue pairs, and the entries of each kind of queue.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub queue_pairs: usize,
    pub sends: usize,
    pub receives: usize,
    pub completions: usize,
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
    /// Shortens the queues until each completion queue serves `sharers` of the `total` queue pairs.
    pub fn at_start(
        device: &str,
        limits: Limits,
        wanted_receives: usize,
        total: usize,
        sharers: usize,
    ) -> Result<Self> {
        let Limits { queue_pairs, sends, receives, completions } = limits;
        let receive = wanted_receives.min(receives).min(completions / 2);
        let send = SEND_DEPTH.min(sends).min((completions - receive) / sharers);
        if total > queue_pairs || send < MIN_SEND_DEPTH {
            return Err(Error::startup(format!(
                "needs {total} queue pairs, but {device} allows {queue_pairs}, and {completions} entries \
                 in a completion queue. Use fewer ranks with more workers each, lower RANKWIRE_QUEUE_PAIRS, \
                 or set RANKWIRE_CONNECT=first-use."
            )));
        }
        Ok(Self { send, receive, min_sharers: sharers, max_sharers: sharers })
    }

    /// Keeps the queues long, and lets a completion queue serve up to `sharers` queue pairs.
    pub fn on_first_use(
        device: &str,
        limits: Limits,
        wanted_receives: usize,
        sharers: usize,
    ) -> Result<Self> {
        let of_one = Self::at_start(device, limits, wanted_receives, 1, 1)?;
        let max_sharers = sharers.min((limits.completions - of_one.receive) / of_one.send);
        Ok(Self { min_sharers: FIRST_SHARERS.min(max_sharers), max_sharers, ..of_one })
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

    const LIMITS: Limits =
        Limits { queue_pairs: 1000, sends: 4096, receives: 4096, completions: 32767 };

    #[test]
    fn queues_shrink_to_the_device_or_the_job_is_refused() {
        let fit = |limits, total| {
            Depths::at_start("a", limits, 256, total, total).map(|fit| (fit.send, fit.receive))
        };
        assert_eq!(fit(LIMITS, 2).unwrap(), (128, 256));
        assert_eq!(fit(LIMITS, 1000).unwrap(), (32, 256));
        assert_eq!(fit(Limits { sends: 16, receives: 64, ..LIMITS }, 2).unwrap(), (16, 64));
        for (limits, total) in [(LIMITS, 1001), (Limits { completions: 1024, ..LIMITS }, 500)] {
            let error = fit(limits, total).unwrap_err().to_string();
            assert!(error.contains("fewer ranks with more workers"));
        }
    }

    #[test]
    fn completion_queues_grow_with_the_connections_up_to_the_devices_limit() {
        let next = |sharers, made| {
            Depths::on_first_use("a", LIMITS, 256, sharers).unwrap().next_completion_queue(made)
        };
        assert_eq!([0, 64, 128, 256].map(|made| next(100_000, made).0), [64, 64, 128, 253]);
        assert_eq!(next(100_000, 5000), (253, 32640));
        assert_eq!([next(3, 0), next(1, 500)], [(3, 640), (1, 384)]);
    }
}
