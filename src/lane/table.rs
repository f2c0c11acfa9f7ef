//! The table of a thread's outgoing lanes.
#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::handler_ref::Handler;
use super::sender::LaneSender;
use crate::platform::random::HashMap;
use crate::protocol::frame::{self, StateKey};
use crate::protocol::routing::topology::{Place, Topology};

/// The tag of a lane with no open run. Its state has the last slot, which no `State` gets.
pub(super) const NO_RUN: u64 = StateKey::MAX_SLOTS as u64;

/// The open frame of one lane. It is all that a small call touches, and takes one cache line.
#[repr(align(64))]
pub(super) struct Lane {
    /// The handler's tag and the state of the open run, or `NO_RUN` if the frame is empty.
    pub tag: u64,
    /// Where the open run's calls begin.
    pub run_start: u32,
    pub run_calls: u32,
    pub frame: Vec<u8>,
    /// The length at which the frame must be extended or sealed.
    pub full_at: usize,
    /// The rest of the lane, which is made on first use.
    pub sender: Option<Box<LaneSender>>,
}

const _: () = assert!(size_of::<Lane>() == 64);

impl Lane {
    pub fn empty() -> Self {
        Self {
            tag: NO_RUN,
            run_start: 0,
            run_calls: 0,
            frame: Vec::new(),
            full_at: 0,
            sender: None,
        }
    }

    /// Begins a run of the handler whose id is `id`.
    #[inline(always)]
    pub fn open_run(&mut self, id: usize, handler: Handler, state: StateKey) {
        let start = frame::open_run(&mut self.frame, id, state);
        self.run_start = start.try_into().expect("a frame is sealed long before 4 GiB");
        (self.tag, self.run_calls) = (frame::key(handler.tag(), state), 0);
    }

    /// Ends the open run, and begins another. Returns the number of calls in the first.
    #[inline(always)]
    pub fn change_run(&mut self, id: usize, handler: Handler, state: StateKey) -> u32 {
        let (start, calls, end) = (self.run_start, self.run_calls, self.frame.len());
        self.open_run(id, handler, state);
        frame::close_run(&mut self.frame[..end], start as usize, calls);
        calls
    }
}

/// The lanes, by key. A small job has one for each thread from the start, and a routed job makes most
/// on first use.
pub(super) struct LaneTable {
    /// The lanes with the lowest keys. Behind them lies one more that is never used, for the fast path
    /// to find no run in. It is a boxed slice that the fast path's pointer may alias, as a `Box` may
    /// not be.
    dense: NonNull<[Lane]>,
    sparse: SparseLanes,
}

/// The lanes of a routed job.
#[derive(Default)]
pub(super) struct SparseLanes {
    /// The direct lanes inside this host, by slot, and what it takes to find them.
    near: Box<[Lane]>,
    places: Arc<[Place]>,
    host: u16,
    others: HashMap<usize, Box<Lane>>,
}

impl SparseLanes {
    /// Makes the lanes of a thread that has direct lanes to the threads of `host`.
    pub fn with_near(topology: &Topology, host: u16) -> Self {
        let near = (0..topology.slots(host)).map(|_| Lane::empty()).collect();
        Self { near, places: topology.places.clone(), host, others: HashMap::default() }
    }

    #[inline]
    fn near_slot(&self, key: usize) -> Option<usize> {
        self.places.get(key).filter(|place| place.host == self.host).map(|place| place.slot.into())
    }

    #[cold]
    #[inline(never)]
    fn find(&self, key: usize) -> Option<&Lane> {
        self.near_slot(key)
            .map_or_else(|| Some(&**self.others.get(&key)?), |slot| self.near.get(slot))
    }

    #[cold]
    #[inline(never)]
    fn find_mut(&mut self, key: usize) -> Option<&mut Lane> {
        match self.near_slot(key) {
            Some(slot) => self.near.get_mut(slot),
            None => Some(self.others.get_mut(&key)?),
        }
    }

    #[cold]
    #[inline(never)]
    fn find_or_make(&mut self, key: usize) -> &mut Lane {
        match self.near_slot(key) {
            Some(slot) => &mut self.near[slot],
            None => self.others.entry(key).or_insert_with(|| Box::new(Lane::empty())),
        }
    }
}

// SAFETY: it owns the lanes, which are `Send`.
unsafe impl Send for LaneTable where Lane: Send {}

impl LaneTable {
    pub fn new(dense: usize, sparse: SparseLanes) -> Self {
        let lanes = Box::leak((0..=dense).map(|_| Lane::empty()).collect::<Box<[_]>>());
        let dense = NonNull::slice_from_raw_parts(NonNull::from(lanes).cast(), dense);
        Self { dense, sparse }
    }

    /// The lanes that are there from the start. The pointer is valid for one more.
    pub fn dense(&self) -> NonNull<[Lane]> {
        self.dense
    }

    #[inline(always)]
    pub fn dense_mut(&mut self) -> &mut [Lane] {
        // SAFETY: as for `get`.
        unsafe { self.dense.as_mut() }
    }

    #[inline]
    pub fn get(&self, key: usize) -> Option<&Lane> {
        // SAFETY: `FastPath::append` uses its own pointer only while it does not use this one.
        unsafe { self.dense.as_ref() }.get(key).or_else(|| self.sparse.find(key))
    }

    #[inline]
    pub fn get_mut(&mut self, key: usize) -> Option<&mut Lane> {
        // SAFETY: as for `get`.
        unsafe { self.dense.as_mut() }.get_mut(key).or_else(|| self.sparse.find_mut(key))
    }

    pub fn remove(&mut self, key: usize) -> Option<Box<Lane>> {
        self.sparse.others.remove(&key)
    }

    /// The direct lane to the thread of this host that has `slot`, in a routed job.
    #[inline(always)]
    pub fn near(&mut self, slot: u16) -> Option<&mut Lane> {
        self.sparse.near.get_mut(usize::from(slot))
    }
}

impl Index<usize> for LaneTable {
    type Output = Lane;

    #[inline]
    fn index(&self, key: usize) -> &Lane {
        self.get(key).expect("the lane has been used")
    }
}

impl IndexMut<usize> for LaneTable {
    /// Returns a lane, and makes it if need be.
    #[inline]
    fn index_mut(&mut self, key: usize) -> &mut Lane {
        // SAFETY: as for `get`.
        let dense = unsafe { self.dense.as_mut() };
        dense.get_mut(key).unwrap_or_else(|| self.sparse.find_or_make(key))
    }
}

impl Drop for LaneTable {
    fn drop(&mut self) {
        let all = NonNull::slice_from_raw_parts(self.dense.cast::<Lane>(), self.dense.len() + 1);
        // SAFETY: it came from a box, and a `FastPath` is used only while its outbox lives.
        drop(unsafe { Box::from_raw(all.as_ptr()) });
    }
}
