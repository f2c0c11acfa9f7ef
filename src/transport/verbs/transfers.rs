//! The order in which a connection posts its RDMA reads and writes.
//!
//! A transfer is cut into fragments, so that calls can pass between them. A device may acknowledge a
//! write before it is in memory, but answers a later read only after that. So a write ends with a
//! *flush*: a read of one byte, which serves all the writes before it. A write gets its flush at once
//! if none is under way, and otherwise shares the next.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::scratch::Scratch;
use crate::sys::verbs::{Sge, WorkRequest};
use crate::transport::net::{Direction, RdmaTransfer};

/// The size of a fragment, unless the ports' limit is lower.
const FRAGMENT_BYTES: usize = 1 << 20;
/// The posted bytes from which further fragments wait. A call may have to wait behind so many.
const MAX_POSTED_BYTES: usize = 8 << 20;
/// The writes, and their bytes, that get a flush although another is under way. A stream of writes
/// then never waits for a flush with nothing posted behind it.
const WRITES_PER_FLUSH: usize = 32;
const BYTES_PER_FLUSH: usize = 256 << 10;

/// A request of a transfer, with the transfers that end when it completes.
pub(super) enum Step {
    /// A fragment of so many bytes. The last one of a read has the transfer.
    Fragment(usize, Option<RdmaTransfer>),
    Flush(Vec<RdmaTransfer>),
}

impl Step {
    /// Gives the blocks of the transfers that have ended back to their threads.
    pub fn finish(self) {
        match self {
            Self::Fragment(_, read) => read.into_iter().for_each(RdmaTransfer::finish),
            Self::Flush(writes) => writes.into_iter().for_each(RdmaTransfer::finish),
        }
    }
}

/// The transfers of one connection.
pub(super) struct Transfers {
    /// The transfers that are not wholly posted.
    waiting: VecDeque<RdmaTransfer>,
    /// The bytes of the first of them that are posted.
    offset: usize,
    /// The writes that are wholly posted and have no flush yet, and their bytes.
    unflushed: Vec<RdmaTransfer>,
    unflushed_bytes: usize,
    /// The steps that are posted and have not completed, their bytes, and the flushes among them.
    steps: usize,
    bytes: usize,
    flushes: usize,
    max_steps: usize,
    fragment_bytes: usize,
    scratch: Arc<Scratch>,
}

impl Transfers {
    /// Makes the transfers of a connection that gives them up to `max_steps` slots.
    pub fn new(max_steps: usize, scratch: Arc<Scratch>) -> Self {
        Self {
            waiting: VecDeque::new(),
            offset: 0,
            unflushed: Vec::new(),
            unflushed_bytes: 0,
            steps: 0,
            bytes: 0,
            flushes: 0,
            max_steps,
            fragment_bytes: FRAGMENT_BYTES,
            scratch,
        }
    }

    pub fn limit_fragments(&mut self, max_bytes: usize) {
        self.fragment_bytes = self.fragment_bytes.min(max_bytes);
    }

    pub fn push(&mut self, transfer: RdmaTransfer) {
        self.waiting.push_back(transfer);
    }

    /// Returns the next request that may be posted, whether it must be signalled, and its step. The
    /// request's memory and keys stay valid as long as `self`, this step and all later ones are kept.
    pub fn next_request(&mut self) -> Option<(WorkRequest<'static>, bool, Step)> {
        if self.steps >= self.max_steps {
            return None;
        }
        let next = self.next_flush().or_else(|| self.next_fragment())?;
        self.steps += 1;
        Some(next)
    }

    fn next_flush(&mut self) -> Option<(WorkRequest<'static>, bool, Step)> {
        let is_due = self.flushes == 0
            || self.unflushed.len() >= WRITES_PER_FLUSH
            || self.unflushed_bytes >= BYTES_PER_FLUSH;
        // The read uses the key of the last write, whose lease the step holds.
        let RdmaTransfer { range, remote, .. } = self.unflushed.last().filter(|_| is_due)?;
        let last_byte = remote.address + range.len() as u64 - 1;
        let request =
            WorkRequest::Read(self.scratch.sink(1), last_byte, remote.key.to_bits() as u32);
        self.flushes += 1;
        self.unflushed_bytes = 0;
        Some((request, true, Step::Flush(mem::take(&mut self.unflushed))))
    }

    fn next_fragment(&mut self) -> Option<(WorkRequest<'static>, bool, Step)> {
        let RdmaTransfer { direction, block, range, local, remote, .. } =
            self.waiting.front().filter(|_| self.bytes < MAX_POSTED_BYTES)?;
        let (direction, offset) = (*direction, self.offset);
        let len = self.fragment_bytes.min(range.len() - offset);
        let start = block.start().as_ptr().wrapping_add(range.start + offset);
        let span = Sge { start, len, key: local.local_key };
        let (address, key) = (remote.address + offset as u64, remote.key.to_bits() as u32);
        let is_last = offset + len == range.len();

        self.offset = if is_last { 0 } else { offset + len };
        self.bytes += len;
        let ended = self.waiting.pop_front_if(|_| is_last);
        Some(match direction {
            Direction::Read => {
                (WorkRequest::Read(span, address, key), true, Step::Fragment(len, ended))
            }
            Direction::Write => {
                self.unflushed_bytes += ended.as_ref().map_or(0, |write| write.range.len());
                self.unflushed.extend(ended);
                // The completion of its flush stands for that of the last fragment.
                (WorkRequest::Write(span, address, key), !is_last, Step::Fragment(len, None))
            }
        })
    }

    /// Notes that a step has completed.
    pub fn complete(&mut self, step: &Step) {
        self.steps -= 1;
        match step {
            Step::Fragment(len, _) => self.bytes -= len,
            Step::Flush(_) => self.flushes -= 1,
        }
    }
}
