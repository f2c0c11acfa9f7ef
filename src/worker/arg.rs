//! What a call can carry.

use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::codec::{self, CodecError, take, take_array, take_length};

/// A value that can cross a lane: any owned type with serde's two traits.
///
/// Fields are told apart by position, so attributes that need their names (`flatten`, `untagged`,
/// `tag`, `skip_serializing_if`) give an error.
pub trait Wire: Serialize + DeserializeOwned + 'static {}

impl<T: Serialize + DeserializeOwned + 'static> Wire for T {}

/// The argument of a call: a [`Wire`] value, a [`View`] or a [`Ref`]. It is sealed.
#[diagnostic::on_unimplemented(
    note = "an argument is an owned serde value, `Ref(&value)`, or `View(head, slice)`"
)]
pub trait Arg: sealed::Arg {
    /// What the handler gets.
    type Received<'a>;

    #[doc(hidden)]
    fn encode(self, frame: &mut Vec<u8>) -> Result<(), CodecError>;

    #[doc(hidden)]
    fn decode<R>(
        input: &mut &[u8],
        f: impl FnOnce(Self::Received<'_>) -> R,
    ) -> Result<R, CodecError>;
}

/// An argument made of a [`Wire`] head and a borrowed `str` or slice of plain data.
///
/// It arrives as `(head, &payload)`. The payload is aligned, is neither parsed nor allocated, and
/// lives until the handler returns.
///
/// ```
/// # use rankwire::{Config, View};
/// # rankwire::run(Config::new().standalone(), |w| {
/// let samples = vec![1.5, 2.5];
/// let scaled = w.call(0, |_, (by, xs)| by * xs.iter().sum::<f64>(), View(2.0f64, &samples[..]));
/// assert_eq!(scaled.wait()?, 8.0);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct View<'a, Head, P: ?Sized>(pub Head, pub &'a P);

/// An argument that is encoded from a reference, and arrives as an owned `T`.
#[derive(Debug)]
pub struct Ref<'a, T>(pub &'a T);

/// What a [`View`] can borrow: `str`, or a slice of [`Pod`] values. It is sealed.
#[diagnostic::on_unimplemented(
    note = "a View borrows a `str` or a slice of `Pod` values: write `&vector[..]` or `text.as_str()`"
)]
pub trait Payload: sealed::Payload + 'static {}

impl Payload for str {}
impl<T: Pod> Payload for [T] {}

mod sealed {
    use super::CodecError;

    pub trait Arg {}

    pub trait Payload {
        fn put(&self, frame: &mut Vec<u8>);
        fn lend<R>(input: &mut &[u8], f: impl FnOnce(&Self) -> R) -> Result<R, CodecError>;
    }
}

impl<T: Wire> sealed::Arg for T {}
impl<T: Wire> sealed::Arg for Ref<'_, T> {}
impl<Head: Wire, P: Payload + ?Sized> sealed::Arg for View<'_, Head, P> {}

impl<T: Wire> Arg for T {
    type Received<'a> = T;

    #[inline]
    fn encode(self, frame: &mut Vec<u8>) -> Result<(), CodecError> {
        codec::encode(&self, frame)
    }

    #[inline]
    fn decode<R>(input: &mut &[u8], f: impl FnOnce(T) -> R) -> Result<R, CodecError> {
        codec::decode(input).map(f)
    }
}

impl<T: Wire> Arg for Ref<'_, T> {
    type Received<'a> = T;

    #[inline]
    fn encode(self, frame: &mut Vec<u8>) -> Result<(), CodecError> {
        codec::encode(self.0, frame)
    }

    #[inline]
    fn decode<R>(input: &mut &[u8], f: impl FnOnce(T) -> R) -> Result<R, CodecError> {
        codec::decode(input).map(f)
    }
}

impl<Head: Wire, P: Payload + ?Sized> Arg for View<'_, Head, P> {
    type Received<'a> = (Head, &'a P);

    #[inline]
    fn encode(self, frame: &mut Vec<u8>) -> Result<(), CodecError> {
        codec::encode(&self.0, frame)?;
        self.1.put(frame);
        Ok(())
    }

    #[inline]
    fn decode<R>(input: &mut &[u8], f: impl FnOnce((Head, &P)) -> R) -> Result<R, CodecError> {
        let head = codec::decode(input)?;
        P::lend(input, |payload| f((head, payload)))
    }
}

impl sealed::Payload for str {
    #[inline]
    fn put(&self, frame: &mut Vec<u8>) {
        self.as_bytes().put(frame);
    }

    #[inline]
    fn lend<R>(input: &mut &[u8], f: impl FnOnce(&str) -> R) -> Result<R, CodecError> {
        <[u8]>::lend(input, |bytes| str::from_utf8(bytes).map(f).map_err(CodecError::new))?
    }
}

/// Every transport keeps frames aligned to this.
const FRAME_ALIGNMENT: usize = 8;

// length:u64, then for a type that needs alignment padding:u8 and so many zeros, then the items.
impl<T: Pod> sealed::Payload for [T] {
    #[inline]
    fn put(&self, frame: &mut Vec<u8>) {
        frame.extend_from_slice(&(self.len() as u64).to_le_bytes());
        if align_of::<T>() > 1 {
            let start = (frame.len() + 1).next_multiple_of(align_of::<T>().min(FRAME_ALIGNMENT));
            frame.push((start - frame.len() - 1) as u8);
            frame.resize(start, 0);
        }
        if size_of::<T>() > 0 {
            frame.extend_from_slice(bytemuck::cast_slice(self));
        }
    }

    #[inline]
    fn lend<R>(input: &mut &[u8], f: impl FnOnce(&[T]) -> R) -> Result<R, CodecError> {
        let len = take_length(input)?;
        if align_of::<T>() > 1 {
            let [padding] = take_array(input)?;
            take(input, padding.into())?;
        }
        let bytes = take(input, len.saturating_mul(size_of::<T>()))?;
        let copy;
        Ok(f(match bytemuck::try_cast_slice(bytes) {
            Ok(items) if size_of::<T>() > 0 => items,
            _ => {
                copy = aligned_copy(bytes, len);
                &copy
            }
        }))
    }
}

#[cold]
fn aligned_copy<T: Pod>(bytes: &[u8], len: usize) -> Vec<T> {
    if size_of::<T>() == 0 {
        bytemuck::zeroed_vec(len)
    } else {
        bytemuck::pod_collect_to_vec(bytes)
    }
}
