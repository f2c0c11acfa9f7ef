//! One-sided accesses to a region that each worker exposes for one phase.
//!
//! Each put and get has a range to itself, so the result does not depend on their order. One owner
//! may release its region in mid-phase. Its accesses may then fail, and must leave no trace if so.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use rankwire::{ErrorKind, Exposed, Region, Result, State, Worker};

use super::ledger::{Ledger, Origin, Stamp};
use super::phase::{Phase, payload_len};

/// The item to which each `FetchAdd` adds one.
const TICKET: usize = 0;
/// The item that each `CompareSwap` tries to change from zero to its own tag.
const WINNER: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Put,
    PutBuffer,
    PutAndCall,
    /// A put that is read back. By then the rank may have a lease.
    PutThenGet,
    Get,
    GetBuffer,
    FetchAdd,
    CompareSwap,
    /// A put that ends beyond the region.
    Outside,
    /// A put to the region of the last phase.
    Stale,
}

const KINDS: [Kind; 10] = {
    use Kind::*;
    [Put, PutBuffer, PutAndCall, PutThenGet, Get, GetBuffer, FetchAdd, CompareSwap, Outside, Stale]
};

#[derive(Clone)]
struct Access {
    kind: Kind,
    owner: usize,
    range: Range<usize>,
    /// The access's position among those of all workers, plus one.
    tag: u64,
}

/// Returns the items that the access `tag` writes, or with tag 0 those that are there at first.
fn items(tag: u64, range: Range<usize>) -> Vec<u64> {
    range.map(|i| if i > WINNER { tag << 32 | i as u64 } else { 0 }).collect()
}

/// An owner's side of its region.
#[derive(Default)]
struct Owned {
    exposed: Option<Exposed<u64>>,
    /// The region's contents at its early release.
    released: Rc<RefCell<Vec<u64>>>,
    /// The tags of the `put_and_call`s whose handlers have run.
    called: Vec<u64>,
}

pub struct Regions {
    owned: State<Owned>,
    current: Vec<Region<u64>>,
    previous: Vec<Region<u64>>,
    /// The owner that releases its region in mid-phase.
    early: Option<usize>,
    all: Vec<Access>,
    to_start: Vec<Access>,
    /// The tag of each of this worker's accesses that succeeded, with an atomic's result.
    succeeded: Rc<RefCell<Vec<(u64, u64)>>>,
}

impl Regions {
    pub fn new(w: &Worker) -> Result<Self> {
        let owned = w.state(Owned::default())?;
        let (current, previous, all, to_start, succeeded) = Default::default();
        Ok(Self { owned, current, previous, early: None, all, to_start, succeeded })
    }

    /// Collective. Draws all workers' accesses, exposes the regions, and returns this worker's count.
    pub fn plan(&mut self, phase: &mut Phase) -> Result<usize> {
        let (w, rng) = (phase.w, &mut phase.common);
        let (busiest, mut lens) = (rng.usize(..w.size()), vec![WINNER + 1; w.size()]);
        self.early = (rng.u8(0..3) == 0).then_some(busiest);
        self.all.clear();
        for id in 0..w.size() {
            for _ in 0..rng.usize(0..=4) {
                let owner = if rng.u8(0..3) == 0 { rng.usize(..w.size()) } else { busiest };
                let range = lens[owner]..lens[owner] + payload_len(rng) / 8;
                lens[owner] = range.end;
                let (kind, tag) = (KINDS[rng.usize(..KINDS.len())], self.all.len() as u64 + 1);
                self.all.push(Access { kind, owner, range, tag });
                self.to_start.extend(self.all.last().filter(|_| id == w.id()).cloned());
            }
        }
        let exposed = w.expose(w.buffer_from(&items(0, 0..lens[w.id()]))?)?;
        let region = exposed.region();
        self.owned.with(w, |owned| owned.exposed = Some(exposed));
        let regions = phase.ledger.collective(w, || w.all_gather(region))?;
        self.previous = std::mem::replace(&mut self.current, regions);
        Ok(self.to_start.len())
    }

