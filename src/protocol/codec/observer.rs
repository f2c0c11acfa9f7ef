//! What the encoder and the decoder report about a value, in the same terms on both sides.

use std::mem;

use super::CodecError;
use super::hash::{Contents, mix};

/// How a struct or a variant holds its fields.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Kind {
    #[default]
    Unit,
    Newtype,
    Tuple,
    Named,
}

/// One field of a struct or a variant.
pub(super) struct Field {
    pub type_name: &'static str,
    pub size: usize,
    /// Where it lies in its parent's memory. Only the encoder can tell, and not for a temporary.
    pub offset: Option<u16>,
    pub contents: u64,
}

impl Field {
    /// Stands for a named field that `skip_serializing_if` leaves out.
    pub const LEFT_OUT: Self = Self { type_name: "(left out)", size: 0, offset: None, contents: 0 };
}

/// Collects the facts about one struct or enum.
pub(super) trait Record {
    /// The index of the variant, as it is on the wire.
    fn variant(&mut self, index: u32);

    fn kind(&mut self, kind: Kind);

    /// The encoder gives the names one at a time. The decoder gives all at once, with aliases.
    #[inline(always)]
    fn field_names(&mut self, _: &[&'static str]) {}

    /// The encoder gives the one that it writes. The decoder gives all, with aliases.
    #[inline(always)]
    fn variant_names(&mut self, _: &[&'static str]) {}

    fn field(&mut self, kind: Kind, field: Field);

    /// The value that the decoder built.
    #[inline(always)]
    fn built<T>(&mut self, _: &T) {}
}

/// Follows a value through the encoder or the decoder.
pub(super) trait Observer {
    type Record: Record;

    /// Announces the type of the value that the encoder is about to visit.
    #[inline(always)]
    fn item(&mut self, _type_name: &'static str) {}

    /// Starts a struct or an enum. Newtype and unit structs are left out: serde skips nothing there.
    fn open(&mut self, name: &'static str) -> Self::Record;

    fn close(&mut self, record: Self::Record) -> Result<(), CodecError>;

    /// The hash that `number` and `bytes` add to, if there is one.
    #[inline(always)]
    fn contents(&mut self) -> Option<&mut Contents> {
        None
    }

    #[inline(always)]
    fn number<const N: usize>(&mut self, _: [u8; N]) {}

    #[inline(always)]
    fn bytes(&mut self, _: &[u8]) {}

    /// Starts a hash for one part of the value. Returns the hash of what came before.
    #[inline(always)]
    fn begin_part(&mut self) -> Contents {
        self.contents().map(mem::take).unwrap_or_default()
    }

    /// Ends the part that a field is, and returns its hash.
    #[inline(always)]
    fn end_field(&mut self, before: Contents) -> u64 {
        self.contents().map_or(0, |contents| {
            let field = mem::replace(contents, before);
            contents.append(field);
            field.hash()
        })
    }

    /// Ends the part that a sequence or a map is. Sets change their order on the way, so
    /// `end_element` only adds to `sum`.
    #[inline(always)]
    fn end_sequence(&mut self, before: Contents, sum: u64) {
        if let Some(contents) = self.contents() {
            *contents = before;
            contents.push(sum);
        }
    }

    /// Adds the element or map entry that has just ended to `sum`.
    #[inline(always)]
    fn end_element(&mut self, sum: &mut u64) {
        *sum = sum.wrapping_add(mix(self.begin_part().hash()));
    }
}

/// An observer of the encoder, which may also keep the bytes.
pub(super) trait Sink: Observer {
    fn output(&mut self) -> Option<&mut Vec<u8>>;

    /// Notes a named field that `skip_serializing_if` leaves out. In a decoded value that is no
    /// fault: a conversion may have emptied it.
    #[inline(always)]
    fn skip_field(record: &mut Self::Record, name: &'static str) -> Result<(), CodecError> {
        record.field_names(&[name]);
        record.field(Kind::Named, Field::LEFT_OUT);
        Ok(())
    }
}
