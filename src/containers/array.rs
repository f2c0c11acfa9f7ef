//! The distributed array.

use std::any::type_name;
use std::cmp::Ordering;
use std::fmt;
use std::iter::StepBy;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::batched_get;
use super::layout::{Distribution, Layout};
use super::reduction::{self, barrier_and_check};
use super::visit::repeat_with_back_pressure;
use crate::call::{CapturesNothing, refuse_captures};
use crate::{Error, ErrorKind, Payload, Reply, Result, State, Value, View, Wire, Worker};

/// A fixed number of cells, spread over all workers by a [`Layout`].
///
/// ```
/// use rankwire::containers::{Array, Layout};
///
/// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
/// let cells = Array::new(w, 100, Layout::Cyclic, |index| index as u64)?;
/// cells.update(w, 7, |_, _, cell, by: u64| *cell *= by, 10);
/// w.barrier()?;
/// assert_eq!(cells.get_many(w, [8, 7])?, [8, 7000]);
/// assert_eq!(cells.top_k(w, 2, u64::cmp)?, [(7, 7000), (99, 99)]);
/// # Ok(()) }).unwrap();
/// ```
///
/// # Panics
///
/// Methods that take an index panic if it is out of range. Those that reach this worker's own cells
/// panic as [`State::with`] does: inside one of this array's handlers or visits. If the array has
/// ended or is of another job, `with_local` panics, and in another job so does `local_indices`.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Array<T> {
    pub(crate) state: State<Part<T>>,
    /// A copy of the parts' distribution, so that sending needs no lookup.
    pub(crate) distribution: Distribution,
}

/// One worker's cells.
pub(crate) struct Part<T> {
    cells: Vec<T>,
    owner: usize,
    distribution: Distribution,
}

impl<T> Part<T> {
    #[inline(always)]
    fn cell(&mut self, offset: usize) -> (usize, &mut T) {
        (self.distribution.index(self.owner, offset), &mut self.cells[offset])
    }

    fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.distribution.indices_of(self.owner).zip(&self.cells)
    }
}

