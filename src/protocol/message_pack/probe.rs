//! A pass over a value that writes nothing, and finds what MessagePack could not give back.

use serde::ser::{self, Serialize, Serializer};

use crate::protocol::codec::{CodecError, TOO_DEEP, stack};

/// The most levels of a value. One may take two of the 1,024 that the decoder allows.
const MAX_DEPTH: u16 = 500;
/// The stack that is kept for each level of a sequence or a map of unknown length. The encoder writes
/// those to a buffer of its own, past the guard, and takes about so much if it is not optimised.
const BUFFERED_LEVEL_BYTES: usize = 4 << 10;

type Probed<T = IsNil> = Result<T, CodecError>;

/// Whether a value is encoded as nil, as `None` and `()` are.
type IsNil = bool;

#[inline]
pub(super) fn check<T: Serialize + ?Sized>(value: &T) -> Result<(), CodecError> {
    value.serialize(Probe { depth: 0, is_buffered: false }).map(drop)
}

#[derive(Clone, Copy)]
struct Probe {
    depth: u16,
    is_buffered: bool,
}

impl Probe {
    #[inline]
    fn inside<T: Serialize + ?Sized>(self, value: &T) -> Probed {
        if self.depth == MAX_DEPTH {
            return Err(CodecError::new(format_args!(
                "{TOO_DEEP}: the limit is {MAX_DEPTH} levels"
            )));
        }
        let kept = if self.is_buffered { BUFFERED_LEVEL_BYTES } else { 0 };
        stack::descend_keeping(self.depth.into(), kept)?;
        value.serialize(Self { depth: self.depth + 1, ..self })
    }

    #[inline]
    fn collection(self, len: Option<usize>) -> Probed<Self> {
        Self { is_buffered: self.is_buffered || len.is_none(), ..self }.with_len(len.unwrap_or(0))
    }

    #[inline]
    fn with_len(self, len: usize) -> Probed<Self> {
        let too_long = || {
            CodecError::new("a string, a sequence or a map in it is 2^32 or more long: split it")
        };
        u32::try_from(len).map(|_| self).map_err(|_| too_long())
    }
}

macro_rules! never_nil {
    ($($method:ident($($type:ty),*),)*) => {$(
        #[inline]
        fn $method(self, $(_: $type),*) -> Probed {
            Ok(false)
        }
    )*};
}

macro_rules! short_compounds {
    ($($method:ident($($type:ty),*),)*) => {$(
        #[inline]
        fn $method(self, $(_: $type),*) -> Probed<Self> {
            Ok(self)
        }
    )*};
}

type Name = &'static str;

impl Serializer for Probe {
    type Ok = IsNil;
    type Error = CodecError;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    never_nil! {
        serialize_bool(bool), serialize_char(char), serialize_f32(f32), serialize_f64(f64),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_unit_struct(Name), serialize_unit_variant(Name, u32, Name),
    }

    short_compounds! {
        serialize_tuple(usize), serialize_tuple_struct(Name, usize), serialize_struct(Name, usize),
        serialize_tuple_variant(Name, u32, Name, usize), serialize_struct_variant(Name, u32, Name, usize),
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Probed {
        self.serialize_bytes(text.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> Probed {
        self.with_len(bytes.len()).map(|_| false)
    }

    #[inline]
    fn serialize_none(self) -> Probed {
        Ok(true)
    }

    #[inline]
    fn serialize_unit(self) -> Probed {
        Ok(true)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Probed {
        if self.inside(value)? {
            return Err(CodecError::new(
                "it has a `Some` around `None`, `()` or a null, which would come back as `None`: use an \
                 enum in place of the outer Option",
            ));
        }
        Ok(false)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Probed {
        self.inside(value)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        _: Name,
        value: &T,
    ) -> Probed {
        self.inside(value).map(|_| false)
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Probed<Self> {
        self.collection(len)
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Probed<Self> {
        self.collection(len)
    }
}

macro_rules! compounds {
    ($($trait:ident { $($method:ident($($name:ty)?)),* })*) => {$(
        impl ser::$trait for Probe {
            type Ok = IsNil;
            type Error = CodecError;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Probed<()> {
                    self.inside(value).map(drop)
                }
            )*

            #[inline]
            fn end(self) -> Probed {
                Ok(false)
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(Name) }
    SerializeStructVariant { serialize_field(Name) }
}
