//! Records: what routing puts in queues and in network messages, one behind another.
//!
//! ```text
//! record = header body zeros        in whole words, so that every body is aligned
//! ```

use bytemuck::{Pod, Zeroable};

use super::topology::Place;

/// What a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Kind(u8);

impl Kind {
    /// From a thread to a gateway: a batch of calls, or nothing if it only makes earlier ones urgent.
    pub const BATCH: Self = Self(1);
    /// From a thread to a gateway: a packet of one lane. `amount` is the weight of its block.
    pub const PACKET: Self = Self(2);
    /// From a gateway to a target: a bundle. `amount` is the credit that it takes.
    pub const BUNDLE: Self = Self(3);
    /// From a gateway to a target: a request for `amount` of credit, for bundles that wait.
    pub const REQUEST: Self = Self(4);
    /// From a target to a gateway: `amount` of credit, for bundles that have run.
    pub const CREDIT: Self = Self(5);
    /// From a target to a gateway: the credit that it has asked for.
    pub const GRANT: Self = Self(6);
}

/// The start of a record. `stripe`, `host` and `slot` name a channel, whichever way the record goes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub kind: Kind,
    /// 1 if the record must not wait for others to fill its message.
    pub is_urgent: u8,
    /// The bytes of the body.
    pub len: u16,
    pub host: u16,
    /// The target's slot. In a batch or a packet, it is the sender's.
    pub slot: u16,
    pub stripe: u32,
    pub amount: u32,
    /// The highest epoch of the threads whose calls the body may hold.
    pub epoch: u64,
}

impl Header {
    pub const BYTES: usize = size_of::<Self>();

    /// A header with no body, for the channel from `stripe` to `target`.
    pub fn new(kind: Kind, stripe: u32, target: Place, amount: usize) -> Self {
        let Place { host, slot } = target;
        Self { kind, host, slot, stripe, amount: amount as u32, ..Self::zeroed() }
    }

    pub fn target(&self) -> Place {
        Place { host: self.host, slot: self.slot }
    }

    /// The bytes of the whole record.
    #[inline]
    pub fn record_bytes(&self) -> usize {
        Self::BYTES + usize::from(self.len).next_multiple_of(8)
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// One record, in the memory that holds it.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub header: Header,
    /// All of it: the header, the body and the zeros.
    pub bytes: &'a [u8],
}

impl<'a> Record<'a> {
    /// Takes a record off the front of `input`. Returns `None` at the end, or if it is cut short.
    #[inline]
    pub fn next(input: &mut &'a [u8]) -> Option<Self> {
        let header: Header = bytemuck::pod_read_unaligned(input.get(..Header::BYTES)?);
        let bytes;
        (bytes, *input) = input.split_at_checked(header.record_bytes())?;
        Some(Self { header, bytes })
    }

    #[inline]
    pub fn body(&self) -> &'a [u8] {
        &self.bytes[Header::BYTES..][..self.header.len.into()]
    }
}

/// Empties `record`, and leaves room for a header.
#[inline]
pub(crate) fn open(record: &mut Vec<u8>) {
    record.clear();
    record.extend_from_slice(&[0; Header::BYTES]);
}

/// Completes a record whose body has been appended since [`open`].
#[inline]
pub(crate) fn close(record: &mut Vec<u8>, header: Header) -> Record<'_> {
    let len = (record.len() - Header::BYTES).try_into().expect("the limits keep a body short");
    let header = Header { len, ..header };
    record[..Header::BYTES].copy_from_slice(header.bytes());
    record.resize(header.record_bytes(), 0);
    Record { header, bytes: record }
}
