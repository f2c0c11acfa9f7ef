//! Making and taking back states, which all workers do together.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use super::Team;
use super::barrier::quiesce;
use super::exchange::{Exchange, Operation, conclude};
use crate::call::State;
use crate::error::Result;
use crate::sys::sync::lock;
use crate::worker::Worker;

/// Where a rank's first worker leaves a new `rank_state` for the other threads.
#[derive(Default)]
struct Offer(Mutex<Option<Weak<dyn Any + Send + Sync>>>);

fn offer(w: &Worker) -> &Mutex<Option<Weak<dyn Any + Send + Sync>>> {
    &w.shared().extensions.get_or_default::<Offer>().0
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
        self.meet::<T>(Operation::NewState).inspect_err(|_| state.unreserve(self))?;
        conclude(self, state)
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
            *lock(offer(self)) = Some(Arc::downgrade(&value) as Weak<dyn Any + Send + Sync>);
            value
        });
        self.meet::<T>(Operation::NewRankState)?;

        let state = State::reserve(self, true)?;
        let accept = |w: &Worker, state: State<Arc<T>>| {
            let offered = lock(offer(w)).as_ref().and_then(Weak::upgrade);
            state.install(
                w,
                offered.and_then(|value| value.downcast().ok()).expect("worker 0 holds its offer"),
            );
        };
        accept(self, state);
        self.tell_service(accept, state)?;
        self.meet::<T>(Operation::NewRankState)?;
        conclude(self, state)
    }

    #[track_caller]
    fn meet<T: 'static>(&self, operation: Operation) -> Result<()> {
        Exchange::new(self, &Team::everyone(self), operation, 0).of::<T>().run(&mut ())
    }

    /// On a rank's first worker, runs `f` on the service thread and waits for that.
    fn tell_service<T: 'static>(
        &self,
        f: impl Fn(&Worker, State<T>) + Copy + Send + Sync + 'static,
        state: State<T>,
    ) -> Result<()> {
        if self.index() != 0 {
            return Ok(());
        }
        self.call::<State<T>, (), _>(self.service_of(self.rank()), f, state).wait_in_collective()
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
        // All free the name or none does, or else their later states would have different names.
        let everyone = Team::everyone(w);
        let mut agreement = Exchange::new(w, &everyone, Operation::IntoInner, self.bits());
        agreement.accept(self.check(w));
        agreement.run(&mut ())?;
        quiesce(w, Operation::IntoInner, self.bits())?;
        let shared = self.is_on_service(w);
        let value = self.retire(w).expect("it is there, and no borrow is open in a body");
        if shared {
            // Afterwards the workers hold the only handles to the value.
            w.tell_service(|w, state| drop(state.uninstall(w)), self)?;
            w.meet::<T>(Operation::IntoInner)?;
        }
        w.take_deferred().map(|()| value)
    }
}
