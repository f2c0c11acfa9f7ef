//! The collectives that return a `Reply`.

use bytemuck::Pod;

use super::array::Counts::{Equal, Uneven};
use super::channel::Channel;
use super::operation::Operation;
use super::rounds::Rounds;
use super::start::start;
use super::team::Team;
use super::{movement, reduction, slice_movement, slice_reduction};
use crate::call::{Reply, Wire};
use crate::error::Result;
use crate::worker::Worker;

/// The collectives of the job or of a team, in forms that return at once.
///
/// Each takes what the method of [`Worker`] with its name takes, but by value: an array is a `Vec`, a
/// [`Buffer`](crate::Buffer) or any other owner of a slice. The [`Reply`] has the result, or gives the
/// arrays back. After an error they are gone.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
/// let gradient = w.nonblocking().all_reduce_slice(vec![1.0f32; 100_000], |a, b| a + b);
/// let loss = w.nonblocking().all_reduce(0.5, |a, b| a + b);
/// // The worker may compute here.
/// assert_eq!((gradient.wait()?[0], loss.wait()?), (3.0, 1.5));
/// # Ok(()) }).unwrap();
/// ```
///
/// The rank's service thread runs them, so they advance whatever the worker does. It does that for all
/// the rank's workers, and runs their combining functions too.
///
/// All members must start a team's nonblocking collectives in the same order. Either tasks and handlers
/// start one, or all bodies do, at the same place among the team's blocking collectives. Any number may
/// be under way, and they may finish in any order. They hold back no call. A barrier waits for them.
#[derive(Clone, Debug)]
pub struct Nonblocking<'a> {
    w: &'a Worker,
    team: Team,
}

impl Worker {
    /// The collectives among all workers, in the forms that return a [`Reply`].
    pub fn nonblocking(&self) -> Nonblocking<'_> {
        Nonblocking { w: self, team: Team::everyone(self) }
    }
}

impl Team {
    /// As [`Worker::nonblocking`].
    pub fn nonblocking<'a>(&self, w: &'a Worker) -> Nonblocking<'a> {
        Nonblocking { w, team: self.clone() }
    }
}

