//! A routed thread's batches: one for each host, in place of a frame for each lane.
//!
//! A batch is a frame whose calls have different targets, with a tag for each. It takes only calls
//! that fit in it, and hold no slice or buffer. A lane gets a frame of its own for any other, and while its
//! target is refused or throttles it. The batch is sealed before that frame is opened, and takes no call
//! of the lane until the frame has left, which keeps the lane's order.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::flags::ThreadFlags;
use super::table::{Lane, NO_RUN};
use crate::metrics::ThreadMetrics;
use crate::protocol::frame::{self, RUN_HEADER_BYTES};
use crate::protocol::routing::batch::Tag;
use crate::protocol::routing::topology::Place;
use crate::sys::sync::lock;
use crate::transport::{Port, Router};

/// The room that every batch has. It doubles as the batch fills, for as long as the budget lasts.
const MIN_ROOM: usize = 512;
/// The fewest tags that a batch has room for.
const MIN_TAGS: usize = 16;
/// The further room that all batches share. They may keep as much memory again while they are empty.
const BUDGET_BYTES: usize = 1 << 20;

/// The open batch for one host.
pub(super) struct Batch {
    pub lane: Lane,
    /// The tag of the open run, or `NO_RUN` if each call must first ask whether its lane has a frame.
    fast_tag: u64,
    /// The tags of its calls, and room for more. A call that fails leaves its tag to the next.
    tags: Vec<Tag>,
    /// The calls in the runs before the open one.
    closed_calls: usize,
    /// The size at which its frame is full.
    room: usize,
    /// The number of lanes to this host that have frames of their own.
    own_frames: u32,
    is_listed: bool,
    /// The number of times that it has been sealed.
    pub seals: u64,
}

/// The last call of a batch, which has turned out too large for it.
pub(super) struct LargeCall {
    pub to: usize,
    /// A lane whose open run has that call alone.
    pub lane: Lane,
}

/// What a full batch needs.
#[derive(PartialEq, Eq)]
pub(super) enum Fullness {
    HasRoom,
    /// It is small, so it should wait at its gateway for others.
    Short,
    Full,
}

/// The batches of one thread.
pub(super) struct Batches {
    pub router: Arc<Router>,
    pub port: Arc<Mutex<Port>>,
    places: Arc<[Place]>,
    by_host: Box<[Option<Box<Batch>>]>,
    /// This host, or no host's number if its lanes are routed too.
    direct_host: u32,
    nth_stripe: usize,
    max_call_bytes: usize,
    /// The hosts whose batches may hold something.
    listed: Vec<u16>,
    /// The hosts that have replies which must leave at the end of this poll.
    pub replied: Vec<u16>,
    /// The targets whose lanes have frames of their own, and how many got theirs since the last flush.
    pub with_frames: Vec<usize>,
    pub new_frames: usize,
    /// True if the next call must count as filling its frame, so that its sender runs its own calls.
    pub is_cut_short: bool,
    /// False only if the port had nothing to do when it was last used for a batch.
    pub may_port_hold: bool,
    /// What the batches have of the budget.
    extra_room: usize,
    flags: Arc<ThreadFlags>,
    metrics: Arc<ThreadMetrics>,
}

impl Batches {
    pub fn new(
        router: &Arc<Router>,
        index: usize,
        flags: Arc<ThreadFlags>,
        metrics: Arc<ThreadMetrics>,
    ) -> Box<Self> {
        let (topology, host, port) =
            (router.topology(), router.routing().host, Port::new(router, index));
        Box::new(Self {
            router: router.clone(),
            nth_stripe: port.nth_stripe(),
            port: Arc::new(port.into()),
            places: topology.places.clone(),
            by_host: (0..topology.hosts.count()).map(|_| None).collect(),
            direct_host: if topology.routes_inside(host) { u32::MAX } else { host.into() },
            max_call_bytes: router.limits().call(),
            listed: Vec::new(),
            replied: Vec::new(),
            with_frames: Vec::new(),
            new_frames: 0,
            is_cut_short: false,
            may_port_hold: false,
            extra_room: 0,
            flags,
            metrics,
        })
    }

    /// The host of the thread `to`, if the lane to it is routed.
    #[inline]
    pub fn host_of(&self, to: usize) -> Option<u16> {
        Some(self.place_of(to)?.ok()?.host)
    }

