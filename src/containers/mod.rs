//! An [`Array`] and a [`Map`] whose items are spread over all workers. A [`Counter`] is a map that
//! counts.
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
//! Each item lives on one worker, its owner, and an operation on it is a call to that worker. So one
//! worker's operations on an item run in order, and a [`barrier`](Worker::barrier) completes those
//! of all workers. A container is a `Copy` handle, which a call can carry. It is valid in its own
//! job only: in a later one, its use is an error.

mod array;
mod fetch;
mod layout;
mod map;
mod summary;
mod table;

pub use array::Array;
pub use layout::Layout;
pub use map::{Counter, Key, Map};

use crate::error::Fault;
use crate::{Result, State, Worker};

/// So many steps may share one borrow, while this worker's own calls wait.
const STEPS_PER_BORROW: usize = 1024;

/// Collective. A barrier, which then fails on all workers if one does not have its part of `state`.
#[track_caller]
fn barrier_and_check<T: 'static>(w: &Worker, state: State<T>) -> Result<()> {
    w.barrier()?;
    let own = state.check(w).err().as_ref().map(Fault::from);
    w.all_reduce(own, Option::or)?.map_or(Ok(()), |fault| Err(fault.into()))
}

/// Repeats `step`, which may send, until it returns false. The borrow ends whenever a lane is full.
#[inline]
fn repeat_with_back_pressure<T: 'static>(
    w: &Worker,
    state: State<T>,
    mut step: impl FnMut(&mut T) -> bool,
) -> Result<()> {
    let mut more = true;
    while more {
        w.catch_up()?;
        state.with(w, |value| {
            for _ in 0..STEPS_PER_BORROW {
                more = step(value);
                if !more || w.has_backlog() {
                    break;
                }
            }
        });
    }
    Ok(())
}
