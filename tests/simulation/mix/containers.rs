//! Operations on an array, a map and a counter, and their sequential model.
//!
//! In a phase, each cell and each key of the map is either used by one worker alone, which then
//! knows every result, or is shared and only added to.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fastrand::Rng;
use rankwire::containers::{Array, Counter, Layout, Map};
use rankwire::{Result, Worker};

use super::phase::Phase;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Add,
    Set,
    Swap,
    Get,
    GetMany,
    Remove,
    Take,
    Count,
}

const KINDS: [Kind; 8] = {
    use Kind::*;
    [Add, Set, Swap, Get, GetMany, Remove, Take, Count]
};

/// An operation on the cell and the key `item`, with their values before it.
#[derive(Clone, Copy, Debug)]
struct Operation {
    kind: Kind,
    item: usize,
    value: u64,
    cell: u64,
    entry: Option<u64>,
}

pub struct Containers {
    array: Array<u64>,
    map: Map<usize, u64>,
    counter: Counter<usize>,
    cells: Vec<u64>,
    entries: BTreeMap<usize, u64>,
    counts: BTreeMap<usize, u64>,
    to_start: Vec<Operation>,
}

impl Containers {
    pub fn new(w: &Worker, rng: &mut Rng) -> Result<Self> {
        let (len, layout) =
            (rng.usize(1..=3 * w.size()), [Layout::Block, Layout::Cyclic][rng.usize(..2)]);
        Ok(Self {
            array: Array::new(w, len, layout, |index| index as u64)?,
            map: Map::new(w)?,
            counter: Counter::new(w)?,
            cells: (0..len as u64).collect(),
            entries: BTreeMap::new(),
            counts: BTreeMap::new(),
            to_start: Vec::new(),
        })
    }

    /// Draws all workers' operations, applies them to the model, and returns this worker's count.
    pub fn plan(&mut self, phase: &mut Phase) -> usize {
        let (w, rng) = (phase.w, &mut phase.common);
        let users: Vec<_> =
            self.cells.iter().map(|_| (rng.u8(0..4) > 0).then(|| rng.usize(..w.size()))).collect();
        for id in 0..w.size() {
            let usable: Vec<_> =
                (0..users.len()).filter(|&i| users[i].unwrap_or(id) == id).collect();
            for _ in 0..rng.usize(0..=3) {
                let Some(&item) = rng.choice(&usable) else { break };
                let kind = match users[item] {
                    Some(_) => KINDS[rng.usize(..KINDS.len())],
                    None => [Kind::Add, Kind::Count][rng.usize(..2)],
                };
                let (value, entry) = (rng.u64(1..20), self.entries.get(&item).copied());
                if id == w.id() {
                    self.to_start.push(Operation {
                        kind,
                        item,
                        value,
                        cell: self.cells[item],
                        entry,
                    });
                }
                match kind {
                    Kind::Add => {
                        self.cells[item] += value;
                        *self.entries.entry(item).or_default() += value;
                    }
                    Kind::Set | Kind::Swap => {
                        self.cells[item] = value;
                        self.entries.insert(item, value);
                    }
                    Kind::Remove | Kind::Take => drop(self.entries.remove(&item)),
                    Kind::Count => *self.counts.entry(item).or_default() += value,
                    Kind::Get | Kind::GetMany => {}
                }
            }
        }
        self.to_start.reverse();
        self.to_start.len()
    }

