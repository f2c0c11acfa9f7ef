//! The counters that a program can read.

use std::time::Duration;

use super::core::Worker;
use super::rank::Rank;
use crate::memory::Purpose;

/// What a thread has done since the job began, from [`Worker::stats`].
///
/// Calls include replies, and the calls that the runtime makes for regions, groups and calls to
/// many. The last five counters are those of the whole rank.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// (0..1000).for_each(|n| w.send(0, |_, _: u64| (), n));
/// w.barrier()?;
/// println!("{} calls in a batch", w.stats().calls_sent / w.stats().batches_sent);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Calls that this thread has made.
    pub calls_sent: u64,
    /// Calls that it has run.
    pub calls_run: u64,
    /// Batches of calls, and messages of collectives, that it has sent.
    pub batches_sent: u64,
    /// Bytes of calls, replies and collectives that it has sent by copying them.
    pub bytes_copied: u64,
    /// Bytes of [`Buffer`](crate::Buffer)s that it has sent without a copy.
    pub bytes_moved: u64,
    /// Bytes that it has put or got by RDMA, with no thread of the owner's involved.
    pub bytes_by_rdma: u64,
    /// Messages that it has sent to other hosts, those that only return credit included. The
    /// messages of routed calls count for the service thread of the rank that sends them.
    pub messages_sent: u64,
    /// How often it has waited for room on a full lane.
    pub lane_waits: u64,
    /// How often a wait has gone to sleep.
    pub sleeps: u64,
    /// How long it has slept.
    pub time_asleep: Duration,
    /// Bytes that the rank has reserved for buffers now, which the memory limit bounds.
    pub memory_reserved: u64,
    /// Sends, reads and writes that the rank has posted to its RDMA device. Link checks do not count.
    pub work_requests: u64,
    /// Those of them whose data went inline.
    pub inline_requests: u64,
    /// Those of them that asked for a completion.
    pub send_completions: u64,
    /// How often the rank has registered memory with the device.
    pub registrations: u64,
}

impl Worker {
    /// This thread's counters. A call counts at the latest once its batch has been closed.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone(), |w| {
    /// let before = w.stats();
    /// (0..100).for_each(|n| w.send(0, |_, _: u64| (), n));
    /// w.barrier()?;
    /// assert_eq!(w.stats().calls_run - before.calls_run, 100);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn stats(&self) -> Stats {
        self.shared().stats(self.index())
    }
}

impl Rank {
    /// The counters of the thread `index`.
    pub fn stats(&self, index: usize) -> Stats {
        let metrics = &self.metrics[index];
        let device = self.fabric.device_counters();
        let [messages_sent, ..] = self.fabric.messages(index);
        Stats {
            calls_sent: metrics.sent.total(),
            calls_run: metrics.run.total(),
            batches_sent: metrics.batches.get(),
            bytes_copied: metrics.bytes_copied.get() + metrics.access_bytes_copied.get(),
            bytes_moved: metrics.bytes_moved.get() + metrics.access_bytes_moved.get(),
            bytes_by_rdma: metrics.bytes_by_rdma.get(),
            messages_sent,
            lane_waits: metrics.lane_waits.get(),
            sleeps: metrics.sleeps.get(),
            time_asleep: Duration::from_nanos(metrics.nanoseconds_asleep.get()),
            memory_reserved: self.local.memory.reserved(Purpose::Buffers) as u64,
            work_requests: device.requests,
            inline_requests: device.inline,
            send_completions: device.signalled,
            registrations: device.registrations,
        }
    }
}
