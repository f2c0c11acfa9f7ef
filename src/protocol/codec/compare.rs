//! Decides from two traces whether each type reads the fields and variants that it writes.
//!
//! Only the two halves of one type are compared. A type that is read as another, through `from` or
//! `with`, has no partner in the other trace, and its conversion is trusted.

use std::collections::BTreeMap;
use std::fmt;

use super::CodecError;
use super::address::MAX_OFFSET;
use super::observer::Kind;
use super::trace::Shape;

/// What it took to show that two traces agree.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    /// Names, counts and sizes, which are the same for other values too.
    Shapes,
    /// The contents of this value's fields.
    Contents,
}

/// Compares what the decoder read with what the encoder writes.
pub(super) fn compare(read: &[Shape], written: &[Shape]) -> Result<Evidence, CodecError> {
    let mut evidence = Evidence::Shapes;
    let has_field_left_out = written.iter().any(|shape| shape.field_left_out().is_some());
    for shape in read {
        let partners: Vec<_> = written.iter().filter(|other| is_same_type(shape, other)).collect();
        if shape.variant.is_some() && !partners.is_empty() {
            compare_variants(shape, read, &partners)?;
        }
        // A shifted value can be one that `skip_serializing_if` leaves out, with all that it holds.
        if has_field_left_out && !partners.iter().any(|other| other.variant == shape.variant) {
            return Err(other_fields(shape));
        }
        evidence = evidence.max(compare_fields(shape, read, &partners)?);
    }
    Ok(evidence)
}

/// Compares which fields of its tuple structs and variants a value writes, before and after it was
/// decoded. With `skip_serializing_if`, two choices of fields can give the same bytes.
pub(super) fn compare_offsets(
    read: &[Shape],
    before: &[Shape],
    after: &[Shape],
) -> Result<(), CodecError> {
    for shape in read.iter().filter(|shape| shape.kind == Kind::Tuple) {
        let offsets = |written: &Shape| -> Vec<_> {
            let end = shape.size.min(MAX_OFFSET as usize);
            written.fields.iter().map(|field| end.min(field.offset as usize)).collect()
        };
        for sent in before.iter().filter(|sent| is_partner(shape, sent)) {
            let mut arrived = after
                .iter()
                .filter(|other| is_partner(shape, other) && other.type_name == sent.type_name)
                .peekable();
            if arrived.peek().is_some() && !arrived.any(|other| offsets(other) == offsets(sent)) {
                return Err(other_fields(shape));
            }
        }
    }
    Ok(())
}

/// Either name may be changed on one side, and the encoder may see only a wrapper's Rust type.
fn is_same_type(read: &Shape, written: &Shape) -> bool {
    let path = read.type_name.split('<').next().unwrap_or_default();
    read.variant.is_some() == written.variant.is_some()
        && (read.name == written.name
            || path.rsplit("::").next() == Some(written.name)
            || pointee(written.type_name) == read.type_name)
}

fn is_partner(read: &Shape, written: &Shape) -> bool {
    is_same_type(read, written) && (read.variant, read.kind) == (written.variant, written.kind)
}

/// Strips the pointers that serde looks through from the name of a type.
fn pointee(name: &str) -> &str {
    let boxed = ["alloc::boxed::Box<", "alloc::rc::Rc<", "alloc::sync::Arc<"]
        .into_iter()
        .find_map(|pointer| name.strip_prefix(pointer)?.strip_suffix('>'));
    name.strip_prefix('&').or(boxed).map_or(name, pointee)
}