    pub fn step(&mut self, phase: &mut Phase) -> Result<()> {
        let (w, Self { array, map, counter, .. }) = (phase.w, &*self);
        let (array, map, counter) = (*array, *map, *counter);
        let operation @ Operation { kind, item, value, cell, entry } = self.to_start.pop().unwrap();
        let is_cell = move |got: Result<u64>| assert_eq!(got.unwrap(), cell, "{operation:?}");
        let is_entry =
            move |got: Result<Option<u64>>| assert_eq!(got.unwrap(), entry, "{operation:?}");
        match kind {
            Kind::Add => {
                array.update(w, item, |_, _, cell, by: u64| *cell += by, value);
                map.update(w, item, |_, _, entry, by: u64| *entry += by, value);
            }
            Kind::Set => {
                array.set(w, item, value);
                map.insert(w, item, value);
            }
            Kind::Swap => {
                let reply =
                    array.call(w, item, |_, _, cell, new| std::mem::replace(cell, new), value);
                phase.settle(reply, is_cell);
                let reply =
                    map.call(w, item, |_, _, entry, new| std::mem::replace(entry, new), value);
                phase.settle(reply, move |old| assert_eq!(old.unwrap(), entry.unwrap_or(0)));
            }
            Kind::Get => {
                phase.settle(array.get(w, item), is_cell);
                phase.settle(map.get(w, &item), is_entry);
            }
            Kind::GetMany => {
                assert_eq!(array.get_many(w, [item; 2])?, [cell; 2]);
                assert_eq!(map.get_many(w, [usize::MAX, item])?, [None, entry]);
            }
            Kind::Remove => map.remove(w, &item),
            Kind::Take => phase.settle(map.take(w, &item), is_entry),
            Kind::Count if value == 1 => counter.increment(w, item),
            Kind::Count if value < 10 => counter.increment_many(w, (0..value).map(|_| item)),
            Kind::Count => counter.add(w, item, value),
        }
        Ok(())
    }

    /// Collective. Checks one of the containers' collectives, each of which begins with a barrier.
    pub fn barrier_and_query(&self, phase: &mut Phase) -> Result<()> {
        let (w, which, k) = (phase.w, phase.common.u8(0..7), phase.common.usize(0..5));
        let top = |mut items: Vec<(usize, u64)>| {
            items.sort_by_key(|&(item, value)| (Reverse(value), item));
            items.truncate(k);
            items
        };
        let cells: Vec<_> = self.cells.iter().copied().enumerate().collect();
        let [entries, counts] = [&self.entries, &self.counts].map(|m| Vec::from_iter(m.clone()));
        let sum = |items: &[(usize, u64)]| items.iter().map(|item| item.1).reduce(|a, b| a + b);
        phase.ledger.collective(w, || {
            match which {
                0 => assert_eq!(self.array.reduce(w, |_, cell| *cell, |a, b| a + b)?, sum(&cells)),
                1 => assert_eq!(self.array.top_k(w, k, u64::cmp)?, top(cells)),
                2 => {
                    assert_eq!(self.map.reduce(w, |_, entry| *entry, |a, b| a + b)?, sum(&entries))
                }
                3 => assert_eq!(self.map.top_k(w, k, u64::cmp)?, top(entries)),
                4 => assert_eq!(self.map.len(w)?, entries.len()),
                5 => assert_eq!(self.counter.total(w)?, sum(&counts).unwrap_or(0)),
                _ => assert_eq!(self.counter.most_common(w, k)?, top(counts)),
            }
            Ok(())
        })
    }

    fn own_cells(&self, w: &Worker) -> Vec<u64> {
        self.array.local_indices(w).map(|index| self.cells[index]).collect()
    }

    /// Returns the map and the counter, each with the model of this worker's own entries.
    fn own_entries(&self, w: &Worker) -> [(Map<usize, u64>, BTreeMap<usize, u64>); 2] {
        [(self.map, &self.entries), (self.counter, &self.counts)].map(|(map, model)| {
            (
                map,
                model.clone().into_iter().filter(|(key, _)| map.owner(w, key) == w.id()).collect(),
            )
        })
    }

    /// Compares this worker's own items with the model.
    pub fn check(&self, w: &Worker) -> Result<()> {
        assert_eq!(self.array.with_local(w, |cells| cells.to_vec()), self.own_cells(w));
        for (map, mut expected) in self.own_entries(w) {
            assert_eq!(map.local_len(w), expected.len());
            map.for_each_local(w, |key, value| assert_eq!(expected.remove(key), Some(*value)))?;
            assert!(expected.is_empty(), "{expected:?} were not visited");
        }
        Ok(())
    }

    /// Collective. Adds each cell to the counter during a visit, and then ends the containers.
    pub fn finish(mut self, w: &Worker) -> Result<()> {
        self.array.for_each_local(w, |index, cell| self.counter.add(w, index, *cell + 1))?;
        for (index, cell) in self.cells.iter().enumerate() {
            *self.counts.entry(index).or_default() += cell + 1;
        }
        for (map, expected) in self.own_entries(w) {
            assert_eq!(map.into_local(w)?.collect::<BTreeMap<_, _>>(), expected);
        }
        let expected = self.own_cells(w);
        assert_eq!(self.array.into_local(w)?, expected);
        Ok(())
    }
}
