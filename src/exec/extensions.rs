//! Maps by type, in which the layers above the engine keep their own state.
//!
//! A value is made on first use, and stays until the map is dropped. **Values are dropped in the
//! reverse order of their making**, so one may rely on any that it found in the map when it was made.

use std::any::{Any, TypeId};
use std::sync::OnceLock;

/// A list that only grows, so that a lookup takes no lock and its result no guard. `A` is `dyn Any`
/// with the bounds that its owner needs.
pub(crate) struct Extensions<A: ?Sized>(OnceLock<Box<Node<A>>>);

struct Node<A: ?Sized> {
    /// The later values. They are declared first, and so dropped first.
    next: Extensions<A>,
    type_id: TypeId,
    value: Box<A>,
}

impl<A: ?Sized> Default for Extensions<A> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<A: ?Sized> Extensions<A> {
    #[inline]
    fn find(&self, type_id: TypeId) -> Option<&A> {
        let mut node = self.0.get()?;
        while node.type_id != type_id {
            node = node.next.0.get()?;
        }
        Some(&node.value)
    }

    /// Adds `value` at the end, unless another thread has added one of its type first.
    #[cold]
    fn insert(&self, type_id: TypeId, value: Box<A>) {
        let (mut list, mut new) = (self, Box::new(Node { next: Self::default(), type_id, value }));
        while let Err(refused) = list.0.set(new) {
            let node = list.0.get().expect("`set` has found a value");
            if node.type_id == type_id {
                return;
            }
            (list, new) = (&node.next, refused);
        }
    }
}

macro_rules! extensions {
    ($(#[$doc:meta])* $name:ident: $($bound:ident),*) => {
        $(#[$doc])*
        pub(crate) type $name = Extensions<dyn Any $(+ $bound)*>;

        #[allow(dead_code, reason = "no layer needs every method on every kind")]
        impl $name {
            /// The value of type `T`, if it has been made.
            #[inline]
            pub fn get<T: Any>(&self) -> Option<&T> {
                self.find(TypeId::of::<T>())?.downcast_ref()
            }

            /// The value of type `T`. If threads race to make it, all get the same one.
            #[inline]
            pub fn get_or_init<T: Any $(+ $bound)*>(&self, make: impl FnOnce() -> T) -> &T {
                self.get().unwrap_or_else(|| {
                    self.insert(TypeId::of::<T>(), Box::new(make()));
                    self.get().expect("it was just inserted")
                })
            }

            #[inline]
            pub fn get_or_default<T: Any + Default $(+ $bound)*>(&self) -> &T {
                self.get_or_init(T::default)
            }
        }
    };
}

extensions! {
    /// State that the threads of a rank share.
    RankExtensions: Send, Sync
}

extensions! {
    /// State of one worker that lasts from run to run, whichever thread acts as that worker.
    SlotExtensions: Send
}

extensions! {
    /// State of one thread during one run. The service thread and the watcher have one run each.
    RunExtensions:
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use super::*;

    struct Logged<const N: usize>(Rc<RefCell<Vec<usize>>>);

    impl<const N: usize> Drop for Logged<N> {
        fn drop(&mut self) {
            self.0.borrow_mut().push(N);
        }
    }

    #[test]
    fn a_value_is_dropped_before_those_that_it_was_made_from() {
        let (map, log) = (RunExtensions::default(), Rc::new(RefCell::new(Vec::new())));
        map.get_or_init(|| Logged::<2>(map.get_or_init(|| Logged::<1>(log.clone())).0.clone()));
        map.get_or_init(|| Logged::<3>(log.clone()));
        drop(map);
        assert_eq!(*log.borrow(), [3, 2, 1]);
    }

    #[test]
    fn the_loser_of_a_race_gets_the_winners_value() {
        let map = RankExtensions::default();
        assert_eq!(*map.get_or_init(|| map.get_or_init(|| 1u8) + 1), 1);
        assert_eq!(map.get::<u16>(), None);
    }
}
