//! Filling a map from a checkpoint. Owners are found anew, so the hash of the job that saved it is of no
//! account.

use std::any::type_name;
use std::path::Path;

use serde::de::{DeserializeOwned, IgnoredAny};

use super::format::Manifest;
use super::redistribute::{Deliveries, each_chunk};
use crate::call::View;
use crate::containers::{Key, Map};
use crate::error::{BoxError, Result};
use crate::protocol::message_pack::Decoder;
use crate::worker::Worker;

/// Collective. Adds the entries that were saved as `name` to `map`.
#[track_caller]
pub(super) fn fill<K: Key, V: DeserializeOwned + 'static>(
    w: &Worker,
    checkpoint: (&Path, &Manifest),
    name: &str,
    map: Map<K, V>,
) -> Result<()> {
    each_chunk(w, checkpoint, name, type_name::<Map<K, V>>(), |_, chunk, bytes| {
        let (mut decoder, mut by_owner) = (Decoder::new(bytes), vec![Vec::new(); w.size()]);
        for _ in 0..chunk.items() {
            let start = *decoder.rest();
            let owner = map.owner(w, &decoder.take()?);
            decoder.take::<IgnoredAny>()?;
            by_owner[owner].extend_from_slice(&start[..start.len() - decoder.rest().len()]);
        }
        decoder.finish()?;
        let shares = by_owner.iter().enumerate().filter(|(_, entries)| !entries.is_empty());
        let send = |(owner, entries): (usize, &Vec<u8>)| {
            w.call_fallible(owner, store::<K, V>, View(map, &entries[..]))
        };
        Ok(Deliveries::from_iter(shares.map(send)))
    })
}

/// Adds encoded entries to this worker's own, and returns their number.
fn store<K: Key, V: DeserializeOwned + 'static>(
    w: &Worker,
    (map, bytes): (Map<K, V>, &[u8]),
) -> Result<usize, BoxError> {
    map.state.try_with(w, |table| {
        let (mut decoder, mut count) = (Decoder::new(bytes), 0);
        while !decoder.rest().is_empty() {
            table.insert(decoder.take()?, decoder.take()?);
            count += 1;
        }
        Ok(count)
    })?
}
