//! An [`Array`], a [`Map`] and a [`Set`] whose items are spread over all workers. A [`Counter`] is a map
//! that counts.
//!
//! ```
//! use rankwire::containers::Counter;
//!
//! # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
//! let letters = Counter::new(w)?;
//! "mississippi".chars().for_each(|letter| letters.increment(w, letter));
//! assert_eq!(letters.most_common(w, 2)?, [('i', 12), ('s', 12)]);
//! # Ok(()) }).unwrap();
//! ```
//!
//! Each item lives on one worker, its owner, and an operation on it is a call to that worker. So
//! one worker's operations on an item run in order, and a [`barrier`](crate::Worker::barrier)
//! completes those of all workers. A container is a `Copy` handle, which a call can carry. It is
//! valid in its own job only: in a later one, its use is an error. To keep its items, save a
//! [`checkpoint`](crate::checkpoint).

mod array;
mod batched_get;
mod counter;
mod layout;
mod map;
mod reduction;
mod set;
mod table;
mod visit;

pub use array::Array;
pub use counter::Counter;
pub use layout::Layout;
pub(crate) use layout::{Distribution, Share, Stride};
pub use map::{Key, Map};
pub use set::Set;
