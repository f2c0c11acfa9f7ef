//! Copying into memory that another core reads, with whichever kind of store is faster at the time.
//!
//! An ordinary store first takes its line from the cache of the last reader. Between AMD's dies that is
//! three times as slow as a streaming store, which bypasses the caches. Inside a die it is as fast,
//! and spares the reader a trip to memory. A hypervisor may hide which cores share a die, and move
//! them, so the copies are timed.

use std::time::Instant;

use super::copy::{copy_streaming, is_amd};

/// The size from which a copy is timed, and may be streamed.
const MIN_BYTES: usize = 8 << 10;
/// One in so many copies tries the kind of store that is not in use.
const COPIES_PER_TRIAL: u8 = 64;

/// What the copies to one reader have cost.
#[derive(Clone, Copy)]
pub(crate) struct AdaptiveCopy {
    /// The nanoseconds for each 4 KiB, with ordinary and with streaming stores.
    costs: [u16; 2],
    copies: u8,
}

impl AdaptiveCopy {
    pub const NEW: Self = Self { costs: [250; 2], copies: 0 };

    /// Copies `from` to `into`. The lengths must be equal.
    #[inline]
    pub fn copy(&mut self, into: &mut [u8], from: &[u8]) {
        if from.len() < MIN_BYTES || !is_amd() {
            return into.copy_from_slice(from);
        }
        let (is_streaming, start) = (self.next_is_streaming(), Instant::now());
        if is_streaming {
            let head = into.as_ptr().addr().wrapping_neg() % 64;
            into[..head].copy_from_slice(&from[..head]);
            copy_streaming(&mut into[head..], &from[head..]);
        } else {
            into.copy_from_slice(from);
        }
        self.record(is_streaming, start.elapsed().as_nanos() as u64 * 4096 / from.len() as u64);
    }

    /// Chooses the next copy's stores. Streaming must win clearly, since its reader then reads from memory.
    fn next_is_streaming(&mut self) -> bool {
        self.copies = self.copies.wrapping_add(1);
        let [ordinary, streaming] = self.costs.map(u32::from);
        (4 * ordinary > 7 * streaming) != self.copies.is_multiple_of(COPIES_PER_TRIAL)
    }

    /// Averages a cost in. It counts for at most twice the old one, since the copy may have been interrupted.
    fn record(&mut self, is_streaming: bool, cost: u64) {
        let average = &mut self.costs[usize::from(is_streaming)];
        let old = u64::from(*average);
        *average = (old + cost.min(2 * old)).div_ceil(2).try_into().unwrap_or(u16::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_choice_follows_the_costs_and_ignores_an_interruption() {
        let mut copy = AdaptiveCopy::NEW;
        let mut streamed = |copies, costs: [u64; 2]| {
            let one = |_: &usize| {
                let is_streaming = copy.next_is_streaming();
                copy.record(is_streaming, costs[usize::from(is_streaming)]);
                is_streaming
            };
            (0..copies).filter(one).count()
        };
        let (near, far) = ([180, 220], [650, 220]);
        assert_eq!(streamed(320, near), 5);
        assert_eq!(streamed(1, [1 << 40; 2]) + streamed(63, near), 1);
        assert!(streamed(64, far) > 58);
        assert_eq!(streamed(320, far), 315);
        streamed(128, near);
        assert_eq!(streamed(320, near), 5);
    }

    #[test]
    fn every_byte_arrives_and_no_other_changes() {
        let from: Vec<_> = (0..MIN_BYTES + 200).map(|i| (i % 251) as u8 + 1).collect();
        for (start, len) in (0..70).flat_map(|start| [0, 63, 64, 199].map(|len| (start, len))) {
            let (from, mut into) = (&from[1..][..MIN_BYTES + len], vec![0; from.len() + 70]);
            let mut streaming = AdaptiveCopy { costs: [9, 1], copies: 0 };
            streaming.copy(&mut into[start..][..from.len()], from);
            assert!(into[start..][..from.len()] == *from);
            assert_eq!(into.iter().filter(|&&byte| byte != 0).count(), from.len());
        }
    }
}
