//! The format of a queue's file, as pure functions.
//!
//! ```text
//! header | control words | slots: a state and a record each | (a hole) | data | overflow area
//! ```
//!
//! Messages are numbered by tickets. Each lies in one piece: one that would wrap runs on into the
//! overflow area, and leaves as many bytes unused at the start of the data.

// The items are `pub` only for `internals`.
#![allow(missing_docs)]

use std::fmt;

pub const VERSION: u64 = 1;
const MAGIC: u64 = u64::from_le_bytes(*b"rankwirQ");

pub const HEADER_BYTES: usize = 72;
pub const CONTROL_OFFSET: usize = 128;
pub const SLOTS_OFFSET: usize = 1024;
pub const SLOT_BYTES: usize = 32;
/// The data starts on a huge page.
const DATA_ALIGN: usize = 2 << 20;

const MAX_BYTES: usize = 1 << 40;
const MAX_MESSAGES: usize = 1 << 24;
const MAX_ALIGN: usize = 4096;
/// How many handles a queue can have at once.
pub const MAX_HANDLES: u32 = 1 << 20;
/// The first message's ticket. A state keeps a ticket's low 32 bits, and this is just below their
/// wrap, so that every test crosses it.
pub const FIRST_TICKET: u64 = (1 << 32) - 3;

/// Why a file's bytes are not those of a usable queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormatError {
    NotAQueue,
    Version(u64),
    /// The named part is damaged.
    Damaged(&'static str),
}

impl fmt::Display for FormatError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAQueue => f.write_str("it is not a queue"),
            Self::Version(version) => write!(
                f,
                "its format has version {version}, and this program knows only version {VERSION}. \
                 Build both programs with the same release of rankwire."
            ),
            Self::Damaged(part) => write!(
                f,
                "it is damaged ({part}). Look for a stray write in the attached processes, and \
                 create a new queue."
            ),
        }
    }
}

#[inline]
fn require(holds: bool, part: &'static str) -> Result<(), FormatError> {
    if holds { Ok(()) } else { Err(FormatError::Damaged(part)) }
}

/// Hashes `words`. Each step is one-to-one, so a change to any single word changes the result.
#[inline]
fn checksum(words: &[u64]) -> u64 {
    let mix = |sum: u64, word: &u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    words.iter().fold(MAGIC, |sum, word| mix(sum.rotate_left(29), word))
}

#[inline]
fn parity(word: u64) -> u64 {
    let word = word ^ (word >> 32);
    let word = word ^ (word >> 16);
    (word ^ (word >> 8) ^ 0xa5) & 0xff
}

/// Adds a parity byte to 56 bits, for a word that changes atomically and so can have no checksum.
#[inline]
pub fn with_parity(value: u64) -> u64 {
    value << 8 | parity(value << 8)
}

/// Undoes [`with_parity`]. A wrong parity byte is damage to `part`.
#[inline]
pub fn check_parity(word: u64, part: &'static str) -> Result<u64, FormatError> {
    require(parity(word) == 0, part).map(|()| word >> 8)
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let chunks = bytes.as_chunks().0.first_chunk::<N>()?;
    Some(chunks.map(u64::from_le_bytes))
}

/// The limits that the queue's creator chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub bytes: usize,
    pub messages: usize,
    pub largest: usize,
    pub align: usize,
}

/// Limits that are in range, and the sizes that follow from them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub limits: Limits,
    /// The number of slots, which is a power of two.
    pub slots: usize,
    /// The offset at which the data wraps. It allows for padding, so the limits alone decide what fits.
    pub wrap_offset: usize,
}

impl Geometry {
    pub fn new(limits: Limits) -> Result<Self, String> {
        let Limits { bytes, messages, largest, align } = limits;
        for (name, value, max) in [
            ("bytes", bytes, MAX_BYTES),
            ("messages", messages, MAX_MESSAGES),
            ("largest", largest, bytes),
            ("align", align, MAX_ALIGN),
        ] {
            if !(1..=max).contains(&value) {
                return Err(format!("`{name}` is {value}, but must be from 1 to {max}"));
            }
        }
        if !align.is_power_of_two() {
            return Err(format!("`align` is {align}, but must be a power of two"));
        }
        let wrap_offset = (bytes + messages.min(bytes) * (align - 1)).next_multiple_of(align);
        Ok(Self { limits, slots: messages.next_power_of_two(), wrap_offset })
    }

