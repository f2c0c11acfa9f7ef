//! Loom's models of the queue's protocol.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use loom::thread::{self, JoinHandle};

use super::control::{Blocker, Control, HandleId, Slot};
use super::layout::{FormatError, Geometry, Limits};
use super::ring::{Attempt, Claim, Ring};
use crate::sync::event_count::EventCount;
use crate::sync::models::model;
use crate::sync::primitives::UnsafeCell;

/// A queue of one-byte messages, whose bytes loom checks for races.
struct Memory {
    control: Control,
    slots: Vec<Slot>,
    data: Vec<UnsafeCell<u8>>,
    geometry: Geometry,
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Memory {}

/// One process's view of the queue.
struct Process(Arc<Memory>, HandleId);

impl Process {
    fn create(messages: usize) -> Self {
        let limits = Limits { bytes: messages, messages, largest: 1, align: 1 };
        let geometry = Geometry::new(limits).unwrap();
        let memory = Arc::new(Memory {
            control: Control::default(),
            slots: (0..geometry.slots).map(|_| Slot::default()).collect(),
            data: (0..geometry.wrap_offset).map(|_| UnsafeCell::new(0)).collect(),
            geometry,
        });
        let process = Self(memory.clone(), memory.control.next_handle_id());
        process.ring().format();
        process
    }

    fn spawn<T: 'static>(&self, body: impl FnOnce(Self) -> T + 'static) -> JoinHandle<T> {
        let other = Self(self.0.clone(), self.0.control.next_handle_id());
        thread::spawn(move || body(other))
    }

    fn ring(&self) -> Ring<'_> {
        let Memory { control, slots, geometry, .. } = &*self.0;
        Ring { control, slots, geometry, me: self.1 }
    }

    fn reserve(&self) -> Option<Claim> {
        wait(&self.0.control.writable, || self.ring().try_reserve(1))
    }

    /// Sends a message. Returns false if the queue was closed.
    fn send(&self, value: u8) -> bool {
        let Some(claim) = self.reserve() else { return false };
        // SAFETY: loom checks it.
        self.0.data[claim.record.offset].with_mut(|byte| unsafe { *byte = value });
        self.ring().commit(claim.ticket);
        true
    }

    fn receive(&self) -> Option<u8> {
        let claim = wait(&self.0.control.readable, || self.ring().try_take())?;
        // SAFETY: loom checks it.
        let value = self.0.data[claim.record.offset].with(|byte| unsafe { *byte });
        self.ring().release(claim.ticket);
        Some(value)
    }
}

/// Repeats `attempt` as `Handle::wait` does, but without a clock. A sound queue that is taken for
/// damaged fails here.
fn wait<T>(event: &EventCount, attempt: impl Fn() -> Result<Attempt<T>, FormatError>) -> Option<T> {
    let mut armed = None;
    loop {
        match (attempt().unwrap(), armed.take()) {
            (Attempt::Done(value), _) => return Some(value),
            (Attempt::Closed, _) => return None,
            (Attempt::Blocked(Blocker::Lock(_)), _) => thread::yield_now(),
            (Attempt::Blocked(_), key) => armed = event.arm_or_sleep(key, Duration::MAX),
        }
    }
}

#[test]
fn one_slot_passes_back_and_forth() {
    model(Some(3), || {
        let queue = Process::create(1);
        let writer = queue.spawn(|queue| assert!(queue.send(1) && queue.send(2)));
        assert_eq!([queue.receive(), queue.receive()], [Some(1), Some(2)]);
        writer.join().unwrap();
    });
}

#[test]
fn two_readers_get_a_message_each() {
    model(Some(2), || {
        let queue = Process::create(1);
        assert!(queue.send(1));
        let readers = [(); 2].map(|()| queue.spawn(|queue| queue.receive().unwrap()));
        assert!(queue.send(2));
        assert!(matches!(readers.map(|reader| reader.join().unwrap()), [1, 2] | [2, 1]));
    });
}

#[test]
fn two_writers_get_a_place_each() {
    model(Some(3), || {
        let queue = Process::create(2);
        let writer = queue.spawn(|queue| assert!(queue.send(1)));
        assert!(queue.send(2));
        let got = [(); 2].map(|()| queue.receive().unwrap());
        assert!(matches!(got, [1, 2] | [2, 1]));
        writer.join().unwrap();
    });
}

#[test]
fn a_writer_may_overtake_the_readers_on_an_abandoned_slot() {
    model(Some(3), || {
        let queue = Process::create(1);
        let reader = queue.spawn(|queue| queue.receive());
        queue.ring().abandon(queue.reserve().unwrap().ticket);
        assert!(queue.send(1));
        assert_eq!(reader.join().unwrap(), Some(1));
    });
}

#[test]
fn a_message_that_races_with_closing_is_refused_or_arrives() {
    model(Some(3), || {
        let queue = Process::create(1);
        let writer = queue.spawn(|queue| queue.send(1));
        wait(&queue.0.control.writable, || queue.ring().try_close());
        assert_eq!(queue.receive().is_some(), writer.join().unwrap());
    });
    model(Some(3), || {
        let queue = Process::create(1);
        let reader = queue.spawn(|queue| [queue.receive(), queue.receive()]);
        assert!(queue.send(1));
        wait(&queue.0.control.writable, || queue.ring().try_close());
        assert_eq!(reader.join().unwrap(), [Some(1), None]);
    });
}

#[test]
fn a_late_eviction_does_not_hit_the_slots_next_user() {
    model(Some(3), || {
        let queue = Process::create(1);
        queue.spawn(|dead| dead.reserve()).join().unwrap();
        let Ok(Attempt::Blocked(blocker)) = queue.ring().try_take() else { panic!("not blocked") };
        let writer = queue.spawn(move |queue| {
            queue.ring().evict(blocker);
            assert!(queue.send(1));
        });
        queue.ring().evict(blocker);
        assert_eq!((queue.receive(), writer.join().unwrap()), (Some(1), ()));
        assert_eq!(queue.0.control.lost(), 1);
    });
}
