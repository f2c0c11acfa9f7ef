//! The serializer. Its observer decides whether it writes bytes, describes the value, or both.

use std::any::type_name;

use serde::ser::{self, Serialize};

use super::error::CodecError;
use super::observer::{Field, FieldStyle, OutputObserver, Recorder};
use super::{address, stack};

type Encoded = Result<(), CodecError>;
type Name = &'static str;

/// Walks `value`. Without `HASH`, the observer is told the contents of unnamed fields only.
#[inline(always)]
pub(super) fn visit<T: Serialize, S: OutputObserver, const HASH: bool>(
    value: &T,
    observer: &mut S,
) -> Encoded {
    Serializer::<S, HASH> { observer, position: Position::new(0, 0) }.item::<T, HASH>(value)
}

struct Serializer<'a, S, const HASH: bool> {
    observer: &'a mut S,
    position: Position,
}

/// The low half of the address of the value that is being visited, and its depth. They share a
/// word, so that an encoder travels in two registers.
#[derive(Clone, Copy)]
struct Position(u64);

impl Position {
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

impl<'a, S: OutputObserver, const HASH: bool> Serializer<'a, S, HASH> {
    #[inline]
    fn number<const N: usize>(&mut self, bytes: [u8; N]) {
        if let Some(out) = self.observer.output() {
            // Unlike `extend_from_slice`, this does not read the length again after its store.
            out.extend(bytes);
        }
        if HASH {
            self.observer.number(bytes);
        }
    }

    #[inline(always)]
    fn item<T: Serialize + ?Sized, const INNER: bool>(&mut self, value: &T) -> Encoded {
        self.observer.item(type_name::<T>());
        let position = Position::new(address::of_target(value) as u32, self.position.depth());
        value.serialize(Serializer::<S, INNER> { observer: self.observer, position })
    }

    #[inline]
    fn descend(self) -> Result<Self, CodecError> {
        let depth = stack::descend(self.position.depth())?;
        Ok(Self { position: Position::new(self.position.address(), depth), ..self })
    }

    #[inline]
    fn counted(self) -> Result<Counted<'a, S, HASH>, CodecError> {
        let items = self.descend()?;
        let at = items.observer.output().map_or(0, |out| {
            out.extend([0; 8]);
            out.len() - 8
        });
        let before = if HASH { items.observer.begin_sequence() } else { S::Hash::default() };
        Ok(Counted { items, at, count: 0, before, sum: 0 })
    }

    #[inline(always)]
    fn fields(self, name: Name, kind: FieldStyle) -> Fields<'a, S, HASH> {
        let mut recorder = self.observer.open(name);
        recorder.kind(kind);
        if kind == FieldStyle::Tuple {
            self.observer.begin_tuple(&mut recorder);
        }
        Fields { encoder: self, recorder }
    }

    #[inline(always)]
    fn variant(
        mut self,
        name: Name,
        index: u32,
        variant: Name,
        kind: FieldStyle,
    ) -> Result<Fields<'a, S, HASH>, CodecError> {
        self.number(index.to_le_bytes());
        let mut fields =
            if kind == FieldStyle::Unit { self } else { self.descend()? }.fields(name, kind);
        fields.recorder.variant(index);
        fields.recorder.variant_names(&[variant]);
        Ok(fields)
    }
}

macro_rules! numbers {
    ($($method:ident $number:ty,)*) => {$(
        #[inline]
        fn $method(mut self, value: $number) -> Encoded {
            self.number(value.to_le_bytes());
            Ok(())
        }
    )*};
}

impl<'a, S: OutputObserver, const HASH: bool> ser::Serializer for Serializer<'a, S, HASH> {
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
    fn serialize_bool(self, value: bool) -> Encoded {
        self.serialize_u8(value.into())
    }

