//! Which worker has which cell of an array.

use std::iter::StepBy;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// How an [`Array`](super::Array) deals its cells out to the workers.
///
/// ```
/// use rankwire::containers::{Array, Layout};
///
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// let owner_of_1 = |layout| Array::new(w, 10, layout, |_| ()).map(|array| array.locate(1).0);
/// assert_eq!((owner_of_1(Layout::Block)?, owner_of_1(Layout::Cyclic)?), (0, 1));
/// # Ok(()) }).unwrap();
/// ```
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
pub(crate) struct Distribution {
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

    /// Returns the indices of `count` cells of an owner, from `offset` on.
    pub fn stride_of(self, owner: usize, offset: usize, count: usize) -> Stride {
        let step = if self.layout == Layout::Block { 1 } else { self.period.value };
        Stride { first: self.index(owner, offset), step, count }
    }

    /// Divides some indices among their owners.
    pub fn shares(self, indices: Stride) -> impl Iterator<Item = Share> {
        let (period, is_block) = (self.period.value, self.layout == Layout::Block);
        // After so many indices, the cyclic layout comes back to the same owner.
        let cycle = || (1..period).find(|count| (count * indices.step).is_multiple_of(period));
        let (step, end) = match is_block {
            true => (1, indices.count),
            false => cycle().map_or((period, period), |cycle| (cycle, cycle)),
        };
        let mut first = 0;
        std::iter::from_fn(move || {
            let left = indices.count.checked_sub(first).filter(|&left| left > 0 && first < end)?;
            let (owner, offset) = self.locate(indices.first + first * indices.step);
            let (count, offset_step) = match is_block {
                true => (left.min((period - offset).div_ceil(indices.step)), indices.step),
                false => (left.div_ceil(step), step * indices.step / period),
            };
            let positions = Stride { first, step, count };
            first += if is_block { count } else { 1 };
            Some(Share {
                owner,
                positions,
                offsets: Stride { first: offset, step: offset_step, count },
            })
        })
    }
}

/// So many evenly spaced numbers.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Stride {
    pub first: usize,
    pub step: usize,
    pub count: usize,
}

impl Stride {
    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |nth| self.first + nth * self.step)
    }
}

/// Those of some indices that one worker owns.
pub(crate) struct Share {
    pub owner: usize,
    /// Their positions among all the indices.
    pub positions: Stride,
    /// Their offsets among the owner's cells.
    pub offsets: Stride,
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
    fn shares_take_each_cell_of_one_distribution_to_its_place_in_another() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..5000 {
            let len = random.usize(..80);
            let [(from, owners), (to, _)] = [(); 2].map(|()| {
                let (layout, workers) =
                    ([Layout::Block, Layout::Cyclic][random.usize(..2)], random.usize(1..13));
                (Distribution::new(len, layout, workers), workers)
            });
            let owner = random.usize(..owners);
            let offset = random.usize(..=from.indices_of(owner).len());
            let count = random.usize(..=from.indices_of(owner).len() - offset);
            let expected =
                from.indices_of(owner).skip(offset).take(count).map(|index| Some(to.locate(index)));
            let mut places = vec![None; count];
            for Share { owner, positions, offsets } in
                to.shares(from.stride_of(owner, offset, count))
            {
                for (position, offset) in positions.iter().zip(offsets.iter()) {
                    assert_eq!(places[position].replace((owner, offset)), None);
                }
            }
            assert_eq!(places, Vec::from_iter(expected));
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