    /// The batch for `host`, which is made on first use.
    pub fn batch(&mut self, host: u16) -> &mut Batch {
        self.by_host[usize::from(host)].get_or_insert_with(|| {
            let (lane, (tags, closed_calls, own_frames, is_listed, seals)) =
                (Lane::empty(), Default::default());
            let (fast_tag, room) = (NO_RUN, MIN_ROOM);
            Box::new(Batch {
                lane,
                fast_tag,
                tags,
                closed_calls,
                room,
                own_frames,
                is_listed,
                seals,
            })
        })
    }

    /// The batch for `host`, if it has been made.
    pub fn get(&self, host: u16) -> Option<&Batch> {
        self.by_host[usize::from(host)].as_deref()
    }

    /// The place of the thread `to` if the lane to it is routed, or else its slot on this host.
    #[inline(always)]
    pub fn place_of(&self, to: usize) -> Option<Result<Place, u16>> {
        let place = *self.places.get(to)?;
        Some(if u32::from(place.host) == self.direct_host { Err(place.slot) } else { Ok(place) })
    }

    /// Tags a call that continues the open run of its batch, and returns the lane to append it to.
    /// Returns `None` if the call needs more than that.
    #[inline(always)]
    pub fn continue_run(&mut self, to: Place, tag: u64) -> Option<&mut Lane> {
        let batch = self.by_host.get_mut(usize::from(to.host))?.as_deref_mut()?;
        (batch.fast_tag == tag).then(|| batch.tag_call(to.slot))?
    }

    /// Tags a call to `to`, and returns the lane to append it to. `open_run` begins its run, if the
    /// lane's is not `tag`.
    pub fn open_call(
        &mut self,
        to: usize,
        tag: u64,
        open_run: impl FnOnce(&mut Lane),
    ) -> &mut Lane {
        let (Place { host, slot }, max_calls) = (self.places[to], self.max_calls());
        let queues = &self.router.routing().queues;
        // Relaxed: see `set_refused`.
        let has_refusals = queues.refusals(self.nth_stripe, host).load(Ordering::Relaxed) > 0;
        if !std::mem::replace(&mut self.batch(host).is_listed, true) {
            self.listed.push(host);
            self.flags.set_unsent(true);
        }
        let batch = self.by_host[usize::from(host)].as_deref_mut().expect("it was just made");
        if batch.lane.tag == NO_RUN {
            self.flags.start_work();
            batch.lane.full_at = batch.room;
        } else if batch.lane.tag != tag {
            batch.close_run();
        }
        if batch.lane.tag != tag {
            open_run(&mut batch.lane);
        }
        batch.fast_tag = if has_refusals || batch.own_frames > 0 { NO_RUN } else { tag };
        let calls = batch.calls();
        if calls == batch.tags.len() {
            let len = (2 * calls).max(MIN_TAGS).min(max_calls).max(calls + 1);
            batch.tags.resize(len, Tag { slot: 0, start: 0 });
        }
        if calls >= max_calls {
            (batch.lane.full_at, batch.fast_tag) = (0, NO_RUN);
        }
        batch.tag_call(slot).expect("it has room for the tag")
    }

    /// The number of calls past which a batch is full, however short they are.
    fn max_calls(&self) -> usize {
        self.router.limits().batch() / 8
    }

    /// Whether the gateway has asked this thread to keep its calls for `to`.
    pub fn is_refused(&self, to: usize) -> bool {
        let (word, bit) = self.router.routing().queues.refusal_bit(self.nth_stripe, to);
        // Relaxed: see `set_refused`.
        word.load(Ordering::Relaxed) & bit != 0
    }

    /// Notes that a lane to `host` has got a frame of its own, or has given it up.
    pub fn count_own_frame(&mut self, host: u16, change: i32) {
        let batch = self.batch(host);
        (batch.own_frames, batch.fast_tag) = (batch.own_frames.strict_add_signed(change), NO_RUN);
    }

    /// Gives a batch that has reached its `full_at` more room, if that is all that it lacks.
    pub fn extend(&mut self, host: u16) -> Fullness {
        let (most, max_calls) = (self.router.limits().batch(), self.max_calls());
        let left = BUDGET_BYTES - self.extra_room;
        let batch = self.batch(host);
        let len = batch.lane.frame.len();
        let room = (len + 1).next_power_of_two().min(most).max(batch.room);
        let more = room - batch.room;
        if len >= room || batch.calls() > max_calls {
            return Fullness::Full;
        }
        if more > left {
            return Fullness::Short;
        }
        (batch.room, batch.lane.full_at) = (room, room);
        self.extra_room += more;
        Fullness::HasRoom
    }