    #[inline]
    fn serialize_char(self, value: char) -> Encoded {
        self.serialize_u32(value.into())
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Encoded {
        self.serialize_bytes(value.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Encoded {
        if let Some(out) = self.observer.output() {
            out.extend_from_slice(&(value.len() as u64).to_le_bytes());
            out.extend_from_slice(value);
        }
        if HASH {
            self.observer.bytes(value);
        }
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Encoded {
        self.serialize_bool(false)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(mut self, value: &T) -> Encoded {
        self.number([1]);
        self.descend()?.item::<T, HASH>(value)
    }

    #[inline]
    fn serialize_unit(self) -> Encoded {
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, _: Name) -> Encoded {
        Ok(())
    }

    #[inline(always)]
    fn serialize_unit_variant(self, name: Name, index: u32, variant: Name) -> Encoded {
        self.variant(name, index, variant, FieldStyle::Unit)?.close()
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(mut self, _: Name, value: &T) -> Encoded {
        self.item::<T, HASH>(value)
    }

    #[inline(always)]
    fn serialize_newtype_variant<T>(
        self,
        name: Name,
        index: u32,
        variant: Name,
        value: &T,
    ) -> Encoded
    where
        T: Serialize + ?Sized,
    {
        let mut fields = self.variant(name, index, variant, FieldStyle::Newtype)?;
        fields.next::<T, HASH>(FieldStyle::Newtype, value)?;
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
        Ok(self.fields(name, FieldStyle::Tuple))
    }

    #[inline(always)]
    fn serialize_struct(self, name: Name, _: usize) -> Result<Fields<'a, S, HASH>, CodecError> {
        Ok(self.fields(name, FieldStyle::Named))
    }

    #[inline(always)]
    fn serialize_tuple_variant(
        self,
        name: Name,
        index: u32,
        variant: Name,
        _: usize,
    ) -> Result<Fields<'a, S, HASH>, CodecError> {
        self.variant(name, index, variant, FieldStyle::Tuple)
    }

    #[inline(always)]
    fn serialize_struct_variant(
        self,
        name: Name,
        index: u32,
        variant: Name,
        _: usize,
    ) -> Result<Fields<'a, S, HASH>, CodecError> {
        self.variant(name, index, variant, FieldStyle::Named)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<S: OutputObserver, const HASH: bool> ser::SerializeTuple for Serializer<'_, S, HASH> {
    type Ok = ();
    type Error = CodecError;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Encoded {
        self.item::<T, HASH>(value)
    }

    #[inline]
    fn end(self) -> Encoded {
        Ok(())
    }
}

/// The serializer of a sequence or a map. It writes the length last, since not every one knows that
/// first.
struct Counted<'a, S: OutputObserver, const HASH: bool> {
    items: Serializer<'a, S, HASH>,
    at: usize,
    count: u64,
    /// The hash of what came before the sequence, and the sum of its elements' hashes.
    before: S::Hash,
    sum: u64,
}

impl<S: OutputObserver, const HASH: bool> ser::SerializeSeq for Counted<'_, S, HASH> {
    type Ok = ();
    type Error = CodecError;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Encoded {
        self.count += 1;
        self.items.item::<T, HASH>(value)?;
        if HASH {
            self.items.observer.end_element(&mut self.sum);
        }
        Ok(())
    }

    #[inline]
    fn end(self) -> Encoded {
        if let Some(out) = self.items.observer.output() {
            out[self.at..self.at + 8].copy_from_slice(&self.count.to_le_bytes());
        }
        if HASH {
            self.items.observer.end_sequence(self.before, self.sum);
        }
        Ok(())
    }
}

impl<S: OutputObserver, const HASH: bool> ser::SerializeMap for Counted<'_, S, HASH> {
    type Ok = ();
    type Error = CodecError;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Encoded {
        self.items.item::<T, HASH>(key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Encoded {
        ser::SerializeSeq::serialize_element(self, value)
    }

    #[inline]
    fn end(self) -> Encoded {
        ser::SerializeSeq::end(self)
    }
}

/// The fields of a struct or a variant.
struct Fields<'a, S: OutputObserver, const HASH: bool> {
    encoder: Serializer<'a, S, HASH>,
    recorder: S::Recorder,
}

impl<S: OutputObserver, const HASH: bool> Fields<'_, S, HASH> {
    #[inline(always)]
    fn next<T: Serialize + ?Sized, const INNER: bool>(
        &mut self,
        kind: FieldStyle,
        value: &T,
    ) -> Encoded {
        let before = if INNER { self.encoder.observer.begin_field() } else { S::Hash::default() };
        self.encoder.item::<T, INNER>(value)?;
        let field = Field {
            type_name: type_name::<T>(),
            size: size_of_val(value),
            offset: address::offset(self.encoder.position.address(), value),
            contents: if INNER { self.encoder.observer.end_field(before) } else { 0 },
        };
        self.recorder.field(kind, field);
        Ok(())
    }

    #[inline]
    fn close(self) -> Encoded {
        self.encoder.observer.close(self.recorder)
    }
}

macro_rules! fields {
    ($($unnamed:ident $named:ident,)*) => {$(
        impl<S: OutputObserver, const HASH: bool> ser::$unnamed for Fields<'_, S, HASH> {
            type Ok = ();
            type Error = CodecError;

            #[inline(always)]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, value: &T) -> Encoded {
                self.next::<T, true>(FieldStyle::Tuple, value)
            }

            #[inline]
            fn end(self) -> Encoded {
                self.close()
            }
        }

        impl<S: OutputObserver, const HASH: bool> ser::$named for Fields<'_, S, HASH> {
            type Ok = ();
            type Error = CodecError;

            #[inline(always)]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Encoded {
                self.recorder.field_names(&[name]);
                self.next::<T, HASH>(FieldStyle::Named, value)
            }

            #[inline]
            fn skip_field(&mut self, name: Name) -> Encoded {
                S::skip_field(&mut self.recorder, name)
            }

            #[inline]
            fn end(self) -> Encoded {
                self.close()
            }
        }
    )*};
}

fields! {
    SerializeTupleStruct SerializeStruct,
    SerializeTupleVariant SerializeStructVariant,
}
