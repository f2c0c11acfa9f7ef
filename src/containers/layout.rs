//! Which worker has which cell of an array.

use std::iter::StepBy;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// How an [`Array`](super::Array) deals its cells out to the workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Layout {
    /// Each worker has the next `len.div_ceil(w.size())` cells, while there are any.
    Block,
    /// Cell `i` belongs to worker `i % w.size()`.
    Cyclic,
}

/// A layout, for one length and one number of workers.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Distribution {
    pub len: usize,
    pub layout: Layout,
    /// The number of cells in a block, or of workers in a cycle.
    period: Divisor,
}

impl Distribution {
    /// Applies a layout to `len` cells, which are at most `isize::MAX`.
    pub fn new(len: usize, layout: Layout, workers: usize) -> Self {
        let period = match layout {
            Layout::Block => len.div_ceil(workers).max(1),
            Layout::Cyclic => workers,
        };
        Self { len, layout, period: Divisor::new(period) }
    }

    /// Returns the owner of a cell, and the cell's offset there.
    #[inline(always)]
    #[track_caller]
    pub fn locate(self, index: usize) -> (usize, usize) {
        if index >= self.len {
            out_of_range(index, self.len);
        }
        let (quotient, remainder) = self.period.divide(index);
        match self.layout {
            Layout::Block => (quotient, remainder),
            Layout::Cyclic => (remainder, quotient),
        }
    }

    /// Returns the index of the cell at an owner's offset. This is the inverse of `locate`.
    #[inline(always)]
    pub fn index(self, owner: usize, offset: usize) -> usize {
        match self.layout {
            Layout::Block => owner * self.period.value + offset,
            Layout::Cyclic => offset * self.period.value + owner,
        }
    }

    pub fn indices_of(self, owner: usize) -> StepBy<Range<usize>> {
        let (first, period) = (self.index(owner, 0), self.period.value);
        match self.layout {
            Layout::Block => (first..self.len.min(first + period)).step_by(1),
            Layout::Cyclic => (first..self.len).step_by(period),
        }
    }
}

#[cold]
#[track_caller]
fn out_of_range(index: usize, len: usize) -> ! {
    panic!("there is no cell {index}: the array has {len} cells")
}

/// A divisor that divides numbers below 2⁶³ by one multiplication, with a reciprocal that is
/// rounded up. The reciprocal's error is below 2^-(63 + shift), so that of a quotient is below
/// `1 / value`, which never carries.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Divisor {
    value: usize,
    /// 2^(63 + shift) / value, rounded up.
    reciprocal: u64,
    shift: u32,
}

impl Divisor {
    fn new(value: usize) -> Self {
        let shift = value.next_power_of_two().ilog2();
        Self { value, reciprocal: (1u128 << (63 + shift)).div_ceil(value as u128) as u64, shift }
    }

    #[inline(always)]
    fn divide(self, number: usize) -> (usize, usize) {
        if self.value.is_power_of_two() {
            return (number >> self.shift, number & (self.value - 1));
        }
        let product = u128::from(2 * number as u64) * u128::from(self.reciprocal);
        let quotient = ((product >> 64) as u64 >> self.shift) as usize;
        (quotient, number - quotient * self.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_is_exact_around_multiples_and_at_the_limits() {
        const MAX: usize = isize::MAX as usize;
        let mut random = fastrand::Rng::with_seed(1);
        let near_powers = (1..63).flat_map(|bits| (1 << bits) - 1..=(1 << bits) + 1);
        let others: Vec<_> = (0..6300).map(|nth| random.usize(1..=MAX >> (nth % 63))).collect();
        for value in near_powers.chain(others).chain([MAX]) {
            let multiples = [value, MAX / value * value, random.usize(1..=MAX / value) * value];
            for number in multiples.into_iter().flat_map(|at| [0, at - 1, at, MAX]) {
                assert_eq!(Divisor::new(value).divide(number), (number / value, number % value));
            }
        }
    }

    #[test]
    fn every_cell_has_one_place() {
        for layout in [Layout::Block, Layout::Cyclic] {
            for (len, workers) in (0..40).flat_map(|len| (1..10).map(move |n| (len, n))) {
                let distribution = Distribution::new(len, layout, workers);
                let mut cells = 0;
                for owner in 0..workers {
                    for (offset, index) in distribution.indices_of(owner).enumerate() {
                        assert_eq!(distribution.locate(index), (owner, offset));
                        assert_eq!(distribution.index(owner, offset), index);
                        cells += 1;
                    }
                }
                assert_eq!(cells, len);
            }
        }
    }
}
