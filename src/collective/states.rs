//! Making and taking back states, which all workers do together.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use super::barrier::quiesce;
use super::channel::Channel;
use super::guard::check_deferred;
use super::operation::Operation;
use super::rounds::Rounds;
use super::team::Team;
use crate::call::State;
use crate::error::Result;
use crate::sys::sync::lock;
use crate::worker::Worker;

/// The rank extension in which the first worker leaves a new `rank_state` for the other threads.
#[derive(Default)]
struct NewRankState(Mutex<Option<Weak<dyn Any + Send + Sync>>>);

fn new_rank_state(w: &Worker) -> &Mutex<Option<Weak<dyn Any + Send + Sync>>> {
    &w.shared().extensions.get_or_default::<NewRankState>().0
}

/// Waits until all workers have entered `operation` with the type `T`.
#[track_caller]
fn synchronize<T: 'static>(w: &Worker, operation: Operation) -> Result<()> {
    Rounds::new(Channel::new(w, &Team::everyone(w), operation), 0)
        .with_type::<T>()
        .block_on(&mut ())
}

/// Runs `f` on the rank's service thread, and waits for that. Only the rank's first worker does so.
fn run_on_service<T: 'static>(
    w: &Worker,
    f: impl Fn(&Worker, State<T>) + Copy + Send + Sync + 'static,
    state: State<T>,
) -> Result<()> {
    if w.index() != 0 {
        return Ok(());
    }
    w.call::<State<T>, (), _>(w.service_of(w.rank()), f, state).wait_in_collective()
}

impl Worker {
    /// Collective. Makes each worker's `value` a [`State`], which all can call on return.
    #[track_caller]
    pub fn state<T: 'static>(&self, value: T) -> Result<State<T>> {
        self.state_cyclic(|_| value)
    }

    /// Collective. As [`state`](Self::state), for a value that keeps its own handle. `make` must not
    /// use the handle yet.
    #[track_caller]
    pub fn state_cyclic<T: 'static>(&self, make: impl FnOnce(State<T>) -> T) -> Result<State<T>> {
        self.check_may_wait()?;
        let state = State::reserve(self, false)?;
        state.install(self, make(state));
        synchronize::<T>(self, Operation::NewState).inspect_err(|_| state.unreserve(self))?;
        check_deferred(self, state)
    }

    /// Collective. Makes one value in each rank, shared by its workers and its service thread.
    /// `make` runs on the rank's first worker only.
    ///
    /// ```
    /// # use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let tickets = w.rank_state(|| AtomicU64::new(0))?;
    /// let mine = tickets.call(w, w.service_of(0), |_, next, ()| next.fetch_add(1, Relaxed), ());
    /// assert!(mine.wait()? < 2);
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn rank_state<T: Send + Sync + 'static>(
        &self,
        make: impl FnOnce() -> T,
    ) -> Result<State<Arc<T>>> {
        self.check_may_wait()?;
        let _original = (self.index() == 0).then(|| {
            let value = Arc::new(make());
            *lock(new_rank_state(self)) =
                Some(Arc::downgrade(&value) as Weak<dyn Any + Send + Sync>);
            value
        });
        synchronize::<T>(self, Operation::NewRankState)?;

        let state = State::reserve(self, true)?;
        let install = |w: &Worker, state: State<Arc<T>>| {
            let value = lock(new_rank_state(w)).as_ref().and_then(Weak::upgrade);
            state.install(
                w,
                value.and_then(|value| value.downcast().ok()).expect("worker 0 holds the value"),
            );
        };
        install(self, state);
        run_on_service(self, install, state)?;
        synchronize::<T>(self, Operation::NewRankState)?;
        check_deferred(self, state)
    }
}

impl<T: 'static> State<T> {
    /// Collective. After a [`barrier`](Worker::barrier), ends the state and returns this worker's
    /// value. Later calls to the state are errors.
    ///
    /// If one of this worker's sends has failed, the value may lack its effect, and the error is
    /// returned in its place. To keep the value in any case, enter a barrier first.
    #[track_caller]
    pub fn into_inner(self, w: &Worker) -> Result<T> {
        // All workers free the state's id or none does, or their later states would get different ids.
        let everyone = Team::everyone(w);
        let mut agreement =
            Rounds::new(Channel::new(w, &everyone, Operation::IntoInner), self.bits());
        agreement.unwrap_input(self.check(w));
        agreement.block_on(&mut ())?;
        quiesce(w, Operation::IntoInner, self.bits())?;
        let shared = self.is_on_service(w);
        let value = self.retire(w).expect("it is there, and no borrow is open in a body");
        if shared {
            // The service thread drops its handle, so that the workers hold the only ones.
            run_on_service(w, |w, state| drop(state.uninstall(w)), self)?;
            synchronize::<T>(w, Operation::IntoInner)?;
        }
        w.take_deferred().map(|()| value)
    }
}
