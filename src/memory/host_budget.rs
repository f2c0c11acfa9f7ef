//! The memory that all processes of a job share on a host, where taking too much gets one killed.
//!
//! The kernel keeps the account, so no rank has a fixed share. A chunk takes its pages at once, for the
//! next rank to see.

use std::ops::Range;

use super::layout::GRANULE;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::cgroup::{MemoryCgroup, Paging};
use crate::sys::limits::{has_strict_overcommit, huge_page_bytes};
use crate::sys::mapping::Mapping;
use crate::units::Size;

/// A control group's memory limit, the kernel's limit under strict overcommit, or both.
pub(crate) struct HostBudget {
    cgroup: Option<MemoryCgroup>,
    /// The ranks that may be taking memory at the same time.
    ranks: usize,
}

impl HostBudget {
    /// Returns the budget of a host of so many `ranks`, if it has one. A `RANKWIRE_MEMORY_LIMIT` above the
    /// group's limit overrules that, for programs whose buffers stay mostly untouched.
    pub fn find(ranks: usize, setting: Option<usize>) -> Option<Self> {
        let cgroup = MemoryCgroup::own().filter(|it| setting.is_none_or(|bytes| bytes <= it.limit));
        (cgroup.is_some() || has_strict_overcommit()).then_some(Self { cgroup, ranks })
    }

    /// Takes the pages of a new chunk. Near the limit it goes in steps, since other ranks may be doing
    /// the same.
    pub(super) fn take(
        &self,
        mapping: &Mapping,
        range: &Range<usize>,
        paging: Paging,
    ) -> Result<()> {
        let refuse = |why: String| {
            Error::new(ErrorKind::Memory, format!("cannot allocate {}: {why}", Size(range.len())))
        };
        // The smallest step of each rank stays free, and some to report the error with.
        let margin = (self.ranks + 4) * GRANULE;
        let mut start = range.start;
        while start < range.end {
            let room = self.cgroup.as_ref().map(|it| (it, it.room(paging).saturating_sub(margin)));
            let step = match room {
                Some((cgroup, room)) if room < range.end - start => {
                    return Err(refuse(explain_cgroup(cgroup, room + start - range.start)));
                }
                Some((_, room)) => room / (2 * self.ranks),
                None => range.len(),
            };
            let end = (start + step + 1).next_multiple_of(huge_page_bytes()).min(range.end);
            mapping.prefer_huge_pages(start, end - start);
            mapping.populate(start, end - start).map_err(|error| refuse(error.to_string()))?;
            start = end;
        }
        Ok(())
    }
}

/// Says that a group has only `left` bytes to spare, and gives the cure.
pub(crate) fn explain_cgroup(cgroup: &MemoryCgroup, left: usize) -> String {
    format!(
        "the job's control group has {} left of the {} that its processes on this host share. Free some \
         memory, or raise that limit (Slurm's --mem, or the container's).",
        Size(left),
        Size(cgroup.limit),
    )
}
