//! Decides from two traces whether each type reads the fields and variants that it writes.
//!
//! Only the two halves of one type are compared. A type that is read as another, through `from` or
//! `with`, has no partner in the other trace, and its conversion is trusted.

use std::collections::BTreeMap;
use std::fmt;

use super::address::MAX_OFFSET;
use super::error::CodecError;
use super::observer::FieldStyle;
use super::trace::Schema;

/// What it took to show that two traces agree.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    /// Names, counts and sizes, which are the same for other values too.
    Schemas,
    /// The contents of this value's fields.
    Contents,
}

/// Compares what the decoder read with what the encoder writes.
pub(super) fn compare(read: &[Schema], written: &[Schema]) -> Result<Evidence, CodecError> {
    let mut evidence = Evidence::Schemas;
    let has_field_left_out = written.iter().any(|schema| schema.field_left_out().is_some());
    for schema in read {
        let partners: Vec<_> = written.iter().filter(|other| is_same_type(schema, other)).collect();
        if schema.variant.is_some() && !partners.is_empty() {
            compare_variants(schema, read, &partners)?;
        }
        // A shifted value can be one that `skip_serializing_if` leaves out, with all that it holds.
        if has_field_left_out && !partners.iter().any(|other| other.variant == schema.variant) {
            return Err(other_fields(schema));
        }
        evidence = evidence.max(compare_fields(schema, read, &partners)?);
    }
    Ok(evidence)
}

/// Compares which fields of its tuple structs and variants a value writes, before and after it was
/// decoded. With `skip_serializing_if`, two choices of fields can give the same bytes.
pub(super) fn compare_offsets(
    read: &[Schema],
    before: &[Schema],
    after: &[Schema],
) -> Result<(), CodecError> {
    for schema in read.iter().filter(|schema| schema.kind == FieldStyle::Tuple) {
        let offsets = |written: &Schema| -> Vec<_> {
            let end = schema.size.min(MAX_OFFSET as usize);
            written.fields.iter().map(|field| end.min(field.offset as usize)).collect()
        };
        for sent in before.iter().filter(|sent| is_partner(schema, sent)) {
            let mut arrived = after
                .iter()
                .filter(|other| is_partner(schema, other) && other.type_name == sent.type_name)
                .peekable();
            if arrived.peek().is_some() && !arrived.any(|other| offsets(other) == offsets(sent)) {
                return Err(other_fields(schema));
            }
        }
    }
    Ok(())
}

/// Returns true if two schemas are of one type. Either name may be changed on one side, and the
/// encoder may see only a wrapper's Rust type.
fn is_same_type(read: &Schema, written: &Schema) -> bool {
    let path = read.type_name.split('<').next().unwrap_or_default();
    read.variant.is_some() == written.variant.is_some()
        && (read.name == written.name
            || path.rsplit("::").next() == Some(written.name)
            || pointee(written.type_name) == read.type_name)
}

fn is_partner(read: &Schema, written: &Schema) -> bool {
    is_same_type(read, written) && (read.variant, read.kind) == (written.variant, written.kind)
}

/// Strips the pointers that serde looks through from the name of a type.
fn pointee(name: &str) -> &str {
    let boxed = ["alloc::boxed::Box<", "alloc::rc::Rc<", "alloc::sync::Arc<"]
        .into_iter()
        .find_map(|pointer| name.strip_prefix(pointer)?.strip_suffix('>'));
    name.strip_prefix('&').or(boxed).map_or(name, pointee)
}

/// Checks that an enum's variants arrive as themselves. `Serialize` numbers all variants, and
/// `Deserialize` only those that it does not skip.
fn compare_variants(
    schema: &Schema,
    read: &[Schema],
    written: &[&Schema],
) -> Result<(), CodecError> {
    let read: Vec<_> = read.iter().filter(|other| is_same_type(other, written[0])).collect();
    let counts = |schemas: &[&Schema]| {
        let mut counts = BTreeMap::new();
        for schema in schemas {
            *counts.entry(schema.variant).or_insert(0) += schema.count;
        }
        counts
    };
    // A conversion may have dropped or replaced some values. It is believed if the declaration
    // shows no gap either. Explicit discriminants can hide one, and so can aliases, so ask both.
    let has_no_gap = || {
        let is_listed_early = |written: &&Schema| {
            let mut earlier =
                schema.variant_names.iter().take(written.variant.unwrap_or(0) as usize);
            earlier.any(|name| written.variant_names.contains(name))
        };
        schema.variant.map(u64::from) == Some(schema.discriminant)
            && !written.iter().any(is_listed_early)
    };
    if counts(&read) == counts(written) || has_no_gap() {
        return Ok(());
    }
    Err(CodecError::new(format_args!(
        "`{}` would arrive as another variant, because variants are told apart by position: \
         move those with `skip` or `skip_deserializing` to the end",
        schema.type_name
    )))
}

