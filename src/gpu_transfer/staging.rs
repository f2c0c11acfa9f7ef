//! Berths: the host memory that chunks pass through. It is shared inside the host, registered with
//! the RDMA device, and pinned for CUDA by every rank that copies to or from it.
//!
//! A berth lasts as long as its rank. If its pages went back to the system, the pins that other
//! ranks hold would silently name the old ones.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;
use std::sync::Mutex;

use futures_channel::oneshot;

use super::outgoing::Cargo;
use crate::error::Result;
use crate::gpu::{Gpu, Loan};
use crate::memory::RegionId;
use crate::rma::{Exposed, Region, bounce_buffer};
use crate::sys::cuda::{Event, Memory};
use crate::sys::sync::lock;
use crate::worker::Worker;

pub(super) const BERTH_BYTES: usize = 1 << 20;
/// Unused at both ends, and as large as any page, so that no pinned page holds a neighbour's bytes.
pub(super) const MARGIN: usize = 64 << 10;
const MAX_BERTHS: usize = 8;

/// Only the service thread uses it.
#[derive(Default)]
pub(super) struct Staging {
    /// By the berth's owner and id. Declared first, so that they end before the berths do.
    pins: Mutex<HashMap<(usize, RegionId), Memory>>,
    /// Apart, so that two ranks that fetch from each other cannot use up what the other waits for.
    pub inbound: Berths,
    pub outbound: Berths,
}

impl Staging {
    /// Starts a copy of a part of `from` into a berth of this host. `None` if it has ended.
    pub fn load(
        &self,
        w: &Worker,
        berth: Region<u8>,
        from: Cargo,
        part: Range<usize>,
    ) -> Result<Option<Event>> {
        let from = match from {
            Cargo::InPool(loan) => loan,
            Cargo::Spilled(gpu, bytes) => {
                return self
                    .with_pinned(w, berth, gpu, |berth| berth.upload(&bytes[part]).map(|()| None));
            }
        };
        let (gpu, source) = (from.stock.gpu, (from.memory(), part));
        self.with_pinned(w, berth, gpu, |berth| {
            if from.memory().is_on_device() {
                berth.copy_from(0, source, &gpu.device().outbound).map(Some)
            } else {
                berth.copy_on_host(0, source).map(|()| None)
            }
        })
    }

    /// Starts a copy from a berth into a part of `into`. `None` if it has ended.
    pub fn unload(
        &self,
        w: &Worker,
        berth: Region<u8>,
        into: &mut Loan,
        part: Range<usize>,
    ) -> Result<Option<Event>> {
        let (gpu, into) = (into.stock.gpu, into.memory_mut());
        self.with_pinned(w, berth, gpu, |berth| {
            let source = (&*berth, 0..part.len());
            if into.is_on_device() {
                into.copy_from(part.start, source, &gpu.device().inbound).map(Some)
            } else {
                into.copy_on_host(part.start, source).map(|()| None)
            }
        })
    }

    fn with_pinned<R>(
        &self,
        w: &Worker,
        berth: Region<u8>,
        gpu: Gpu,
        f: impl FnOnce(&mut Memory) -> Result<R>,
    ) -> Result<R> {
        match lock(&self.pins).entry((berth.owner(), berth.id)) {
            Entry::Occupied(pinned) => f(pinned.into_mut()),
            Entry::Vacant(entry) => f(entry.insert(pin(w, berth, gpu)?)),
        }
    }
}

fn pin(w: &Worker, berth: Region<u8>, gpu: Gpu) -> Result<Memory> {
    let local = &w.shared().local;
    let start = local
        .position_of(w.rank_of(berth.owner()))
        .and_then(|position| local.memory.access(position, berth.id))
        .and_then(|access| access.address_of(MARGIN..MARGIN + BERTH_BYTES))
        .ok_or_else(|| berth.gone())?;
    // SAFETY: the mapping is kept. A berth stays exposed until its job has ended, so it keeps its
    // pages, and nobody has a reference to it.
    unsafe { Memory::register(gpu.device(), start, BERTH_BYTES, local.memory.clone()) }
}

/// A few berths, made when needed.
#[derive(Default)]
pub(super) struct Berths(Mutex<Rack>);

#[derive(Default)]
struct Rack {
    all: Vec<Exposed<u8>>,
    free: Vec<Region<u8>>,
    line: VecDeque<oneshot::Sender<Region<u8>>>,
}

/// The use of a berth, until the drop.
pub(super) struct Berth<'a> {
    pub region: Region<u8>,
    berths: &'a Berths,
}

impl Berths {
    pub async fn take(&self, w: &Worker) -> Result<Berth<'_>> {
        let (sender, turn) = oneshot::channel();
        self.join_line(w, sender)?;
        Ok(Berth { region: turn.await.expect("the rack keeps its line"), berths: self })
    }

    fn join_line(&self, w: &Worker, waiter: oneshot::Sender<Region<u8>>) -> Result<()> {
        let rack = &mut *lock(&self.0);
        if rack.free.is_empty() && rack.all.len() < MAX_BERTHS {
            match bounce_buffer(w, BERTH_BYTES + 2 * MARGIN).and_then(|bytes| w.expose(bytes)) {
                Ok(berth) => {
                    rack.free.push(berth.region());
                    rack.all.push(berth);
                }
                Err(error) if rack.all.is_empty() => return Err(error),
                // Fewer berths are only slower.
                Err(_) => {}
            }
        }
        rack.line.push_back(waiter);
        rack.serve();
        Ok(())
    }
}

impl Rack {
    fn serve(&mut self) {
        while let Some(&berth) = self.free.last()
            && let Some(waiter) = self.line.pop_front()
        {
            if waiter.send(berth).is_ok() {
                self.free.pop();
            }
        }
    }
}

impl Drop for Berth<'_> {
    fn drop(&mut self) {
        let rack = &mut *lock(&self.berths.0);
        rack.free.push(self.region);
        rack.serve();
    }
}