    pub fn control_len(&self) -> usize {
        SLOTS_OFFSET + self.slots * SLOT_BYTES
    }

    pub fn data_offset(&self) -> usize {
        self.control_len().next_multiple_of(DATA_ALIGN)
    }

    /// The length of the data with its overflow area: a whole number of pages of any usual size.
    pub fn data_len(&self) -> usize {
        (self.wrap_offset + self.limits.largest).next_multiple_of(64 << 10)
    }

    pub fn file_len(&self) -> usize {
        self.data_offset() + self.data_len()
    }

    /// Returns true if a message may start at `offset`.
    #[inline]
    fn is_start(&self, offset: usize) -> bool {
        offset < self.wrap_offset && offset & (self.limits.align - 1) == 0
    }
}

/// The start of the file, which is written once. Every version starts with the magic word and the
/// version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub id: u128,
    pub geometry: Geometry,
}

impl Header {
    pub fn encode(&self) -> Vec<u8> {
        let Limits { bytes, messages, largest, align } = self.geometry.limits;
        let mut words = vec![MAGIC, VERSION, self.id as u64, (self.id >> 64) as u64];
        words.extend([bytes, messages, largest, align].map(|limit| limit as u64));
        words.push(checksum(&words));
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    /// Decodes the start of a file. An accepted header describes exactly `file_len` bytes.
    pub fn decode(start: &[u8], file_len: u64) -> Result<Self, FormatError> {
        match words(start) {
            Some([MAGIC, VERSION]) => {}
            Some([MAGIC, version]) => return Err(FormatError::Version(version)),
            _ => return Err(FormatError::NotAQueue),
        }
        let [fields @ .., sum] =
            words::<{ HEADER_BYTES / 8 }>(start).ok_or(FormatError::Damaged("a short header"))?;
        require(checksum(&fields) == sum, "the header's checksum")?;
        let [_, _, low, high, limits @ ..] = fields;
        let [bytes, messages, largest, align] = limits.map(|limit| limit as usize);
        let geometry = Geometry::new(Limits { bytes, messages, largest, align })
            .map_err(|_| FormatError::Damaged("the header's limits"))?;
        require(geometry.file_len() as u64 == file_len, "the file's length")?;
        Ok(Self { id: u128::from(high) << 64 | u128::from(low), geometry })
    }
}

/// How far a slot's message has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Writing = 1,
    Ready = 2,
    Reading = 3,
    Released = 4,
    /// The message's writer gave up, or its holder died.
    Abandoned = 5,
}

/// A slot's first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotState {
    /// The low bits of the latest ticket to use the slot.
    pub ticket: u32,
    /// The handle that set the phase. It is below [`MAX_HANDLES`].
    pub owner: u32,
    pub phase: Phase,
}

impl SlotState {
    #[inline]
    pub fn encode(self) -> u64 {
        with_parity(u64::from(self.ticket) << 24 | u64::from(self.owner) << 4 | self.phase as u64)
    }

    #[inline]
    pub fn decode(word: u64) -> Result<Self, FormatError> {
        let value = check_parity(word, "a slot's state")?;
        let phase = match value & 15 {
            1 => Phase::Writing,
            2 => Phase::Ready,
            3 => Phase::Reading,
            4 => Phase::Released,
            5 => Phase::Abandoned,
            _ => return Err(FormatError::Damaged("a slot's phase")),
        };
        Ok(Self { ticket: (value >> 24) as u32, owner: (value >> 4) as u32 % MAX_HANDLES, phase })
    }
}

/// The rest of a slot: where in the data its message lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: usize,
    pub len: usize,
}

impl Record {
    #[inline]
    pub fn encode(self, ticket: u64) -> [u64; 3] {
        let (offset, len) = (self.offset as u64, self.len as u64);
        [offset, len, checksum(&[ticket, offset, len])]
    }

