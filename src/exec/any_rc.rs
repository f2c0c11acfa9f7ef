//! A shared value of any type, whose type is checked without the virtual call that `dyn Any` makes.
#![allow(unsafe_code)]

use std::any::{Any, TypeId};
use std::rc::Rc;

pub(super) struct AnyRc {
    type_id: TypeId,
    value: Rc<dyn Any>,
}

impl AnyRc {
    pub fn new<T: 'static>(value: T) -> Self {
        Self { type_id: TypeId::of::<T>(), value: Rc::new(value) }
    }

    #[inline(always)]
    pub fn get<T: 'static>(&self) -> Option<Rc<T>> {
        (self.type_id == TypeId::of::<T>()).then(|| {
            // SAFETY: `new` made it an `Rc<T>`, as the id shows.
            unsafe { Rc::from_raw(Rc::into_raw(self.value.clone()).cast::<T>()) }
        })
    }
}
