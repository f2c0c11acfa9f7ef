//! Each thread's record of calls and collectives, which checks the guarantees of order.

use std::sync::{Arc, Mutex};

use rankwire::{Result, State, Worker};
use serde::{Deserialize, Serialize};

/// Where a call is made. A body's send may run handlers that send too, so the two are counted apart.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    Body,
    /// A handler, a callback, a task or a borrow, during whose sends no handler runs.
    Handler,
}

/// What a call carries so that its target can tell whether it runs in its turn.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stamp {
    from: usize,
    /// The target, or `None` for a call to many.
    to: Option<usize>,
    origin: Origin,
    /// The number of whole-job collectives that the call comes after.
    pub epoch: u32,
    /// The sender's earlier calls to this target, or to many, by origin.
    earlier: [u32; 2],
}

/// One thread's record. Counts of calls are indexed by the other thread's id, and then by origin.
#[derive(Default)]
struct Record {
    /// The numbers of whole-job collectives entered and left.
    entered: u32,
    left: u32,
    is_sending_in_handler: bool,
    sent: Vec<[u32; 2]>,
    received: Vec<[u32; 2]>,
    sent_to_many: [u32; 2],
    /// Each sender's count of calls to many, as of the last one that ran here.
    received_of_many: Vec<[u32; 2]>,
    /// The phase and tag of each call that has run here and is not yet compared with the model.
    arrivals: Vec<(usize, u64)>,
}

/// The records of a rank's threads, with the service thread's last. No lock is held across a send.
pub struct Records(Vec<Mutex<Record>>);

impl Records {
    /// Records a helper's call as the service thread's.
    pub fn add_helper_arrival(&self, phase: usize, tag: u64) {
        self.0.last().unwrap().lock().unwrap().arrivals.push((phase, tag));
    }
}

/// A handle to the records of all ranks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ledger(pub State<Arc<Records>>);

impl Ledger {
    pub fn new(w: &Worker) -> Result<Self> {
        let counts = vec![[0; 2]; w.size() + w.ranks()];
        let record = |_| {
            let (sent, received, received_of_many) =
                (counts.clone(), counts.clone(), counts.clone());
            Mutex::new(Record { sent, received, received_of_many, ..Record::default() })
        };
        w.rank_state(|| Records((0..=w.workers()).map(record).collect())).map(Self)
    }

    fn with<R>(self, w: &Worker, index: usize, f: impl FnOnce(&mut Record) -> R) -> R {
        let records = self.0.with(w, |records| records.clone());
        f(&mut records.0[index].lock().unwrap())
    }

    /// Runs and counts a collective of the whole job.
    pub fn collective<R>(self, w: &Worker, f: impl FnOnce() -> Result<R>) -> Result<R> {
        self.with(w, w.index(), |record| record.entered += 1);
        let result = f()?;
        let left = self.with(w, w.index(), |record| {
            record.left += 1;
            record.left
        });
        for index in 0..w.workers() {
            let entered = self.with(w, index, |record| record.entered);
            assert!(entered >= left, "collective {left} returned before all had entered");
        }
        Ok(result)
    }

    /// Stamps the call that this thread makes next. `epoch` is that of the call that caused it.
    pub fn begin_send(self, w: &Worker, to: Option<usize>, origin: Origin, epoch: u32) -> Stamp {
        let from = w.id();
        self.with(w, w.index(), |record| {
            record.is_sending_in_handler = origin == Origin::Handler;
            let earlier = to.map_or(record.sent_to_many, |to| record.sent[to]);
            Stamp { from, to, origin, epoch: epoch.max(record.left), earlier }
        })
    }

    /// Counts a stamped call once the method that makes it has returned.
    pub fn end_send(self, w: &Worker, stamp: Stamp) {
        self.with(w, w.index(), |record| {
            record.is_sending_in_handler = false;
            let sent = stamp.to.map_or(&mut record.sent_to_many, |to| &mut record.sent[to]);
            sent[stamp.origin as usize] += 1;
        });
    }

    /// Checks that a call runs on its target and in its turn, and counts it.
    pub fn receive(self, w: &Worker, stamp: Stamp) {
        let (id, is_worker, origin) = (w.id(), w.id() < w.size(), stamp.origin as usize);
        assert_eq!((w.caller(), id), (stamp.from, stamp.to.unwrap_or(id)), "{stamp:?}");
        self.with(w, w.index(), |record| {
            assert!(!record.is_sending_in_handler, "{stamp:?} ran in a handler or a borrow");
            assert!(!is_worker || stamp.epoch <= record.left, "{stamp:?} ran in a collective");
            let (counts, is_in_turn);
            if stamp.to.is_some() {
                counts = &mut record.received[stamp.from];
                is_in_turn = counts[origin] == stamp.earlier[origin]
                    && counts[1 - origin] >= stamp.earlier[1 - origin];
            } else {
                // Not every call to many has this thread among its targets.
                counts = &mut record.received_of_many[stamp.from];
                is_in_turn = counts[origin] <= stamp.earlier[origin];
            }
            assert!(is_in_turn, "{stamp:?} ran on {id} after {counts:?}");
            counts[origin] = stamp.earlier[origin] + 1;
        });
    }

    pub fn add_arrival(self, w: &Worker, phase: usize, tag: u64) {
        self.with(w, w.index(), |record| record.arrivals.push((phase, tag)));
    }

    /// Removes and sorts the tags that a thread of this rank has recorded for phases up to `phase`.
    pub fn take_arrivals(self, w: &Worker, id: usize, phase: usize) -> Vec<u64> {
        let index = if id < w.size() { id % w.workers() } else { w.workers() };
        let mut tags: Vec<_> = self.with(w, index, |record| {
            record.arrivals.extract_if(.., |(of, _)| *of <= phase).map(|(_, tag)| tag).collect()
        });
        tags.sort_unstable();
        tags
    }
}
