//! The serializer. Its sink decides whether it writes bytes, describes the value, or both.

use std::any::type_name;

use serde::ser::{self, Serialize};

use super::observer::{Field, Kind, Record, Sink};
use super::{CodecError, address, stack};

type Done = Result<(), CodecError>;
type Name = &'static str;

/// Walks `value`. Without `HASH`, the sink is told the contents of unnamed fields only.
#[inline(always)]
pub(super) fn visit<T: Serialize, S: Sink, const HASH: bool>(value: &T, sink: &mut S) -> Done {
    Encoder::<S, HASH> { sink, place: Place::new(0, 0) }.item::<T, HASH>(value)
}

struct Encoder<'a, S, const HASH: bool> {
    sink: &'a mut S,
    place: Place,
}

/// The low half of the address of the value that is being visited, and its depth. They share a
/// word, so that an encoder travels in two registers.
#[derive(Clone, Copy)]
struct Place(u64);

impl Place {
    #[inline]
    fn new(address: u32, depth: u32) -> Self {
        Self(u64::from(depth) << 32 | u64::from(address))
    }

    #[inline]
    fn address(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    fn depth(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

impl<'a, S: Sink, const HASH: bool> Encoder<'a, S, HASH> {
    #[inline]
    fn number<const N: usize>(&mut self, bytes: [u8; N]) {
        if let Some(out) = self.sink.output() {
            // Unlike `extend_from_slice`, this does not read the length again after its store.
            out.extend(bytes);
        }
        if HASH {
            self.sink.number(bytes);
        }
    }

    #[inline(always)]
    fn item<T: Serialize + ?Sized, const INNER: bool>(&mut self, value: &T) -> Done {
        self.sink.item(type_name::<T>());
        let place = Place::new(address::of_target(value) as u32, self.place.depth());
        value.serialize(Encoder::<S, INNER> { sink: self.sink, place })
    }

    #[inline]
    fn descend(self) -> Result<Self, CodecError> {
        let depth = stack::descend(self.place.depth())?;
        Ok(Self { place: Place::new(self.place.address(), depth), ..self })
    }

    #[inline]
    fn counted(self) -> Result<Counted<'a, S, HASH>, CodecError> {
        let items = self.descend()?;
        let at = items.sink.output().map_or(0, |out| {
            out.extend([0; 8]);
            out.len() - 8
        });
        let before = if HASH { items.sink.begin_sequence() } else { S::Hash::default() };
        Ok(Counted { items, at, count: 0, before, sum: 0 })
    }

    #[inline(always)]
    fn fields(self, name: Name, kind: Kind) -> Fields<'a, S, HASH> {
        let mut record = self.sink.open(name);
        record.kind(kind);
        if kind == Kind::Tuple {
            self.sink.begin_tuple(&mut record);
        }
        Fields { encoder: self, record }
    }

    #[inline(always)]
    fn variant(
        mut self,
        name: Name,
        index: u32,
        variant: Name,
        kind: Kind,
    ) -> Result<Fields<'a, S, HASH>, CodecError> {
        self.number(index.to_le_bytes());
        let mut fields = if kind == Kind::Unit { self } else { self.descend()? }.fields(name, kind);
        fields.record.variant(index);
        fields.record.variant_names(&[variant]);
        Ok(fields)
    }
}

macro_rules! numbers {
    ($($method:ident $number:ty,)*) => {$(
        #[inline]
        fn $method(mut self, value: $number) -> Done {
            self.number(value.to_le_bytes());
            Ok(())
        }
    )*};
}

impl<'a, S: Sink, const HASH: bool> ser::Serializer for Encoder<'a, S, HASH> {
    type Ok = ();
    type Error = CodecError;
    type SerializeSeq = Counted<'a, S, HASH>;
    type SerializeMap = Counted<'a, S, HASH>;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Fields<'a, S, HASH>;
    type SerializeTupleVariant = Fields<'a, S, HASH>;
    type SerializeStruct = Fields<'a, S, HASH>;
    type SerializeStructVariant = Fields<'a, S, HASH>;

