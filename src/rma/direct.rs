//! Direct accesses: those that the thread which polls at the owner's rank does at once.

use std::ops::Range;
use std::sync::Arc;

use crate::call::{Decode, Reply, spawn_fallible};
use crate::error::{Error, ErrorKind};
use crate::memory::{Block, RegionId};
use crate::transport::{AccessClient, DirectAccess, Direction, Operation};
use crate::worker::Worker;

/// Some bytes of a region on another host, which a direct access may be sent for now.
pub(super) struct Direct<'a> {
    w: &'a Worker,
    client: AccessClient<'a>,
    owner: usize,
    region: RegionId,
    at: usize,
    len: usize,
}

impl<'a> Direct<'a> {
    /// Returns `None` if the thread has too many direct accesses open with `owner`.
    pub fn new(
        w: &'a Worker,
        owner: usize,
        region: RegionId,
        at: usize,
        len: usize,
    ) -> Option<Self> {
        let client = w.shared().fabric.access_client(w.index(), owner);
        client.has_room(len).then_some(Self { w, client, owner, region, at, len })
    }

    /// Whether the bytes go in the messages of `request`, and not by `transfer`.
    pub fn is_small(&self) -> bool {
        self.client.is_small(self.len)
    }

    /// Opens the reply that the answer completes. A barrier waits for it.
    fn open<R>(&self, operation: Operation, decode: Decode<R>) -> (DirectAccess, Reply<R>) {
        let Self { w, owner, region, at, len, .. } = *self;
        let reply = Reply::new(w.replies(), Some(w.service_of(w.rank_of(owner))), decode);
        w.promise(&reply.entry);
        (DirectAccess { operation, region, at, len, token: reply.entry.token }, reply)
    }

    /// Starts a small access, with the `bytes` that it writes. `decode` gets the bytes of its result.
    pub fn request<R>(self, operation: Operation, bytes: &[u8], decode: Decode<R>) -> Reply<R> {
        let (access, reply) = self.open(operation, decode);
        self.w.metrics().access_bytes_copied.add(bytes.len() as u64);
        self.client.request(access, bytes);
        reply
    }

    /// Moves a part of a block, and then makes the result out of the block.
    pub fn transfer<R: 'static>(
        self,
        direction: Direction,
        local: (Arc<Block>, Range<usize>),
        finish: impl FnOnce(Arc<Block>) -> R + 'static,
    ) -> Reply<R> {
        let operation = match direction {
            Direction::Read => Operation::Read,
            Direction::Write => Operation::Write,
        };
        let (access, answer) = self.open(operation, |_, _| Ok(()));
        let moved = self.client.transfer(access, local);
        spawn_fallible(self.w, async move |_| {
            let lost =
                |_| Error::new(ErrorKind::Transport, "the network stopped during a transfer");
            let block = moved.await.map_err(lost)?;
            answer.await.map(|()| finish(block))
        })
    }
}
