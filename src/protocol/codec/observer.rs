//! What the encoder and the decoder report about a value, in the same terms on both sides.

use super::error::CodecError;

/// How a struct or a variant holds its fields.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum FieldStyle {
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
    /// The field's distance from the start of its parent, which only the encoder can tell. It means
    /// nothing for a temporary.
    pub offset: u32,
    pub contents: u64,
}

impl Field {
    /// The placeholder for a named field that `skip_serializing_if` leaves out.
    pub const LEFT_OUT: Self = Self { type_name: "(left out)", size: 0, offset: 0, contents: 0 };
}

/// A collector of the facts about one struct or enum.
pub(super) trait Recorder {
    /// Notes the index of the variant, as it is on the wire.
    fn variant(&mut self, index: u32);

    fn kind(&mut self, kind: FieldStyle);

    /// Notes the names of fields. The encoder gives them one at a time. The decoder gives all at
    /// once, with aliases.
    #[inline]
    fn field_names(&mut self, _: &[&'static str]) {}

    /// Notes the names of variants. The encoder gives the one that it writes. The decoder gives
    /// all, with aliases.
    #[inline]
    fn variant_names(&mut self, _: &[&'static str]) {}

    #[inline]
    fn field(&mut self, _: FieldStyle, _: Field) {}

    /// Notes the value that the decoder built.
    #[inline]
    fn built<T>(&mut self, _: &T) {}
}

/// An observer that follows a value through the encoder or the decoder.
pub(super) trait Observer {
    type Recorder: Recorder;
    /// A hash of the numbers and bytes so far.
    type Hash: Default;

    /// Announces the type of the value that the encoder is about to visit.
    #[inline]
    fn item(&mut self, _type_name: &'static str) {}

    /// Starts a struct or an enum. Newtype and unit structs are left out: serde skips nothing there.
    fn open(&mut self, name: &'static str) -> Self::Recorder;

    fn close(&mut self, recorder: Self::Recorder) -> Result<(), CodecError>;

    /// Starts the fields of a tuple struct or variant.
    #[inline]
    fn begin_tuple(&mut self, _: &mut Self::Recorder) {}

    #[inline]
    fn number<const N: usize>(&mut self, _: [u8; N]) {}

    #[inline]
    fn bytes(&mut self, _: &[u8]) {}

    /// Starts a hash for one field. Returns the hash of what came before.
    #[inline]
    fn begin_field(&mut self) -> Self::Hash {
        Self::Hash::default()
    }

    /// Returns the hash of the field that has just ended.
    #[inline]
    fn end_field(&mut self, _before: Self::Hash) -> u64 {
        0
    }

    /// Starts a sequence or a map. Returns the hash of what came before.
    #[inline]
    fn begin_sequence(&mut self) -> Self::Hash {
        Self::Hash::default()
    }

    /// Adds the element or map entry that has just ended to `sum`. It is a sum because sets change
    /// their order.
    #[inline]
    fn end_element(&mut self, _sum: &mut u64) {}

    #[inline]
    fn end_sequence(&mut self, _before: Self::Hash, _sum: u64) {}
}

/// An observer of the encoder, which may also keep the bytes.
pub(super) trait OutputObserver: Observer {
    fn output(&mut self) -> Option<&mut Vec<u8>>;

    /// Notes a named field that `skip_serializing_if` leaves out. In a decoded value that is no
    /// fault: a conversion may have emptied it.
    #[inline]
    fn skip_field(recorder: &mut Self::Recorder, name: &'static str) -> Result<(), CodecError> {
        recorder.field_names(&[name]);
        recorder.field(FieldStyle::Named, Field::LEFT_OUT);
        Ok(())
    }
}
