//! `Map` and `Counter`. Every worker knows all workers' seeded operations, and keeps a model.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fastrand::Rng;
use rankwire::Worker;
use rankwire::containers::{Counter, Map};

use crate::common::Outcome;
use crate::common::suite::scaled;

crate::cases![a_map_follows_its_model, a_counter_follows_its_model, all_agree_on_even_owners];

fn a_map_follows_its_model(w: &Worker) -> Outcome {
    const KEYS: usize = 400;
    let map = Map::<String, Vec<u8>>::new(w)?;
    let mut model = BTreeMap::<String, Vec<u8>>::new();
    let name = |number: usize| "key".repeat(number % 5) + &number.to_string();
    // Within a round each key has one writer, and the order of its operations matters.
    for round in 0..scaled(5, 2) {
        let mut random = Rng::with_seed(round as u64);
        for _ in 0..scaled(4000, 300) {
            let (number, byte, kind) = (random.usize(..KEYS), random.u8(..), random.u8(..40));
            let (key, old) = (name(number), model.get(&name(number)).cloned());
            let append = |_: &_, key: &String, value: &mut Vec<u8>, byte| {
                value.push(byte);
                key.clone()
            };
            match kind {
                _ if (number + round) % w.size() != w.id() => {}
                0 => assert_eq!(map.get(w, &key).wait()?, old),
                1 => assert_eq!(map.take(w, &key).wait()?, old),
                2..10 => map.remove(w, &key),
                10..20 => map.insert(w, key.clone(), vec![byte]),
                20 => assert_eq!(map.call(w, key.clone(), append, byte).wait()?, key),
                _ => map.update(w, key.clone(), |_, _, value, byte| value.push(byte), byte),
            }
            match kind {
                0 => {}
                1..10 => drop(model.remove(&key)),
                10..20 => drop(model.insert(key, vec![byte])),
                _ => model.entry(key).or_default().push(byte),
            }
        }
        assert_eq!(map.len(w)?, model.len());
        let keys = (0..scaled(5000, KEYS)).map(|nth| name((nth + w.id()) % KEYS));
        let expected: Vec<_> = keys.clone().map(|key| model.get(&key).cloned()).collect();
        assert_eq!(map.get_many(w, keys)?, expected);
        let bytes = map.reduce(w, |key, value| key.len() + value.len(), |a, b| a + b)?;
        assert_eq!(bytes, Some(model.iter().map(|(key, value)| key.len() + value.len()).sum()));
    }
    model.retain(|key, _| map.owner(w, key) == w.id());
    assert_eq!(map.local_len(w), model.len());
    assert_eq!(map.into_local(w)?.collect::<BTreeMap<_, _>>(), model);
    Ok(())
}

fn a_counter_follows_its_model(w: &Worker) -> Outcome {
    let counter = Counter::<u64>::new(w)?;
    assert_eq!((counter.total(w)?, counter.most_common(w, 3)?), (0, vec![]));
    let (mut model, mut random) = (BTreeMap::new(), Rng::with_seed(7));
    let mut batch = Vec::new();
    for nth in 0..scaled(60_000, 2000) {
        let bits = random.u32(..14);
        let (key, n) = (random.u64(..1 << bits), random.u64(1..4));
        *model.entry(key).or_insert(0) += n;
        match n {
            _ if nth % w.size() != w.id() => {}
            1 => counter.increment(w, key),
            2 => counter.add(w, key, n),
            _ => batch.extend([key; 3]),
        }
    }
    counter.increment_many(w, []);
    counter.increment_many(w, batch);
    let mut ranked: Vec<_> = model.into_iter().collect();
    ranked.sort_by_key(|&(_, count)| Reverse(count));
    for k in [300, 1, 0, usize::MAX] {
        assert_eq!(counter.most_common(w, k)?, ranked[..k.min(ranked.len())]);
    }
    assert_eq!(counter.total(w)?, ranked.iter().map(|(_, count)| count).sum::<u64>());

    counter.add(w, 0, u64::MAX);
    counter.increment(w, 0);
    assert_eq!((counter.total(w)?, counter.most_common(w, 1)?), (u64::MAX, vec![(0, u64::MAX)]));
    Ok(())
}

fn all_agree_on_even_owners(w: &Worker) -> Outcome {
    let (numbers, words) = (Counter::<u64>::new(w)?, Counter::<String>::new(w)?);
    let keys = 0..1000 * w.size() as u64;
    let mut patterns = vec![keys.clone().map(|key| words.owner(w, &key.to_string())).collect()];
    for stride in [1, w.size() as u64, 1 << 12, 1 << 40] {
        patterns
            .push(keys.clone().map(|key| numbers.owner(w, &(key * stride))).collect::<Vec<_>>());
    }
    for owners in patterns {
        let own = owners.iter().filter(|&&owner| owner == w.id()).count();
        assert!((850..1150).contains(&own), "a worker owns {own} keys instead of about 1000");
        assert_eq!(w.broadcast(0, (w.id() == 0).then(|| owners.clone()))?, owners);
    }
    Ok(())
}
