//! The collectives on slices among all workers.

use bytemuck::Pod;

use super::team::Team;
use crate::error::Result;
use crate::worker::Worker;

/// # Collectives on slices
///
/// These work on plain data in the caller's memory, and follow the rules for all
/// [collectives](#collectives). A slice that is divided has the workers' parts in id order. In a
/// `_slice` form the parts are equal, and in an `_uneven` form each has its count of items.
///
/// If the lengths or counts of any two workers do not fit each other, all get an error. A slice that
/// was to be written may then be partly written.
///
/// A combining function is applied item by item, in the order of [`all_reduce`](Self::all_reduce), so
/// a sum of floats has the same bits in every form. Like a handler, it cannot wait.
impl Worker {
    /// Combines all workers' `values`, in place. Each sends and receives about twice its slice.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// let mut gradient = vec![w.id() as f32; 100_000];
    /// w.all_reduce_slice(&mut gradient, |a, b| a + b)?;
    /// assert!(gradient.iter().all(|&sum| sum == 3.0));
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn all_reduce_slice<T: Pod>(&self, values: &mut [T], f: impl Fn(T, T) -> T) -> Result<()> {
        Team::everyone(self).all_reduce_slice(self, values, f)
    }

    /// Combines all workers' `values` into those of the worker `root`. The others' stay as they are.
    #[track_caller]
    pub fn reduce_slice<T: Pod>(
        &self,
        root: usize,
        values: &mut [T],
        f: impl Fn(T, T) -> T,
    ) -> Result<()> {
        Team::everyone(self).reduce_slice(self, root, values, f)
    }

    /// Combines all workers' `values`, and gives each its `part` of the result.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let mut part = [0; 2];
    /// w.reduce_scatter_slice(&[1, 2, 3, 4], &mut part, |a, b| a + b)?;
    /// assert_eq!(part, [[2, 4], [6, 8]][w.id()]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn reduce_scatter_slice<T: Pod>(
        &self,
        values: &[T],
        part: &mut [T],
        f: impl Fn(T, T) -> T,
    ) -> Result<()> {
        Team::everyone(self).reduce_scatter_slice(self, values, part, f)
    }

    /// As [`reduce_scatter_slice`](Self::reduce_scatter_slice). All workers pass the same `counts`.
    #[track_caller]
    pub fn reduce_scatter_uneven<T: Pod>(
        &self,
        values: &[T],
        counts: &[usize],
        part: &mut [T],
        f: impl Fn(T, T) -> T,
    ) -> Result<()> {
        Team::everyone(self).reduce_scatter_uneven(self, values, counts, part, f)
    }

    /// Copies the `values` of the worker `root` into those of all others.
    #[track_caller]
    pub fn broadcast_slice<T: Pod>(&self, root: usize, values: &mut [T]) -> Result<()> {
        Team::everyone(self).broadcast_slice(self, root, values)
    }

    /// Copies each worker's `part` into `all` of the worker `root`. The others' `all` is ignored.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// let mut all = vec![0; if w.id() == 0 { 6 } else { 0 }];
    /// w.gather_slice(0, &[w.id(); 2], &mut all)?;
    /// assert!(w.id() != 0 || all == [0, 0, 1, 1, 2, 2]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn gather_slice<T: Pod>(&self, root: usize, part: &[T], all: &mut [T]) -> Result<()> {
        Team::everyone(self).gather_slice(self, root, part, all)
    }

    /// As [`gather_slice`](Self::gather_slice). Only the root's `counts` are read.
    #[track_caller]
    pub fn gather_uneven<T: Pod>(
        &self,
        root: usize,
        part: &[T],
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        Team::everyone(self).gather_uneven(self, root, part, all, counts)
    }

    /// Copies each worker's `part` into `all` of every worker.
    #[track_caller]
    pub fn all_gather_slice<T: Pod>(&self, part: &[T], all: &mut [T]) -> Result<()> {
        Team::everyone(self).all_gather_slice(self, part, all)
    }

    /// As [`all_gather_slice`](Self::all_gather_slice). All workers pass the same `counts`.
    #[track_caller]
    pub fn all_gather_uneven<T: Pod>(
        &self,
        part: &[T],
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        Team::everyone(self).all_gather_uneven(self, part, all, counts)
    }

    /// Gives each worker its `part` of `all` of the worker `root`. The others' `all` is ignored.
    #[track_caller]
    pub fn scatter_slice<T: Pod>(&self, root: usize, all: &[T], part: &mut [T]) -> Result<()> {
        Team::everyone(self).scatter_slice(self, root, all, part)
    }

    /// As [`scatter_slice`](Self::scatter_slice). Only the root's `counts` are read.
    #[track_caller]
    pub fn scatter_uneven<T: Pod>(
        &self,
        root: usize,
        all: &[T],
        counts: &[usize],
        part: &mut [T],
    ) -> Result<()> {
        Team::everyone(self).scatter_uneven(self, root, all, counts, part)
    }

    /// Sends each worker its part of `input`, and fills `output` with their parts for this one.
    #[track_caller]
    pub fn all_to_all_slice<T: Pod>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        Team::everyone(self).all_to_all_slice(self, input, output)
    }

    /// As [`all_to_all_slice`](Self::all_to_all_slice), which can tell the workers their
    /// `output_counts` first:
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// // Each sends one item to worker 0, and two to worker 1.
    /// let (input, input_counts, mut output_counts) = ([w.id(); 3], [1, 2], [0; 2]);
    /// w.all_to_all_slice(&input_counts, &mut output_counts)?;
    /// let mut output = vec![0; output_counts.iter().sum()];
    /// w.all_to_all_uneven(&input, &input_counts, &mut output, &output_counts)?;
    /// assert_eq!(output, [&[0, 1][..], &[0, 0, 1, 1]][w.id()]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn all_to_all_uneven<T: Pod>(
        &self,
        input: &[T],
        input_counts: &[usize],
        output: &mut [T],
        output_counts: &[usize],
    ) -> Result<()> {
        Team::everyone(self).all_to_all_uneven(self, input, input_counts, output, output_counts)
    }
}
