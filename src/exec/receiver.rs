//! A borrowed function that takes collectives' pieces straight from their packets.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem;
use std::ptr::NonNull;

/// A function that gets a sender's id and its message. It returns false to leave that for later.
pub(crate) type Receive<'a> = dyn Fn(usize, &[u8]) -> bool + 'a;

/// The place of a [`Receive`] that lives on the stack of a wait.
#[derive(Default)]
pub(crate) struct ScopedReceiver(Cell<Option<NonNull<Receive<'static>>>>);

impl ScopedReceiver {
    /// Makes `offer` call `receive` for as long as `f` runs.
    pub fn while_set<R>(&self, receive: &Receive<'_>, f: impl FnOnce() -> R) -> R {
        struct Restore<'a>(&'a ScopedReceiver, Option<NonNull<Receive<'static>>>);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.0.set(self.1);
            }
        }
        // SAFETY: only the lifetime changes, and `Restore` takes the pointer out before that ends.
        let erased = unsafe {
            mem::transmute::<NonNull<Receive<'_>>, NonNull<Receive<'static>>>(receive.into())
        };
        let _restore = Restore(self, self.0.replace(Some(erased)));
        f()
    }

    /// Returns true if a function is set, and has taken the message.
    #[inline]
    pub fn offer(&self, from: usize, message: &[u8]) -> bool {
        // SAFETY: it is set only inside `while_set`, which borrows it, and this type stays on one thread.
        self.0.get().is_some_and(|receive| unsafe { receive.as_ref() }(from, message))
    }
}
