//! What a call can carry.

use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lane::{DecodeContext, Encoder, PreludeItems};
use crate::memory::Buffer;
use crate::protocol::codec::{self, CodecError};
use crate::worker::{Backpressure, Worker};

/// A value that can cross a lane: any owned type with serde's two traits.
///
/// Fields and variants are told apart by position. So attributes that need their names (`flatten`,
/// `untagged`, `tag`) give an error, as does a value that a `skip` attribute would shift, or that is
/// nested too deeply for the stack. To check this, either end may call both traits, more than once.
/// [`SelfDescribing`](crate::SelfDescribing) carries such types.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
/// struct Edge { from: u64, to: u64 }
///
/// let reversed = w.call(0, |_, e: Edge| Edge { from: e.to, to: e.from }, Edge { from: 1, to: 2 });
/// assert_eq!(reversed.wait()?, Edge { from: 2, to: 1 });
/// # Ok(()) }).unwrap();
/// ```
pub trait Wire: Serialize + DeserializeOwned + 'static {}

impl<T: Serialize + DeserializeOwned + 'static> Wire for T {}

/// The argument of a call: a [`Value`], a [`View`] or a [`Ref`]. It is sealed.
///
/// A `&str` is none of those, and the compiler then says that `Deserialize` is "not general enough". Send
/// a `String`, or a view:
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// assert_eq!(w.call(0, |_, text: String| text.len(), "wire".to_owned()).wait()?, 4);
/// assert_eq!(w.call(0, |_, ((), text)| text.len(), rankwire::View((), "wire")).wait()?, 4);
/// # Ok(()) }).unwrap();
/// ```
#[diagnostic::on_unimplemented(
    note = "an argument is an owned serde value, `Ref(&value)`, `View(head, &vector[..])`, a `Buffer`, or `Parcel(head, buffer)`"
)]
pub trait Arg: sealed::Arg {
    /// What the handler gets.
    type Received<'a>;

