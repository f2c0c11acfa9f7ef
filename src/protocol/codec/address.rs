//! Finds where a field lies in its parent, which is all the identity that an unnamed field has.
#![allow(unsafe_code)]

use std::any::type_name;

/// The distance from its parent at which a field is taken for a temporary.
pub(super) const MAX_OFFSET: u32 = 1 << 16;

/// Returns the address of `value`, or of its target if it is a reference or a box: serde goes
/// through those without telling the encoder.
#[inline]
pub(super) fn of_target<T: ?Sized>(value: &T) -> usize {
    const BOX: &str = "alloc::boxed::Box<";
    let mut address = std::ptr::from_ref(value).cast::<*const ()>();
    let mut name = type_name::<T>();
    if size_of_val(value) != size_of::<usize>() {
        return address.addr();
    }
    if let Some(target) = name.strip_prefix('&') {
        // SAFETY: only a reference has such a name, and one of this size is a plain pointer.
        (address, name) = (unsafe { address.read() }.cast(), target);
    }
    if name.starts_with(BOX) {
        // SAFETY: `address` points to a live box, which is made of initialised, aligned words.
        // The word is only used as a number.
        address = unsafe { address.read() }.cast();
    }
    address.addr()
}

/// Returns the distance from `parent` to `field`. The low half of an address is enough for that.
#[inline]
pub(super) fn offset<T: ?Sized>(parent: u32, field: &T) -> u32 {
    (std::ptr::from_ref(field).addr() as u32).wrapping_sub(parent)
}
