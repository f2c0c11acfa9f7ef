//! Edits a checkpoint of three workers, and loads it on two. The checksums are mended after most edits,
//! since they would otherwise stop all of them.
#![no_main]

use std::collections::BTreeMap;
use std::fs;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use rankwire::checkpoint::{self, Checkpoint};
use rankwire::containers::{Array, Layout, Map};
use rankwire::{BoxError, Config, Runtime, Worker};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::TempDir;

const HEADER_BYTES: usize = 12;
const TRAILER_BYTES: usize = 16;
/// What an edit may put in the place of a table's text.
const WORDS: [&str; 8] = ["", "f64", "u8", "i128", "é0", "value", "map", "cyclic"];

#[derive(Default, Serialize, Deserialize)]
struct Item {
    text: String,
    outcome: Option<Result<(i128, char), Vec<Item>>>,
    #[serde(with = "rankwire::pod_vec")]
    weights: Vec<u16>,
    #[serde(flatten)]
    rest: BTreeMap<String, f32>,
}

fn item(index: usize) -> Item {
    let outcome = if index.is_multiple_of(2) { Ok((-1, 'ß')) } else { Err(vec![Item::default()]) };
    let rest = [("other".to_owned(), 0.5)].into();
    Item { text: "é".repeat(index), outcome: Some(outcome), weights: vec![7; index], rest }
}

fn save(w: &Worker, folder: &Path) -> Result<(), BoxError> {
    let numbers = Array::new(w, 7, Layout::Cyclic, |index| index as f64)?;
    let (items, map) = (Array::new(w, 5, Layout::Block, item)?, Map::new(w)?);
    map.insert(w, w.id(), w.id().to_string());
    Ok(checkpoint::save(w, folder, |saver| {
        saver.array("numbers", numbers)?;
        saver.array("items", items)?;
        saver.map("map", map)?;
        saver.value("own numbers", &vec![1i16; w.id()])?;
        Ok(saver.value("own item", &item(w.id()))?)
    })?)
}

/// Collective. Reads all that `save` wrote, and returns the number of errors.
fn load(w: &Worker, folder: &Path) -> usize {
    fn array<T: DeserializeOwned + Default + 'static>(
        w: &Worker,
        saved: &Checkpoint,
        name: &str,
    ) -> bool {
        saved.array::<T>(w, name).and_then(|array| array.into_local(w)).is_err()
    }
    let Ok(Some(saved)) = Checkpoint::open(w, folder) else { return 1 };
    let mut errors = vec![
        array::<f64>(w, &saved, "numbers"),
        array::<Item>(w, &saved, "items"),
        saved.map::<usize, String>(w, "map").and_then(|map| map.into_local(w)).is_err(),
    ];
    for id in (w.id()..saved.size()).step_by(w.size()) {
        errors.push(saved.value::<Vec<i16>>("own numbers", id).is_err());
        errors.push(saved.value::<Item>("own item", id).is_err());
    }
    errors.into_iter().filter(|&is_error| is_error).count()
}

/// A manifest or a part, taken apart.
#[derive(Clone)]
struct SavedFile {
    path: PathBuf,
    header: Vec<u8>,
    chunks: Vec<Vec<u8>>,
    table: Value,
}

fn chunks_in(table: &mut Value) -> impl Iterator<Item = &mut Value> {
    let sections = table.get_mut("sections").and_then(Value::as_array_mut).into_iter().flatten();
    sections.flat_map(|section| section["chunks"].as_array_mut().unwrap())
}

impl SavedFile {
    fn read(path: PathBuf) -> Self {
        let bytes = fs::read(&path).unwrap();
        let (header, mut rest) = bytes[..bytes.len() - TRAILER_BYTES].split_at(HEADER_BYTES);
        let len = u64::from_le_bytes(*bytes[bytes.len() - TRAILER_BYTES..].first_chunk().unwrap());
        let mut table = rmp_serde::from_slice(&rest[rest.len() - len as usize..]).unwrap();
        let lengths = chunks_in(&mut table).map(|chunk| chunk["bytes"].as_u64().unwrap() as usize);
        let chunks = lengths.map(|len| rest.split_off(..len).unwrap().to_vec()).collect();
        Self { path, header: header.to_vec(), chunks, table }
    }

    fn mend_chunks(&mut self) {
        for (entry, bytes) in chunks_in(&mut self.table).zip(&self.chunks) {
            (entry["bytes"], entry["crc"]) = (bytes.len().into(), crc32fast::hash(bytes).into());
        }
    }

