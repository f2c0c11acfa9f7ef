//! Running tasks and callbacks, and completing the replies that a worker answers itself.

use std::sync::Arc;
use std::task::Wake;

use super::core::{Context, LocalCompletion, Worker, WorkerReplyEntry};
use crate::exec::{Continuation, Outcome, TaskWaker};
use crate::lane::Attachments;
use crate::metrics::Running;

impl Worker {
    /// Adds a local task, which is first polled at the next wait.
    pub(crate) fn spawn_task(&self, future: impl Future<Output = ()> + 'static) {
        self.core.tasks.wake(self.add_task(None, future));
    }

    /// Adds a task and polls it at once, so that it starts in the order of its call. `handler` is
    /// the id of the async handler that it runs, if it runs one.
    pub(crate) fn start_task(
        &self,
        handler: Option<usize>,
        future: impl Future<Output = ()> + 'static,
    ) {
        self.poll_task(self.add_task(handler, future));
    }

    fn add_task(
        &self,
        handler: Option<usize>,
        future: impl Future<Output = ()> + 'static,
    ) -> usize {
        self.flags().start_work();
        self.core.tasks.add(Box::pin(future), self.sender(), handler)
    }

    pub(super) fn poll_task(&self, key: usize) {
        let Some(task) = self.core.tasks.take(key) else { return };
        let caller = task.caller;
        let running = task.handler.map_or(Running::Task, |id| Running::Handler { id, caller });
        let poll = || {
            if task.poll() {
                self.flags().finish_work();
            }
        };
        self.metrics()
            .status
            .while_running(running, || self.run_guarded(Context::Task, caller, poll));
    }

    #[inline]
    pub(crate) fn has_tasks(&self) -> bool {
        !self.core.tasks.is_empty()
    }

    /// Makes the waker of a `block_on`, already woken.
    pub(crate) fn block_on_waker(&self) -> Arc<TaskWaker> {
        let waker = self.core.tasks.block_on_waker();
        waker.wake_by_ref();
        waker
    }

    /// Makes `callback` run once `entry` has completed. A barrier waits for that.
    pub(crate) fn add_callback(
        &self,
        entry: &WorkerReplyEntry,
        callback: Box<dyn FnOnce(&Worker)>,
    ) {
        self.flags().start_work();
        self.replies().set_continuation(entry, Continuation::Callback(callback));
    }

    /// Runs the callbacks that are ready now. Returns true if there were any.
    #[inline(always)]
    pub(crate) fn run_callbacks(&self) -> bool {
        self.replies().has_timers_or_callbacks() && self.run_ready_callbacks()
    }

    #[inline(never)]
    fn run_ready_callbacks(&self) -> bool {
        self.replies().run_callbacks(|callback, source| {
            self.metrics().status.while_running(Running::Callback, || {
                self.run_guarded(Context::Handler, source.unwrap_or(self.id()), || callback(self))
            });
            self.flags().finish_work();
        })
    }

    /// Promises that this worker will answer `entry` itself, with `fulfil`. A barrier waits for that.
    #[inline]
    pub(crate) fn promise(&self, entry: &WorkerReplyEntry) {
        entry.expect_answer();
        self.flags().start_work();
    }

    #[inline]
    pub(crate) fn fulfil(&self, token: u32, outcome: Outcome<Attachments>) {
        self.replies().complete(token, outcome, &[]);
        self.flags().finish_work();
    }

    /// Fulfils a promise with `()` once each lane has passed its mark, from `lane_mark`.
    pub(crate) fn fulfil_when_sent(&self, token: u32, marks: Vec<(usize, u64)>) {
        self.core.local_completions.borrow_mut().push(LocalCompletion { marks, token });
    }

    /// Fulfils the promises whose calls have left. Returns true if there were any.
    pub(super) fn poll_local_completions(&self) -> bool {
        let has_left = |LocalCompletion { marks, .. }: &mut LocalCompletion| {
            self.with_outbox(|outbox| marks.iter().all(|&(to, mark)| outbox.has_passed(to, mark)))
        };
        let done: Vec<_> =
            self.core.local_completions.borrow_mut().extract_if(.., has_left).collect();
        done.iter()
            .for_each(|completion| self.fulfil(completion.token, Outcome::Value(Box::new(()))));
        !done.is_empty()
    }
}
