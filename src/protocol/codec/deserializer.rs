//! The deserializer. It tells an observer what it reads.

use std::any::type_name;
use std::mem;

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::error::{CodecError, truncated};
use super::input::{take, take_array, take_length};
use super::observer::{Field, FieldStyle, Observer, Recorder};
use super::stack;

type Decoded<T> = Result<T, CodecError>;
type Name = &'static str;

/// The most elements of no bytes that one sequence may have. A shifted length would otherwise loop
/// for ever.
const MAX_EMPTY_ELEMENTS: usize = (1 << 24) - 1;

/// Takes a value off the front of `input`. Without `HASH`, the observer is told the contents of
/// unnamed fields only.
#[inline(always)]
pub(super) fn visit<T, O, const HASH: bool>(input: &mut &[u8]) -> Decoded<(T, O)>
where
    T: DeserializeOwned,
    O: Observer + Default,
{
    let mut state = DecodeState { input, observer: O::default(), depth: 0, sum: 0 };
    let value = T::deserialize(Deserializer::<O, HASH>(&mut state))?;
    *input = state.input;
    Ok((value, state.observer))
}

struct DecodeState<'de, O> {
    input: &'de [u8],
    observer: O,
    depth: u32,
    /// The sum of the hashes of the innermost sequence's elements so far.
    sum: u64,
}

struct Deserializer<'a, 'de, O, const HASH: bool>(&'a mut DecodeState<'de, O>);

impl<'de, O: Observer, const HASH: bool> Deserializer<'_, 'de, O, HASH> {
    #[inline(always)]
    fn reborrow<const INNER: bool>(&mut self) -> Deserializer<'_, 'de, O, INNER> {
        Deserializer(self.0)
    }

    #[inline]
    fn number<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        let bytes = take_array(&mut self.0.input)?;
        if HASH {
            self.0.observer.number(bytes);
        }
        Ok(bytes)
    }

    #[inline]
    fn flag(&mut self) -> Decoded<bool> {
        match self.number()? {
            [0] => Ok(false),
            [1] => Ok(true),
            _ => Err(CodecError::new("a bool or an Option's tag is neither 0 nor 1")),
        }
    }

    #[inline]
    fn bytes(self) -> Decoded<&'de [u8]> {
        let length = take_length(&mut self.0.input)?;
        let bytes = take(&mut self.0.input, length)?;
        if HASH {
            self.0.observer.bytes(bytes);
        }
        Ok(bytes)
    }

    /// Runs `f` one level deeper.
    #[inline(always)]
    fn nested<T>(
        mut self,
        f: impl FnOnce(Deserializer<'_, 'de, O, HASH>) -> Decoded<T>,
    ) -> Decoded<T> {
        let depth = self.0.depth;
        self.0.depth = stack::descend(depth)?;
        let result = f(self.reborrow());
        self.0.depth = depth;
        result
    }

    /// Reads a sequence or a map.
    #[inline(always)]
    fn counted<T>(self, f: impl FnOnce(Items<'_, 'de, O, HASH>) -> Decoded<T>) -> Decoded<T> {
        let left = take_length(&mut self.0.input)?;
        if left > MAX_EMPTY_ELEMENTS && left > self.0.input.len() {
            return Err(truncated());
        }
        self.nested(|mut decoder| {
            if !HASH {
                return f(Items { decoder, left });
            }
            let (before, outer) =
                (decoder.0.observer.begin_sequence(), mem::take(&mut decoder.0.sum));
            let result = f(Items { decoder: decoder.reborrow(), left });
            let sum = mem::replace(&mut decoder.0.sum, outer);
            decoder.0.observer.end_sequence(before, sum);
            result
        })
    }

    /// Reads a struct or an enum.
    #[inline(always)]
    fn recorded<T>(
        mut self,
        name: Name,
        f: impl FnOnce(Compound<'_, 'de, O, HASH>) -> Decoded<T>,
    ) -> Decoded<T> {
        let mut recorder = self.0.observer.open(name);
        let result = f(Compound { decoder: self.reborrow(), recorder: &mut recorder });
        if let Ok(value) = &result {
            recorder.built(value);
            self.0.observer.close(recorder)?;
        }
        result
    }
}

macro_rules! numbers {
    ($($method:ident $visit:ident $number:ty,)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(mut self, visitor: V) -> Decoded<V::Value> {
            visitor.$visit(<$number>::from_le_bytes(self.number()?))
        }
    )*};
}