    fn with_table(&self, table: &[u8]) -> Vec<u8> {
        let len = (table.len() as u64).to_le_bytes();
        let trailer = [&len[..], &crc32fast::hash(table).to_le_bytes()].concat();
        let crc = crc32fast::hash(&trailer).to_le_bytes();
        [&self.header[..], &self.chunks.concat(), table, &trailer, &crc].concat()
    }
}

/// What is edited, which one of those, where, and the new value.
type Edit = (u8, u8, u16, u64);

/// Replaces up to eight bytes by up to eight others.
fn splice(bytes: &mut Vec<u8>, &(kind, _, at, value): &Edit) {
    let start = usize::from(at) % (bytes.len() + 1);
    let (removed, added) = (usize::from(kind >> 2 & 7), usize::from(kind >> 5) + 1);
    let end = bytes.len().min(start + removed);
    bytes.splice(start..end, value.to_le_bytes().into_iter().take(added));
}

fn leaves(table: &mut Value) -> Vec<&mut Value> {
    match table {
        Value::Array(all) => all.iter_mut().flat_map(leaves).collect(),
        Value::Object(all) => all.values_mut().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}

/// Changes a number or a text, in one table or wherever it stands, which keeps the tables consistent.
fn change_leaf(files: &mut [SavedFile], &(kind, file, at, value): &Edit) {
    let mut all = leaves(&mut files[usize::from(file) % files.len()].table);
    let leaf = all.swap_remove(usize::from(at) % all.len());
    let word = WORDS.get(value as usize % (WORDS.len() + 1)).copied();
    let new: Value = if leaf.is_number() { value.into() } else { word.into() };
    let old = std::mem::replace(leaf, new.clone());
    if kind & 4 != 0 {
        let all = files.iter_mut().flat_map(|file| leaves(&mut file.table));
        all.filter(|leaf| **leaf == old).for_each(|leaf| *leaf = new.clone());
    }
}

fn write_edited(mut files: Vec<SavedFile>, edits: &[Edit]) {
    let of_kind = |kind| edits.iter().filter(move |edit| edit.0 % 4 == kind);
    for edit in of_kind(0) {
        let mut chunks = Vec::from_iter(files.iter_mut().flat_map(|file| &mut file.chunks));
        splice(chunks.swap_remove(usize::from(edit.1) % chunks.len()), edit);
    }
    files.iter_mut().for_each(SavedFile::mend_chunks);
    of_kind(1).for_each(|edit| change_leaf(&mut files, edit));
    for (nth, file) in files.iter().enumerate() {
        let is_here = |edit: &&Edit| usize::from(edit.1) % files.len() == nth;
        let mut table = rmp_serde::to_vec(&file.table).unwrap();
        of_kind(2).filter(is_here).for_each(|edit| splice(&mut table, edit));
        let mut bytes = file.with_table(&table);
        of_kind(3).filter(is_here).for_each(|edit| splice(&mut bytes, edit));
        // On ext4, emptying a file waits for the disk.
        fs::remove_file(&file.path).unwrap();
        fs::write(&file.path, bytes).unwrap();
    }
}

struct Fixture {
    folder: TempDir,
    files: Vec<SavedFile>,
    runtime: Runtime,
}

impl Fixture {
    fn new() -> Self {
        let (folder, config) = (TempDir::new().unwrap(), Config::new().standalone());
        rankwire::run(config.clone().workers(3), |w| save(w, folder.path())).unwrap();
        let paths_in = |folder: &Path| fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
        let parts = paths_in(folder.path()).find(|path| path.is_dir()).unwrap();
        let mut paths = Vec::from_iter(paths_in(&parts));
        paths.push(folder.path().join("rankwire-manifest"));
        paths.sort();
        let files = paths.into_iter().map(SavedFile::read).collect();
        let runtime = Runtime::init(config.workers(2).memory_limit(64 << 20)).unwrap();
        let fixture = Self { folder, files, runtime };
        assert_eq!(fixture.load_edited(&[]), 0, "the unedited checkpoint must load");
        fixture
    }

    /// Returns the number of errors.
    fn load_edited(&self, edits: &[Edit]) -> usize {
        write_edited(self.files.clone(), edits);
        let load_as = |index| self.runtime.attach(index, |w| Ok(load(w, self.folder.path())));
        std::thread::scope(|scope| {
            let other = scope.spawn(|| load_as(1));
            load_as(0).unwrap() + other.join().unwrap().unwrap()
        })
    }
}

thread_local! {
    /// libFuzzer ends with `exit`, when other thread-local values may be gone already.
    static FIXTURE: ManuallyDrop<Fixture> = ManuallyDrop::new(Fixture::new());
}

libfuzzer_sys::fuzz_target!(|edits: Vec<Edit>| {
    FIXTURE.with(|fixture| fixture.load_edited(&edits));
});
