//! Filling an array from a checkpoint.

use std::any::type_name;
use std::path::Path;

use serde::de::{DeserializeOwned, IgnoredAny};

use super::format::{Entry, Manifest};
use super::redistribute::{Deliveries, each_chunk};
use crate::call::View;
use crate::containers::{Array, Distribution, Share, Stride};
use crate::error::{BoxError, Result};
use crate::protocol::codec::{CodecError, numbers};
use crate::protocol::message_pack::Decoder;
use crate::worker::Worker;

/// Collective. Replaces the cells of `array` by those of `entry`, which had the distribution `saved`.
#[track_caller]
pub(super) fn fill<T: DeserializeOwned + 'static>(
    w: &Worker,
    checkpoint: (&Path, &Manifest),
    entry: &Entry,
    saved: Distribution,
    array: Array<T>,
) -> Result<()> {
    let (are_numbers, mut gathered) = (entry.numbers.is_some(), Vec::new());
    each_chunk(w, checkpoint, &entry.name, type_name::<T>(), |part, chunk, bytes| {
        let indices = saved.stride_of(part, chunk.first_item, chunk.items());
        let (mut deliveries, mut cells) = (Deliveries::new(), Vec::new());
        for Share { owner, positions, offsets } in array.distribution.shares(indices) {
            let share = if positions.count == chunk.items() {
                bytes
            } else if are_numbers {
                gather_numbers::<T>(bytes, positions, &mut gathered)
            } else {
                if cells.is_empty() {
                    cells = split(bytes, chunk.items())?;
                }
                gathered.clear();
                positions.iter().for_each(|nth| gathered.extend_from_slice(cells[nth]));
                &gathered
            };
            let head = (array, offsets, are_numbers);
            if owner == w.id() {
                store(w, (head, share))?;
            } else {
                deliveries.push(w.call_fallible(owner, store::<T>, View(head, share)));
            }
        }
        Ok(deliveries)
    })
}

/// Copies the numbers at `positions` into `out`.
fn gather_numbers<'a, T>(bytes: &'a [u8], positions: Stride, out: &'a mut Vec<u8>) -> &'a [u8] {
    let width = size_of::<T>();
    let bytes = &bytes[positions.first * width..];
    if positions.step == 1 {
        return &bytes[..positions.count * width];
    }
    out.resize(positions.count * width, 0);
    let numbers = bytes.chunks_exact(width).step_by(positions.step);
    out.chunks_exact_mut(width)
        .zip(numbers)
        .for_each(|(place, number)| place.copy_from_slice(number));
    out
}

/// Cuts a chunk into its `count` encoded cells.
fn split(bytes: &[u8], count: usize) -> Result<Vec<&[u8]>, CodecError> {
    let mut decoder = Decoder::new(bytes);
    let next = |_| {
        let start = *decoder.rest();
        decoder.take::<IgnoredAny>()?;
        Ok(&start[..start.len() - decoder.rest().len()])
    };
    let cells = (0..count).map(next).collect::<Result<_, CodecError>>()?;
    decoder.finish().map(|()| cells)
}

/// Puts encoded cells at these offsets of this worker's own, and returns their number.
fn store<T: DeserializeOwned + 'static>(
    w: &Worker,
    ((array, offsets, are_numbers), bytes): ((Array<T>, Stride, bool), &[u8]),
) -> Result<usize, BoxError> {
    array.try_with_cells(w, |cells| {
        let Some(all) = numbers::bytes_of_mut(cells).filter(|_| are_numbers) else {
            let mut decoder = Decoder::new(bytes);
            for offset in offsets.iter() {
                cells[offset] = decoder.take()?;
            }
            return decoder.finish();
        };
        let width = size_of::<T>();
        let all = &mut all[offsets.first * width..];
        if offsets.step == 1 {
            all[..bytes.len()].copy_from_slice(bytes);
        } else {
            let places = all.chunks_exact_mut(width).step_by(offsets.step);
            places
                .zip(bytes.chunks_exact(width))
                .for_each(|(place, number)| place.copy_from_slice(number));
        }
        Ok(())
    })??;
    Ok(offsets.count)
}