    #[doc(hidden)]
    fn encode(self, out: &mut Encoder<'_>) -> Result<(), CodecError>;

    /// Decodes one argument, and passes it to `f` with the number of bytes that are left.
    #[doc(hidden)]
    fn decode<R>(
        input: &mut &[u8],
        context: DecodeContext<'_>,
        f: impl FnOnce(Self::Received<'_>, usize) -> R,
    ) -> Result<R, CodecError>;
}

/// What is owned and arrives as itself, and so can be a reply too: a [`Wire`] value, a [`Buffer`],
/// a buffer of a GPU pool, or a [`Parcel`]. It is sealed.
///
/// ```
/// use rankwire::{Reply, Value, Worker};
///
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// fn echo<T: Value>(w: &Worker, value: T) -> Reply<T> {
///     w.call_async(0, async |_, value| Ok(value), value)
/// }
/// assert_eq!(echo(w, 7u8).wait()?, 7);
/// assert_eq!(*echo(w, w.buffer_from(&[1u8, 2])?).wait()?, [1, 2]);
/// # Ok(()) }).unwrap();
/// ```
#[diagnostic::on_unimplemented(
    note = "a reply is an owned serde value, a `Buffer`, or `Parcel(head, buffer)`"
)]
pub trait Value: sealed::Arg + Sized + 'static {
    #[doc(hidden)]
    const HAS_BUFFERS: bool;

    #[doc(hidden)]
    fn pack(self, out: &mut Encoder<'_>) -> Result<(), CodecError>;

    #[doc(hidden)]
    fn unpack(input: &mut &[u8], context: DecodeContext<'_>) -> Result<Self, CodecError>;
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
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// let names = vec!["Oslo".to_owned(), "Lima".to_owned()];
/// let count = w.call(0, |_, names: Vec<String>| names.len(), rankwire::Ref(&names));
/// assert_eq!(count.wait()?, names.len());
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct Ref<'a, T>(pub &'a T);

/// A pair that may hold [`Buffer`]s, as a tuple or another serde type cannot. Parcels nest.
///
/// ```
/// # use rankwire::{Buffer, Parcel};
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// let row = Parcel("row 7".to_owned(), w.buffer_from(&[1u32, 2, 3])?);
/// let describe = |_: &_, Parcel(name, row): Parcel<String, Buffer<u32>>| format!("{name}: {row:?}");
/// assert_eq!(w.call(0, describe, row).wait()?, "row 7: [1, 2, 3]");
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct Parcel<A, B>(pub A, pub B);

/// What a [`View`] can borrow: `str`, or a slice of [`Pod`] values. It is sealed.
///
/// ```
/// use rankwire::{Payload, Reply, View, Worker};
///
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// fn size_at<P: Payload + ?Sized>(w: &Worker, to: usize, payload: &P) -> Reply<usize> {
///     w.call(to, |_, ((), payload)| size_of_val(payload), View((), payload))
/// }
/// assert_eq!((size_at(w, 0, "wire").wait()?, size_at(w, 0, &[0u32; 3][..]).wait()?), (4, 12));
/// # Ok(()) }).unwrap();
/// ```
pub trait Payload: sealed::Payload + 'static {}

impl Payload for str {}
impl<T: Pod> Payload for [T] {}

/// How an argument sends items that cannot travel in a frame, such as the buffers of a GPU pool.
///
/// A prelude is a call of its own, just ahead of the argument's. Its handler stops the lane until it
/// has fetched the items, and the argument then finds them among its attachments.
#[derive(Clone, Copy)]
pub struct Prelude {
    /// Sends the prelude for these items to a thread.
    pub send: fn(&Worker, usize, PreludeItems, Backpressure),
    /// Whether the lane to a thread counts as full for another prelude.
    pub is_full: fn(&Worker, usize) -> bool,
}

/// Sends the prelude of `a`, if its type has one. Its call must be the next thing on the lane.
#[inline(always)]
#[track_caller]
pub(super) fn send_prelude<A: sealed::Arg>(
    w: &Worker,
    to: usize,
    mut a: A,
    backpressure: Backpressure,
) -> A {
    if const { A::PRELUDE.is_some() }
        && let Some(prelude) = A::PRELUDE
    {
        w.check_id(to);
        let mut items = PreludeItems::new();
        a.take_prelude_items(&mut items);
        (prelude.send)(w, to, items, backpressure);
    }
    a
}

/// Whether the lane to `to` counts as full for an `A`.
#[inline(always)]
#[track_caller]
pub(super) fn is_full_for<A: sealed::Arg>(w: &Worker, to: usize) -> bool {
    w.is_full(to) || A::PRELUDE.is_some_and(|prelude| (prelude.is_full)(w, to))
}

pub(crate) mod sealed {
    use super::{CodecError, Prelude, PreludeItems};

    pub trait Arg {
        /// True if the type holds no slice or buffer.
        const IS_PLAIN: bool = false;

        /// How the type sends what cannot travel in a frame, if it has any such thing.
        const PRELUDE: Option<Prelude> = None;

        /// Takes those items out, in the order in which they are encoded.
        fn take_prelude_items(&mut self, _: &mut PreludeItems) {}
    }

    pub trait Payload {
        type Item: bytemuck::Pod;

        fn items(&self) -> &[Self::Item];
        fn from_items(items: &[Self::Item]) -> Result<&Self, CodecError>;
    }
}

impl sealed::Payload for str {
    type Item = u8;

    #[inline]
    fn items(&self) -> &[u8] {
        self.as_bytes()
    }

    #[inline]
    fn from_items(bytes: &[u8]) -> Result<&str, CodecError> {
        str::from_utf8(bytes).map_err(CodecError::new)
    }
}

impl<T: Pod> sealed::Payload for [T] {
    type Item = T;

    #[inline]
    fn items(&self) -> &[T] {
        self
    }

    #[inline]
    fn from_items(items: &[T]) -> Result<&[T], CodecError> {
        Ok(items)
    }
}

/// Implements `Arg` for a `Value`. `Arg`, `Encoder`, `DecodeContext` and `CodecError` must be in scope.
macro_rules! arrives_as_itself {
    (<$($parameter:ident: $bound:ident),*> $value:ty) => {
        impl<$($parameter: $bound),*> Arg for $value {
            type Received<'a> = Self;

            #[inline]
            fn encode(self, out: &mut Encoder<'_>) -> Result<(), CodecError> {
                self.pack(out)
            }

            #[inline]
            fn decode<R>(
                input: &mut &[u8],
                context: DecodeContext<'_>,
                f: impl FnOnce(Self, usize) -> R,
            ) -> Result<R, CodecError> {
                Self::unpack(input, context).map(|value| f(value, input.len()))
            }
        }
    };
}
pub(crate) use arrives_as_itself;

arrives_as_itself!(<T: Wire> T);
arrives_as_itself!(<T: Pod> Buffer<T>);
arrives_as_itself!(<A: Value, B: Value> Parcel<A, B>);

impl<T: Wire> sealed::Arg for T {
    const IS_PLAIN: bool = true;
}
impl<T: Pod> sealed::Arg for Buffer<T> {}

impl<A: Value, B: Value> sealed::Arg for Parcel<A, B> {
    const PRELUDE: Option<Prelude> = if A::PRELUDE.is_some() { A::PRELUDE } else { B::PRELUDE };

    fn take_prelude_items(&mut self, items: &mut PreludeItems) {
        self.0.take_prelude_items(items);
        self.1.take_prelude_items(items);
    }
}

impl<T: Wire> Value for T {
    const HAS_BUFFERS: bool = false;

    #[inline]
    fn pack(self, out: &mut Encoder<'_>) -> Result<(), CodecError> {
        codec::encode_owned(self, out.bytes)
    }

    #[inline]
    fn unpack(input: &mut &[u8], _: DecodeContext<'_>) -> Result<T, CodecError> {
        codec::decode(input)
    }
}

impl<T: Pod> Value for Buffer<T> {
    const HAS_BUFFERS: bool = true;

    fn pack(self, out: &mut Encoder<'_>) -> Result<(), CodecError> {
        out.put_buffer(self)
    }

    fn unpack(input: &mut &[u8], context: DecodeContext<'_>) -> Result<Self, CodecError> {
        context.take_buffer(input)
    }
}

impl<A: Value, B: Value> Value for Parcel<A, B> {
    const HAS_BUFFERS: bool = A::HAS_BUFFERS || B::HAS_BUFFERS;

    #[inline]
    fn pack(self, out: &mut Encoder<'_>) -> Result<(), CodecError> {
        self.0.pack(out)?;
        self.1.pack(out)
    }

    #[inline]
    fn unpack(input: &mut &[u8], context: DecodeContext<'_>) -> Result<Self, CodecError> {
        Ok(Self(A::unpack(input, context)?, B::unpack(input, context)?))
    }
}

impl<T: Wire> sealed::Arg for Ref<'_, T> {
    const IS_PLAIN: bool = true;
}

