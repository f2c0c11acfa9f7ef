//! Writing one worker's part, chunk by chunk.

use std::io::{self, Write};
use std::mem;
use std::path::PathBuf;

use serde::Serialize;

use super::file::{NewFile, PART};
use super::format::{CHUNK_BYTES, Chunk, Entry, PartTable, Section};
use crate::call::cannot_encode;
use crate::error::{Error, Result};
use crate::protocol::codec::CodecError;
use crate::protocol::message_pack;
use crate::worker::Worker;

/// A part that is being written. Chunks go to the section that was begun last.
pub(super) struct PartWriter<'a> {
    w: &'a Worker,
    file: NewFile,
    table: PartTable,
}

impl<'a> PartWriter<'a> {
    pub fn create(w: &'a Worker, path: PathBuf, id: u64) -> Result<Self> {
        let table = PartTable { id, worker: w.id() as u32, sections: Vec::new() };
        Ok(Self { w, file: NewFile::create(path, PART)?, table })
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.table.sections.iter().map(|section| &section.entry)
    }

    pub fn begin(&mut self, entry: Entry) {
        self.table.sections.push(Section { entry, chunks: Vec::new() });
    }

    /// Writes a chunk, unless it is empty.
    fn write_chunk(&mut self, bytes: &[u8], items: usize) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let chunk =
            Chunk { bytes: bytes.len() as u64, items: items as u64, crc: crc32fast::hash(bytes) };
        self.table.sections.last_mut().expect("one has been begun").chunks.push(chunk);
        self.w.metrics().pieces.add(1);
        self.file.write(bytes)
    }

    /// Writes numbers of `width` bytes as they are.
    pub fn write_numbers(&mut self, bytes: &[u8], width: usize) -> Result<()> {
        bytes.chunks(CHUNK_BYTES).try_for_each(|chunk| self.write_chunk(chunk, chunk.len() / width))
    }

    /// Writes items, which `encode` appends to a chunk. `type_name` is for its errors.
    pub fn write_items<T>(
        &mut self,
        type_name: &str,
        items: impl Iterator<Item = T>,
        encode: impl Fn(T, &mut Vec<u8>) -> Result<(), CodecError>,
    ) -> Result<()> {
        let (mut chunk, mut count) = (Vec::new(), 0);
        for item in items {
            encode(item, &mut chunk).map_err(|error| cannot_encode(self.w, type_name, error))?;
            count += 1;
            if chunk.len() >= CHUNK_BYTES {
                self.write_chunk(&chunk, mem::take(&mut count))?;
                chunk.clear();
            }
        }
        self.write_chunk(&chunk, count)
    }

    /// Writes one value of any size, in pieces.
    pub fn write_value<T: Serialize>(&mut self, value: &T) -> Result<()> {
        let mut pieces = Pieces { part: self, piece: Vec::new(), failure: None };
        let encoded = message_pack::encode(value, &mut pieces);
        let Pieces { piece, failure, .. } = pieces;
        encoded.map_err(|error| {
            failure.unwrap_or_else(|| cannot_encode(self.w, std::any::type_name::<T>(), error))
        })?;
        self.write_chunk(&piece, 0)
    }

    pub fn finish(self) -> Result<()> {
        self.file.finish(&self.table)
    }
}

/// Cuts a stream into chunks.
struct Pieces<'p, 'a> {
    part: &'p mut PartWriter<'a>,
    piece: Vec<u8>,
    /// The file's error, which the encoder would reduce to its own words.
    failure: Option<Error>,
}

impl Write for Pieces<'_, '_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.piece.len() == CHUNK_BYTES {
            let written = self.part.write_chunk(&self.piece, 0);
            written.map_err(|error| io::Error::other(self.failure.insert(error).clone()))?;
            self.piece.clear();
        }
        self.piece.write(&bytes[..bytes.len().min(CHUNK_BYTES - self.piece.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
