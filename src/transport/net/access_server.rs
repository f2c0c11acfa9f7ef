//! The owner's side of direct accesses.
//!
//! It runs none of the program's code and never waits, so any thread that polls can do it, and no
//! thread has to be woken.

use super::access::{ANSWER_EXTRA_BYTES, AccessRequest, DirectAccess, DirectMessage, Operation};
use super::demux::{AccessWork, ReceivedPacket};
use super::driver::Bulk;
use super::mux::Mux;
use super::tagged::{Content, Tag, TaggedTransfer};
use crate::memory::{HeldAccess, HostMemory};

/// Serves the requests that have come, and sends the messages that are due. Returns true if it sent or
/// started anything.
#[inline]
pub(super) fn serve_accesses(mux: &Mux, is_service_thread: bool) -> bool {
    mux.demux.has_access_work() && serve_all(mux, is_service_thread)
}

/// Makes one pass over the queue. What comes meanwhile waits, so that clients who ask again at once
/// cannot keep the thread from its lanes.
#[inline(never)]
fn serve_all(mux: &Mux, is_service_thread: bool) -> bool {
    let (mut changed, mut is_any_left) = (false, false);
    for work in mux.demux.drain_access_work() {
        let message = match work {
            AccessWork::Send(message) => Some(message),
            AccessWork::Request { index, packet } => {
                let answer = serve(mux, index, &packet);
                mux.demux.release(index, packet);
                answer
            }
        };
        let is_left = message.is_some_and(|message| !mux.send_direct(message));
        (changed, is_any_left) = (changed || !is_left, is_any_left || is_left);
    }
    if is_any_left && !is_service_thread {
        mux.demux.hand_over();
    }
    changed
}

/// Does an access to a region of the thread `index`. Returns the answer, unless that must wait for a
/// transfer.
fn serve(mux: &Mux, index: usize, packet: &ReceivedPacket) -> Option<DirectMessage> {
    let local = &mux.demux.local;
    let Some((access, tag, bytes)) = AccessRequest::parse(packet.bytes()) else {
        mux.demux.fail_damaged();
        return None;
    };
    let DirectAccess { operation, region, at, len, token } = access;
    let answer = |result| {
        DirectMessage::answer(local.shape.id(local.rank, index), packet.from, token, result)
    };
    let (Some(tag), Bulk::Tagged(network)) = (tag, mux.driver_to(packet.from).bulk()) else {
        return Some(answer(apply(&local.memory, access, bytes)));
    };
    let is_send = matches!(operation, Operation::Read);
    let (content, now) = match HeldAccess::begin(&local.memory, region, at, len) {
        Some(held) if is_send => (Content::Region(held, None), Some(answer(Some(Vec::new())))),
        Some(held) => (Content::Region(held, Some(answer(Some(Vec::new())))), None),
        None => (Content::Discarded(if is_send { 0 } else { len }, None), Some(answer(None))),
    };
    let (peer, _) = local.shape.locate(packet.from);
    network.start(TaggedTransfer { peer, is_send, tag: Tag::of_peer(tag), content });
    now
}

/// Does an access whose bytes travel in its messages. Returns its result, or `None` if it is refused.
fn apply(memory: &HostMemory, access: DirectAccess, bytes: &[u8]) -> Option<Vec<u8>> {
    let DirectAccess { operation, region, at, len, .. } = access;
    let region = memory.own_access(region)?;
    let mut result = Vec::with_capacity(len - bytes.len().min(len) + ANSWER_EXTRA_BYTES);
    match operation {
        Operation::Write => region.write(at, bytes)?,
        Operation::Read => {
            result.resize(len, 0);
            region.read(at, &mut result)?;
        }
        Operation::Atomic(op) => result.extend(region.apply(at, len, op)?.to_le_bytes()),
    }
    Some(result)
}
