use serde::ser::{self, Serialize};

use super::CodecError;

type Done = Result<(), CodecError>;

pub(super) struct Encoder<'a>(pub &'a mut Vec<u8>);

impl<'a> Encoder<'a> {
    #[inline]
    fn put(self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    #[inline]
    fn item<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        value.serialize(Encoder(self.0))
    }

    #[inline]
    fn counted(self) -> Counted<'a> {
        Counted { at: self.0.len(), count: 0, items: self.put(&[0; 8]) }
    }
}

/// A sequence or map. Its length is written last, since not every one knows it first.
pub(super) struct Counted<'a> {
    items: Encoder<'a>,
    at: usize,
    count: u64,
}

impl Counted<'_> {
    #[inline]
    fn next<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.count += 1;
        self.items.item(value)
    }

    #[inline]
    fn close(self) -> Done {
        self.items.0[self.at..self.at + 8].copy_from_slice(&self.count.to_le_bytes());
        Ok(())
    }
}

macro_rules! numbers {
    ($($method:ident $number:ty,)*) => {$(
        #[inline]
        fn $method(self, value: $number) -> Done {
            // Unlike `extend_from_slice`, this does not read the length again after its store.
            self.0.extend(value.to_le_bytes());
            Ok(())
        }
    )*};
}

impl<'a> ser::Serializer for Encoder<'a> {
    type Ok = ();
    type Error = CodecError;
    type SerializeSeq = Counted<'a>;
    type SerializeMap = Counted<'a>;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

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
        self.put(&(value.len() as u64).to_le_bytes()).put(value);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Done {
        self.serialize_bool(false)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        value.serialize(self.put(&[1]))
    }

    #[inline]
    fn serialize_unit(self) -> Done {
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, _: &str) -> Done {
        Ok(())
    }

    #[inline]
    fn serialize_unit_variant(self, _: &str, variant: u32, _: &str) -> Done {
        self.serialize_u32(variant)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Done {
        value.serialize(self)
    }

    #[inline]
    fn serialize_newtype_variant<T>(self, _: &str, variant: u32, _: &str, value: &T) -> Done
    where
        T: Serialize + ?Sized,
    {
        value.serialize(self.put(&variant.to_le_bytes()))
    }

    #[inline]
    fn serialize_seq(self, _: Option<usize>) -> Result<Counted<'a>, CodecError> {
        Ok(self.counted())
    }

    #[inline]
    fn serialize_map(self, _: Option<usize>) -> Result<Counted<'a>, CodecError> {
        Ok(self.counted())
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Self, CodecError> {
        Ok(self)
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self, CodecError> {
        Ok(self)
    }

    #[inline]
    fn serialize_struct(self, _: &str, _: usize) -> Result<Self, CodecError> {
        Ok(self)
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        _: &str,
        variant: u32,
        _: &str,
        _: usize,
    ) -> Result<Self, CodecError> {
        Ok(self.put(&variant.to_le_bytes()))
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        _: &str,
        variant: u32,
        _: &str,
        _: usize,
    ) -> Result<Self, CodecError> {
        Ok(self.put(&variant.to_le_bytes()))
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

impl ser::SerializeSeq for Counted<'_> {
    type Ok = ();
    type Error = CodecError;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.next(value)
    }

    #[inline]
    fn end(self) -> Done {
        self.close()
    }
}

impl ser::SerializeMap for Counted<'_> {
    type Ok = ();
    type Error = CodecError;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Done {
        self.next(key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.items.item(value)
    }

    #[inline]
    fn end(self) -> Done {
        self.close()
    }
}

macro_rules! fields {
    ($($kind:ident::$method:ident($($name:ty)?),)*) => {$(
        impl ser::$kind for Encoder<'_> {
            type Ok = ();
            type Error = CodecError;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Done {
                self.item(value)
            }

            $(fn skip_field(&mut self, field: $name) -> Done {
                Err(CodecError::new(format_args!(
                    "the field `{field}` was left out, but fields are told apart by position: \
                     remove its `skip_serializing_if`"
                )))
            })?

            #[inline]
            fn end(self) -> Done {
                Ok(())
            }
        }
    )*};
}

fields! {
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(&'static str),
    SerializeStructVariant::serialize_field(&'static str),
}