    pub fn step(&mut self, phase: &mut Phase) -> Result<()> {
        let Access { kind, owner, range, tag } = self.to_start.pop().unwrap();
        let (w, region, data) = (phase.w, self.current[owner], items(tag, range.clone()));
        let (may_fail, succeeded) = (self.early == Some(owner), self.succeeded.clone());
        let check_error = move |error: rankwire::Error| {
            assert!(may_fail && error.kind() == ErrorKind::Region, "{kind:?}: {error:?}");
        };
        let done = move |result: Result<u64>| {
            result.map_or_else(check_error, |value| succeeded.borrow_mut().push((tag, value)));
        };
        let get = |phase: &mut Phase, expected: Vec<u64>| {
            phase.settle(region.get(w, range.clone()), move |result| {
                result.map_or_else(check_error, |got| assert!(*got == expected, "{kind:?} {tag}"));
            });
        };
        let refused =
            |result: Result<()>| assert_eq!(result.unwrap_err().kind(), ErrorKind::Region);
        match kind {
            Kind::Put => {
                phase.settle(region.put(w, range.start, &data), move |put| done(put.map(|()| 0)))
            }
            Kind::PutBuffer => {
                let reply = region.put_buffer(w, range.start, w.buffer_from(&data)?);
                phase.settle(reply, move |result| {
                    assert!(
                        result.iter().all(|buffer| **buffer == data),
                        "a put changed its source"
                    );
                    done(result.map(|_| 0));
                });
            }
            Kind::PutAndCall => {
                // A call that does not run would leave a gap in the lane's count.
                let ledger = phase.ledger;
                let stamp = (!may_fail).then(|| ledger.begin_send(w, Some(owner), Origin::Body, 0));
                let argument = (ledger, stamp, self.owned, tag, range.clone());
                let reply = region.put_and_call(w, range.start, &data, see_put, argument);
                stamp.inspect(|&stamp| ledger.end_send(w, stamp));
                phase.settle(reply, done);
            }
            Kind::PutThenGet => {
                let put = region.slice(range.clone())?.put(w, 0, &data).wait();
                // While a release is under way, a get under a lease may succeed after a put has failed.
                get(phase, if put.is_ok() { data } else { items(0, range.clone()) });
                done(put.map(|()| 0));
            }
            Kind::Get => get(phase, items(0, range.clone())),
            Kind::GetBuffer => {
                let reply = region.get_buffer(w, range.start, w.buffer_from(&data)?);
                let expected = items(0, range.clone());
                phase.settle(reply, move |result| {
                    result.map_or_else(check_error, |got| assert!(*got == expected, "{tag}"));
                });
            }
            Kind::FetchAdd => phase.settle(region.fetch_add(w, TICKET, 1), done),
            Kind::CompareSwap => phase.settle(region.compare_swap(w, WINNER, 0, tag), done),
            Kind::Stale if !self.previous.is_empty() => {
                phase.settle(self.previous[owner].put(w, TICKET, &[u64::MAX]), refused);
            }
            Kind::Outside | Kind::Stale => {
                phase.settle(region.put(w, region.len() - 1, &[u64::MAX; 2]), refused);
            }
        }
        Ok(())
    }

    /// Releases this worker's region, if it is the one to do so in mid-phase.
    pub fn release_early(&self, phase: &mut Phase) {
        let w = phase.w;
        if self.early == Some(w.id()) {
            let (exposed, released) =
                self.owned.with(w, |owned| (owned.exposed.take(), owned.released.clone()));
            let reply = exposed.unwrap().release(w);
            phase.settle(reply, move |buffer| *released.borrow_mut() = buffer.unwrap().to_vec());
        }
    }

    /// Copies out this worker's region, unless it is released. It runs no calls.
    pub fn contents(&self, w: &Worker) -> Result<Option<Vec<u64>>> {
        let mut contents = vec![0; self.current[w.id()].len()];
        let read = |owned: &mut Owned| owned.exposed.as_ref().map(|e| e.read(0, &mut contents));
        Ok(self.owned.with(w, read).transpose()?.map(|()| contents))
    }

    /// Collective. Releases the region, and checks that it shows exactly the accesses that succeeded.
    pub fn check(&self, phase: &Phase, at_barrier: Option<Vec<u64>>) -> Result<()> {
        let w = phase.w;
        let Owned { exposed, released, mut called } = self.owned.with(w, std::mem::take);
        let contents = match exposed {
            Some(exposed) => exposed.release(w).wait()?.to_vec(),
            None => released.take(),
        };
        assert!(at_barrier.is_none_or(|items| items == contents), "a put outlasted the barrier");
        let mut succeeded =
            phase.ledger.collective(w, || w.all_gather(self.succeeded.take()))?.concat();
        succeeded.sort_unstable();

        let mut expected = items(0, 0..self.current[w.id()].len());
        let (mut tickets, mut calls) = (Vec::new(), Vec::new());
        for (tag, value) in succeeded {
            let Access { kind, owner, range, .. } = self.all[tag as usize - 1].clone();
            match kind {
                _ if owner != w.id() => continue,
                Kind::FetchAdd => tickets.push(value),
                Kind::CompareSwap if value == 0 => {
                    assert_eq!(std::mem::replace(&mut expected[WINNER], tag), 0, "two swaps won");
                }
                Kind::CompareSwap => assert_eq!(value, contents[WINNER]),
                _ => expected[range.clone()].copy_from_slice(&items(tag, range)),
            }
            calls.extend((kind == Kind::PutAndCall).then_some(tag));
        }
        expected[TICKET] = tickets.len() as u64;
        tickets.sort_unstable();
        called.sort_unstable();
        assert_eq!(tickets, (0..expected[TICKET]).collect::<Vec<_>>(), "the results of fetch_add");
        assert_eq!(called, calls, "the handlers of put_and_call");
        let wrong = contents.iter().zip(&expected).enumerate().find(|(_, (a, b))| a != b);
        assert_eq!((contents.len(), wrong), (expected.len(), None), "the region's contents");
        Ok(())
    }
}

type PutNotice = (Ledger, Option<Stamp>, State<Owned>, u64, Range<usize>);

/// The handler of a `put_and_call`, which checks that the owner sees the items.
fn see_put(w: &Worker, (ledger, stamp, owned, tag, range): PutNotice) -> u64 {
    stamp.inspect(|&stamp| ledger.receive(w, stamp));
    owned.with(w, |owned| {
        owned.called.push(tag);
        if let Some(exposed) = &owned.exposed {
            let mut seen = vec![0; range.len()];
            exposed.read(range.start, &mut seen).unwrap();
            assert!(seen == items(tag, range), "put_and_call {tag} ran before its put");
        }
    });
    0
}
