//! Where the path of every call meets the buffers of GPU pools. For other arguments, and without
//! the feature `cuda`, all of it compiles to nothing.

use super::Worker;
use super::arg::sealed::Arg;
use super::call::Pace;
#[cfg(feature = "cuda")]
use crate::{error::Result, gpu::Loan};

/// The pool buffers that were taken out of an argument.
#[derive(Default)]
pub struct Loans(#[cfg(feature = "cuda")] pub(super) Vec<Loan>);

/// Those that have arrived for a call, or why they have not.
#[derive(Default)]
pub(super) struct Landed(#[cfg(feature = "cuda")] pub std::collections::VecDeque<Result<Loan>>);

impl Landed {
    pub fn is_empty(&self) -> bool {
        #[cfg(feature = "cuda")]
        return self.0.is_empty();
        #[cfg(not(feature = "cuda"))]
        true
    }
}

impl Worker {
    /// Sends the pool buffers of `a`. Its call must be the next thing on the lane.
    #[inline(always)]
    #[track_caller]
    #[cfg_attr(not(feature = "cuda"), expect(unused))]
    pub(super) fn send_ahead<A: Arg>(&self, to: usize, mut a: A, pace: Pace) -> A {
        #[cfg(feature = "cuda")]
        if A::IS_POOLED {
            self.check_id(to);
            let mut loans = Loans::default();
            a.lend(&mut loans);
            self.announce(to, loans.0, pace);
        }
        a
    }

    /// Whether the lane counts as full for an `A`.
    #[inline(always)]
    #[cfg_attr(not(feature = "cuda"), expect(unused))]
    pub(super) fn has_lent_enough<A: Arg>(&self, to: usize) -> bool {
        #[cfg(feature = "cuda")]
        if A::IS_POOLED {
            return self.window_is_full(to);
        }
        false
    }
}
