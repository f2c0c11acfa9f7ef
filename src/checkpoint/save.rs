//! Saving: the collective, and what a worker puts into its part.

use std::any::type_name;
use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::folder::{Draft, part_path};
use super::format::{Content, Entry, list};
use super::writer::PartWriter;
use crate::collective::{agree, agree_after_barrier};
use crate::containers::{Array, Key, Map, Set};
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::protocol::codec::numbers;
use crate::protocol::message_pack;
use crate::worker::Worker;

/// Collective. After a barrier, saves what `write` gives its [`Saver`] as the checkpoint of `folder`, in
/// place of the last one. It creates the folder if need be.
///
/// When it returns `Ok`, the checkpoint is on the disk. Otherwise all workers get the same error. After an
/// error or a crash, the folder has one whole checkpoint: the last one, or this one.
///
/// `write` must not wait. All workers must save the same containers in the same order.
#[track_caller]
pub fn save(
    w: &Worker,
    folder: impl AsRef<Path>,
    write: impl FnOnce(&mut Saver<'_>) -> Result<(), BoxError>,
) -> Result<()> {
    let folder = folder.as_ref();
    let draft = agree_after_barrier(w, || (w.id() == 0).then(|| Draft::begin(folder)).transpose())?;
    let id = w.broadcast(0, draft.as_ref().map(|draft| draft.id))?;

    let written = write_part(w, folder, id, write).map_err(|cause| {
        let context = format_args!("{} cannot save to {}", w.name(), folder.display());
        Error::wrap(ErrorKind::Checkpoint, context, cause)
    });
    let containers = agree(w, written)?;
    let first = w.broadcast(0, draft.as_ref().map(|_| containers.clone()))?;
    agree(w, check_same(w, &containers, &first))?;
    agree(w, draft.map_or(Ok(()), |draft| draft.commit(w.size(), containers)))
}

/// Writes this worker's part, and returns its containers.
fn write_part(
    w: &Worker,
    folder: &Path,
    id: u64,
    write: impl FnOnce(&mut Saver<'_>) -> Result<(), BoxError>,
) -> Result<Vec<Entry>, BoxError> {
    let part = PartWriter::create(w, part_path(folder, id, w.id()), id)?;
    let mut saver = Saver { w, part: Ok(part) };
    write(&mut saver)?;
    let part = saver.part?;
    let containers =
        part.entries().filter(|entry| entry.content != Content::Value).cloned().collect();
    part.finish()?;
    Ok(containers)
}

fn check_same(w: &Worker, own: &[Entry], first: &[Entry]) -> Result<()> {
    if own == first {
        return Ok(());
    }
    let (name, own, first) = (w.name(), list(own), list(first));
    let message = format!(
        "all workers must save the same containers in the same order, but worker 0 saves {first}, and \
         {name} saves {own}"
    );
    Err(Error::new(ErrorKind::Mismatch, message))
}

/// One worker's part of a checkpoint, inside [`save`]. Each name may be used once.
///
/// Items may be of any serde type, those that need [`SelfDescribing`](crate::SelfDescribing) included,
/// and have its limits. Nothing checks that a type can read what it writes. After an error the save fails, even if the error is ignored.
///
/// ```
/// # use rankwire::containers::Counter;
/// # let folder = tempfile::tempdir().unwrap();
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// let (words, lines_read) = (Counter::<String>::new(w)?, 10 * w.id());
/// rankwire::checkpoint::save(w, &folder, |saver| {
///     saver.map("words", words)?;
///     Ok(saver.value("lines read", &lines_read)?)
/// })?;
/// # Ok(()) }).unwrap();
/// ```
pub struct Saver<'a> {
    w: &'a Worker,
    /// The part, or its first error.
    part: Result<PartWriter<'a>>,
}

impl<'a> Saver<'a> {
    /// Saves an array.
    pub fn array<T: Serialize + 'static>(&mut self, name: &str, array: Array<T>) -> Result<()> {
        let content =
            Content::Array { len: array.len() as u64, layout: array.distribution.layout.into() };
        let w = self.w;
        self.add(Entry::new::<Vec<T>>(name, content), |part| {
            array.try_with_cells(w, |cells| match numbers::bytes_of(cells) {
                Some(bytes) => part.write_numbers(bytes, size_of::<T>()),
                None => part.write_items(type_name::<T>(), cells.iter(), |cell, out| {
                    message_pack::encode(cell, out)
                }),
            })?
        })
    }

    /// Saves a map.
    pub fn map<K: Key, V: Serialize + 'static>(
        &mut self,
        name: &str,
        map: Map<K, V>,
    ) -> Result<()> {
        let w = self.w;
        self.add(Entry::new::<Map<K, V>>(name, Content::Map), |part| {
            map.state.try_with(w, |table| {
                part.write_items(type_name::<(K, V)>(), table.iter(), |(key, value), out| {
                    message_pack::encode(key, &mut *out)?;
                    message_pack::encode(value, out)
                })
            })?
        })
    }

    /// Saves a set.
    pub fn set<K: Key>(&mut self, name: &str, set: Set<K>) -> Result<()> {
        self.map(name, set.map)
    }

    /// Saves a value of this worker's own, which is later found by its name and this worker's id. Other
    /// workers need not save one. A `Vec` of numbers is written as it lies in memory.
    pub fn value<T: Serialize + 'static>(&mut self, name: &str, value: &T) -> Result<()> {
        self.add(Entry::new::<T>(name, Content::Value), |part| {
            match numbers::bytes_of(value).zip(numbers::item_bytes::<T>()) {
                Some((bytes, width)) => part.write_numbers(bytes, width),
                None => part.write_value(value),
            }
        })
    }

    fn add(
        &mut self,
        entry: Entry,
        write: impl FnOnce(&mut PartWriter<'a>) -> Result<()>,
    ) -> Result<()> {
        // The error stays in the part's place if `write` panics, and the program catches that.
        let unfinished = Error::new(ErrorKind::Checkpoint, format!("saving {entry} has panicked"));
        self.part = std::mem::replace(&mut self.part, Err(unfinished)).and_then(|mut part| {
            if part.entries().any(|earlier| earlier.name == entry.name) {
                let message =
                    format!("the name {:?} is used twice. Give each item its own.", entry.name);
                return Err(Error::new(ErrorKind::Usage, message));
            }
            part.begin(entry);
            write(&mut part).map(|()| part)
        });
        self.part.as_ref().map(drop).map_err(Error::clone)
    }
}

impl fmt::Debug for Saver<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saver").finish_non_exhaustive()
    }
}
