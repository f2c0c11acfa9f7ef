//! From the bundles in a thread's queue to the frames of its lanes.
//!
//! Two things can wait here. A *channel* waits, and keeps its credit, for what cannot depend on it: the
//! end of a collective, a block's bytes, or a sender past the spill limit. A *lane* with a prelude is set aside, and its
//! channel goes on, since what it waits for may come on that very channel. Its sender is throttled
//! instead.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::router::{Router, RouterScratch};
use crate::error::Result;
use crate::memory::{Block, BlockDescriptor, Purpose};
use crate::protocol::frame;
use crate::protocol::packet::Flags;
use crate::protocol::routing::bundle::{Cursor, Item};
use crate::protocol::routing::credit::TargetCredit;
use crate::protocol::routing::limits::Limits;
use crate::protocol::routing::record::Record;
use crate::protocol::routing::topology::Place;
use crate::transport::link::Sink;
use crate::transport::net::NetworkSource;

/// What the consumer of a thread's packets must also do in a routed job.
pub(crate) trait RoutedSink: Sink {
    /// Whether the calls of senders that are in `epoch` may be taken now.
    fn admits_epoch(&self, epoch: u64) -> bool;

    /// Counts calls as finished. A batch counts for its calls, and a frame that is taken for one.
    fn finish_calls(&self, calls: u64);

    /// Tells a sender whether its lane to this thread must count as full.
    fn throttle(&self, from: usize, is_throttled: bool);

    /// Sends the replies to what has been taken.
    fn flush_replies(&self);

    /// Whether more may be set aside of a lane that is not admitted. If not, its channel waits. So many
    /// `bytes` have come on all such lanes after their senders were throttled.
    fn may_set_aside(&self, from: usize, bytes: usize) -> bool;
}

/// A packet of a lane that is set aside.
enum HeldPacket {
    Bytes(Vec<u8>),
    Block(Block),
    /// A block that is still on the block lane.
    RemoteBlock,
}

impl HeldPacket {
    /// What it counts for. The memory limit bounds the program's own buffers.
    fn size(&self, limits: Limits) -> usize {
        size_of::<(Flags, Self)>()
            + match self {
                Self::Bytes(bytes) => bytes.len(),
                Self::Block(block) if block.purpose() == Purpose::Buffers => {
                    limits.weight(block.size())
                }
                Self::Block(block) => block.size(),
                Self::RemoteBlock => 0,
            }
    }
}

#[derive(Default)]
struct HeldLane {
    packets: VecDeque<(Flags, HeldPacket)>,
    bytes: usize,
    max_packet_bytes: usize,
    is_throttled: bool,
}

impl HeldLane {
    /// What it holds beyond the most that can be under way when its sender is throttled. One packet
    /// does not count, so that a single call may have any size.
    fn excess_bytes(&self, limits: Limits) -> usize {
        let under_way = limits.in_flight + limits.refusal() + limits.window + limits.pool;
        self.bytes.saturating_sub(limits.lane + under_way + self.max_packet_bytes)
    }
}

/// The receiving ends of the routed lanes into one thread.
pub(super) struct Receiver {
    pub router: Arc<Router>,
    pub scratch: RouterScratch,
    /// The direct lanes from other hosts, and the block lanes.
    pub network: Option<NetworkSource>,
    credit: TargetCredit,
    /// Copies of the records of the channels that wait, by stripe, each with how far it has been read.
    channels: BTreeMap<u32, VecDeque<(Vec<u8>, Cursor)>>,
    /// The lanes that are set aside, by sender, and the sum of their `excess_bytes`.
    lanes: BTreeMap<usize, HeldLane>,
    excess_bytes: usize,
    /// The frame that an item of calls is made into.
    frame: Vec<u8>,
    /// True if the sink has taken anything since `take_change`.
    has_changed: bool,
}

impl Receiver {
    pub fn new(router: &Arc<Router>, network: Option<NetworkSource>) -> Self {
        let (scratch, channels, lanes, excess_bytes, frame, has_changed) = Default::default();
        let credit = TargetCredit::new(router.limits(), router.topology().stripes().len());
        let router = router.clone();
        Self { router, scratch, network, credit, channels, lanes, excess_bytes, frame, has_changed }
    }

    #[inline]
    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    #[inline]
    pub fn holds_any(&self) -> bool {
        !self.channels.is_empty() || !self.lanes.is_empty()
    }

    /// Takes the next record of the thread's queue.
    pub fn take(&mut self, record: Record<'_>, sink: &impl RoutedSink) {
        let (stripe, mut cursor) = (record.header.stripe, Cursor::default());
        if self.channels.contains_key(&stripe) || !self.read(record, &mut cursor, sink) {
            self.channels.entry(stripe).or_default().push_back((record.bytes.to_vec(), cursor));
        }
        self.has_changed = true;
    }

    /// Offers the sink a packet of each lane that is set aside, and a record of each channel that waits.
    #[inline(never)]
    pub fn retry(&mut self, sink: &impl RoutedSink) {
        let mut lanes = std::mem::take(&mut self.lanes);
        lanes.retain(|&from, lane| {
            self.resume_lane(from, lane, sink);
            !lane.packets.is_empty()
        });
        self.lanes = lanes;
        let mut channels = std::mem::take(&mut self.channels);
        channels.retain(|_, records| {
            let done = records.pop_front_if(|(bytes, cursor)| {
                self.read(Record::next(&mut &bytes[..]).expect("it was whole"), cursor, sink)
            });
            self.has_changed |= done.is_some();
            !records.is_empty()
        });
        self.channels = channels;
    }

