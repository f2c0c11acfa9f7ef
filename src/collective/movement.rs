//! Collectives that move values. Each is encoded once, and relayed as bytes.

use std::any::type_name;
use std::panic::Location;

use super::Team;
use super::exchange::{Exchange, Operation, Plan, conclude};
use super::guard::CollectiveGuard;
use super::reduction::Reduce;
use crate::call::{Wire, cannot_decode, cannot_encode};
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::Awaited;
use crate::protocol::butterfly::{Butterfly, Step};
use crate::protocol::codec::{self, Bytes, CodecError};
use crate::worker::Worker;

/// The parcels held here, each with the member that it is for.
struct Scatter(Vec<(usize, Bytes)>);

impl Plan for Scatter {
    fn write(
        &mut self,
        butterfly: Butterfly,
        step: Step,
        letter: &mut Vec<u8>,
    ) -> Result<(), CodecError> {
        let leaving: Vec<_> =
            self.0.extract_if(.., |(to, _)| butterfly.forwards(step, *to)).collect();
        codec::encode(&leaving, letter)
    }

    fn read(&mut self, _: Step, _: bool, letter: &[u8]) -> Result<(), CodecError> {
        self.0.append(&mut codec::from_bytes(letter)?);
        Ok(())
    }
}

/// Also proves that the value can be decoded, while an error can still reach every member.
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

pub(super) fn misuse(w: &Worker, what: &str) -> Error {
    Error::new(ErrorKind::Usage, format!("{} {what}", w.name()))
}

impl Team {
    /// As [`Worker::gather`].
    #[track_caller]
    pub fn gather<T: Wire>(&self, w: &Worker, root: usize, value: T) -> Result<Option<Vec<T>>> {
        self.member(root);
        conclude(w, self.collect(w, Operation::Gather, Some(root), value)?)
    }

    /// As [`Worker::all_gather`].
    #[track_caller]
    pub fn all_gather<T: Wire>(&self, w: &Worker, value: T) -> Result<Vec<T>> {
        let values = self.collect(w, Operation::AllGather, None, value)?;
        conclude(w, values.expect("without a root, every member gets the values"))
    }

    #[track_caller]
    pub(super) fn collect<T: Wire>(
        &self,
        w: &Worker,
        operation: Operation,
        root: Option<usize>,
        value: T,
    ) -> Result<Option<Vec<T>>> {
        let mut exchange = Exchange::new(w, self, operation, root.unwrap_or(0) as u64).of::<T>();
        let join = |mut first: Bytes, second: Bytes| {
            first.0.extend(second.0);
            first
        };
        let mut plan = Reduce::trusted(exchange.accept(pack_owned(w, value)), root, join);
        exchange.run(&mut plan)?;
        let Some(Bytes(all)) = plan.value else { return Ok(None) };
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
        let mut exchange = Exchange::new(w, self, Operation::Scatter, root as u64).of::<T>();
        let mut plan = Scatter(Vec::new());
        if self.index() == root {
            let parcels =
                exchange.accept(self.pack_for_each(w, "scatter", values.unwrap_or_default()));
            plan.0.extend(parcels.into_iter().enumerate());
        }
        exchange.run(&mut plan)?;
        let (_, Bytes(mine)) = plan.0.pop().expect("each member is left with its own parcel");
        conclude(w, unpack(w, &mine)?)
    }

    /// As [`Worker::all_to_all`].
    #[track_caller]
    pub fn all_to_all<T: Wire>(&self, w: &Worker, values: Vec<T>) -> Result<Vec<T>> {
        self.check_entry(w)?;
        let site = Location::caller();
        let _guard = CollectiveGuard::enter(w, || self.meeting(Operation::AllToAll, site));
        // The butterfly only checks that all agree. Relaying the data would multiply its volume.
        let mut exchange = Exchange::new(w, self, Operation::AllToAll, 0).of::<T>();
        let mut parcels = exchange.accept(self.pack_for_each(w, "all_to_all", values));
        exchange.run(&mut ())?;

        let name = Operation::AllToAll.name();
        let others = (1..self.size()).map(|step| (self.index() + step) % self.size());
        let mut missing = std::collections::HashMap::new();
        for index in others {
            let Bytes(parcel) = std::mem::take(&mut parcels[index]);
            w.send_message(self.member(index), |letter| letter.extend(parcel));
            missing.insert(self.member(index), index);
        }
        while let Some(&peer) = missing.keys().next() {
            let awaited = Awaited::Collective(name, Some(peer));
            let (from, parcel) = w.recv_message(
                awaited,
                |from| missing.contains_key(&from),
                |from, letter| (from, letter.to_vec()),
            )?;
            parcels[missing.remove(&from).expect("it was missing")] = Bytes(parcel);
        }
        w.flush_messages(name)?;
        conclude(
            w,
            parcels.into_iter().map(|Bytes(parcel)| unpack(w, &parcel)).collect::<Result<_>>()?,
        )
    }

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
            return Err(misuse(w, &what));
        }
        let mut values = values.into_iter();
        let parcels: Result<_> = values.by_ref().map(|value| pack_owned(w, value)).collect();
        parcels.inspect_err(|error| codec::discard(values, error))
    }
}