impl<T: Wire> Arg for Ref<'_, T> {
    type Received<'a> = T;

    #[inline]
    fn encode(self, out: &mut Encoder<'_>) -> Result<(), CodecError> {
        codec::encode(self.0, out.bytes)
    }

    #[inline]
    fn decode<R>(
        input: &mut &[u8],
        context: DecodeContext<'_>,
        f: impl FnOnce(T, usize) -> R,
    ) -> Result<R, CodecError> {
        T::decode(input, context, f)
    }
}

impl<Head: Wire, P: Payload + ?Sized> sealed::Arg for View<'_, Head, P> {}

impl<Head: Wire, P: Payload + ?Sized> Arg for View<'_, Head, P> {
    type Received<'a> = (Head, &'a P);

    #[inline]
    fn encode(self, out: &mut Encoder<'_>) -> Result<(), CodecError> {
        codec::encode_owned(self.0, out.bytes)?;
        out.put_slice(self.1.items());
        Ok(())
    }

    #[inline]
    fn decode<R>(
        input: &mut &[u8],
        context: DecodeContext<'_>,
        f: impl FnOnce((Head, &P), usize) -> R,
    ) -> Result<R, CodecError> {
        let head = codec::decode(input)?;
        context.with_slice(input, |items, left| Ok(f((head, P::from_items(items)?), left)))?
    }
}
