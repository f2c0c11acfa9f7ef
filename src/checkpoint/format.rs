//! The tables in a checkpoint's files. **These types are a stored format**: every later release must read
//! what they wrote, and `docs/checkpoints.md` describes them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::containers::Layout;
use crate::protocol::codec::numbers;

/// The size at which a chunk is full. A chunk of a container ends with the item that fills it.
pub(super) const CHUNK_BYTES: usize = 1 << 20;

/// The table of the manifest, the one file that says which parts are the checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// A random number. It names the folder of the parts, and each part repeats it.
    pub id: u64,
    /// The number of parts: one for each worker that saved.
    pub workers: u32,
    /// The containers, which every part has in this order.
    pub containers: Vec<Entry>,
}

/// The table of one worker's part.
#[derive(Serialize, Deserialize)]
pub(super) struct PartTable {
    pub id: u64,
    pub worker: u32,
    /// The sections in the order of their bytes, which have no gaps.
    pub sections: Vec<Section>,
}

/// What was saved under a name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub name: String,
    pub content: Content,
    /// The type of the numbers, such as `f64`, if they are stored as they are. Otherwise the bytes are
    /// MessagePack.
    pub numbers: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Content {
    Array {
        len: u64,
        layout: StoredLayout,
    },
    /// A map, or a set, whose values are nil.
    Map,
    Value,
}

/// A [`Layout`], under names that no change to that type can alter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum StoredLayout {
    Block,
    Cyclic,
}

impl From<Layout> for StoredLayout {
    fn from(layout: Layout) -> Self {
        match layout {
            Layout::Block => Self::Block,
            Layout::Cyclic => Self::Cyclic,
        }
    }
}

impl From<StoredLayout> for Layout {
    fn from(layout: StoredLayout) -> Self {
        match layout {
            StoredLayout::Block => Self::Block,
            StoredLayout::Cyclic => Self::Cyclic,
        }
    }
}

/// One worker's share of an entry.
#[derive(Serialize, Deserialize)]
pub(super) struct Section {
    pub entry: Entry,
    pub chunks: Vec<Chunk>,
}

/// Some bytes with a checksum.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Chunk {
    pub bytes: u64,
    /// The number of its cells, entries or numbers. It is 0 for a piece of a MessagePack value.
    pub items: u64,
    pub crc: u32,
}

impl Entry {
    /// `V` is the type that the items have in memory, such as the `Vec` of an array's cells.
    pub fn new<V: 'static>(name: &str, content: Content) -> Self {
        Self {
            name: name.to_owned(),
            content,
            numbers: numbers::item_name::<V>().map(str::to_owned),
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.content {
            Content::Array { len, .. } => write!(f, "the array {:?} of {len} cells", self.name),
            Content::Map => write!(f, "the map or set {:?}", self.name),
            Content::Value => write!(f, "the value {:?}", self.name),
        }
    }
}

/// Names some entries, for a message.
pub(super) fn list<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> String {
    let names = Vec::from_iter(entries.into_iter().map(Entry::to_string));
    if names.is_empty() { "nothing".to_owned() } else { names.join(", ") }
}
