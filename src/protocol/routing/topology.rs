//! Which jobs are routed, and the way that each call takes.

use std::ops::Range;
use std::sync::Arc;

use crate::config::Routing;
use crate::protocol::hosts::Hosts;
use crate::protocol::shape::Shape;

/// The most workers on a host whose lanes among themselves are rings, of which each pair has two.
const MAX_RING_WORKERS: usize = 128;
/// Unasked, a job is routed if each worker has so many on other hosts, and a host so many on average.
const MIN_REMOTE_WORKERS: usize = 24;
const MIN_WORKERS_PER_HOST: usize = 4;
/// Past so many workers, a job is routed for the sake of memory, even with nothing to combine.
const MAX_DIRECT_WORKERS: usize = 1024;
/// The fewest workers in a stripe of a host that has several.
const MIN_STRIPE_WORKERS: usize = 8;
/// The most threads in a stripe. A bundle names a sender with one byte.
const MAX_STRIPE_THREADS: usize = 256;

/// Where a worker or service thread is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(align(4))]
pub(crate) struct Place {
    pub host: u16,
    /// The thread's position among those of its host: rank by rank, each service thread last.
    pub slot: u16,
}

/// Consecutive threads of one host, which share their hops. A host has several only if the job has few
/// hosts, so that one hop's gateway need not sort the calls of many workers.
#[derive(Clone, Debug)]
pub(crate) struct Stripe {
    pub host: u16,
    pub slots: Range<u16>,
}

/// The routes of a job. It is the same on every rank.
pub(crate) struct Topology {
    pub shape: Shape,
    pub hosts: Arc<Hosts>,
    /// The place of each thread, by its id.
    pub places: Arc<[Place]>,
    /// The stripes, host by host.
    stripes: Box<[Stripe]>,
    routes_small_hosts: bool,
}

impl Topology {
    /// Returns `None` if no call is routed. Routing ends at 65,535 hosts, or threads on one.
    pub fn new(shape: Shape, hosts: &Arc<Hosts>, routing: Routing) -> Option<Self> {
        let (count, size) = (hosts.count(), shape.size());
        let most_ranks = (0..count).map(|host| hosts.ranks_of(host).len()).max()?;
        let most_workers = most_ranks * shape.workers;
        let pays =
            size - most_workers >= MIN_REMOTE_WORKERS && size / count >= MIN_WORKERS_PER_HOST;
        let is_routed = match routing {
            Routing::Off => false,
            Routing::Auto => pays || size > MAX_DIRECT_WORKERS || most_workers > MAX_RING_WORKERS,
            Routing::On => count > 1 || most_workers > MAX_RING_WORKERS,
            Routing::All => true,
        };
        if !is_routed || count.max(most_workers + most_ranks) > usize::from(u16::MAX) {
            return None;
        }

        let (mut places, mut stripes) = (vec![Place::default(); shape.callable()], Vec::new());
        for host in 0..count {
            let ranks = hosts.ranks_of(host);
            let threads_of =
                |&rank| (0..=shape.workers).map(move |nth| shape.id(rank as usize, nth));
            for (slot, id) in ranks.iter().flat_map(threads_of).enumerate() {
                places[id] = Place { host: host as u16, slot: slot as u16 };
            }
            let workers = ranks.len() * shape.workers;
            let slots = workers + ranks.len();
            let parts =
                (workers / count.max(MIN_STRIPE_WORKERS)).max(slots.div_ceil(MAX_STRIPE_THREADS));
            let bound = |part: usize| (part * slots / parts) as u16;
            let stripe = |part| Stripe { host: host as u16, slots: bound(part)..bound(part + 1) };
            stripes.extend((0..parts).map(stripe));
        }
        Some(Self {
            shape,
            hosts: hosts.clone(),
            places: places.into(),
            stripes: stripes.into(),
            routes_small_hosts: routing == Routing::All,
        })
    }

    /// Whether the calls among the threads of `host` are routed too.
    pub fn routes_inside(&self, host: u16) -> bool {
        self.routes_small_hosts || self.ranks_of(host).len() * self.shape.workers > MAX_RING_WORKERS
    }

    fn ranks_of(&self, host: u16) -> &[u32] {
        self.hosts.ranks_of(host.into())
    }

    /// The number of workers and service threads on `host`.
    pub fn slots(&self, host: u16) -> usize {
        self.ranks_of(host).len() * (self.shape.workers + 1)
    }

    /// The position on its host of the rank that has `slot`, and the thread's index in that rank.
    #[inline]
    pub fn split_slot(&self, slot: u16) -> (usize, usize) {
        let per_rank = self.shape.workers as u32 + 1;
        ((u32::from(slot) / per_rank) as usize, (u32::from(slot) % per_rank) as usize)
    }

    /// The id of the thread at `place`.
    #[inline]
    pub fn id(&self, place: Place) -> usize {
        let (position, index) = self.split_slot(place.slot);
        self.shape.id(self.ranks_of(place.host)[position] as usize, index)
    }

    /// Whether a thread is at `place`.
    pub fn has(&self, place: Place) -> bool {
        usize::from(place.host) < self.hosts.count()
            && usize::from(place.slot) < self.slots(place.host)
    }

    /// All stripes. A stripe's number is its position here.
    #[inline]
    pub fn stripes(&self) -> &[Stripe] {
        &self.stripes
    }

    /// The numbers of the stripes of `host`.
    pub fn stripes_of(&self, host: u16) -> Range<u32> {
        self.stripe_of(Place { host, slot: 0 })..self.stripe_of(Place { host, slot: u16::MAX })
    }

    /// The number of the stripe that has the thread at `place`.
    pub fn stripe_of(&self, place: Place) -> u32 {
        let is_before = |each: &Stripe| (each.host, each.slots.end) <= (place.host, place.slot);
        self.stripes.partition_point(is_before) as u32
    }

    /// The position on its host of the rank that is the gateway from `stripe` to the host `to`. The
    /// ranks of a stripe take the hosts in turn.
    pub fn gateway(&self, stripe: u32, to: u16) -> usize {
        let slots = &self.stripes[stripe as usize].slots;
        let [first, last] = [slots.start, slots.end - 1].map(|slot| self.split_slot(slot).0);
        first + usize::from(to) % (last - first + 1)
    }

    /// The rank of the host `to` that receives the messages of `stripe`. Where hosts have one stripe,
    /// it is the gateway of the opposite hop, so two hosts need one connection.
    pub fn receiver(&self, stripe: u32, to: u16) -> usize {
        let (from, ranks) = (self.stripes[stripe as usize].host, self.ranks_of(to));
        let nth = (stripe - self.stripes_of(from).start) as usize;
        ranks[(usize::from(from) + nth) % ranks.len()] as usize
    }
}
