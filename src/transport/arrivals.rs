//! The receiving end of a thread's network lanes.

use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use futures_channel::oneshot;

use super::network::{Delivery, Direction, Loan, Networks, RemoteMemory};
use super::{Sink, Source};
use crate::error::Result;
use crate::memory::{Allocator, Block};
use crate::protocol::packet::Flags;

const PACKETS_PER_POLL: usize = 16;
/// Once a poll has run about a batch of calls, further packets take turns by lane. So a poll is
/// short, and a busy lane does not keep the others waiting.
const BYTES_PER_POLL: usize = 8 << 10;

enum Item {
    Packet(Delivery),
    /// A block of the sender's, and its read once that has started.
    Pull {
        flags: Flags,
        loan: Loan,
        read: Option<oneshot::Receiver<Arc<Block>>>,
    },
}

pub(super) struct Arrivals {
    reader: Reader,
    /// By sender: what waits behind a pull, a packet that was not admitted, or its turn.
    held: HashMap<usize, VecDeque<Item>>,
}

struct Reader {
    networks: Arc<Networks>,
    index: usize,
    allocator: Allocator,
    waker: Waker,
    /// Threads whose credit is due but found no room to leave.
    creditors: Vec<usize>,
}

impl Arrivals {
    pub fn new(networks: &Arc<Networks>, index: usize) -> Self {
        let local = &networks.exchange.local;
        let (allocator, waker) = (local.allocator(index), local.waker(index));
        Self {
            reader: Reader {
                networks: networks.clone(),
                index,
                allocator,
                waker,
                creditors: Vec::new(),
            },
            held: HashMap::new(),
        }
    }
}

impl<S: Sink> Source<S> for Arrivals {
    fn progress(&self) {
        self.reader.networks.help();
    }

    fn prepare_to_sleep(&mut self) {
        self.reader.networks.stop_helping();
    }

    fn poll(&mut self, sink: &S) -> bool {
        let Self { reader, held } = self;
        reader.creditors.retain(|&peer| !reader.networks.settle(reader.index, peer));
        let (mut changed, mut bytes) = (false, 0);
        for _ in 0..PACKETS_PER_POLL {
            let Some(delivery) = reader.networks.exchange.next_delivery(reader.index) else {
                break;
            };
            changed = true;
            let from = delivery.from;
            let must_wait = bytes >= BYTES_PER_POLL || held.contains_key(&from);
            bytes += delivery.bytes().len();
            let item = reader.start(delivery);
            let waiting = if must_wait { Some(item) } else { reader.pass(from, item, sink) };
            waiting.into_iter().for_each(|item| held.entry(from).or_default().push_back(item));
        }
        held.retain(|&from, items| {
            match items.pop_front().and_then(|item| reader.pass(from, item, sink)) {
                Some(item) => items.push_front(item),
                None => changed = true,
            }
            !items.is_empty()
        });
        changed
    }
}

impl Reader {
    fn start(&self, delivery: Delivery) -> Item {
        let (from, flags) = (delivery.from, delivery.flags);
        if !flags.has(Flags::BLOCK) {
            return Item::Packet(delivery);
        }
        let loan: Loan = bytemuck::pod_read_unaligned(delivery.bytes());
        self.networks.exchange.recycle(self.index, delivery);
        // Reading ahead overlaps transfers with handlers. Under a limit, it would take the memory
        // that the calls before this one need.
        let has_room =
            self.networks.memlock_unlimited() && !self.allocator.memory.is_limited(loan.purpose());
        Item::Pull { flags, loan, read: has_room.then(|| self.pull(from, loan).ok()).flatten() }
    }

    fn pull(&self, from: usize, loan: Loan) -> Result<oneshot::Receiver<Arc<Block>>> {
        let Loan { address, len, key, .. } = loan;
        let block = self.allocator.allocate(loan.purpose(), len)?;
        self.networks.transfer(
            self.index,
            from,
            Direction::Read,
            (Arc::new(block), 0..len),
            RemoteMemory { address, key, _lease: None },
        )
    }

    /// Hands an item to the sink, or gives it back if it must wait.
    fn pass(&mut self, from: usize, item: Item, sink: &impl Sink) -> Option<Item> {
        let (flags, bytes) = match &item {
            Item::Packet(delivery) => (delivery.flags, delivery.bytes()),
            Item::Pull { flags, .. } => (*flags, &[][..]),
        };
        if !sink.admits(from, flags, bytes) {
            return Some(item);
        }
        match item {
            Item::Packet(delivery) => {
                sink.take(from, flags, delivery.bytes());
                self.networks.owe(self.index, from, delivery.bytes().len(), false);
                self.networks.exchange.recycle(self.index, delivery);
            }
            Item::Pull { loan, read, .. } => {
                let block = match read.map_or_else(|| self.pull(from, loan), Ok) {
                    Ok(mut read) => match Pin::new(&mut read)
                        .poll(&mut task::Context::from_waker(&self.waker))
                    {
                        Poll::Ready(Ok(block)) => {
                            Ok(Arc::into_inner(block).expect("only the transfer had it"))
                        }
                        // A read is dropped only once the rank has failed.
                        _ => return Some(Item::Pull { flags, loan, read: Some(read) }),
                    },
                    Err(error) => Err(error),
                };
                sink.take_block(from, flags, block);
                self.networks.owe(self.index, from, loan.size, true);
            }
        }
        if !self.networks.settle(self.index, from) && !self.creditors.contains(&from) {
            self.creditors.push(from);
        }
        None
    }
}
