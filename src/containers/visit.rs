//! Visiting a worker's own items with a function that may send.

use crate::{Result, State, Worker};

/// The most steps that share one borrow of a state. This worker's own calls wait meanwhile.
const MAX_STEPS_PER_BORROW: usize = 1024;

/// Repeats `step`, which may send, until it returns false. The borrow ends whenever a lane is full.
#[inline]
pub(super) fn repeat_with_back_pressure<T: 'static>(
    w: &Worker,
    state: State<T>,
    mut step: impl FnMut(&mut T) -> bool,
) -> Result<()> {
    let mut more = true;
    while more {
        w.catch_up()?;
        state.with(w, |value| {
            for _ in 0..MAX_STEPS_PER_BORROW {
                more = step(value);
                if !more || w.has_backlog() {
                    break;
                }
            }
        });
    }
    Ok(())
}
