//! Vectors of numbers, which are copied whole instead of by element. The bytes are the same either
//! way, and the tests of type fold away at compile time.

use std::any::{Any, TypeId};

use bytemuck::Pod;

#[cfg(target_endian = "big")]
compile_error!("rankwire needs a little-endian target");

/// Runs the code for each number type.
macro_rules! for_each_number {
    ($number:ident => $code:block) => {
        for_each_number!($number => $code for u8 i8 u16 i16 u32 i32 u64 i64 u128 i128 f32 f64);
        #[cfg(target_pointer_width = "64")]
        for_each_number!($number => $code for usize isize);
    };
    ($number:ident => $code:block for $($each:ty)*) => {
        $({
            type $number = $each;
            $code
        })*
    };
}

/// Returns the size of an item, if `T` is a vector of numbers.
#[inline]
pub(crate) fn item_bytes<T: 'static>() -> Option<usize> {
    for_each_number!(Number => {
        if TypeId::of::<T>() == TypeId::of::<Vec<Number>>() {
            return Some(size_of::<Number>());
        }
    });
    None
}

/// Returns the name of the items' type, if `T` is a vector of numbers. Checkpoints store it, so `usize`
/// has that of its width.
pub(crate) fn item_name<T: 'static>() -> Option<&'static str> {
    macro_rules! name_if {
        ($($number:ty => $name:literal),*) => {
            None$(.or((TypeId::of::<T>() == TypeId::of::<Vec<$number>>()).then_some($name)))*
        };
    }
    item_bytes::<T>()?;
    name_if!(
        u8 => "u8", u16 => "u16", u32 => "u32", u64 => "u64", usize => "u64", u128 => "u128", f32 => "f32",
        i8 => "i8", i16 => "i16", i32 => "i32", i64 => "i64", isize => "i64", i128 => "i128", f64 => "f64"
    )
}

/// Returns the bytes of the items, if `value` is a vector of numbers.
#[inline]
pub(crate) fn bytes_of<T: 'static>(value: &T) -> Option<&[u8]> {
    for_each_number!(Number => {
        if let Some(numbers) = (value as &dyn Any).downcast_ref::<Vec<Number>>() {
            return Some(bytemuck::cast_slice(numbers));
        }
    });
    None
}

#[inline]
pub(crate) fn bytes_of_mut<T: 'static>(value: &mut T) -> Option<&mut [u8]> {
    let value = value as &mut dyn Any;
    for_each_number!(Number => {
        if TypeId::of::<T>() == TypeId::of::<Vec<Number>>() {
            return value.downcast_mut::<Vec<Number>>().map(|items| bytemuck::cast_slice_mut(items));
        }
    });
    None
}

/// Makes a `T` whose items have these bytes, if it is a vector of numbers.
#[inline]
pub(crate) fn from_bytes<T: 'static>(bytes: &[u8]) -> Option<T> {
    for_each_number!(Number => {
        if let Some(numbers) = make_if(|| copy_of::<Number>(bytes)) {
            return Some(numbers);
        }
    });
    None
}

/// Makes a `T` whose items are so many zero bytes, if it is a vector of numbers.
#[inline]
pub(crate) fn zeroed<T: 'static>(bytes: usize) -> Option<T> {
    for_each_number!(Number => {
        let zeroed = || bytemuck::zeroed_vec::<Number>(bytes / size_of::<Number>());
        if let Some(numbers) = make_if(zeroed) {
            return Some(numbers);
        }
    });
    None
}

/// Copies whole items out of bytes that need not be aligned.
pub(crate) fn copy_of<T: Pod>(bytes: &[u8]) -> Vec<T> {
    bytemuck::try_cast_slice(bytes)
        .map_or_else(|_| bytemuck::pod_collect_to_vec(bytes), <[T]>::to_vec)
}

/// Returns what `make` makes, if that is a `T`.
#[inline(always)]
fn make_if<T: 'static, Made: 'static>(make: impl FnOnce() -> Made) -> Option<T> {
    let mut made = (TypeId::of::<T>() == TypeId::of::<Made>()).then(make);
    (&mut made as &mut dyn Any).downcast_mut::<Option<T>>()?.take()
}