macro_rules! aliases {
    ($($method:ident($($ignored:ty)?) = $target:ident,)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $(_: $ignored,)? visitor: V) -> Decoded<V::Value> {
            self.$target(visitor)
        }
    )*};
}

impl<'de, O: Observer, const HASH: bool> de::Deserializer<'de> for Deserializer<'_, 'de, O, HASH> {
    type Error = CodecError;

    numbers! {
        deserialize_u8 visit_u8 u8, deserialize_u16 visit_u16 u16, deserialize_u32 visit_u32 u32,
        deserialize_u64 visit_u64 u64, deserialize_u128 visit_u128 u128,
        deserialize_i8 visit_i8 i8, deserialize_i16 visit_i16 i16, deserialize_i32 visit_i32 i32,
        deserialize_i64 visit_i64 i64, deserialize_i128 visit_i128 i128,
        deserialize_f32 visit_f32 f32, deserialize_f64 visit_f64 f64,
    }

    aliases! {
        deserialize_string() = deserialize_str,
        deserialize_byte_buf() = deserialize_bytes,
        deserialize_unit_struct(Name) = deserialize_unit,
        deserialize_identifier() = deserialize_any,
        deserialize_ignored_any() = deserialize_any,
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Decoded<V::Value> {
        Err(CodecError::new(
            "the type needs a self-describing format, as serde's `untagged`, `tag` and `flatten` \
             do: wrap it in rankwire::SelfDescribing",
        ))
    }

    #[inline]
    fn deserialize_bool<V: Visitor<'de>>(mut self, visitor: V) -> Decoded<V::Value> {
        visitor.visit_bool(self.flag()?)
    }

    #[inline]
    fn deserialize_char<V: Visitor<'de>>(mut self, visitor: V) -> Decoded<V::Value> {
        let code = u32::from_le_bytes(self.number()?);
        visitor.visit_char(char::try_from(code).map_err(CodecError::new)?)
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        visitor.visit_borrowed_str(str::from_utf8(self.bytes()?).map_err(CodecError::new)?)
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        visitor.visit_borrowed_bytes(self.bytes()?)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(mut self, visitor: V) -> Decoded<V::Value> {
        if self.flag()? {
            self.nested(|decoder| visitor.visit_some(decoder))
        } else {
            visitor.visit_none()
        }
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: Name, visitor: V) -> Decoded<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        self.counted(|items| visitor.visit_seq(Elements(items)))
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Decoded<V::Value> {
        self.counted(|items| visitor.visit_map(Elements(items)))
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, left: usize, visitor: V) -> Decoded<V::Value> {
        visitor.visit_seq(Items { decoder: self, left })
    }

    #[inline(always)]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: Name,
        length: usize,
        visitor: V,
    ) -> Decoded<V::Value> {
        self.recorded(name, |compound| de::VariantAccess::tuple_variant(compound, length, visitor))
    }

    #[inline(always)]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: Name,
        fields: &'static [Name],
        visitor: V,
    ) -> Decoded<V::Value> {
        self.recorded(
            name,
            #[inline(always)]
            |compound| de::VariantAccess::struct_variant(compound, fields, visitor),
        )
    }

    #[inline(always)]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: Name,
        variants: &'static [Name],
        visitor: V,
    ) -> Decoded<V::Value> {
        self.nested(
            #[inline(always)]
            |decoder| {
                decoder.recorded(name, |compound| {
                    compound.recorder.variant_names(variants);
                    visitor.visit_enum(compound)
                })
            },
        )
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }
}

/// A known number of values in a row.
struct Items<'a, 'de, O, const HASH: bool> {
    decoder: Deserializer<'a, 'de, O, HASH>,
    left: usize,
}

impl<'de, O: Observer, const HASH: bool> de::SeqAccess<'de> for Items<'_, 'de, O, HASH> {
    type Error = CodecError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Decoded<Option<S::Value>> {
        if self.left == 0 {
            return Ok(None);
        }
        self.left -= 1;
        seed.deserialize(self.decoder.reborrow::<HASH>()).map(Some)
    }

    // A damaged length must not size an allocation.
    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left.min(self.decoder.0.input.len()))
    }
}

/// The items of a sequence or a map, whose order does not count in a hash.
struct Elements<'a, 'de, O, const HASH: bool>(Items<'a, 'de, O, HASH>);

impl<O: Observer, const HASH: bool> Elements<'_, '_, O, HASH> {
    #[inline(always)]
    fn end_element(&mut self) {
        if HASH {
            let state = &mut *self.0.decoder.0;
            state.observer.end_element(&mut state.sum);
        }
    }
}

