//! What the tests save, and the check of it. The checkpoint in `version-1/` holds this too, so what is
//! here must never change.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::Ipv4Addr;
use std::path::Path;

use rankwire::Worker;
use rankwire::checkpoint::{self, Checkpoint};
use rankwire::containers::{Array, Layout, Map, Set};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::common::Outcome;

/// The numbers that decide all contents.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    pub generation: u32,
    /// The length of the arrays of numbers.
    pub numbers: usize,
    /// The length of the other containers.
    pub items: usize,
    /// The bytes of text in an item.
    pub text: usize,
}

pub const SMALL: Contents = Contents { generation: 1, numbers: 7, items: 4, text: 2 };

/// A type with each form that serde has.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Item {
    text: String,
    shape: Shape,
    wide: (i128, f32, char, (), Ipv4AddrOrNone),
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<i8>,
    #[serde(with = "rankwire::pod_vec")]
    weights: Vec<u16>,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Ipv4AddrOrNone(Option<Ipv4Addr>);

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
enum Shape {
    #[default]
    Point,
    Circle(f64),
    Line(u8, u8),
    Box {
        open: bool,
    },
}

impl Contents {
    fn number(self, index: usize) -> f64 {
        index as f64 / 3.0 + f64::from(self.generation)
    }

    fn count(self, index: usize) -> usize {
        index * index + self.generation as usize
    }

    fn key(self, index: usize) -> (String, u32) {
        (format!("key {index}"), self.generation)
    }

    fn item(self, index: usize) -> Item {
        let shapes =
            [Shape::Point, Shape::Circle(0.1), Shape::Line(1, 2), Shape::Box { open: true }];
        let host = index.is_multiple_of(2).then_some(Ipv4Addr::LOCALHOST);
        Item {
            text: "é".repeat(self.text / 2),
            shape: shapes.into_iter().nth(index % 4).unwrap(),
            wide: (i128::MIN + index as i128, 0.1, 'ß', (), Ipv4AddrOrNone(host)),
            note: index.is_multiple_of(3).then_some(-1),
            weights: vec![index as u16; index % 3],
            rest: [("of".to_owned(), json!([self.generation, null]))].into(),
        }
    }

    fn own_numbers(self, id: usize) -> Vec<i16> {
        (0..self.numbers * id).map(|index| (index + self.generation as usize) as i16).collect()
    }

    fn own_items(self, id: usize) -> Vec<Item> {
        (id..self.items).map(|index| self.item(index)).collect()
    }

    /// Collective. The containers are made and filled without a barrier before the save.
    pub fn save(self, w: &Worker, folder: &Path) -> rankwire::Result<()> {
        let numbers = Array::new(w, self.numbers, Layout::Block, |index| self.number(index))?;
        let counts = Array::new(w, self.numbers, Layout::Cyclic, |index| self.count(index))?;
        let [block, cyclic] = [Layout::Block, Layout::Cyclic]
            .map(|layout| Array::new(w, self.items, layout, |index| self.item(index)));
        let (block, cyclic, empty) = (block?, cyclic?, Array::new(w, 0, Layout::Block, |_| 0u8)?);
        let (map, set) = (Map::new(w)?, Set::new(w)?);
        for index in (w.id()..self.items).step_by(w.size()) {
            map.insert(w, self.key(index), rankwire::SelfDescribing(self.item(index)));
            set.insert(w, self.count(index));
        }
        checkpoint::save(w, folder, |saver| {
            saver.array("numbers", numbers)?;
            if w.id() == 0 {
                saver.value("contents", &self)?;
            }
            saver.array("counts", counts)?;
            saver.value("own numbers", &self.own_numbers(w.id()))?;
            saver.array("block/../items", block)?;
            saver.array("cyclic items", cyclic)?;
            saver.array("", empty)?;
            saver.map("map", map)?;
            saver.set("set", set)?;
            Ok(saver.value("own items", &self.own_items(w.id()))?)
        })
    }

    /// Collective. Reads every byte of a checkpoint, checks all that it holds, and returns its contents and
    /// its size. All workers get the same error.
    pub fn load(w: &Worker, folder: &Path) -> rankwire::Result<Option<(Self, usize)>> {
        let Some(saved) = Checkpoint::open(w, folder)? else { return Ok(None) };
        let it: Self = saved.value("contents", 0)?;
        assert_cells(w, &saved, "numbers", (it.numbers, Layout::Block), |index| it.number(index))?;
        assert_cells(w, &saved, "counts", (it.numbers, Layout::Cyclic), |index| it.count(index))?;
        assert_cells(w, &saved, "block/../items", (it.items, Layout::Block), |index| {
            it.item(index)
        })?;
        assert_cells(w, &saved, "cyclic items", (it.items, Layout::Cyclic), |index| {
            it.item(index)
        })?;
        assert_cells(w, &saved, "", (0, Layout::Block), |_| 0u8)?;

        let map = saved.map::<(String, u32), Item>(w, "map")?;
        let own = (0..it.items).filter(|&index| map.owner(w, &it.key(index)) == w.id());
        let expected = BTreeMap::from_iter(own.map(|index| (it.key(index), it.item(index))));
        assert!(BTreeMap::from_iter(map.into_local(w)?) == expected);
        let set = saved.set(w, "set")?;
        assert_eq!(
            set.contains_many(w, (0..it.items).map(|index| it.count(index)))?,
            vec![true; it.items]
        );
        assert_eq!(set.len(w)?, it.items);
        drop(set.into_local(w)?);

        for id in 0..saved.size() {
            assert!(saved.value::<Vec<i16>>("own numbers", id)? == it.own_numbers(id));
            assert!(saved.value::<Vec<Item>>("own items", id)? == it.own_items(id));
        }
        Ok(Some((it, saved.size())))
    }

    /// Collective. Fails unless `folder` has these contents, saved by so many workers.
    pub fn assert_in(self, w: &Worker, folder: &Path, size: usize) -> Outcome {
        assert_eq!(Self::load(w, folder)?, Some((self, size)));
        Ok(())
    }
}

/// Loads an array with its own layout, and into one with the other.
fn assert_cells<T: DeserializeOwned + Default + PartialEq + Debug + 'static>(
    w: &Worker,
    saved: &Checkpoint,
    name: &str,
    (len, layout): (usize, Layout),
    cell: impl Fn(usize) -> T,
) -> rankwire::Result<()> {
    let loaded = saved.array::<T>(w, name)?;
    let plain = Array::new(w, len, layout, |_| ())?;
    assert!(loaded.len() == len && loaded.local_indices(w).eq(plain.local_indices(w)));
    plain.into_local(w)?;
    let other = if layout == Layout::Block { Layout::Cyclic } else { Layout::Block };
    let filled = Array::new(w, len, other, |_| T::default())?;
    saved.fill_array(w, name, filled)?;
    for array in [loaded, filled] {
        let expected = array.local_indices(w).map(&cell);
        assert!(array.into_local(w)?.into_iter().eq(expected), "{name}");
    }
    Ok(())
}
