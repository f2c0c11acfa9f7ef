//! Reading one part: checking its table against the manifest, and its chunks against their checksums.

use std::any::type_name;
use std::fmt::Display;
use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use super::errors::{damaged, error};
use super::file::{HEADER_BYTES, PART, SavedFile};
use super::folder::part_path;
use super::format::{CHUNK_BYTES, Chunk, Content, Entry, Manifest, PartTable, Section};
use crate::containers::Distribution;
use crate::error::{Error, Result};
use crate::protocol::codec::numbers;
use crate::protocol::message_pack::Decoder;

/// A part whose table fits its size and its manifest. So none of its counts exceeds its bytes.
pub(super) struct Part {
    file: SavedFile,
    pub sections: Vec<Section>,
}

/// A chunk, and where it lies.
#[derive(Clone, Copy)]
pub(super) struct PlacedChunk {
    offset: u64,
    chunk: Chunk,
    /// The number of items in the section's earlier chunks.
    pub first_item: usize,
}

impl PlacedChunk {
    pub fn items(self) -> usize {
        self.chunk.items as usize
    }
}

/// One section of a part.
#[derive(Clone, Copy)]
pub(super) struct SectionReader<'a> {
    file: &'a SavedFile,
    section: &'a Section,
    offset: u64,
}

/// Adds counts up, and stops at the greatest, which is no file's size.
fn total(section: &Section, count: fn(&Chunk) -> u64) -> u64 {
    section.chunks.iter().map(count).fold(0, u64::saturating_add)
}

impl Part {
    pub fn open(folder: &Path, manifest: &Manifest, worker: usize) -> Result<Self> {
        let (file, table) =
            SavedFile::open::<PartTable>(part_path(folder, manifest.id, worker), PART)?;
        let PartTable { id, worker: writer, sections } = table;
        if (id, writer as usize) != (manifest.id, worker) {
            let whose = if id == manifest.id { "this" } else { "another" };
            return Err(error(format!(
                "{} is in the wrong place: it is the part of worker {writer} in {whose} save. Copy a \
                 checkpoint's folder as a whole.",
                file.path.display()
            )));
        }
        let bytes =
            sections.iter().map(|it| total(it, |chunk| chunk.bytes)).fold(0, u64::saturating_add);
        if bytes != file.data_bytes {
            let why = format_args!(
                "it has {} bytes of data, and its table lists {bytes}",
                file.data_bytes
            );
            return Err(damaged(&file.path, why));
        }
        let containers =
            sections.iter().map(|it| &it.entry).filter(|it| it.content != Content::Value);
        if !containers.eq(&manifest.containers)
            || !sections.iter().all(|section| has_right_counts(section, manifest, worker))
        {
            return Err(damaged(
                &file.path,
                "its table does not fit the manifest, or its own data",
            ));
        }
        Ok(Self { file, sections })
    }

    pub fn section(&self, name: &str) -> Option<SectionReader<'_>> {
        let nth = self.sections.iter().position(|section| section.entry.name == name)?;
        let before: u64 =
            self.sections[..nth].iter().map(|it| total(it, |chunk| chunk.bytes)).sum();
        Some(SectionReader {
            file: &self.file,
            section: &self.sections[nth],
            offset: HEADER_BYTES + before,
        })
    }
}

fn has_right_counts(section: &Section, manifest: &Manifest, worker: usize) -> bool {
    let Entry { name, content, numbers } = &section.entry;
    let fits = |chunk: &Chunk| match numbers {
        Some(numbers) => {
            let bits = numbers.get(1..).and_then(|bits| bits.parse::<u64>().ok());
            bits.and_then(|bits| chunk.items.checked_mul(bits / 8)) == Some(chunk.bytes)
        }
        None => true,
    };
    let has_all = match *content {
        Content::Array { len, layout } => {
            let saved = Distribution::new(len as usize, layout.into(), manifest.workers as usize);
            saved.indices_of(worker).len() as u64 == total(section, |chunk| chunk.items)
        }
        Content::Map => true,
        Content::Value => manifest.containers.iter().all(|container| container.name != *name),
    };
    let is_cut_anywhere = numbers.is_some() || *content == Content::Value;
    let most = if is_cut_anywhere { CHUNK_BYTES as u64 } else { u64::MAX };
    has_all
        && section
            .chunks
            .iter()
            .all(|chunk| (chunk.items..=most).contains(&chunk.bytes) && fits(chunk))
}