    /// Reads a bundle from `cursor` on, or a request. Returns false if its channel must wait.
    fn read(&mut self, record: Record<'_>, cursor: &mut Cursor, sink: &impl RoutedSink) -> bool {
        if !sink.admits_epoch(record.header.epoch) {
            return false;
        }
        let (body, stripe) = (record.body(), record.header.stripe as usize);
        let stripe = self.router.topology().stripes()[stripe].clone();
        while !cursor.is_at_end(body) {
            let mut next = *cursor;
            let is_known = |(sender, _): &(u8, _)| usize::from(*sender) < stripe.slots.len();
            let Some((sender, item)) = next.next(body).filter(is_known) else {
                self.router.gateways.local.fail_routing("is damaged");
                break;
            };
            let from = Place { host: stripe.host, slot: stripe.slots.start + u16::from(sender) };
            if !self.offer(from, item, sink) {
                return false;
            }
            (*cursor, self.has_changed) = (next, true);
        }
        let Self { router, scratch, credit, .. } = self;
        credit.consume(record.header, |credit| router.return_credit(credit, scratch));
        true
    }

    /// Gives the sink an item, or sets it aside. Returns false if its channel must wait.
    #[inline(always)]
    fn offer(&mut self, sender: Place, item: Item<'_>, sink: &impl RoutedSink) -> bool {
        let from = self.router.topology().id(sender);
        let is_open = !self.lanes.contains_key(&from) && sink.admits(from, Flags::default(), &[]);
        if !is_open && !sink.may_set_aside(from, self.excess_bytes) {
            return false;
        }
        let (flags, held) = match item {
            Item::Calls { key, count, calls } => {
                self.frame.clear();
                frame::write_run(&mut self.frame, key, count.into(), calls);
                sink.finish_calls(u64::from(count) - 1);
                if is_open {
                    sink.take(from, Flags::default(), &self.frame);
                    return true;
                }
                (Flags::default(), HeldPacket::Bytes(self.frame.clone()))
            }
            Item::Packet { flags, bytes } if !flags.has(Flags::BLOCK) => {
                if is_open {
                    sink.take(from, flags, bytes);
                    return true;
                }
                (flags, HeldPacket::Bytes(bytes.to_vec()))
            }
            Item::Packet { flags, .. } if sender.host != self.router.routing().host => {
                if is_open {
                    let block = self.remote_block(from);
                    return block.map(|block| sink.take_block(from, flags, block)).is_some();
                }
                (flags, HeldPacket::RemoteBlock)
            }
            Item::Packet { flags, bytes } => {
                let descriptor: BlockDescriptor = bytemuck::pod_read_unaligned(bytes);
                // SAFETY: a record from the network cannot name a stripe of this host, so `push_block`
                // made the descriptor, of the mapping that the host shares. The cursor passes it once,
                // and the queues and locks on its way order the sender's accesses.
                let block = unsafe {
                    Block::from_descriptor(&self.router.gateways.local.memory, descriptor)
                };
                if is_open {
                    sink.take_block(from, flags, Ok(block));
                    return true;
                }
                (flags, HeldPacket::Block(block))
            }
        };
        self.set_aside(from, flags, held, sink);
        true
    }

    fn remote_block(&mut self, from: usize) -> Option<Result<Block>> {
        self.network.as_mut()?.take_routed_block(from)
    }

    #[cold]
    fn set_aside(&mut self, from: usize, flags: Flags, packet: HeldPacket, sink: &impl RoutedSink) {
        let lane = self.lanes.entry(from).or_default();
        let (limits, size) = (self.router.limits(), packet.size(self.router.limits()));
        self.excess_bytes -= lane.excess_bytes(limits);
        (lane.bytes, lane.max_packet_bytes) = (lane.bytes + size, lane.max_packet_bytes.max(size));
        self.excess_bytes += lane.excess_bytes(limits);
        lane.packets.push_back((flags, packet));
        if lane.bytes > limits.lane && !std::mem::replace(&mut lane.is_throttled, true) {
            sink.throttle(from, true);
        }
    }

    /// Gives the sink the oldest packet of a lane that is set aside, if it admits it.
    fn resume_lane(&mut self, from: usize, lane: &mut HeldLane, sink: &impl RoutedSink) {
        let admits = |_: &mut _| sink.admits(from, Flags::default(), &[]);
        let Some((flags, packet)) = lane.packets.pop_front_if(admits) else { return };
        let (limits, size) = (self.router.limits(), packet.size(self.router.limits()));
        match packet {
            HeldPacket::Bytes(bytes) => sink.take(from, flags, &bytes),
            HeldPacket::Block(block) => sink.take_block(from, flags, Ok(block)),
            HeldPacket::RemoteBlock => match self.remote_block(from) {
                Some(block) => sink.take_block(from, flags, block),
                None => return lane.packets.push_front((flags, packet)),
            },
        }
        self.excess_bytes -= lane.excess_bytes(limits);
        lane.bytes -= size;
        self.excess_bytes += lane.excess_bytes(limits);
        self.has_changed = true;
        if lane.bytes <= limits.lane / 2 && std::mem::take(&mut lane.is_throttled) {
            sink.throttle(from, false);
        }
    }
}
