//! `SelfDescribing`, which carries what the wire's own format refuses.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::net::IpAddr;

use rankwire::containers::Map;
use rankwire::{ErrorKind, Ref, SelfDescribing, Wire, Worker};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::common::suite::far;
use crate::common::{Outcome, assert_error};

crate::cases![
    the_wrapper_cures_each_error_that_names_it,
    the_wrapper_goes_inside_other_types_and_into_collectives,
    the_wrapper_refuses_what_would_change,
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Unit,
    Point { x: f32, host: IpAddr },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", content = "with")]
enum Adjacent {
    Pair { a: i8, b: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(u64),
    Host(IpAddr),
    Nested(Vec<Untagged>, Result<u8, String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flattened {
    id: u128,
    #[serde(flatten)]
    rest: BTreeMap<String, Tagged>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sparse {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    count: u8,
}

fn assert_cured<T: Wire + Clone + PartialEq + Debug>(w: &Worker, value: T) -> Outcome {
    let bare = w.call(far(w), |_, value: T| value, value.clone()).wait();
    assert_error(bare, ErrorKind::Codec, &["rankwire::SelfDescribing"]);
    let echo = |_: &Worker, value: SelfDescribing<T>| value;
    assert_eq!(*w.call(far(w), echo, SelfDescribing(value.clone())).wait()?, value);
    Ok(())
}

fn document() -> Value {
    json!({ "a": [1, -2, 2.5, 1e300, u64::MAX, null, true], "ü": { "empty": {}, "none": [] }, "whole": 3.0 })
}

fn the_wrapper_cures_each_error_that_names_it(w: &Worker) -> Outcome {
    let host = "::1".parse()?;
    let point = Tagged::Point { x: 0.1, host };
    assert_cured(w, document())?;
    assert_cured(w, vec![Tagged::Unit, point.clone()])?;
    assert_cured(w, Adjacent::Pair { a: -1, b: "b".into() })?;
    assert_cured(
        w,
        Untagged::Nested(vec![Untagged::Number(7), Untagged::Host(host)], Err("no".into())),
    )?;
    assert_cured(w, Flattened { id: u128::MAX, rest: [("p".to_owned(), point)].into() })?;
    assert_cured(w, Sparse { note: None, count: 3 })
}

fn the_wrapper_goes_inside_other_types_and_into_collectives(w: &Worker) -> Outcome {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Job(#[serde(skip)] u8, u16, SelfDescribing<HashMap<(u8, u8), Value>>);
    let job = Job(0, 7, SelfDescribing((0..20).map(|n| ((n, n), json!(n))).collect()));
    assert_eq!(w.call(far(w), |_, job: Job| job, Ref(&job)).wait()?, job);

    let all = w.all_gather(SelfDescribing(json!({ "id": w.id() })))?;
    assert!(all.iter().map(|value| value["id"].as_u64()).eq((0..w.size() as u64).map(Some)));
    let map = Map::new(w)?;
    map.insert(w, w.id(), SelfDescribing(document()));
    assert_eq!(map.get(w, &w.id()).wait()?, Some(SelfDescribing(document())));
    assert_eq!(serde_json::to_value(SelfDescribing(document()))?, document());
    assert_eq!(*serde_json::from_value::<SelfDescribing<Value>>(document())?, document());
    Ok(())
}

fn the_wrapper_refuses_what_would_change(w: &Worker) -> Outcome {
    fn echo<T: Wire>(w: &Worker, value: T) -> rankwire::Result<T> {
        let echo = |_: &Worker, value: SelfDescribing<T>| value;
        w.call(far(w), echo, SelfDescribing(value)).wait().map(|value| value.0)
    }
    assert_error(echo(w, vec![Some(None::<u8>)]), ErrorKind::Codec, &["would come back as `None`"]);
    assert_error(echo(w, Some(Value::Null)), ErrorKind::Codec, &["would come back as `None`"]);
    assert_eq!(echo(w, [Some(Some(0)), None])?, [Some(Some(0)), None]);

    fn nested(levels: usize) -> Value {
        (0..levels).fold(json!(0), |inner, _| Value::Array(vec![inner]))
    }
    // Unoptimised, so many levels need more than the 2 MiB of a test's thread, which worker 0 has.
    let is_whole = |_: &Worker, value: SelfDescribing<Value>| *value == nested(500);
    assert!(w.call(w.service_of(0), is_whole, SelfDescribing(nested(500))).wait()?);
    assert_error(echo(w, nested(501)), ErrorKind::Codec, &["nested too deeply", "500 levels"]);
    assert_error(echo(w, nested(200_000)), ErrorKind::Codec, &["nested too deeply"]);
    Ok(())
}