    /// Decodes the record of `ticket`. An accepted record is aligned, and lies inside the data.
    #[inline]
    pub fn decode(words: [u64; 3], ticket: u64, geometry: &Geometry) -> Result<Self, FormatError> {
        let record = Self { offset: words[0] as usize, len: words[1] as usize };
        let fits = geometry.is_start(record.offset) && record.len <= geometry.limits.largest;
        require(fits && record.encode(ticket)[2] == words[2], "a slot's record").map(|()| record)
    }
}

/// The writers' position in the queue. Tickets from `oldest` up to `next` take up room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriterCursor {
    pub oldest: u64,
    pub next: u64,
    /// Where the next message starts.
    pub offset: usize,
    /// The total length of the messages that take up room.
    pub used: usize,
}

impl WriterCursor {
    #[inline]
    pub fn encode(self) -> [u64; 5] {
        let Self { oldest, next, .. } = self;
        let (offset, used) = (self.offset as u64, self.used as u64);
        [oldest, next, offset, used, checksum(&[oldest, next, offset, used])]
    }

    #[inline]
    pub fn decode(words: [u64; 5], geometry: &Geometry) -> Result<Self, FormatError> {
        let [oldest, next, offset, used, sum] = words;
        let cursor = Self { oldest, next, offset: offset as usize, used: used as usize };
        let fits = (oldest <= next && next < 1 << 56)
            && next - oldest <= geometry.limits.messages as u64
            && geometry.is_start(cursor.offset)
            && cursor.used <= geometry.limits.bytes;
        require(fits && cursor.encode()[4] == sum, "the writers' cursor").map(|()| cursor)
    }

    #[inline]
    pub fn has_room(&self, len: usize, geometry: &Geometry) -> bool {
        self.next - self.oldest < geometry.limits.messages as u64
            && len <= geometry.limits.bytes - self.used
    }

    /// Returns the cursor after a message of `len` bytes, for which there must be room.
    #[inline]
    pub fn advanced(self, len: usize, geometry: &Geometry) -> Self {
        let mask = geometry.limits.align - 1;
        let end = (self.offset + len + mask) & !mask;
        let offset = if end < geometry.wrap_offset { end } else { end - geometry.wrap_offset };
        Self { next: self.next + 1, offset, used: self.used + len, ..self }
    }
}

/// Runs every decoder on any bytes, for fuzzers and property tests.
///
/// # Panics
/// If a decoder accepts what would reach outside the file, or what it would not have written.
#[inline]
pub fn exercise(bytes: &[u8]) {
    let word = |nth: usize| bytes.get(8 * nth..).and_then(words).map_or(0, |[word]| word);
    if let Ok(header) = Header::decode(bytes, word(HEADER_BYTES / 8)) {
        assert_eq!(header.encode(), bytes[..HEADER_BYTES]);
    }
    if let Ok(state) = SlotState::decode(word(0)) {
        assert_eq!(state.encode(), word(0));
    }
    // A fuzzer would never guess a checksum, so the rest get right ones, around any values.
    let size = |nth| word(nth) as usize;
    let limits = Limits { bytes: size(0), messages: size(1), largest: size(2), align: size(3) };
    let made = Geometry::new(limits);
    let header = Header { id: 0, geometry: Geometry { limits, slots: 0, wrap_offset: 0 } }.encode();
    let decoded = Header::decode(&header, made.as_ref().map_or(0, |made| made.file_len() as u64));
    assert_eq!(decoded.ok().map(|header| header.geometry), made.ok());
    let Ok(Header { geometry, .. }) = decoded else { return };

    let record = Record { offset: size(4), len: size(5) };
    if Record::decode(record.encode(word(6)), word(6), &geometry).is_ok() {
        assert!(record.offset + record.len <= geometry.data_len());
        assert!(record.offset.is_multiple_of(limits.align));
    }
    let cursor = WriterCursor { oldest: word(6), next: word(7), offset: size(4), used: size(8) };
    if WriterCursor::decode(cursor.encode(), &geometry).is_ok()
        && cursor.has_room(record.len, &geometry)
    {
        let after = cursor.advanced(record.len, &geometry);
        assert!(geometry.is_start(after.offset) && after.used <= limits.bytes);
    }
}
