//! Opening a checkpoint, and finding what it holds by name.

use std::any::type_name;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::errors::error;
use super::folder::read_manifest;
use super::format::{Content, Entry, Manifest, list};
use super::reader::{Part, check_numbers};
use super::redistribute::{clean_up, parts_of};
use super::{load_array, load_map};
use crate::collective::{agree, agree_after_barrier};
use crate::containers::{Array, Distribution, Key, Map, Set};
use crate::error::{Error, Result};
use crate::protocol::codec::numbers;
use crate::worker::Worker;

/// A checkpoint that [`save`](super::save) has written, ready to be loaded by a job of any size.
///
/// Its files are read as items are asked for, so load all that you need before the next save to its
/// folder. A collective's error is the same on all workers.
///
/// ```
/// # use rankwire::checkpoint::{self, Checkpoint};
/// # let folder = tempfile::tempdir().unwrap();
/// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
/// #     Ok(checkpoint::save(w, &folder, |saver| Ok(saver.value("found", &vec![w.id()])?))?)
/// # }).unwrap();
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// let mut found = Vec::new();
/// if let Some(saved) = Checkpoint::open(w, &folder)? {
///     // This job's workers share out the values of the one that saved.
///     for id in (w.id()..saved.size()).step_by(w.size()) {
///         found.extend(saved.value::<Vec<usize>>("found", id)?);
///     }
/// }
/// # assert_eq!(w.all_reduce(found.len(), |a, b| a + b)?, 3);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    manifest: Manifest,
}

impl Checkpoint {
    /// Collective. Opens the checkpoint of `folder`, and checks the table of each of its files. Returns
    /// `None` if the folder does not exist, or no save to it has finished.
    #[track_caller]
    pub fn open(w: &Worker, folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let folder = folder.as_ref();
        let read = agree(w, (w.id() == 0).then(|| read_manifest(folder)).transpose())?;
        let Some(manifest) = w.broadcast(0, read)? else { return Ok(None) };
        let mut parts = parts_of(w.id(), w.size(), manifest.workers as usize);
        agree(w, parts.try_for_each(|part| Part::open(folder, &manifest, part).map(drop)))?;
        Ok(Some(Self { folder: folder.to_owned(), manifest }))
    }

    /// The number of workers in the job that saved it.
    pub fn size(&self) -> usize {
        self.manifest.workers as usize
    }

    /// Collective. Makes an array with the saved length, layout and cells.
    #[track_caller]
    pub fn array<T>(&self, w: &Worker, name: &str) -> Result<Array<T>>
    where
        T: DeserializeOwned + Default + 'static,
    {
        let (entry, saved) = self.find_array::<T>(w, name)?;
        let array = Array::from_cells(w, saved.len, saved.layout, |cells, indices| {
            // The pages of zeroed memory are first touched as they are filled, while the disk reads on.
            match numbers::zeroed(indices.len() * size_of::<T>()) {
                Some(zeros) => *cells = zeros,
                None => cells.resize_with(indices.len(), T::default),
            }
        })?;
        let filled = load_array::fill(w, self.files(), entry, saved, array);
        filled.map(|()| array).inspect_err(|_| clean_up(w, array.into_local(w)))
    }

    /// Collective. After a barrier, replaces the cells of an array that has the saved length, and any
    /// layout. After an error, some cells may have been replaced.
    #[track_caller]
    pub fn fill_array<T>(&self, w: &Worker, name: &str, array: Array<T>) -> Result<()>
    where
        T: DeserializeOwned + 'static,
    {
        agree_after_barrier(w, || array.state.check(w))?;
        let (entry, saved) = self.find_array::<T>(w, name)?;
        if saved.len != array.len() {
            let (folder, len) = (self.folder.display(), array.len());
            return Err(error(format!(
                "cannot load {entry} from {folder} into an array of {len} cells"
            )));
        }
        load_array::fill(w, self.files(), entry, saved, array)
    }

    /// Collective. Makes a map with the saved entries.
    #[track_caller]
    pub fn map<K: Key, V: DeserializeOwned + 'static>(
        &self,
        w: &Worker,
        name: &str,
    ) -> Result<Map<K, V>> {
        let found = self.find(name).filter(|entry| entry.content == Content::Map);
        agree(w, found.ok_or_else(|| self.lacks("map or set", name)))?;
        let map = Map::new(w)?;
        let filled = load_map::fill(w, self.files(), name, map);
        filled.map(|()| map).inspect_err(|_| clean_up(w, map.into_local(w)))
    }

    /// Collective. Makes a set with the saved keys.
    #[track_caller]
    pub fn set<K: Key>(&self, w: &Worker, name: &str) -> Result<Set<K>> {
        Ok(Set { map: self.map(w, name)? })
    }

    /// Reads the value that the worker `id` saved under `name`. Any worker may read any of them.
    pub fn value<T: DeserializeOwned + 'static>(&self, name: &str, id: usize) -> Result<T> {
        let (folder, size) = (self.folder.display(), self.size());
        if id >= size {
            return Err(error(format!(
                "{folder} has no values of worker {id}: {size} workers saved it"
            )));
        }
        let part = Part::open(&self.folder, &self.manifest, id)?;
        let section =
            part.section(name).filter(|section| section.entry().content == Content::Value);
        let lacks = || {
            let saved = list(part.sections.iter().map(|section| &section.entry));
            error(format!("{folder} has no value {name:?} of worker {id}, which saved {saved}"))
        };
        section.ok_or_else(lacks)?.value()
    }

    fn files(&self) -> (&Path, &Manifest) {
        (&self.folder, &self.manifest)
    }

    fn find(&self, name: &str) -> Option<&Entry> {
        self.manifest.containers.iter().find(|entry| entry.name == name)
    }

    /// Collective. Returns an array's entry and its saved distribution, if its cells can be `T`s.
    #[track_caller]
    fn find_array<T: 'static>(&self, w: &Worker, name: &str) -> Result<(&Entry, Distribution)> {
        let found = match self.find(name) {
            Some(entry @ &Entry { content: Content::Array { len, layout }, .. }) => {
                let saved = Distribution::new(len as usize, layout.into(), self.size());
                check_numbers::<Vec<T>>(entry, &self.folder, type_name::<T>())
                    .map(|()| (entry, saved))
            }
            _ => Err(self.lacks("array", name)),
        };
        agree(w, found)
    }

    fn lacks(&self, kind: &str, name: &str) -> Error {
        let (folder, saved) = (self.folder.display(), list(&self.manifest.containers));
        error(format!("{folder} has no {kind} {name:?}. Its containers are: {saved}"))
    }
}
