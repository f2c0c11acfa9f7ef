//! The checks that a value arrives as it was sent. Both ends run one build, so each has both halves
//! of the type.
//!
//! The receiver takes a [`Digest`] of what it decodes, and another of what the decoded value would
//! encode. If they differ, it compares full traces, which tell a skip from a rename or a conversion.
//!
//! One fault leaves no mark on the decoded value: a tuple struct or variant that left a field out by
//! `skip_serializing_if`. So the first time that a process writes such a type with some choice of
//! fields, it decodes its own bytes.

use std::any::TypeId;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::address::MAX_OFFSET;
use super::compare::{Evidence, compare, compare_offsets};
use super::digest::Digest;
use super::error::{CodecError, is_too_deep};
use super::hash::{self, chain};
use super::input::expect_end;
use super::observer::{Field, FieldStyle, Observer, OutputObserver, Recorder};
use super::trace::{Schema, Trace};
use super::{deserializer, serializer};

/// The keys of the layouts that this process has verified, as a sender.
static VERIFIED: RwLock<BTreeSet<u64>> = RwLock::new(BTreeSet::new());

/// A direct-mapped cache of the keys in `VERIFIED`, and of pairs of digests that differ for a
/// harmless reason. Relaxed: a key guards no other data.
static RECENT: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; _];

thread_local! {
    /// The key of the layout at which the encoder stopped. A `Serialize` may replace the error.
    static UNVERIFIED: Cell<Option<u64>> = const { Cell::new(None) };
}

#[inline]
fn slot(key: u64) -> &'static AtomicU64 {
    &RECENT[key as usize % RECENT.len()]
}

/// Takes the digest of what `value` encodes.
#[inline(always)]
pub(super) fn digest<T: Serialize>(value: &T) -> Result<u64, CodecError> {
    let mut digest = Digest::default();
    serializer::visit::<_, _, false>(value, &mut digest).map(|()| digest.sum)
}

/// Checks a value that was decoded from the front of `input`, with the digest `read`.
#[inline(always)]
pub(super) fn received<T>(value: &T, read: u64, input: &[u8]) -> Result<(), CodecError>
where
    T: Serialize + DeserializeOwned + 'static,
{
    if read == 0 {
        return Ok(());
    }
    // Only a hand-written `Serialize` panics. It may not expect what its own `Deserialize` makes.
    let Ok(written) = panic::catch_unwind(AssertUnwindSafe(|| digest(value))) else {
        return Ok(());
    };
    let written = written.map_err(cannot_encode_again)?;
    if written == read { Ok(()) } else { explain::<T>(read, written, input) }
}

/// Finds out whether two digests differ for a harmless reason.
#[cold]
#[inline(never)]
fn explain<T>(read: u64, written: u64, mut input: &[u8]) -> Result<(), CodecError>
where
    T: Serialize + DeserializeOwned + 'static,
{
    let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(TypeId::of::<T>());
    let key = chain(chain(id, read), written);
    if slot(key).load(Relaxed) == key {
        return Ok(());
    }
    let (value, read) = deserializer::visit::<T, Trace, true>(&mut input)?;
    let written = trace(&value).map_err(cannot_encode_again)?;
    if compare(&read.schemas, &written.schemas)? == Evidence::Schemas {
        slot(key).store(key, Relaxed);
    }
    Ok(())
}

fn trace<T: Serialize>(value: &T) -> Result<Trace, CodecError> {
    let mut trace = Trace::default();
    serializer::visit::<_, _, true>(value, &mut trace).map(|()| trace)
}

#[cold]
fn cannot_encode_again(error: CodecError) -> CodecError {
    if is_too_deep(&error) {
        return error;
    }
    CodecError::new(format_args!(
        "it would arrive as a value that cannot have been sent ({error}): is a variant skipped on \
         one side only?"
    ))
}

