//! Collectives that move values. Each value is encoded once, and relayed as bytes.

use std::any::type_name;
use std::collections::BTreeMap;
use std::panic::Location;

use super::guard::{CollectiveGuard, check_deferred};
use super::operation::Operation;
use super::reduction::Reduce;
use super::rounds::{Algorithm, Rounds};
use super::team::Team;
use crate::call::{Wire, cannot_decode, cannot_encode};
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::Awaited;
use crate::protocol::butterfly::{Butterfly, Step};
use crate::protocol::codec::{self, Bytes, CodecError};
use crate::worker::Worker;

/// The algorithm of `scatter`. It holds packed values, each with the index of the member it is for.
struct Scatter(Vec<(usize, Bytes)>);

impl Algorithm for Scatter {
    fn write(
        &mut self,
        butterfly: Butterfly,
        step: Step,
        message: &mut Vec<u8>,
    ) -> Result<(), CodecError> {
        let leaving: Vec<_> =
            self.0.extract_if(.., |(to, _)| butterfly.forwards(step, *to)).collect();
        codec::encode(&leaving, message)
    }

    fn read(&mut self, _: Step, _: bool, message: &[u8]) -> Result<(), CodecError> {
        self.0.append(&mut codec::from_bytes(message)?);
        Ok(())
    }
}

/// Encodes `value`. It also checks that the value can be decoded, while an error can still reach
/// every member.
pub(super) fn pack<T: Wire>(w: &Worker, value: &T) -> Result<Bytes> {
    let mut bytes = Vec::new();
    let packed = codec::encode_checked(value, &mut bytes);
    packed.map(|()| Bytes(bytes)).map_err(|error| cannot_encode(w, type_name::<T>(), error))
}

/// Like [`pack`], but consumes the value.
fn pack_owned<T: Wire>(w: &Worker, value: T) -> Result<Bytes> {
    pack(w, &value).inspect_err(|error| codec::discard(value, error))
}

pub(super) fn unpack<T: Wire>(w: &Worker, bytes: &[u8]) -> Result<T> {
    codec::from_bytes(bytes).map_err(|error| cannot_decode(w, type_name::<T>(), error))
}

/// Returns a usage error. `what` continues a sentence that begins with the worker's name.
pub(super) fn usage_error(w: &Worker, what: &str) -> Error {
    Error::new(ErrorKind::Usage, format!("{} {what}", w.name()))
}

impl Team {
    /// As [`Worker::gather`].
    #[track_caller]
    pub fn gather<T: Wire>(&self, w: &Worker, root: usize, value: T) -> Result<Option<Vec<T>>> {
        self.member(root);
        check_deferred(w, self.gather_to(w, Operation::Gather, Some(root), value)?)
    }

    /// As [`Worker::all_gather`].
    #[track_caller]
    pub fn all_gather<T: Wire>(&self, w: &Worker, value: T) -> Result<Vec<T>> {
        let values = self.gather_to(w, Operation::AllGather, None, value)?;
        check_deferred(w, values.expect("without a root, every member gets the values"))
    }

    /// Gathers the members' values at `root`, or at all of them.
    #[track_caller]
    pub(super) fn gather_to<T: Wire>(
        &self,
        w: &Worker,
        operation: Operation,
        root: Option<usize>,
        value: T,
    ) -> Result<Option<Vec<T>>> {
        let mut rounds = Rounds::new(w, self, operation, root.unwrap_or(0) as u64).with_type::<T>();
        let join = |mut first: Bytes, second: Bytes| {
            first.0.extend(second.0);
            first
        };
        let mut algorithm = Reduce::trusted(rounds.unwrap_input(pack_owned(w, value)), root, join);
        rounds.run(&mut algorithm)?;
        let Some(Bytes(all)) = algorithm.value else { return Ok(None) };
        let mut rest = &all[..];
        let values: Result<_, _> = (0..self.size()).map(|_| codec::decode(&mut rest)).collect();
        values
            .and_then(|values| codec::expect_end(rest.len()).map(|()| Some(values)))
            .map_err(|error| cannot_decode(w, type_name::<T>(), error))
    }

    /// As [`Worker::scatter`].
    #[track_caller]
    pub fn scatter<T: Wire>(&self, w: &Worker, root: usize, values: Option<Vec<T>>) -> Result<T> {
        self.member(root);
        let mut rounds = Rounds::new(w, self, Operation::Scatter, root as u64).with_type::<T>();
        let mut algorithm = Scatter(Vec::new());
        if self.index() == root {
            let packed =
                rounds.unwrap_input(self.pack_for_each(w, "scatter", values.unwrap_or_default()));
            algorithm.0.extend(packed.into_iter().enumerate());
        }
        rounds.run(&mut algorithm)?;
        let (_, Bytes(mine)) = algorithm.0.pop().expect("each member is left with its own value");
        check_deferred(w, unpack(w, &mine)?)
    }

    /// As [`Worker::all_to_all`].
    #[track_caller]
    pub fn all_to_all<T: Wire>(&self, w: &Worker, values: Vec<T>) -> Result<Vec<T>> {
        self.check_entry(w)?;
        let site = Location::caller();
        let _guard = CollectiveGuard::enter(w, || self.collective_info(Operation::AllToAll, site));
        // The rounds only check that all agree. Relaying the data would multiply its volume.
        let mut rounds = Rounds::new(w, self, Operation::AllToAll, 0).with_type::<T>();
        let mut packed = rounds.unwrap_input(self.pack_for_each(w, "all_to_all", values));
        rounds.run(&mut ())?;

        let name = Operation::AllToAll.name();
        let others = (1..self.size()).map(|step| (self.index() + step) % self.size());
        // The map is ordered, so that a stall report names the lowest worker that is missing.
        let mut missing = BTreeMap::new();
        for index in others {
            let Bytes(bytes) = std::mem::take(&mut packed[index]);
            w.send_message(self.member(index), |message| message.extend(bytes));
            missing.insert(self.member(index), index);
        }
        while let Some(&peer) = missing.keys().next() {
            let awaited = Awaited::Collective(name, Some(peer));
            let (from, bytes) = w.recv_message(
                awaited,
                |from| missing.contains_key(&from),
                |from, message| (from, message.to_vec()),
            )?;
            packed[missing.remove(&from).expect("it was missing")] = Bytes(bytes);
        }
        w.flush_messages(name)?;
        check_deferred(
            w,
            packed.into_iter().map(|Bytes(bytes)| unpack(w, &bytes)).collect::<Result<_>>()?,
        )
    }

    /// Packs `values`, which must hold one for each member.
    fn pack_for_each<T: Wire>(
        &self,
        w: &Worker,
        collective: &str,
        values: Vec<T>,
    ) -> Result<Vec<Bytes>> {
        if values.len() != self.size() {
            let what = format!(
                "passed {} values to {collective}, which needs one for each of {}",
                values.len(),
                self.size()
            );
            return Err(usage_error(w, &what));
        }
        let mut values = values.into_iter();
        let packed: Result<_> = values.by_ref().map(|value| pack_owned(w, value)).collect();
        packed.inspect_err(|error| codec::discard(values, error))
    }
}