impl<T: 'static> Array<T> {
    /// Collective. Makes an array. Each worker calls `make` with the index of each of its own
    /// cells, in order.
    ///
    /// All workers get an error if they differ in `len` or `layout`, or if one cannot allocate its
    /// cells.
    #[track_caller]
    pub fn new(
        w: &Worker,
        len: usize,
        layout: Layout,
        make: impl FnMut(usize) -> T,
    ) -> Result<Self> {
        Self::from_cells(w, len, layout, |cells, indices| cells.extend(indices.map(make)))
    }

    /// As `new`. `fill` gets an empty vector with room for this worker's cells, and their indices.
    #[track_caller]
    pub(crate) fn from_cells(
        w: &Worker,
        len: usize,
        layout: Layout,
        fill: impl FnOnce(&mut Vec<T>, StepBy<Range<usize>>),
    ) -> Result<Self> {
        let distribution = agree(w, len, layout)?;
        let (indices, mut cells) = (distribution.indices_of(w.id()), Vec::new());
        let refused = cells.try_reserve_exact(indices.len()).err().map(|_| (w.id(), indices.len()));
        if let Some((id, count)) = w.all_reduce(refused, Option::or)? {
            let message = format!(
                "worker {id} cannot allocate its {count} cells of {} bytes, in an array of {len}: \
                 use more hosts, or fewer cells",
                size_of::<T>(),
            );
            return Err(Error::new(ErrorKind::Memory, message));
        }
        fill(&mut cells, indices);
        Ok(Self { state: w.state(Part { cells, owner: w.id(), distribution })?, distribution })
    }

    /// Returns the number of cells, on all workers together.
    #[inline]
    pub fn len(self) -> usize {
        self.distribution.len
    }

    /// Returns true if there are no cells.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Returns the worker that owns a cell, and the cell's position among that worker's.
    #[inline]
    #[track_caller]
    pub fn locate(self, index: usize) -> (usize, usize) {
        self.distribution.locate(index)
    }

    /// As `locate`, which for a handle of another job could panic with that job's length. The call is
    /// refused instead.
    #[inline(always)]
    #[track_caller]
    fn locate_for(self, w: &Worker, index: usize) -> (usize, usize) {
        let is_foreign_index = index >= self.len() && self.state.is_foreign(w);
        if is_foreign_index { (0, 0) } else { self.locate(index) }
    }

    /// Replaces a cell's value, with no reply.
    #[inline]
    #[track_caller]
    pub fn set(self, w: &Worker, index: usize, value: T)
    where
        T: Wire,
    {
        self.update(w, index, |_, _, cell, value| *cell = value, value);
    }

    /// Runs the handler `f(owner, index, cell, a)`, with no reply, as [`Worker::send`] does.
    #[inline(always)]
    #[track_caller]
    pub fn update<A, F>(self, w: &Worker, index: usize, f: F, a: A)
    where
        A: Wire,
        F: Fn(&Worker, usize, &mut T, A) + CapturesNothing,
    {
        refuse_captures!(F);
        let (owner, offset) = self.locate_for(w, index);
        let handler = move |w: &Worker, part: &mut Part<T>, (offset, a): (usize, A)| {
            let (index, cell) = part.cell(offset);
            f(w, index, cell, a);
        };
        self.state.send(w, owner, handler, (offset, a));
    }

    /// Runs a handler as [`update`](Self::update) does, with its result as the reply.
    #[inline]
    #[track_caller]
    pub fn call<A, R, F>(self, w: &Worker, index: usize, f: F, a: A) -> Reply<R>
    where
        A: Wire,
        R: Value,
        F: Fn(&Worker, usize, &mut T, A) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        let (owner, offset) = self.locate_for(w, index);
        let handler = move |w: &Worker, part: &mut Part<T>, (offset, a): (usize, A)| {
            let (index, cell) = part.cell(offset);
            f(w, index, cell, a)
        };
        self.state.call(w, owner, handler, (offset, a))
    }

    /// As [`update`](Self::update), with a [`View`] as the argument.
    ///
    /// ```
    /// # use rankwire::{View, containers::{Array, Layout}};
    /// # rankwire::run(rankwire::Config::new().standalone(), |w| {
    /// let rows = Array::new(w, 10, Layout::Block, |_| Vec::new())?;
    /// rows.update_view(w, 3, |_, _, row, ((), more)| row.extend_from_slice(more), View((), &[1u32, 2][..]));
    /// assert_eq!(rows.get(w, 3).wait()?, [1, 2]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    #[track_caller]
    pub fn update_view<H, P, F>(self, w: &Worker, index: usize, f: F, view: View<'_, H, P>)
    where
        H: Wire,
        P: Payload + ?Sized,
        F: Fn(&Worker, usize, &mut T, (H, &P)) + CapturesNothing,
    {
        refuse_captures!(F);
        let (owner, offset) = self.locate_for(w, index);
        let handler =
            move |w: &Worker, part: &mut Part<T>, ((offset, head), payload): ((usize, H), &P)| {
                let (index, cell) = part.cell(offset);
                f(w, index, cell, (head, payload));
            };
        self.state.send(w, owner, handler, View((offset, view.0), view.1));
    }

    /// As [`call`](Self::call), with a [`View`] as the argument.
    #[inline]
    #[track_caller]
    pub fn call_view<H, P, R, F>(
        self,
        w: &Worker,
        index: usize,
        f: F,
        view: View<'_, H, P>,
    ) -> Reply<R>
    where
        H: Wire,
        P: Payload + ?Sized,
        R: Value,
        F: Fn(&Worker, usize, &mut T, (H, &P)) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        let (owner, offset) = self.locate_for(w, index);
        let handler =
            move |w: &Worker, part: &mut Part<T>, ((offset, head), payload): ((usize, H), &P)| {
                let (index, cell) = part.cell(offset);
                f(w, index, cell, (head, payload))
            };
        self.state.call(w, owner, handler, View((offset, view.0), view.1))
    }

    /// Asks for a copy of a cell's value.
    #[inline]
    #[track_caller]
    pub fn get(self, w: &Worker, index: usize) -> Reply<T>
    where
        T: Wire + Clone,
    {
        self.call(w, index, |_, _, cell, ()| cell.clone(), ())
    }

    /// Returns copies of these cells' values, in the same order. The indices travel in batches,
    /// which is much faster than a [`get`](Self::get) for each. It waits, so it is for a body only.
    pub fn get_many(self, w: &Worker, indices: impl IntoIterator<Item = usize>) -> Result<Vec<T>>
    where
        T: Wire + Clone,
    {
        self.state.check_job(w)?;
        let read = |_: &Worker, part: &mut Part<T>, ((), offsets): ((), &[usize])| {
            let cells = &part.cells[..];
            offsets.iter().map(|&offset| cells[offset].clone()).collect::<Vec<T>>()
        };
        let places = indices.into_iter().map(move |index| self.locate(index));
        batched_get::in_batches(w, places, |owner, offsets| {
            self.state.call(w, owner, read, View((), &offsets[..]))
        })
    }

    /// Returns the indices of this worker's own cells, in order. A service thread has none.
    #[track_caller]
    pub fn local_indices(self, w: &Worker) -> impl ExactSizeIterator<Item = usize> + use<T> {
        if let Err(error) = self.state.check_job(w) {
            panic!("{error}");
        }
        let none = (0..0).step_by(1);
        if w.id() < w.size() { self.distribution.indices_of(w.id()) } else { none }
    }

    /// Borrows this worker's own cells, as [`State::with`] does. To send for each of many cells,
    /// use [`for_each_local`](Self::for_each_local).
    #[track_caller]
    pub fn with_local<R>(self, w: &Worker, f: impl FnOnce(&mut [T]) -> R) -> R {
        self.state.with(w, |part| f(&mut part.cells))
    }

    /// As `with_local`, but it returns the error. `f` must not change the number of cells.
    pub(crate) fn try_with_cells<R>(
        self,
        w: &Worker,
        f: impl FnOnce(&mut Vec<T>) -> R,
    ) -> Result<R> {
        self.state.try_with(w, |part| f(&mut part.cells))
    }

    /// Calls `f(index, cell)` for this worker's own cells, in order. It is for a body only.
    ///
    /// `f` may send but not wait. Between cells, this worker runs its calls and waits for full
    /// lanes, so no more piles up than one cell's calls.
    pub fn for_each_local(self, w: &Worker, mut f: impl FnMut(usize, &mut T)) -> Result<()> {
        self.state.check(w)?;
        let mut places = self.local_indices(w).enumerate();
        repeat_with_back_pressure(w, self.state, |part| {
            places.next().map(|(offset, index)| f(index, &mut part.cells[offset])).is_some()
        })
    }

    /// Collective. After a barrier, combines `map(index, cell)` of all cells, and gives every worker
    /// the result. `combine` must be associative, and for the cyclic layout also commutative.
    #[track_caller]
    pub fn reduce<R: Wire>(
        self,
        w: &Worker,
        mut map: impl FnMut(usize, &T) -> R,
        combine: impl Fn(R, R) -> R,
    ) -> Result<Option<R>> {
        barrier_and_check(w, self.state)?;
        let fold =
            |part: &mut Part<T>| part.iter().map(|(index, cell)| map(index, cell)).reduce(&combine);
        reduction::reduce(w, self.state.with(w, fold), &combine)
    }

    /// Collective. After a barrier, gives every worker the `k` greatest values with their indices,
    /// the greatest first. Among equal values, the lesser index wins.
    #[track_caller]
    pub fn top_k(
        self,
        w: &Worker,
        k: usize,
        compare: impl Fn(&T, &T) -> Ordering,
    ) -> Result<Vec<(usize, T)>>
    where
        T: Wire + Clone,
    {
        barrier_and_check(w, self.state)?;
        let own = self.state.with(w, |part| {
            let best = reduction::first_k(part.iter(), k, |a, b| {
                reduction::ranking((&a.0, a.1), (&b.0, b.1), &compare)
            });
            best.into_iter().map(|(index, cell)| (index, cell.clone())).collect()
        });
        reduction::top_k(w, own, k, compare)
    }

    /// Collective. After a barrier, ends the array and returns this worker's own cells. Without
    /// this, they are kept until the runtime finishes.
    #[track_caller]
    pub fn into_local(self, w: &Worker) -> Result<Vec<T>> {
        Ok(self.state.into_inner(w)?.cells)
    }
}

/// Collective. Checks that all workers ask for the same array, and returns its distribution.
#[track_caller]
fn agree(w: &Worker, len: usize, layout: Layout) -> Result<Distribution> {
    let own = ((len, layout), w.id());
    let key = |&((len, layout), id): &((usize, Layout), usize)| (len, layout as u8, id);
    let ends = |(a, b), (c, d)| (std::cmp::min_by_key(a, c, key), std::cmp::max_by_key(b, d, key));
    let (min, max) = w.all_reduce((own, own), ends)?;
    if min.0 != max.0 {
        let describe =
            |((len, layout), id)| format!("worker {id} asks for {len} cells ({layout:?})");
        let message = format!(
            "all workers must make the same array, but {} and {}",
            describe(min),
            describe(max)
        );
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    if isize::try_from(len).is_err() {
        let message = format!("an array has at most {} cells, not {len}", isize::MAX);
        return Err(Error::new(ErrorKind::Usage, message));
    }
    Ok(Distribution::new(len, layout, w.size()))
}

impl<T> Clone for Array<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Array<T> {}

impl<T> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Distribution { len, layout, .. } = self.distribution;
        write!(f, "Array<{}>({len} cells, {layout:?})", type_name::<T>())
    }
}
