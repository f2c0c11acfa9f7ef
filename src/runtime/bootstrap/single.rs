//! The bootstrap of a job that has one rank and no launcher.

use std::sync::Arc;

use super::shared_memory;
use crate::error::Result;
use crate::platform::bootstrap::{Abort, Bootstrap};
use crate::sys::mapping::Mapping;

pub(crate) struct SingleRank;

impl Bootstrap for SingleRank {
    fn rank(&self) -> usize {
        0
    }

    fn ranks(&self) -> usize {
        1
    }

    fn first_on_host(&self) -> usize {
        0
    }

    fn all_gather_bytes(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        vec![mine.to_vec()]
    }

    fn all_to_all_bytes(&self, to_each: &[Vec<u8>]) -> Vec<Vec<u8>> {
        to_each.to_vec()
    }

    fn sum_into(&self, mine: &[u64], sums: &mut [u64]) {
        sums.copy_from_slice(mine);
    }

    fn stream_to_first(
        &self,
        parts: &mut dyn Iterator<Item = Vec<u8>>,
        take: &mut dyn FnMut(&[u8]),
    ) {
        parts.for_each(|part| take(&part));
    }

    fn map_shared(&self, _: &[usize], sizes: [usize; 2]) -> Result<[Arc<Mapping>; 2]> {
        shared_memory::map(None, sizes)
    }

    fn aborter(&self) -> Option<Abort> {
        None
    }

    fn close(self: Box<Self>) {}
}