impl Nonblocking<'_> {
    #[track_caller]
    fn start<R: Send + 'static>(
        &self,
        operation: Operation,
        collective: impl AsyncFnOnce(Channel<'_>) -> Result<R> + Send + 'static,
    ) -> Reply<R> {
        start(self.w, &self.team, operation, collective)
    }

    /// Starts a [`Team::sync`]: the reply comes once every member has started it.
    #[track_caller]
    pub fn sync(&self) -> Reply<()> {
        self.start(Operation::Sync, async |channel| Rounds::new(channel, 0).run(&mut ()).await)
    }

    /// Starts an [`all_reduce`](Worker::all_reduce).
    #[track_caller]
    pub fn all_reduce<T: Wire + Send>(
        &self,
        value: T,
        f: impl Fn(T, T) -> T + Send + 'static,
    ) -> Reply<T> {
        self.start(Operation::AllReduce, async move |channel| {
            reduction::all_reduce(channel, value, f).await
        })
    }

    /// Starts a [`reduce`](Worker::reduce).
    #[track_caller]
    pub fn reduce<T: Wire + Send>(
        &self,
        root: usize,
        value: T,
        f: impl Fn(T, T) -> T + Send + 'static,
    ) -> Reply<Option<T>> {
        self.team.member(root);
        self.start(Operation::Reduce, async move |channel| {
            reduction::reduce(channel, Some(root), value, f).await
        })
    }

    /// Starts a [`scan`](Worker::scan).
    #[track_caller]
    pub fn scan<T: Wire + Send>(
        &self,
        value: T,
        f: impl Fn(T, T) -> T + Send + 'static,
    ) -> Reply<T> {
        self.start(Operation::Scan, async move |channel| reduction::scan(channel, value, f).await)
    }

    /// Starts an [`exclusive_scan`](Worker::exclusive_scan).
    #[track_caller]
    pub fn exclusive_scan<T: Wire + Send>(
        &self,
        value: T,
        f: impl Fn(T, T) -> T + Send + 'static,
    ) -> Reply<Option<T>> {
        self.start(Operation::ExclusiveScan, async move |channel| {
            reduction::scan_before(channel, Ok(value), f).await
        })
    }

    /// Starts a [`broadcast`](Worker::broadcast).
    #[track_caller]
    pub fn broadcast<T: Wire + Send>(&self, root: usize, value: Option<T>) -> Reply<T> {
        self.team.member(root);
        self.start(Operation::Broadcast, async move |channel| {
            movement::broadcast(channel, root, value).await
        })
    }

    /// Starts a [`gather`](Worker::gather).
    #[track_caller]
    pub fn gather<T: Wire + Send>(&self, root: usize, value: T) -> Reply<Option<Vec<T>>> {
        self.team.member(root);
        self.start(Operation::Gather, async move |channel| {
            movement::gather(channel, root, value).await
        })
    }

    /// Starts an [`all_gather`](Worker::all_gather).
    #[track_caller]
    pub fn all_gather<T: Wire + Send>(&self, value: T) -> Reply<Vec<T>> {
        self.start(Operation::AllGather, async move |channel| {
            movement::all_gather(channel, value).await
        })
    }

    /// Starts a [`scatter`](Worker::scatter).
    #[track_caller]
    pub fn scatter<T: Wire + Send>(&self, root: usize, values: Option<Vec<T>>) -> Reply<T> {
        self.team.member(root);
        self.start(Operation::Scatter, async move |channel| {
            movement::scatter(channel, root, values).await
        })
    }

    /// Starts an [`all_to_all`](Worker::all_to_all).
    #[track_caller]
    pub fn all_to_all<T: Wire + Send>(&self, values: Vec<T>) -> Reply<Vec<T>> {
        self.start(Operation::AllToAll, async move |channel| {
            movement::all_to_all(channel, values).await
        })
    }

    /// Starts an [`all_reduce_slice`](Worker::all_reduce_slice).
    #[track_caller]
    pub fn all_reduce_slice<T: Pod, A: AsMut<[T]> + Send + 'static>(
        &self,
        mut values: A,
        f: impl Fn(T, T) -> T + Send + 'static,
    ) -> Reply<A> {
        self.start(Operation::AllReduceSlice, async move |channel| {
            slice_reduction::reduce(channel, None, values.as_mut(), f).await?;
            Ok(values)
        })
    }

    /// Starts a [`reduce_slice`](Worker::reduce_slice).
    #[track_caller]
    pub fn reduce_slice<T: Pod, A: AsMut<[T]> + Send + 'static>(
        &self,
        root: usize,
        mut values: A,
        f: impl Fn(T, T) -> T + Send + 'static,
    ) -> Reply<A> {
        self.team.member(root);
        self.start(Operation::ReduceSlice, async move |channel| {
            slice_reduction::reduce(channel, Some(root), values.as_mut(), f).await?;
            Ok(values)
        })
    }

    /// Starts a [`reduce_scatter_slice`](Worker::reduce_scatter_slice).
    #[track_caller]
    pub fn reduce_scatter_slice<
        T: Pod,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    >(
        &self,
        values: I,
        mut part: O,
        f: impl Fn(T, T) -> T + Send + 'static,
    ) -> Reply<(I, O)> {
        self.start(Operation::ReduceScatterSlice, async move |channel| {
            let input = (values.as_ref(), Equal);
            slice_reduction::reduce_scatter(channel, input, part.as_mut(), f).await?;
            Ok((values, part))
        })
    }

    /// Starts a [`reduce_scatter_uneven`](Worker::reduce_scatter_uneven).
    #[track_caller]
    pub fn reduce_scatter_uneven<
        T: Pod,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    >(
        &self,
        values: I,
        counts: Vec<usize>,
        mut part: O,
        f: impl Fn(T, T) -> T + Send + 'static,
    ) -> Reply<(I, O)> {
        self.start(Operation::ReduceScatterUneven, async move |channel| {
            let input = (values.as_ref(), Uneven(&counts));
            slice_reduction::reduce_scatter(channel, input, part.as_mut(), f).await?;
            Ok((values, part))
        })
    }

    /// Starts a [`broadcast_slice`](Worker::broadcast_slice).
    #[track_caller]
    pub fn broadcast_slice<T: Pod, A: AsMut<[T]> + Send + 'static>(
        &self,
        root: usize,
        mut values: A,
    ) -> Reply<A> {
        self.team.member(root);
        self.start(Operation::BroadcastSlice, async move |channel| {
            slice_movement::broadcast(channel, root, values.as_mut()).await?;
            Ok(values)
        })
    }

    /// Starts a [`gather_slice`](Worker::gather_slice).
    #[track_caller]
    pub fn gather_slice<T: Pod, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static>(
        &self,
        root: usize,
        part: I,
        mut all: O,
    ) -> Reply<(I, O)> {
        self.team.member(root);
        self.start(Operation::GatherSlice, async move |channel| {
            let output = (all.as_mut(), Equal);
            slice_movement::gather(channel, root, part.as_ref(), output).await?;
            Ok((part, all))
        })
    }

    /// Starts a [`gather_uneven`](Worker::gather_uneven).
    #[track_caller]
    pub fn gather_uneven<T: Pod, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static>(
        &self,
        root: usize,
        part: I,
        mut all: O,
        counts: Vec<usize>,
    ) -> Reply<(I, O)> {
        self.team.member(root);
        self.start(Operation::GatherUneven, async move |channel| {
            let output = (all.as_mut(), Uneven(&counts));
            slice_movement::gather(channel, root, part.as_ref(), output).await?;
            Ok((part, all))
        })
    }

    /// Starts an [`all_gather_slice`](Worker::all_gather_slice).
    #[track_caller]
    pub fn all_gather_slice<
        T: Pod,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    >(
        &self,
        part: I,
        mut all: O,
    ) -> Reply<(I, O)> {
        self.start(Operation::AllGatherSlice, async move |channel| {
            let output = (all.as_mut(), Equal);
            slice_movement::all_gather(channel, part.as_ref(), output).await?;
            Ok((part, all))
        })
    }

    /// Starts an [`all_gather_uneven`](Worker::all_gather_uneven).
    #[track_caller]
    pub fn all_gather_uneven<
        T: Pod,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    >(
        &self,
        part: I,
        mut all: O,
        counts: Vec<usize>,
    ) -> Reply<(I, O)> {
        self.start(Operation::AllGatherUneven, async move |channel| {
            let output = (all.as_mut(), Uneven(&counts));
            slice_movement::all_gather(channel, part.as_ref(), output).await?;
            Ok((part, all))
        })
    }

    /// Starts a [`scatter_slice`](Worker::scatter_slice).
    #[track_caller]
    pub fn scatter_slice<T: Pod, I: AsRef<[T]> + Send + 'static, O: AsMut<[T]> + Send + 'static>(
        &self,
        root: usize,
        all: I,
        mut part: O,
    ) -> Reply<(I, O)> {
        self.team.member(root);
        self.start(Operation::ScatterSlice, async move |channel| {
            let input = (all.as_ref(), Equal);
            slice_movement::scatter(channel, root, input, part.as_mut()).await?;
            Ok((all, part))
        })
    }

    /// Starts a [`scatter_uneven`](Worker::scatter_uneven).
    #[track_caller]
    pub fn scatter_uneven<
        T: Pod,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    >(
        &self,
        root: usize,
        all: I,
        counts: Vec<usize>,
        mut part: O,
    ) -> Reply<(I, O)> {
        self.team.member(root);
        self.start(Operation::ScatterUneven, async move |channel| {
            let input = (all.as_ref(), Uneven(&counts));
            slice_movement::scatter(channel, root, input, part.as_mut()).await?;
            Ok((all, part))
        })
    }

    /// Starts an [`all_to_all_slice`](Worker::all_to_all_slice).
    #[track_caller]
    pub fn all_to_all_slice<
        T: Pod,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    >(
        &self,
        input: I,
        mut output: O,
    ) -> Reply<(I, O)> {
        self.start(Operation::AllToAllSlice, async move |channel| {
            let (from, into) = ((input.as_ref(), Equal), (output.as_mut(), Equal));
            slice_movement::all_to_all(channel, from, into).await?;
            Ok((input, output))
        })
    }

    /// Starts an [`all_to_all_uneven`](Worker::all_to_all_uneven).
    #[track_caller]
    pub fn all_to_all_uneven<
        T: Pod,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    >(
        &self,
        input: I,
        input_counts: Vec<usize>,
        mut output: O,
        output_counts: Vec<usize>,
    ) -> Reply<(I, O)> {
        self.start(Operation::AllToAllUneven, async move |channel| {
            let from = (input.as_ref(), Uneven(&input_counts));
            let into = (output.as_mut(), Uneven(&output_counts));
            slice_movement::all_to_all(channel, from, into).await?;
            Ok((input, output))
        })
    }
}