impl<'de, O: Observer, const HASH: bool> de::SeqAccess<'de> for Elements<'_, 'de, O, HASH> {
    type Error = CodecError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Decoded<Option<S::Value>> {
        let element = self.0.next_element_seed(seed);
        if let Ok(Some(_)) = element {
            self.end_element();
        }
        element
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'de, O: Observer, const HASH: bool> de::MapAccess<'de> for Elements<'_, 'de, O, HASH> {
    type Error = CodecError;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Decoded<Option<S::Value>> {
        de::SeqAccess::next_element_seed(&mut self.0, seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Decoded<S::Value> {
        let value = seed.deserialize(self.0.decoder.reborrow::<HASH>());
        self.end_element();
        value
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        de::SeqAccess::size_hint(self)
    }
}

/// The access to the inside of a struct or an enum. A struct's fields are read like a variant's.
struct Compound<'a, 'de, O: Observer, const HASH: bool> {
    decoder: Deserializer<'a, 'de, O, HASH>,
    recorder: &'a mut O::Recorder,
}

impl<'de, O: Observer, const HASH: bool> Compound<'_, 'de, O, HASH> {
    #[inline(always)]
    fn field<S: DeserializeSeed<'de>>(&mut self, kind: FieldStyle, seed: S) -> Decoded<S::Value> {
        let before = if HASH { self.decoder.0.observer.begin_field() } else { O::Hash::default() };
        let value = seed.deserialize(self.decoder.reborrow::<HASH>());
        let field = Field {
            type_name: type_name::<S::Value>(),
            size: size_of::<S::Value>(),
            offset: 0,
            contents: if HASH { self.decoder.0.observer.end_field(before) } else { 0 },
        };
        self.recorder.field(kind, field);
        value
    }
}

impl<'de, O: Observer, const HASH: bool> de::EnumAccess<'de> for Compound<'_, 'de, O, HASH> {
    type Error = CodecError;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Decoded<(S::Value, Self)> {
        let index = u32::from_le_bytes(self.decoder.number()?);
        self.recorder.variant(index);
        let variant = seed.deserialize(IntoDeserializer::<CodecError>::into_deserializer(index));
        Ok((variant.map_err(unknown_variant)?, self))
    }
}

#[cold]
fn unknown_variant(error: CodecError) -> CodecError {
    CodecError::new(format_args!(
        "{error}: variants are told apart by position, so move those with `skip` or \
         `skip_deserializing` to the end"
    ))
}

impl<'de, O: Observer, const HASH: bool> de::VariantAccess<'de> for Compound<'_, 'de, O, HASH> {
    type Error = CodecError;

    #[inline(always)]
    fn unit_variant(self) -> Decoded<()> {
        self.recorder.kind(FieldStyle::Unit);
        Ok(())
    }

    #[inline(always)]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Decoded<S::Value> {
        self.recorder.kind(FieldStyle::Newtype);
        self.field(FieldStyle::Newtype, seed)
    }

    #[inline(always)]
    fn tuple_variant<V: Visitor<'de>>(self, left: usize, visitor: V) -> Decoded<V::Value> {
        self.recorder.kind(FieldStyle::Tuple);
        self.decoder.0.observer.begin_tuple(self.recorder);
        let compound =
            Compound { decoder: Deserializer::<O, true>(self.decoder.0), recorder: self.recorder };
        visitor.visit_seq(Fields::<O, true, false> { compound, left })
    }

    #[inline(always)]
    fn struct_variant<V: Visitor<'de>>(
        self,
        names: &'static [Name],
        visitor: V,
    ) -> Decoded<V::Value> {
        self.recorder.kind(FieldStyle::Named);
        self.recorder.field_names(names);
        visitor.visit_seq(Fields::<O, HASH, true> { compound: self, left: names.len() })
    }
}

/// The fields of a struct or a variant.
struct Fields<'a, 'de, O: Observer, const HASH: bool, const NAMED: bool> {
    compound: Compound<'a, 'de, O, HASH>,
    left: usize,
}

impl<'de, O: Observer, const HASH: bool, const NAMED: bool> de::SeqAccess<'de>
    for Fields<'_, 'de, O, HASH, NAMED>
{
    type Error = CodecError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Decoded<Option<S::Value>> {
        if self.left == 0 {
            return Ok(None);
        }
        self.left -= 1;
        self.compound
            .field(if NAMED { FieldStyle::Named } else { FieldStyle::Tuple }, seed)
            .map(Some)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}
