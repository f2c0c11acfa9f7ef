//! Broadcast. A small value travels in the rounds' messages. A large one is multicast to a leader on
//! each host, and the host's other members read it from the leader's memory.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::guard::check_deferred;
use super::history::history;
use super::movement::{pack, unpack, usage_error};
use super::operation::Operation;
use super::rounds::{Algorithm, Rounds};
use super::team::Team;
use crate::call::Wire;
use crate::error::{Error, Result, WireError};
use crate::memory::Buffer;
use crate::metrics::Awaited;
use crate::multicast::{Group, GroupConfig};
use crate::protocol::butterfly::{Butterfly, Step};
use crate::protocol::codec::{self, Bytes, CodecError};
use crate::rma::{Exposed, Region, bounce_buffer};
use crate::worker::Worker;

/// The encoded size from which a value is multicast.
const MIN_MULTICAST_BYTES: usize = 256 << 10;

/// What the root of a broadcast sends in the rounds.
#[derive(Serialize, Deserialize)]
enum RootMessage {
    /// The encoded value itself.
    Eager(Bytes),
    /// The encoded value's length, and the id of the group that will transfer it.
    Multicast { len: usize, group: u64 },
}

/// The algorithm that passes the root's message from the members that have it to the others.
struct Broadcast {
    root: usize,
    root_message: Option<RootMessage>,
}

impl Algorithm for Broadcast {
    fn write(&mut self, _: Butterfly, step: Step, message: &mut Vec<u8>) -> Result<(), CodecError> {
        codec::encode(if step.peer == self.root { &None } else { &self.root_message }, message)
    }

    fn read(&mut self, _: Step, _: bool, message: &[u8]) -> Result<(), CodecError> {
        self.root_message = self.root_message.take().or(codec::from_bytes(message)?);
        Ok(())
    }
}

impl Team {
    /// As [`Worker::broadcast`].
    #[track_caller]
    pub fn broadcast<T: Wire>(&self, w: &Worker, root: usize, value: Option<T>) -> Result<T> {
        self.member(root);
        let mut rounds = Rounds::new(w, self, Operation::Broadcast, root as u64).with_type::<T>();
        let mut own = value.filter(|_| self.index() == root);
        let (mut algorithm, mut large) = (Broadcast { root, root_message: None }, Vec::new());
        if self.index() == root {
            let given = own
                .as_ref()
                .ok_or_else(|| usage_error(w, "is the root of a broadcast, but passed None"));
            let pack = |value| if self.size() > 1 { pack(w, value) } else { Ok(Bytes::default()) };
            let bytes = rounds.unwrap_input(given.and_then(pack));
            algorithm.root_message = Some(
                if bytes.0.len() >= MIN_MULTICAST_BYTES
                    && self.size() > 1
                    && w.shared().fabric.memlock_unlimited()
                {
                    large = bytes.0;
                    let splits = &history(w).splits;
                    let count = splits.replace(splits.get().wrapping_add(1));
                    // The id differs from those of `Worker::group`, and from those of other roots.
                    RootMessage::Multicast {
                        len: large.len(),
                        group: 1 << 63 | (w.id() as u64) << 32 | u64::from(count),
                    }
                } else {
                    RootMessage::Eager(bytes)
                },
            );
        }
        rounds.run(&mut algorithm).inspect_err(|error| codec::discard(own.take(), error))?;
        let bytes = match algorithm.root_message.expect("the root's message reaches every member") {
            RootMessage::Eager(bytes) => bytes.0,
            RootMessage::Multicast { len, group } => {
                self.broadcast_by_multicast(w, root, large, len, group)?
            }
        };
        check_deferred(w, own.map_or_else(|| unpack(w, &bytes), Ok)?)
    }

    /// Multicasts the root's `bytes` in the group `id`, and returns them on the other members.
    #[track_caller]
    fn broadcast_by_multicast(
        &self,
        w: &Worker,
        root: usize,
        bytes: Vec<u8>,
        len: usize,
        id: u64,
    ) -> Result<Vec<u8>> {
        let host_of = |worker: usize| w.shared().local.hosts.of_rank(w.rank_of(worker));
        let members = || (0..self.size()).map(|step| self.member((root + step) % self.size()));
        let mut hosts = BTreeSet::new();
        let leaders: Vec<_> = members().filter(|&worker| hosts.insert(host_of(worker))).collect();
        let mut on_host = members().filter(|&worker| host_of(worker) == host_of(w.id()));
        let leader = on_host.next().expect("this worker is here");

        let prepare = || {
            let config = GroupConfig::new(leaders.iter().map(|&worker| w.rank_of(worker)));
            let group = Group::new(
                w,
                config.block_bytes((len / 32).clamp(64 << 10, 1 << 20)).validate(id, w.ranks())?,
            );
            let mut buffer = bounce_buffer(w, len)?;
            buffer[..bytes.len()].copy_from_slice(&bytes);
            group.join(w).map(|()| (TemporaryGroup(w, group), buffer))
        };
        let prepared = self.agree(w, (w.id() == leader).then(prepare).transpose())?;
        drop(bytes);

        let exposed =
            prepared.map(|(group, buffer)| group.transfer(buffer).map(|exposed| (group, exposed)));
        let name = Operation::Broadcast.name();
        let region: Result<Region<u8>, WireError> = match &exposed {
            Some(exposed) => {
                let region =
                    exposed.as_ref().map(|(_, exposed)| exposed.region()).map_err(WireError::from);
                on_host.for_each(|worker| {
                    w.send_message(worker, |message| {
                        codec::encode(&region, message).expect("plain data")
                    })
                });
                region
            }
            None => w.recv_message(
                Awaited::Collective(name, Some(leader)),
                |from| from == leader,
                |_, message| codec::from_bytes(message).expect("plain data"),
            )?,
        };
        let mut copy = vec![0; if self.index() == root { 0 } else { len }];
        let read = region.map_err(Error::from).and_then(|region| region.read_shared(w, &mut copy));
        self.agree(w, read)?;
        let release = |(_group, exposed): (_, Exposed<u8>)| exposed.release(w).wait_in_collective();
        let released = exposed.and_then(Result::ok).map(release).transpose();
        // No member leaves before the release's reply, or that could come in the next epoch and be
        // held back.
        self.agree(w, released.map(drop)).map(|()| copy)
    }

    /// Returns `mine`, or an error on every member if any member passed one.
    #[track_caller]
    fn agree<T: Default>(&self, w: &Worker, mine: Result<T>) -> Result<T> {
        let mut rounds = Rounds::new(w, self, Operation::Broadcast, 0);
        let value = rounds.unwrap_input(mine);
        rounds.run(&mut ()).map(|()| value)
    }
}

/// A group that lasts for one broadcast. Dropping it leaves the group.
struct TemporaryGroup<'a>(&'a Worker, Group<u8>);

impl TemporaryGroup<'_> {
    /// Sends or receives `buffer`, and then exposes it to the host's other members.
    fn transfer(&self, buffer: Buffer<u8>) -> Result<Exposed<u8>> {
        let Self(w, group) = self;
        let transferred = if w.rank() == group.root() {
            group.send(w, buffer)
        } else {
            group.receive_into(w, buffer)
        };
        w.expose(transferred.wait_in_collective()?)
    }
}

impl Drop for TemporaryGroup<'_> {
    fn drop(&mut self) {
        self.1.leave(self.0);
    }
}
