//! How much a rank's heaps may reserve.

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::layout::{GRANULE, HEADER_BYTES};
use crate::sys::limits::{address_space_bytes, host_sizes};

/// The source of a heap's limit.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum LimitSource {
    HostMemory,
    Setting,
    AddressSpace,
    FileSize,
}

impl LimitSource {
    /// Returns the name of the limit that a user has to raise, or `None` for the default.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::HostMemory => None,
            Self::Setting => Some("RANKWIRE_MEMORY_LIMIT"),
            Self::AddressSpace => Some("ulimit -v"),
            Self::FileSize => Some("ulimit -f"),
        }
    }
}

/// The most that one heap may reserve.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct HeapLimit {
    pub bytes: usize,
    pub source: LimitSource,
}

impl HeapLimit {
    fn new(bytes: usize, source: LimitSource) -> Self {
        Self { bytes: bytes.next_multiple_of(GRANULE), source }
    }
}

/// The limits of one rank's heaps.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct HeapLimits {
    pub(super) buffers: HeapLimit,
    pub(super) bounce: HeapLimit,
}

impl HeapLimits {
    /// Chooses the limits, given the setting for `buffers`. By default each is the host's memory,
    /// or less if the `ranks` that share a mapping would not fit the address space or the largest
    /// file.
    pub fn new(buffers: Option<usize>, ranks: usize) -> Self {
        Self::on_host(buffers, ranks, host_sizes().memory, address_space_bytes())
    }

    /// As `new`, on a host with so many bytes of `memory` and of `addresses`.
    fn on_host(buffers: Option<usize>, ranks: usize, memory: usize, addresses: usize) -> Self {
        let share = |total: u64, parts: usize| total as usize / parts / ranks;
        let host_bytes = memory.min(share(addresses as u64, 16));
        let address_space = getrlimit(Resource::As).current.map(|total| share(total, 16));
        // A rank's heaps span three limits, and a fourth is left for lanes and headers. A rank that
        // is alone needs no file.
        let file = getrlimit(Resource::Fsize).current.filter(|_| ranks > 1);
        let file = file.map(|total| share(total, 4));
        let (bytes, source) = [
            (Some(host_bytes), LimitSource::HostMemory),
            (address_space, LimitSource::AddressSpace),
            (file, LimitSource::FileSize),
        ]
        .into_iter()
        .filter_map(|(bytes, source)| Some((bytes?, source)))
        .min_by_key(|&(bytes, _)| bytes)
        .expect("the host's memory is known");
        let default = HeapLimit::new(bytes, source);
        let buffers = buffers.map_or(default, |bytes| HeapLimit::new(bytes, LimitSource::Setting));
        Self { buffers, bounce: default }
    }

    /// Returns the size of the rank's part of the mapping. The heap for buffers gets twice its
    /// limit, so that gaps between chunks hardly matter.
    pub fn address_space(self) -> usize {
        HEADER_BYTES + 2 * self.buffers.bytes + self.bounce.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_heaps_of_a_host_fit_its_address_space() {
        for bits in [39, 47] {
            let of_rank = HeapLimits::on_host(None, 64, 256 << 30, 1 << bits).address_space();
            assert!((1 << (bits - 3)..1 << (bits - 2)).contains(&(64 * of_rank)), "{bits}");
        }
        assert!((1 << 36..=1 << 48).contains(&address_space_bytes()));
    }
}