/// Handles an error of the encoder, which began at `start` in `out`. If the encoder only stopped at
/// a new layout, this verifies the layout and encodes the value after all.
#[cold]
#[inline(never)]
pub(super) fn resume<T>(
    error: CodecError,
    value: &T,
    out: &mut Vec<u8>,
    start: usize,
) -> Result<(), CodecError>
where
    T: Serialize + DeserializeOwned,
{
    let key = UNVERIFIED.take().ok_or(error)?;
    let sent = trace(value)?;
    if let Some(name) = sent.schemas.iter().find_map(Schema::field_left_out) {
        return Err(left_out(name));
    }
    let mut rest = &sent.output[..];
    // A fault that the receiver will find too is left to it, since it counts the calls it drops.
    match panic::catch_unwind(AssertUnwindSafe(|| deserializer::visit::<T, Trace, true>(&mut rest)))
    {
        Ok(Ok((copy, read))) => {
            let arrived = trace(&copy);
            if let Ok(arrived) = &arrived
                && compare(&read.schemas, &arrived.schemas).is_ok()
            {
                compare(&read.schemas, &sent.schemas)?;
                expect_end(rest.len())?;
                compare_offsets(&read.schemas, &sent.schemas, &arrived.schemas)?;
                VERIFIED.write().unwrap_or_else(PoisonError::into_inner).insert(key);
            }
        }
        Ok(Err(error)) if error.is_truncated() || is_too_deep(&error) => return Err(error),
        Ok(Err(_)) | Err(_) => {}
    }
    out.truncate(start);
    out.extend_from_slice(&sent.output);
    Ok(())
}

#[cold]
fn left_out(field: &str) -> CodecError {
    CodecError::new(format_args!(
        "the field `{field}` was left out, but fields are told apart by position: remove its \
         `skip_serializing_if`, or wrap the value in rankwire::SelfDescribing"
    ))
}

/// The identity of a tuple struct or variant, and of which of its fields are written.
pub(super) struct TupleLayout {
    key: u64,
    is_tuple: bool,
    /// The offset of the first field that is written.
    first: Option<u32>,
}

impl Recorder for TupleLayout {
    #[inline]
    fn variant(&mut self, index: u32) {
        self.key = chain(self.key, index.into());
    }

    #[inline]
    fn kind(&mut self, kind: FieldStyle) {
        self.is_tuple = kind == FieldStyle::Tuple;
    }

    /// Adds a field to the key. It measures from the first field, which makes all but one distance
    /// a constant.
    #[inline]
    fn field(&mut self, kind: FieldStyle, field: Field) {
        if kind == FieldStyle::Tuple {
            let distance = field.offset.wrapping_sub(*self.first.get_or_insert(field.offset));
            let distance = distance.wrapping_add(MAX_OFFSET).min(2 * MAX_OFFSET);
            self.key = chain(self.key, (field.size as u64) << 32 | u64::from(distance));
        }
    }
}

/// A `Vec` is the plain encoder's observer. It stops the encoder at a layout that is not verified
/// yet.
impl Observer for Vec<u8> {
    type Recorder = TupleLayout;
    type Hash = ();

    #[inline]
    fn open(&mut self, name: &'static str) -> TupleLayout {
        TupleLayout { key: hash::of_bytes(name.as_bytes()), is_tuple: false, first: None }
    }

    #[inline]
    fn close(
        &mut self,
        TupleLayout { key, is_tuple, first }: TupleLayout,
    ) -> Result<(), CodecError> {
        let key = key ^ u64::from(first.unwrap_or(0).min(MAX_OFFSET));
        if !is_tuple || slot(key).load(Relaxed) == key { Ok(()) } else { look_up(key) }
    }
}

impl OutputObserver for Vec<u8> {
    #[inline]
    fn output(&mut self) -> Option<&mut Vec<u8>> {
        Some(self)
    }

    fn skip_field(_: &mut TupleLayout, name: &'static str) -> Result<(), CodecError> {
        Err(left_out(name))
    }
}

#[cold]
#[inline(never)]
fn look_up(key: u64) -> Result<(), CodecError> {
    if VERIFIED.read().unwrap_or_else(PoisonError::into_inner).contains(&key) {
        slot(key).store(key, Relaxed);
        return Ok(());
    }
    UNVERIFIED.set(Some(key));
    Err(CodecError::new("the layout of a tuple struct or variant is not checked yet"))
}
