//! Frames: the calls of one lane, batched in runs.
//!
//! ```text
//! frame  = run*
//! run    = key:u64 count:u32 length:u32 call*     key = handler id (high 20 bits), state (low 44)
//! call   = argument                               one-way
//!        | record                                 a call that wants a reply, or a reply
//! record = token:u32 length:u32 value
//! ```
//!
//! A length of `u32::MAX` means "all the rest". Nothing follows so long a call, because its frame
//! is full. Integers are little-endian.

const STATE_BITS: u32 = 44;
pub(crate) const RUN_HEADER_BYTES: usize = 16;

/// The bound on handler ids, which are all below it.
pub(crate) const MAX_HANDLERS: usize = 1 << (64 - STATE_BITS);

/// The name of a `State`: a slot, and the generation that tells apart the states that have used
/// that slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StateKey(u64);

impl StateKey {
    const SLOT_BITS: u32 = 16;
    /// The number of usable slots. The last slot is never given out, so `NONE` names no state.
    pub const MAX_SLOTS: usize = (1 << Self::SLOT_BITS) - 1;
    pub const NONE: Self = Self((1 << STATE_BITS) - 1);
    /// The key of a run that has no state, and is not held back when its lane is paused. Replies
    /// have this key.
    pub const URGENT: Self = Self(Self::NONE.0 - (1 << Self::SLOT_BITS));
    /// The key of a run that has no state and prepares its lane's next frame, so that the lane
    /// cannot stay paused.
    pub const PRELUDE: Self = Self(Self::NONE.0 - (2 << Self::SLOT_BITS));

    /// Makes a key. The generation wraps at 28 bits.
    pub fn new(slot: usize, generation: u32) -> Self {
        Self((u64::from(generation) << Self::SLOT_BITS | slot as u64) & Self::NONE.0)
    }

    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        let key = Self(bits.min(Self::NONE.0));
        if key.slot() == Self::MAX_SLOTS { Self::NONE } else { key }
    }

    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }

    #[inline]
    pub fn slot(self) -> usize {
        self.0 as usize & Self::MAX_SLOTS
    }
}

/// Consecutive calls to one handler and state.
pub(crate) struct Run<'a> {
    pub handler: usize,
    pub state: StateKey,
    pub count: u32,
    pub calls: &'a [u8],
}

/// Returns the key of a run. Only the bits of `handler` below [`MAX_HANDLERS`] count.
#[inline(always)]
pub(crate) fn key(handler: usize, state: StateKey) -> u64 {
    (handler as u64) << STATE_BITS | state.0
}

/// Appends a run's header, and returns where its calls start, for [`close_run`].
#[inline]
pub(crate) fn open_run(frame: &mut Vec<u8>, handler: usize, state: StateKey) -> usize {
    let mut header = [0; RUN_HEADER_BYTES];
    header[..8].copy_from_slice(&key(handler, state).to_le_bytes());
    frame.extend_from_slice(&header);
    frame.len()
}

/// Appends a whole run.
#[inline]
pub(crate) fn write_run(frame: &mut Vec<u8>, key: u64, count: u32, calls: &[u8]) {
    let fields = (calls.len() as u128) << 96 | u128::from(count) << 64 | u128::from(key);
    frame.extend_from_slice(&fields.to_le_bytes());
    frame.extend_from_slice(calls);
}

/// Appends a record's header, and returns where its value starts, for [`close_record`].
#[inline]
pub(crate) fn open_record(frame: &mut Vec<u8>) -> usize {
    frame.extend_from_slice(&[0; 8]);
    frame.len()
}

/// Fills in the header of the run whose calls begin at `start`.
#[inline]
pub(crate) fn close_run(frame: &mut [u8], start: usize, count: u32) {
    let (before, calls) = frame.split_at_mut(start);
    let length = u32::try_from(calls.len()).unwrap_or(u32::MAX);
    let fields = before.last_chunk_mut().expect("a run starts behind its header");
    *fields = (u64::from(length) << 32 | u64::from(count)).to_le_bytes();
}

/// Writes a new header for the last `count` calls of a run, which are `frame[start..]`, over the
/// bytes before them. Returns where the header begins.
pub(crate) fn reopen_run(frame: &mut [u8], start: usize, key: u64, count: u32) -> usize {
    let header = start - RUN_HEADER_BYTES;
    frame[header..][..8].copy_from_slice(&key.to_le_bytes());
    close_run(frame, start, count);
    header
}

/// Fills in the header of the record that began at `start`.
#[inline]
pub(crate) fn close_record(frame: &mut [u8], start: usize, token: u32) {
    let length = u32::try_from(frame.len() - start).unwrap_or(u32::MAX);
    // The header is stored as one word, since a load of two narrower stores waits until they have
    // reached the cache.
    let header = frame[..start].last_chunk_mut().expect("a record starts behind its header");
    *header = (u64::from(length) << 32 | u64::from(token)).to_le_bytes();
}

/// Takes a run off the front of a frame. Returns `None` at the end, or if the frame is cut short.
#[inline]
pub(crate) fn next_run<'a>(frame: &mut &'a [u8]) -> Option<Run<'a>> {
    let (header, rest) = frame.split_first_chunk::<RUN_HEADER_BYTES>()?;
    let header = u128::from_le_bytes(*header);
    let (key, count) = (header as u64, (header >> 64) as u32);
    let calls;
    (calls, *frame) = split_sized(rest, (header >> 96) as u32)?;
    Some(Run {
        handler: (key >> STATE_BITS) as usize,
        state: StateKey(key & StateKey::NONE.0),
        count,
        calls,
    })
}

/// Takes a record off the front of a run's calls, and returns its token and value.
#[inline]
pub(crate) fn next_record<'a>(calls: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (header, rest) = calls.split_first_chunk()?;
    let header = u64::from_le_bytes(*header);
    let value;
    (value, *calls) = split_sized(rest, (header >> 32) as u32)?;
    Some((header as u32, value))
}

#[inline]
fn split_sized(input: &[u8], length: u32) -> Option<(&[u8], &[u8])> {
    if length == u32::MAX {
        std::hint::cold_path();
        return Some((input, &[]));
    }
    input.split_at_checked(length as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_and_records_come_back_as_written() {
        let state = StateKey::new(7, u32::MAX);
        let mut frame = Vec::new();
        let run = open_run(&mut frame, MAX_HANDLERS - 1, state);
        let record = open_record(&mut frame);
        frame.extend_from_slice(b"abc");
        close_record(&mut frame, record, 9);
        close_run(&mut frame, run, 1);
        let run = open_run(&mut frame, 0, StateKey::NONE);
        frame[run - size_of::<u32>()..].fill(0xff);
        frame.extend_from_slice(b"the rest");

        let mut rest = &frame[..];
        let mut first = next_run(&mut rest).unwrap();
        assert_eq!((first.handler, first.state, first.state.slot()), (MAX_HANDLERS - 1, state, 7));
        assert_eq!(first.count, 1);
        assert_eq!(next_record(&mut first.calls).unwrap(), (9, &b"abc"[..]));
        assert_eq!(next_run(&mut rest).unwrap().calls, b"the rest");
        assert!(next_run(&mut &frame[..18]).is_none());
    }

    #[test]
    fn a_forged_key_cannot_reach_the_handler_bits() {
        assert_eq!(StateKey::from_bits(1 << 50), StateKey::NONE);
        assert_eq!(StateKey::from_bits(StateKey::MAX_SLOTS as u64), StateKey::NONE);
        assert_ne!(StateKey::new(3, (1 << 28) - 1), StateKey::new(3, 1 << 28));
    }
}
