//! Broadcast. A small value rides the butterfly. A large one is multicast to one worker on each
//! host, whose neighbours then read it there.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::Team;
use super::exchange::{Exchange, Operation, Plan, conclude};
use super::guard::history;
use super::movement::{misuse, pack, unpack};
use crate::call::Wire;
use crate::error::{Error, Result, WireError};
use crate::memory::Buffer;
use crate::metrics::Awaited;
use crate::multicast::{Group, GroupConfig};
use crate::protocol::butterfly::{Butterfly, Step};
use crate::protocol::codec::{self, Bytes, CodecError};
use crate::rma::{Exposed, Region, bounce_buffer};
use crate::worker::Worker;

const LARGE_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
enum Notice {
    Small(Bytes),
    Large { len: usize, group: u64 },
}

/// Spreads from those who have the notice to those who do not.
struct Spread {
    root: usize,
    notice: Option<Notice>,
}

impl Plan for Spread {
    fn write(&mut self, _: Butterfly, step: Step, letter: &mut Vec<u8>) -> Result<(), CodecError> {
        codec::encode(if step.peer == self.root { &None } else { &self.notice }, letter)
    }

    fn read(&mut self, _: Step, _: bool, letter: &[u8]) -> Result<(), CodecError> {
        self.notice = self.notice.take().or(codec::from_bytes(letter)?);
        Ok(())
    }
}

impl Team {
    /// As [`Worker::broadcast`].
    #[track_caller]
    pub fn broadcast<T: Wire>(&self, w: &Worker, root: usize, value: Option<T>) -> Result<T> {
        self.member(root);
        let mut exchange = Exchange::new(w, self, Operation::Broadcast, root as u64).of::<T>();
        let mut own = value.filter(|_| self.index() == root);
        let (mut plan, mut large) = (Spread { root, notice: None }, Vec::new());
        if self.index() == root {
            let given = own
                .as_ref()
                .ok_or_else(|| misuse(w, "is the root of a broadcast, but passed None"));
            let pack = |value| if self.size() > 1 { pack(w, value) } else { Ok(Bytes::default()) };
            let bytes = exchange.accept(given.and_then(pack));
            plan.notice = Some(
                if bytes.0.len() >= LARGE_BYTES
                    && self.size() > 1
                    && w.shared().fabric.memlock_unlimited()
                {
                    large = bytes.0;
                    // Apart from the ids of `Worker::group`, and from those of other roots.
                    let count = history(w).splits.replace(history(w).splits.get().wrapping_add(1));
                    Notice::Large {
                        len: large.len(),
                        group: 1 << 63 | (w.id() as u64) << 32 | u64::from(count),
                    }
                } else {
                    Notice::Small(bytes)
                },
            );
        }
        exchange.run(&mut plan).inspect_err(|error| codec::discard(own.take(), error))?;
        let bytes = match plan.notice.expect("the notice reaches every member") {
            Notice::Small(bytes) => bytes.0,
            Notice::Large { len, group } => self.broadcast_large(w, root, large, len, group)?,
        };
        conclude(w, own.map_or_else(|| unpack(w, &bytes), Ok)?)
    }

    /// Returns the root's `bytes` on the other members.
    #[track_caller]
    fn broadcast_large(
        &self,
        w: &Worker,
        root: usize,
        bytes: Vec<u8>,
        len: usize,
        id: u64,
    ) -> Result<Vec<u8>> {
        let host_of = |worker: usize| w.shared().local.hosts[w.rank_of(worker)];
        let members = || (0..self.size()).map(|step| self.member((root + step) % self.size()));
        let mut hosts = HashSet::new();
        let leaders: Vec<_> = members().filter(|&worker| hosts.insert(host_of(worker))).collect();
        let mut here = members().filter(|&worker| host_of(worker) == host_of(w.id()));
        let leader = here.next().expect("this worker is here");

        let prepare = || {
            let config = GroupConfig::new(leaders.iter().map(|&worker| w.rank_of(worker)));
            let group = Group::new(
                w,
                config.block_bytes((len / 32).clamp(64 << 10, 1 << 20)).check(id, w.ranks())?,
            );
            let mut buffer = bounce_buffer(w, len)?;
            buffer[..bytes.len()].copy_from_slice(&bytes);
            group.join(w).map(|()| (Joined(w, group), buffer))
        };
        let prepared = self.agree(w, (w.id() == leader).then(prepare).transpose())?;
        drop(bytes);

        let exposed =
            prepared.map(|(joined, buffer)| joined.carry(buffer).map(|exposed| (joined, exposed)));
        let name = Operation::Broadcast.name();
        let region: Result<Region<u8>, WireError> = match &exposed {
            Some(exposed) => {
                let region =
                    exposed.as_ref().map(|(_, exposed)| exposed.region()).map_err(WireError::from);
                here.for_each(|worker| {
                    w.send_message(worker, |letter| {
                        codec::encode(&region, letter).expect("plain data")
                    })
                });
                region
            }
            None => w.recv_message(
                Awaited::Collective(name, Some(leader)),
                |from| from == leader,
                |_, letter| codec::from_bytes(letter).expect("plain data"),
            )?,
        };
        let mut copy = vec![0; if self.index() == root { 0 } else { len }];
        let read = region.map_err(Error::from).and_then(|region| region.read_shared(w, &mut copy));
        self.agree(w, read)?;
        let release =
            |(_joined, exposed): (_, Exposed<u8>)| exposed.release(w).wait_in_collective();
        let released = exposed.and_then(Result::ok).map(release).transpose();
        // Nobody leaves before that reply, or it could come in the next epoch, and be held back.
        self.agree(w, released.map(drop)).map(|()| copy)
    }

    /// If any member has failed, all return an error.
    #[track_caller]
    fn agree<T: Default>(&self, w: &Worker, mine: Result<T>) -> Result<T> {
        let mut exchange = Exchange::new(w, self, Operation::Broadcast, 0);
        let value = exchange.accept(mine);
        exchange.run(&mut ()).map(|()| value)
    }
}

/// A group that lasts for one broadcast.
struct Joined<'a>(&'a Worker, Group<u8>);

impl Joined<'_> {
    fn carry(&self, buffer: Buffer<u8>) -> Result<Exposed<u8>> {
        let Self(w, group) = self;
        let carried = if w.rank() == group.root() {
            group.send(w, buffer)
        } else {
            group.receive_into(w, buffer)
        };
        w.expose(carried.wait_in_collective()?)
    }
}

impl Drop for Joined<'_> {
    fn drop(&mut self) {
        self.1.leave(self.0);
    }
}