/// `Serialize` numbers all variants, and `Deserialize` only those that it does not skip.
fn compare_variants(shape: &Shape, read: &[Shape], written: &[&Shape]) -> Result<(), CodecError> {
    let read: Vec<_> = read.iter().filter(|other| is_same_type(other, written[0])).collect();
    let counts = |shapes: &[&Shape]| {
        let mut counts = BTreeMap::new();
        for shape in shapes {
            *counts.entry(shape.variant).or_insert(0) += shape.count;
        }
        counts
    };
    // A conversion may have dropped or replaced some values. It is believed if the declaration
    // shows no gap either. Explicit discriminants can hide one, and so can aliases, so ask both.
    let has_no_gap = || {
        let is_listed_early = |written: &&Shape| {
            let mut earlier =
                shape.variant_names.iter().take(written.variant.unwrap_or(0) as usize);
            earlier.any(|name| written.variant_names.contains(name))
        };
        shape.variant.map(u64::from) == Some(shape.discriminant)
            && !written.iter().any(is_listed_early)
    };
    if counts(&read) == counts(written) || has_no_gap() {
        return Ok(());
    }
    Err(CodecError::new(format_args!(
        "`{}` would arrive as another variant, because variants are told apart by position: \
         move those with `skip` or `skip_deserializing` to the end",
        shape.type_name
    )))
}

fn compare_fields(
    shape: &Shape,
    read: &[Shape],
    written: &[&Shape],
) -> Result<Evidence, CodecError> {
    let mut evidence = Evidence::Shapes;
    for other in written.iter().filter(|other| other.variant == shape.variant) {
        // Two types may share a name. Then each is compared with its own other half.
        let owner = |candidate: &Shape| candidate.type_name == pointee(other.type_name);
        if !owner(shape) && read.iter().any(owner) {
            continue;
        }
        // Any other change of kind comes from a conversion.
        let is_comparable = shape.kind == other.kind
            || matches!(
                (shape.kind, other.kind),
                (Kind::Unit, Kind::Newtype) | (Kind::Newtype, Kind::Unit)
            );
        if !is_comparable {
            continue;
        }
        if shape.fields.len() != other.fields.len() {
            let (written, read) = (other.fields.len(), shape.fields.len());
            let how_many = if read < written { "fewer" } else { "more" };
            let symptom = format_args!(
                "reads {how_many} bytes than it writes (fields: {read}, not {written})"
            );
            return Err(skipped(shape, symptom));
        }
        for position in (0..shape.fields.len()).filter(|&at| may_be_shifted(shape, other, at)) {
            let sum = |shapes: &mut dyn Iterator<Item = &Shape>| {
                let fields = shapes.filter_map(|shape| shape.fields.get(position));
                fields.fold(0u64, |sum, field| sum.wrapping_add(field.contents))
            };
            let was_read = sum(&mut read.iter().filter(|each| is_partner(each, other)));
            if was_read != sum(&mut written.iter().copied().filter(|each| is_partner(shape, each)))
            {
                return Err(other_fields(shape));
            }
            evidence = Evidence::Contents;
        }
    }
    Ok(evidence)
}

/// Returns false if names or sizes prove that both halves have the same field at this position.
/// They have equally many, so they can only differ if a field is written but not read.
fn may_be_shifted(read: &Shape, written: &Shape, position: usize) -> bool {
    let has_aliases = read.field_names.len() > read.fields.len();
    let has_same_name = match read.kind {
        Kind::Unit | Kind::Newtype => true,
        Kind::Tuple => false,
        Kind::Named if has_aliases => {
            let mut accepted = read.field_names.iter();
            written.field_names.iter().all(|name| accepted.any(|other| other == name))
        }
        Kind::Named => read.field_names.get(position) == written.field_names.get(position),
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

fn other_fields(shape: &Shape) -> CodecError {
    skipped(shape, format_args!("does not read the fields that it writes"))
}

fn skipped(shape: &Shape, symptom: fmt::Arguments<'_>) -> CodecError {
    let variant = if shape.variant.is_some() { "a variant of " } else { "" };
    CodecError::new(format_args!(
        "{variant}`{}` {symptom}, but fields are told apart by position: is a field skipped on one \
         side only? Use `#[serde(skip)]`, or send it",
        shape.type_name
    ))
}