/// Fails if `entry` holds numbers as they are, and `V` is not a `Vec` of those.
pub(super) fn check_numbers<V: 'static>(entry: &Entry, path: &Path, asked: &str) -> Result<()> {
    match entry.numbers.as_deref() {
        Some(saved) if Some(saved) != numbers::item_name::<V>() => Err(error(format!(
            "cannot load {entry} from {} as {asked}: it holds numbers of the type {saved}. Load those, and \
             convert them.",
            path.display()
        ))),
        _ => Ok(()),
    }
}

impl<'a> SectionReader<'a> {
    pub fn entry(self) -> &'a Entry {
        &self.section.entry
    }

    pub fn chunks(self) -> impl ExactSizeIterator<Item = PlacedChunk> + 'a {
        let (mut offset, mut first_item) = (self.offset, 0);
        self.section.chunks.iter().map(move |&chunk| {
            let placed = PlacedChunk { offset, chunk, first_item };
            (offset, first_item) = (offset + chunk.bytes, first_item + placed.items());
            placed
        })
    }

    /// Replaces what `bytes` holds by a chunk.
    pub fn read(self, placed: PlacedChunk, bytes: &mut Vec<u8>) -> Result<()> {
        self.file.make_room(bytes, placed.chunk.bytes)?;
        bytes.resize(placed.chunk.bytes as usize, 0);
        self.file.read_checked(placed.offset, bytes, placed.chunk.crc)
    }

    /// The error for bytes that have the right checksum, but are not of the type that was asked for.
    #[cold]
    pub fn cannot_load(self, type_name: &str, cause: impl Display) -> Error {
        let (entry, path) = (self.entry(), self.file.path.display());
        error(format!(
            "cannot load {entry} from {path} as {type_name}: {cause}. Load it with the type that saved it."
        ))
    }

    /// Reads a section that holds one value.
    pub fn value<T: DeserializeOwned + 'static>(self) -> Result<T> {
        check_numbers::<T>(self.entry(), &self.file.path, type_name::<T>())?;
        if self.entry().numbers.is_some() {
            return self.numbers();
        }
        let mut stream = Stream {
            section: self,
            chunks: self.chunks(),
            piece: Default::default(),
            failure: None,
        };
        let mut decoder = Decoder::new(&mut stream);
        let value = decoder.take().and_then(|value| decoder.finish().map(|()| value));
        value.map_err(|cause| {
            stream.failure.unwrap_or_else(|| self.cannot_load(type_name::<T>(), cause))
        })
    }

    /// Reads a `Vec` of numbers, straight into its memory.
    fn numbers<T: 'static>(self) -> Result<T> {
        let bytes = total(self.section, |chunk| chunk.bytes);
        self.file.make_room(&mut Vec::new(), bytes)?;
        let mut numbers = numbers::zeroed(bytes as usize).expect("its type has been checked");
        let all = numbers::bytes_of_mut(&mut numbers).expect("its type has been checked");
        for PlacedChunk { offset, chunk, .. } in self.chunks() {
            let place = &mut all[(offset - self.offset) as usize..][..chunk.bytes as usize];
            self.file.read_checked(offset, place, chunk.crc)?;
        }
        Ok(numbers)
    }
}

/// A section's chunks as one stream. It gives no byte before its chunk has been checked.
struct Stream<'a, I> {
    section: SectionReader<'a>,
    chunks: I,
    piece: io::Cursor<Vec<u8>>,
    /// The file's error, which the decoder would reduce to its own words.
    failure: Option<Error>,
}

impl<I: Iterator<Item = PlacedChunk>> Read for Stream<'_, I> {
    #[inline]
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.failure.is_none()
            && self.piece.position() == self.piece.get_ref().len() as u64
            && let Some(chunk) = self.chunks.next()
        {
            self.failure = self.section.read(chunk, self.piece.get_mut()).err();
            self.piece.set_position(0);
        }
        match &self.failure {
            Some(failure) => Err(io::Error::other(failure.clone())),
            None => self.piece.read(bytes),
        }
    }
}