    numbers! {
        serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64, serialize_u128 u128,
        serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64, serialize_i128 i128,
        serialize_f32 f32, serialize_f64 f64,
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Done {
        self.serialize_u8(value.into())
    }

    #[inline]
    fn serialize_char(self, value: char) -> Done {
        self.serialize_u32(value.into())
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Done {
        self.serialize_bytes(value.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Done {
        if let Some(out) = self.sink.output() {
            out.extend_from_slice(&(value.len() as u64).to_le_bytes());
            out.extend_from_slice(value);
        }
        if HASH {
            self.sink.bytes(value);
        }
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Done {
        self.serialize_bool(false)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(mut self, value: &T) -> Done {
        self.number([1]);
        self.descend()?.item::<T, HASH>(value)
    }

    #[inline]
    fn serialize_unit(self) -> Done {
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, _: Name) -> Done {
        Ok(())
    }

    #[inline(always)]
    fn serialize_unit_variant(self, name: Name, index: u32, variant: Name) -> Done {
        self.variant(name, index, variant, Kind::Unit)?.close()
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(mut self, _: Name, value: &T) -> Done {
        self.item::<T, HASH>(value)
    }

    #[inline(always)]
    fn serialize_newtype_variant<T>(self, name: Name, index: u32, variant: Name, value: &T) -> Done
    where
        T: Serialize + ?Sized,
    {
        let mut fields = self.variant(name, index, variant, Kind::Newtype)?;
        fields.next::<T, HASH>(Kind::Newtype, value)?;
        fields.close()
    }

    #[inline]
    fn serialize_seq(self, _: Option<usize>) -> Result<Self::SerializeSeq, CodecError> {
        self.counted()
    }

    #[inline]
    fn serialize_map(self, _: Option<usize>) -> Result<Self::SerializeMap, CodecError> {
        self.counted()
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Self, CodecError> {
        Ok(self)
    }

    #[inline(always)]
    fn serialize_tuple_struct(
        self,
        name: Name,
        _: usize,
    ) -> Result<Fields<'a, S, HASH>, CodecError> {
        Ok(self.fields(name, Kind::Tuple))
    }

    #[inline(always)]
    fn serialize_struct(self, name: Name, _: usize) -> Result<Fields<'a, S, HASH>, CodecError> {
        Ok(self.fields(name, Kind::Named))
    }

    #[inline(always)]
    fn serialize_tuple_variant(
        self,
        name: Name,
        index: u32,
        variant: Name,
        _: usize,
    ) -> Result<Fields<'a, S, HASH>, CodecError> {
        self.variant(name, index, variant, Kind::Tuple)
    }

    #[inline(always)]
    fn serialize_struct_variant(
        self,
        name: Name,
        index: u32,
        variant: Name,
        _: usize,
    ) -> Result<Fields<'a, S, HASH>, CodecError> {
        self.variant(name, index, variant, Kind::Named)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<S: Sink, const HASH: bool> ser::SerializeTuple for Encoder<'_, S, HASH> {
    type Ok = ();
    type Error = CodecError;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.item::<T, HASH>(value)
    }

    #[inline]
    fn end(self) -> Done {
        Ok(())
    }
}

/// A sequence or map. Its length is written last, since not every one knows it first.
struct Counted<'a, S: Sink, const HASH: bool> {
    items: Encoder<'a, S, HASH>,
    at: usize,
    count: u64,
    /// The hash of what came before it, and the sum of its elements' hashes.
    before: S::Hash,
    sum: u64,
}

impl<S: Sink, const HASH: bool> ser::SerializeSeq for Counted<'_, S, HASH> {
    type Ok = ();
    type Error = CodecError;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.count += 1;
        self.items.item::<T, HASH>(value)?;
        if HASH {
            self.items.sink.end_element(&mut self.sum);
        }
        Ok(())
    }

    #[inline]
    fn end(self) -> Done {
        if let Some(out) = self.items.sink.output() {
            out[self.at..self.at + 8].copy_from_slice(&self.count.to_le_bytes());
        }
        if HASH {
            self.items.sink.end_sequence(self.before, self.sum);
        }
        Ok(())
    }
}

impl<S: Sink, const HASH: bool> ser::SerializeMap for Counted<'_, S, HASH> {
    type Ok = ();
    type Error = CodecError;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Done {
        self.items.item::<T, HASH>(key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        ser::SerializeSeq::serialize_element(self, value)
    }

    #[inline]
    fn end(self) -> Done {
        ser::SerializeSeq::end(self)
    }
}

/// The fields of a struct or a variant.
struct Fields<'a, S: Sink, const HASH: bool> {
    encoder: Encoder<'a, S, HASH>,
    record: S::Record,
}

impl<S: Sink, const HASH: bool> Fields<'_, S, HASH> {
    #[inline(always)]
    fn next<T: Serialize + ?Sized, const INNER: bool>(&mut self, kind: Kind, value: &T) -> Done {
        let before = if INNER { self.encoder.sink.begin_field() } else { S::Hash::default() };
        self.encoder.item::<T, INNER>(value)?;
        let field = Field {
            type_name: type_name::<T>(),
            size: size_of_val(value),
            offset: address::offset(self.encoder.place.address(), value),
            contents: if INNER { self.encoder.sink.end_field(before) } else { 0 },
        };
        self.record.field(kind, field);
        Ok(())
    }

    #[inline]
    fn close(self) -> Done {
        self.encoder.sink.close(self.record)
    }
}

macro_rules! fields {
    ($($unnamed:ident $named:ident,)*) => {$(
        impl<S: Sink, const HASH: bool> ser::$unnamed for Fields<'_, S, HASH> {
            type Ok = ();
            type Error = CodecError;

            #[inline(always)]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
                self.next::<T, true>(Kind::Tuple, value)
            }

            #[inline]
            fn end(self) -> Done {
                self.close()
            }
        }

        impl<S: Sink, const HASH: bool> ser::$named for Fields<'_, S, HASH> {
            type Ok = ();
            type Error = CodecError;

            #[inline(always)]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Done {
                self.record.field_names(&[name]);
                self.next::<T, HASH>(Kind::Named, value)
            }

            #[inline]
            fn skip_field(&mut self, name: Name) -> Done {
                S::skip_field(&mut self.record, name)
            }

            #[inline]
            fn end(self) -> Done {
                self.close()
            }
        }
    )*};
}

fields! {
    SerializeTupleStruct SerializeStruct,
    SerializeTupleVariant SerializeStructVariant,
}
