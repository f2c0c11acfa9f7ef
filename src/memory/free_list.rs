//! A best-fit free list of ranges of offsets, which merges neighbours.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(super) struct FreeList {
    /// The end of each free range, by its start.
    by_start: BTreeMap<usize, usize>,
    /// The length and start of each free range.
    by_length: BTreeSet<(usize, usize)>,
}

impl FreeList {
    /// Takes `len` offsets from the shortest, and then lowest, range that has them. Returns the
    /// first.
    pub fn take(&mut self, len: usize) -> Option<usize> {
        let &(found, start) = self.by_length.range((len, 0)..).next()?;
        self.remove(start..start + found);
        if found > len {
            self.insert(start + len..start + found);
        }
        Some(start)
    }

    /// Frees a range, and merges it with its free neighbours inside `bounds`. Returns the merged
    /// range.
    pub fn release(&mut self, mut range: Range<usize>, bounds: &Range<usize>) -> Range<usize> {
        if let Some((&start, &end)) = self.by_start.range(bounds.start..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        if let Some(&end) = self.by_start.get(&range.end).filter(|_| range.end < bounds.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range.clone());
        range
    }

    /// Returns the free ranges of at least `len` offsets.
    pub fn at_least(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        self.by_length.range((len, 0)..).map(|&(len, start)| start..start + len)
    }

    /// Removes `part`, which must lie inside one free range.
    pub fn remove_part(&mut self, part: &Range<usize>) {
        let (&start, &end) = self.by_start.range(..=part.start).next_back().expect("it is free");
        assert!(part.end <= end, "it is free");
        self.remove(start..end);
        for rest in [start..part.start, part.end..end] {
            if !rest.is_empty() {
                self.insert(rest);
            }
        }
    }

    fn remove(&mut self, range: Range<usize>) {
        self.by_length.remove(&(range.len(), range.start));
        self.by_start.remove(&range.start);
    }

    fn insert(&mut self, range: Range<usize>) {
        self.by_start.insert(range.start, range.end);
        self.by_length.insert((range.len(), range.start));
    }
}
