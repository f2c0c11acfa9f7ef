//! A full account of the structs and enums of a value, for when a digest cannot decide.

use std::any::type_name;
use std::hash::{Hash, Hasher};
use std::mem;

use super::address::MAX_OFFSET;
use super::error::CodecError;
use super::hash::{Contents, mix};
use super::observer::{Field, FieldStyle, Observer, OutputObserver, Recorder};

#[derive(Default)]
pub(super) struct Trace {
    pub schemas: Vec<Schema>,
    /// The bytes that the encoder wrote.
    pub output: Vec<u8>,
    item: &'static str,
    contents: Contents,
}

/// All occurrences of a struct or a variant that differ only in the contents of their fields.
#[derive(Default)]
pub(super) struct Schema {
    pub count: u64,
    /// The name that serde gives the type.
    pub name: &'static str,
    /// The Rust type. The encoder knows only the outermost of a pointer or wrapper and its target.
    pub type_name: &'static str,
    /// The size of the type that the decoder built.
    pub size: usize,
    pub variant: Option<u32>,
    pub variant_names: Vec<&'static str>,
    /// The discriminant of the variant that the decoder built.
    pub discriminant: u64,
    pub kind: FieldStyle,
    pub field_names: Vec<&'static str>,
    /// The fields, with the hashes of their contents summed over the occurrences.
    pub fields: Vec<Field>,
}

impl Schema {
    pub fn field_left_out(&self) -> Option<&'static str> {
        let is_left_out = |field: &Field| field.type_name == Field::LEFT_OUT.type_name;
        self.fields.iter().position(is_left_out).map(|position| self.field_names[position])
    }

    fn is_like(&self, other: &Self) -> bool {
        let layout = |field: &Field| (field.type_name, field.offset);
        (self.name, self.type_name, self.variant, self.kind, &self.field_names)
            == (other.name, other.type_name, other.variant, other.kind, &other.field_names)
            && self.fields.iter().map(layout).eq(other.fields.iter().map(layout))
    }
}

// The box keeps the frames of a recursive type small.
impl Recorder for Box<Schema> {
    fn variant(&mut self, index: u32) {
        self.variant = Some(index);
    }

    fn kind(&mut self, kind: FieldStyle) {
        self.kind = kind;
    }

    fn field_names(&mut self, names: &[&'static str]) {
        self.field_names.extend(names);
    }

    fn variant_names(&mut self, names: &[&'static str]) {
        self.variant_names.extend(names);
    }

    fn field(&mut self, _: FieldStyle, field: Field) {
        self.fields.push(Field {
            contents: mix(field.contents),
            offset: field.offset.min(MAX_OFFSET),
            ..field
        });
    }

    fn built<T>(&mut self, value: &T) {
        let mut discriminant = IntegerHasher(0);
        mem::discriminant(value).hash(&mut discriminant);
        (self.type_name, self.size) = (type_name::<T>(), size_of::<T>());
        self.discriminant = discriminant.finish();
    }
}

/// A hasher that recovers the one integer that a value hashes.
struct IntegerHasher(u64);

impl Hasher for IntegerHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

impl Trace {
    /// Adds bytes to the hash one at a time, since a conversion may read two `u32`s as one `u64`.
    #[inline(never)]
    fn push(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.contents.push(byte.into()));
    }
}

impl Observer for Trace {
    type Recorder = Box<Schema>;
    type Hash = Contents;

    fn item(&mut self, type_name: &'static str) {
        self.item = type_name;
    }

    fn open(&mut self, name: &'static str) -> Box<Schema> {
        Box::new(Schema { count: 1, name, type_name: self.item, ..Schema::default() })
    }

    fn close(&mut self, schema: Box<Schema>) -> Result<(), CodecError> {
        match self.schemas.iter_mut().find(|known| known.is_like(&schema)) {
            Some(known) => {
                known.count += 1;
                for (sum, field) in known.fields.iter_mut().zip(&schema.fields) {
                    sum.contents = sum.contents.wrapping_add(field.contents);
                }
            }
            None => self.schemas.push(*schema),
        }
        Ok(())
    }

    fn begin_field(&mut self) -> Contents {
        mem::take(&mut self.contents)
    }

    fn end_field(&mut self, before: Contents) -> u64 {
        let field = mem::replace(&mut self.contents, before);
        self.contents.append(field);
        field.hash()
    }

    fn begin_sequence(&mut self) -> Contents {
        mem::take(&mut self.contents)
    }

    fn end_element(&mut self, sum: &mut u64) {
        *sum = sum.wrapping_add(mix(mem::take(&mut self.contents).hash()));
    }

    fn end_sequence(&mut self, before: Contents, sum: u64) {
        self.contents = before;
        // The sum is as wide as the length that it stands for, so that equal hashes mean equally
        // many bytes.
        self.push(&sum.to_le_bytes());
    }

    fn number<const N: usize>(&mut self, bytes: [u8; N]) {
        self.push(&bytes);
    }

    /// Hashes bytes as a sequence of `u8`, which has the same encoding.
    fn bytes(&mut self, bytes: &[u8]) {
        let (before, mut sum) = (self.begin_sequence(), 0);
        for &byte in bytes {
            self.number([byte]);
            self.end_element(&mut sum);
        }
        self.end_sequence(before, sum);
    }
}

impl OutputObserver for Trace {
    fn output(&mut self) -> Option<&mut Vec<u8>> {
        Some(&mut self.output)
    }
}