    /// Sends the batch for `host`, if it holds anything. It keeps back a last call that is too large.
    #[must_use]
    pub fn seal(&mut self, host: u16, is_urgent: bool) -> Option<LargeCall> {
        let (kept_bytes, max_calls) = (BUDGET_BYTES / self.by_host.len(), self.max_calls());
        let batch = self.by_host[usize::from(host)].as_deref_mut()?;
        if batch.lane.tag == NO_RUN {
            return None;
        }
        let large = batch.large_call(self.max_call_bytes).map(|Tag { slot, start }| LargeCall {
            to: self.router.topology().id(Place { host, slot }),
            lane: batch.split_off(start.into()),
        });
        batch.close_run();
        let (calls, frame) = (batch.closed_calls, &mut batch.lane.frame);
        self.flags.count_batch((calls + usize::from(large.is_some())) as u64);
        if calls > 0 {
            let epoch = self.flags.epoch();
            let mut port = lock(&self.port);
            port.send_batch(host, (&batch.tags[..calls], frame), epoch, is_urgent);
            self.may_port_hold |= port.backlog_bytes() > 0 || port.has_unflushed();
            self.metrics.sent.others.add(calls as u64);
            self.metrics.batches.add(1);
            self.metrics.bytes_copied.add(frame.len() as u64);
        }
        frame.clear();
        batch.tags.truncate(max_calls);
        if frame.capacity() + size_of::<Tag>() * batch.tags.capacity() > kept_bytes {
            (*frame, batch.tags) = Default::default();
        }
        self.extra_room -= std::mem::replace(&mut batch.room, MIN_ROOM) - MIN_ROOM;
        (batch.lane.tag, batch.fast_tag, batch.closed_calls) = (NO_RUN, NO_RUN, 0);
        batch.seals += 1;
        large
    }

    /// Takes a host off the list of those whose batches may hold something.
    pub fn pop_listed(&mut self) -> Option<u16> {
        let host = self.listed.pop()?;
        self.batch(host).is_listed = false;
        Some(host)
    }
}

impl Batch {
    #[inline(always)]
    fn calls(&self) -> usize {
        self.closed_calls + self.lane.run_calls as usize
    }

    /// Tags the next call, and returns the lane to append it to, unless there is no room for the tag.
    #[inline(always)]
    fn tag_call(&mut self, slot: u16) -> Option<&mut Lane> {
        let (calls, start) = (self.calls(), self.lane.frame.len() as u16);
        *self.tags.get_mut(calls)? = Tag { slot, start };
        Some(&mut self.lane)
    }

    fn close_run(&mut self) {
        let Lane { frame, run_start, run_calls, .. } = &mut self.lane;
        match *run_calls {
            // No call has checked that such a run fits.
            0 => frame.truncate(*run_start as usize - RUN_HEADER_BYTES),
            calls => frame::close_run(frame, *run_start as usize, calls),
        }
        self.closed_calls += std::mem::take(run_calls) as usize;
    }

    /// The tag of the open run's last call, if that has filled the batch, and has more than
    /// `max_call_bytes`.
    fn large_call(&self, max_call_bytes: usize) -> Option<Tag> {
        let last = *self.tags[self.closed_calls..self.calls()].last()?;
        let len = self.lane.frame.len();
        (len >= self.room && len - usize::from(last.start) > max_call_bytes).then_some(last)
    }

    /// Moves the last call, which begins at `start`, to a lane of its own. The call keeps the memory,
    /// since it may be of any size, and is not moved at all if it is the batch's first.
    fn split_off(&mut self, start: usize) -> Lane {
        let (run_start, lane) = (self.lane.run_start as usize, &mut self.lane);
        let before = lane.frame[..start].to_vec();
        let mut frame = std::mem::replace(&mut lane.frame, before);
        frame.splice(..start, lane.frame[run_start - RUN_HEADER_BYTES..run_start].iter().copied());
        lane.run_calls -= 1;
        Lane {
            tag: lane.tag,
            run_start: RUN_HEADER_BYTES as u32,
            run_calls: 1,
            frame,
            ..Lane::empty()
        }
    }
}
