//! Loading a container into a job of any size: each worker reads an equal share of the chunks, and sends
//! their items to the new owners, still encoded.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;

use super::format::Manifest;
use super::reader::{Part, PlacedChunk};
use crate::call::Reply;
use crate::collective::agree;
use crate::error::{BoxError, Result};
use crate::worker::Worker;

/// The most chunks whose items a worker has sent, and their owners have not yet stored. With several, it
/// reads on while an owner waits for the disk.
const MAX_CHUNKS_UNDER_WAY: usize = 8;

/// The parts that the worker `id` of `size` reads from. With as many workers as parts, it is its own.
pub(super) fn parts_of(id: usize, size: usize, parts: usize) -> Range<usize> {
    id * parts / size..((id + 1) * parts).div_ceil(size)
}

/// The worker of `size` that reads the `nth` of a part's `chunks`.
fn reader_of(part: usize, nth: usize, chunks: usize, size: usize, parts: usize) -> usize {
    let [part, nth, chunks, size, parts] = [part, nth, chunks, size, parts].map(|n| n as u128);
    ((part * chunks + nth) * size / (parts * chunks)) as usize
}

/// The replies to the calls that carry a chunk's items. Each has the number of items that were stored, so
/// that no error of the program's earlier sends takes its place.
pub(super) type Deliveries = Vec<Reply<usize>>;

/// Collective. Passes `deliver` each chunk of the container `name` that this worker is to read, with the
/// number of its part. `type_name` is for its errors.
#[track_caller]
pub(super) fn each_chunk(
    w: &Worker,
    (folder, manifest): (&Path, &Manifest),
    name: &str,
    type_name: &str,
    mut deliver: impl FnMut(usize, PlacedChunk, &[u8]) -> Result<Deliveries, BoxError>,
) -> Result<()> {
    let (parts, mut bytes) = (manifest.workers as usize, Vec::new());
    let own = parts_of(w.id(), w.size(), parts).try_for_each(|number| {
        let part = Part::open(folder, manifest, number)?;
        let section = part.section(name).expect("it has the manifest's containers");
        let wait = |deliveries: Deliveries| {
            let stored = deliveries.into_iter().try_for_each(|reply| reply.wait().map(drop));
            stored.map_err(|cause| section.cannot_load(type_name, cause))
        };
        let (count, mut under_way) = (section.chunks().len(), VecDeque::new());
        for (nth, chunk) in section.chunks().enumerate() {
            if reader_of(number, nth, count, w.size(), parts) != w.id() {
                continue;
            }
            section.read(chunk, &mut bytes)?;
            let sent = deliver(number, chunk, &bytes)
                .map_err(|cause| section.cannot_load(type_name, cause))?;
            w.metrics().pieces.add(1);
            w.flush();
            w.poll();
            under_way.push_back(sent);
            if under_way.len() == MAX_CHUNKS_UNDER_WAY {
                under_way.pop_front().into_iter().try_for_each(wait)?;
            }
        }
        under_way.into_iter().try_for_each(wait)
    });
    // After an error, some calls may still be under way.
    agree(w, own).inspect_err(|_| clean_up(w, w.barrier()))
}

/// Takes the result of a barrier that follows an error which all workers have. The barrier's own error is
/// that of one worker's send, and is kept for its next wait.
pub(super) fn clean_up<T>(w: &Worker, outcome: Result<T>) {
    outcome.err().into_iter().for_each(|error| w.defer(error));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reader_of_each_chunk_opens_its_part() {
        for (size, parts) in (1..12).flat_map(|size| (1..12).map(move |parts| (size, parts))) {
            for (part, chunks) in
                (0..parts).flat_map(|part| (1..15).map(move |chunks| (part, chunks)))
            {
                for nth in 0..chunks {
                    let reader = reader_of(part, nth, chunks, size, parts);
                    assert!(reader < size && parts_of(reader, size, parts).contains(&part));
                    assert!(size != parts || reader == part);
                }
            }
        }
    }
}
