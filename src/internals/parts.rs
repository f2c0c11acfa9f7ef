//! Private parts of the crate, for its own benchmarks and tests. All functions are generic or inline,
//! so that a program that does not use them does not compile them.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::codec::{self, CodecError};
use crate::protocol::multicast::Schedule;
use crate::sync::spsc::{Pushed, Reader, Writer};
use crate::sys::mapping::Mapping;
use crate::transport::shm::{LaneMemory, Segment, SegmentLayout, SharedRing};
use crate::worker::Worker;

/// The format of a queue's file.
pub mod queue_layout {
    pub use crate::queue::layout::*;
}

/// The messages from other hosts that were copied for `w`, because no receive buffer could be spared.
#[inline]
pub fn messages_copied(w: &Worker) -> u64 {
    w.shared().fabric.messages(w.index())[2]
}

/// Appends `value` to `out`, encoded as a call's argument is.
#[inline(always)]
pub fn encode<T>(value: &T, out: &mut Vec<u8>) -> Result<(), CodecError>
where
    T: Serialize + DeserializeOwned + 'static,
{
    codec::encode(value, out)
}

/// Takes one encoded value off the front of `input`.
#[inline(always)]
pub fn decode<T>(input: &mut &[u8]) -> Result<T, CodecError>
where
    T: Serialize + DeserializeOwned + 'static,
{
    codec::decode(input)
}

/// Works out all the moves of one `member` of a multicast, and counts the blocks that it receives.
#[inline]
pub fn blocks_received(schedule: Schedule, members: usize, blocks: usize, member: usize) -> usize {
    schedule.moves(members, blocks, member).filter(|one| one.to == member).count()
}

/// Both ends of a shared-memory ring.
pub struct Ring {
    writer: Writer<SharedRing>,
    reader: Reader<SharedRing>,
}

impl Ring {
    /// Makes the two rings between two threads. The first has the first turn at their fast box.
    #[inline]
    pub fn pair(capacity: usize) -> std::io::Result<[Self; 2]> {
        let layout = SegmentLayout::new(2, capacity);
        let segment = Segment::new(Mapping::private(layout.bytes())?, layout);
        Ok([(0, 1), (1, 0)].map(|(from, to)| Self {
            writer: segment.writer(from, to),
            reader: segment.reader(from, to),
        }))
    }

    /// Sends a packet by the ring itself. Returns false if it is full.
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        self.writer.push(0, bytes, bytes.len()) != Pushed::Full
    }

    /// Sends a packet by the fast box. Returns false if it is too long, or out of turn.
    #[inline]
    pub fn push_fastbox(&mut self, bytes: &[u8]) -> bool {
        self.writer.push_fastbox(0, bytes).is_some()
    }

    /// Offers the next packet to `take`, and releases space. Returns true if `take` accepted one.
    #[inline]
    pub fn pop(&mut self, take: impl FnOnce(&[u8]) -> bool) -> bool {
        let is_taken = self.reader.pop(|_, bytes| take(bytes));
        self.reader.release();
        is_taken
    }
}
