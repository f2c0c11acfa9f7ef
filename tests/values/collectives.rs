//! A collective of a value that would change fails on every member.

use std::any::type_name;

use rankwire::bytemuck::{Pod, Zeroable};
use rankwire::{ErrorKind, Wire, Worker};
use serde::{Deserialize, Serialize, Serializer};

use crate::common::{Outcome, assert_error};
use crate::refused::{CROSSED, Order, Payment};

crate::cases![
    a_skip_fails_every_collective_on_every_member,
    a_members_own_part_is_never_encoded,
    a_marked_vector_travels_as_bytes,
];

fn a_members_own_part_is_never_encoded(w: &Worker) -> Outcome {
    /// The field is false in a value that has been decoded.
    #[derive(Serialize, Deserialize)]
    struct Part(#[serde(skip)] bool, #[serde(serialize_with = "refuse_true")] bool);
    fn refuse_true<S: Serializer>(stays: &bool, serializer: S) -> Result<S::Ok, S::Error> {
        assert!(!stays, "a part that stays was encoded");
        serializer.serialize_bool(false)
    }
    let part_for = |to| Part(true, to == w.id());
    let each = || Vec::from_iter((0..w.size()).map(part_for));
    let only_own = |parts: Vec<Part>| (0..).zip(parts).all(|(id, part)| part.0 == (id == w.id()));
    assert!(only_own(w.all_to_all(each())?) && only_own(w.all_gather(Part(true, false))?));
    assert!(w.gather(1, part_for(1))?.is_none_or(only_own));
    assert_eq!(w.scatter(1, Some(each()))?.0, w.id() == 1);
    w.reduce(1, part_for(1), |a, b| Part(true, a.1 || b.1))?;
    Ok(())
}

fn a_marked_vector_travels_as_bytes(w: &Worker) -> Outcome {
    /// A number that cannot be passed to serde by itself.
    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Deserialize)]
    #[bytemuck(crate = "rankwire::bytemuck")]
    #[repr(transparent)]
    struct Opaque(u64);
    impl Serialize for Opaque {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            assert!(serializer.is_human_readable(), "an item was encoded alone");
            serializer.serialize_u64(self.0)
        }
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Row {
        misaligns: u8,
        #[serde(with = "rankwire::pod_vec")]
        items: Vec<Opaque>,
    }
    let row = |len: usize| Row { misaligns: 1, items: (0..len as u64).map(Opaque).collect() };
    assert!(
        w.all_gather(row(w.id() * 5000))?.into_iter().eq((0..w.size()).map(|id| row(id * 5000)))
    );
    assert_eq!(w.call(0, |_, row: Row| row, row(3)).wait()?, row(3));
    let json = r#"{"misaligns":1,"items":[0,1]}"#;
    assert_eq!(
        (serde_json::to_string(&row(2))?, serde_json::from_str(json)?),
        (json.into(), row(2))
    );
    Ok(())
}

fn a_skip_fails_every_collective_on_every_member(w: &Worker) -> Outcome {
    assert_all_fail(w, || Payment::to(w.id() as u64 + 1))?;
    assert_all_fail(w, || Order::Keep(5))?;
    assert_all_fail(w, || CROSSED)
}

pub fn assert_all_fail<T: Wire>(w: &Worker, mine: impl Fn() -> T + Copy) -> Outcome {
    let each = || (0..w.size()).map(|_| mine()).collect::<Vec<_>>();
    let outcomes = [
        ("all_gather", w.all_gather(mine()).map(drop)),
        ("gather", w.gather(0, mine()).map(drop)),
        ("scatter", w.scatter(1, (w.id() == 1).then(each)).map(drop)),
        ("all_to_all", w.all_to_all(each()).map(drop)),
        ("broadcast", w.broadcast(1, (w.id() == 1).then(mine)).map(drop)),
        ("all_reduce", w.all_reduce(mine(), |_, b| b).map(drop)),
        ("reduce", w.reduce(0, mine(), |_, b| b).map(drop)),
        ("scan", w.scan(mine(), |_, b| b).map(drop)),
        ("exclusive_scan", w.exclusive_scan(mine(), |_, b| b).map(drop)),
    ];
    for (collective, outcome) in outcomes {
        assert!(outcome.is_err(), "{collective} succeeded on worker {}", w.id());
        assert_error(outcome, ErrorKind::Codec, &[type_name::<T>()]);
    }
    assert_eq!(w.all_reduce(1, |a, b| a + b)?, w.size());
    Ok(())
}
