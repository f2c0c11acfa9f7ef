//! The bootstrap: blocking collectives among the ranks, for start-up and shutdown, when there are no
//! lanes.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::host::host_name;
use super::random;
use crate::error::{Error, Result, WireError};
use crate::protocol::codec;
use crate::sys::mapping::Mapping;

/// A function that ends all ranks because of an error. It returns only in a simulation, whose threads
/// then unwind.
pub(crate) type Abort = Box<dyn Fn(&Error) + Send + Sync>;

/// The ranks of a job, as their launcher joins them.
///
/// All methods but `rank`, `ranks` and `aborter` are collective: every rank calls them in the same
/// order, on the thread that started the runtime. An error of the launcher ends the job.
pub(crate) trait Bootstrap: Send + Sync {
    fn rank(&self) -> usize;

    fn ranks(&self) -> usize;

    /// Returns the lowest rank on this rank's host.
    fn first_on_host(&self) -> usize;

    /// Returns the first of `on_host` with which this rank can share memory. It is itself if there is
    /// no earlier one.
    fn first_to_share_with(&self, on_host: &[usize]) -> usize {
        on_host[0]
    }

    /// Returns the bytes of every rank, by rank.
    fn all_gather_bytes(&self, mine: &[u8]) -> Vec<Vec<u8>>;

    /// Sends one part to each rank, and returns the part that each sent to this one.
    fn all_to_all_bytes(&self, to_each: &[Vec<u8>]) -> Vec<Vec<u8>>;

    /// Writes the sums of all ranks' values, element by element, to `sums`.
    fn sum_into(&self, mine: &[u64], sums: &mut [u64]);

    /// Passes the `parts` of every rank to `take` on rank 0, in order. No part may be empty.
    fn stream_to_first(
        &self,
        parts: &mut dyn Iterator<Item = Vec<u8>>,
        take: &mut dyn FnMut(&[u8]),
    );

    /// Maps fresh memory that the ranks `neighbours` share, in two parts of these `sizes`. This rank is
    /// one of them. If any rank fails, all return the same error.
    fn map_shared(&self, neighbours: &[usize], sizes: [usize; 2]) -> Result<[Arc<Mapping>; 2]>;

    /// Returns a function that ends all ranks from any thread, or `None` if the job's one rank can
    /// return its error instead.
    fn aborter(&self) -> Option<Abort>;

    /// Frees what the launcher holds for the job. The networks must have stopped.
    fn close(self: Box<Self>);
}

/// The typed collectives.
impl dyn Bootstrap + '_ {
    /// Returns the value of every rank, by rank.
    pub fn all_gather<T: Serialize + DeserializeOwned + 'static>(&self, mine: T) -> Vec<T> {
        if self.ranks() == 1 {
            return vec![mine];
        }
        decode_all(&self.all_gather_bytes(&encode(&mine)))
    }

    /// Sends one value to each rank, and returns the value that each sent to this one.
    #[cfg_attr(not(any(feature = "verbs", feature = "verbs-dlopen")), expect(dead_code))]
    pub fn all_to_all<T: Serialize + DeserializeOwned + 'static>(&self, to_each: &[T]) -> Vec<T> {
        let parts: Vec<_> = to_each.iter().map(encode).collect();
        decode_all(&self.all_to_all_bytes(&parts))
    }

    /// Returns the sums of all ranks' values, element by element.
    pub fn sum<const N: usize>(&self, mine: [u64; N]) -> [u64; N] {
        let mut sums = [0; N];
        self.sum_into(&mine, &mut sums);
        sums
    }

    /// Returns a new random number, the same on all ranks.
    pub fn nonce(&self) -> u64 {
        self.sum([if self.rank() == 0 { random::nonce() } else { 0 }])[0]
    }

    /// Returns `mine` if every rank succeeded. Otherwise all ranks return the error of the lowest that
    /// failed.
    pub fn agree<T>(&self, mine: Result<T>) -> Result<T> {
        if self.ranks() == 1 || self.sum([mine.is_err().into()]) == [0] {
            return mine;
        }
        let located = |error: &Error| {
            Error::new(error.kind(), format!("rank {} on {}: {error}", self.rank(), host_name()))
        };
        let fault = mine.as_ref().err().map(|error| WireError::from(&located(error)));
        Err(self.all_gather(fault).into_iter().flatten().next().expect("a rank failed").into())
    }
}

fn encode<T: Serialize + DeserializeOwned + 'static>(value: &T) -> Vec<u8> {
    codec::to_bytes(value).expect("plain data")
}

fn decode_all<T: Serialize + DeserializeOwned + 'static>(parts: &[Vec<u8>]) -> Vec<T> {
    parts.iter().map(|part| codec::from_bytes(part).expect("all ranks run one build")).collect()
}