fn compare_fields(
    schema: &Schema,
    read: &[Schema],
    written: &[&Schema],
) -> Result<Evidence, CodecError> {
    let mut evidence = Evidence::Schemas;
    for other in written.iter().filter(|other| other.variant == schema.variant) {
        // Two types may share a name. Then each is compared with its own other half.
        let owner = |candidate: &Schema| candidate.type_name == pointee(other.type_name);
        if !owner(schema) && read.iter().any(owner) {
            continue;
        }
        // Any other change of kind comes from a conversion.
        let is_comparable = schema.kind == other.kind
            || matches!(
                (schema.kind, other.kind),
                (FieldStyle::Unit, FieldStyle::Newtype) | (FieldStyle::Newtype, FieldStyle::Unit)
            );
        if !is_comparable {
            continue;
        }
        if schema.fields.len() != other.fields.len() {
            let (written, read) = (other.fields.len(), schema.fields.len());
            let how_many = if read < written { "fewer" } else { "more" };
            let symptom = format_args!(
                "reads {how_many} bytes than it writes (fields: {read}, not {written})"
            );
            return Err(skipped(schema, symptom));
        }
        for position in (0..schema.fields.len()).filter(|&at| may_be_shifted(schema, other, at)) {
            let sum = |schemas: &mut dyn Iterator<Item = &Schema>| {
                let fields = schemas.filter_map(|schema| schema.fields.get(position));
                fields.fold(0u64, |sum, field| sum.wrapping_add(field.contents))
            };
            let was_read = sum(&mut read.iter().filter(|each| is_partner(each, other)));
            if was_read != sum(&mut written.iter().copied().filter(|each| is_partner(schema, each)))
            {
                return Err(other_fields(schema));
            }
            evidence = Evidence::Contents;
        }
    }
    Ok(evidence)
}

/// Returns false if names or sizes prove that both halves have the same field at this position. The
/// halves have equally many fields, so they can only differ if a field is written but not read.
fn may_be_shifted(read: &Schema, written: &Schema, position: usize) -> bool {
    let has_aliases = read.field_names.len() > read.fields.len();
    let has_same_name = match read.kind {
        FieldStyle::Unit | FieldStyle::Newtype => true,
        FieldStyle::Tuple => false,
        FieldStyle::Named if has_aliases => {
            let mut accepted = read.field_names.iter();
            written.field_names.iter().all(|name| accepted.any(|other| other == name))
        }
        FieldStyle::Named => read.field_names.get(position) == written.field_names.get(position),
    };
    // The field that is not read must fit beside those that are. Where the types match by
    // position, all fields that it shifts have its type.
    let sizes = read.fields.iter().map(|field| field.size).sum();
    let room = read.size.checked_sub(sizes).unwrap_or(usize::MAX);
    let fits = if read.fields.iter().zip(&written.fields).all(|(a, b)| a.type_name == b.type_name) {
        read.fields[position].size <= room
    } else {
        room > 0 || written.fields.iter().any(|field| field.size == 0)
    };
    !has_same_name && fits
}

fn other_fields(schema: &Schema) -> CodecError {
    skipped(schema, format_args!("does not read the fields that it writes"))
}

fn skipped(schema: &Schema, symptom: fmt::Arguments<'_>) -> CodecError {
    let variant = if schema.variant.is_some() { "a variant of " } else { "" };
    CodecError::new(format_args!(
        "{variant}`{}` {symptom}, but fields are told apart by position: is a field skipped on one \
         side only? Use `#[serde(skip)]`, or send it",
        schema.type_name
    ))
}
