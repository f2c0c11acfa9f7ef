//! Types whose skips would change a value.

use std::any::type_name;
use std::collections::HashMap;
use std::fmt::Debug;

use rankwire::{ErrorKind, Wire, Worker};
use serde::{Deserialize, Serialize};

use crate::common::suite::far;
use crate::common::{Outcome, assert_error};

crate::cases![
    an_earlier_variant_is_skipped,
    a_batch_with_a_field_skipped_on_one_side,
    one_field_is_skipped_in_each_direction,
    a_skip_hides_behind_renames_and_aliases,
    an_unnamed_field_is_left_out,
    two_choices_of_fields_give_the_same_bytes,
    the_changed_value_is_one_that_is_left_out,
];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Order {
    #[serde(skip)]
    #[expect(dead_code)]
    LocalOnly,
    Keep(u64),
    Delete(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Payment {
    pub account: u64,
    #[serde(skip_deserializing)]
    pub checksum: u64,
    pub amount: u64,
}

impl Payment {
    pub fn to(account: u64) -> Self {
        Self { account, checksum: 999, amount: 10 * account }
    }
}

/// As long on the wire as its reader expects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Crossed {
    #[serde(skip_serializing)]
    #[expect(dead_code)]
    cache: u64,
    #[serde(skip_deserializing)]
    total: u64,
}

pub const CROSSED: Crossed = Crossed { cache: 0, total: 5 };

#[track_caller]
fn assert_refused<T: Wire + Debug>(w: &Worker, value: T) {
    let reply = w.call(far(w), |_, value: T| format!("{value:?}"), value).wait();
    assert_error(reply.inspect(|seen| println!("{seen}")), ErrorKind::Codec, &[type_name::<T>()]);
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

fn an_earlier_variant_is_skipped(w: &Worker) -> Outcome {
    #[derive(Debug, Serialize, Deserialize)]
    enum Numbered {
        #[serde(skip_deserializing)]
        Local = -1,
        Keep = 0,
        Delete = 1,
    }
    #[derive(Debug, Serialize, Deserialize)]
    enum Open {
        Known,
        #[serde(skip_deserializing)]
        Local,
        #[serde(other)]
        Unknown,
    }
    assert_refused(w, Order::Keep(5));
    assert_refused(w, Order::Delete(5));
    assert_refused(w, HashMap::from([(1u8, vec![Some(Box::new(Order::Keep(5)))])]));
    assert_refused(w, Numbered::Keep);
    assert_refused(w, Numbered::Local);
    assert_refused(w, vec![Open::Local, Open::Unknown]);
    Ok(())
}

fn a_batch_with_a_field_skipped_on_one_side(w: &Worker) -> Outcome {
    let seen = w.state(Vec::new())?;
    // The flush timer may split a batch, so the count is demanded of one attempt in many.
    let mut counted_four = false;
    for _ in 0..20 {
        for account in 1..=4 {
            seen.send(w, far(w), |_, seen, p: Payment| seen.push(p.account), Payment::to(account));
        }
        let outcome = w.barrier();
        counted_four |= outcome.as_ref().is_err_and(|e| e.to_string().contains("(4 in a row)"));
        assert_error(outcome, ErrorKind::Codec, &["Payment"]);
    }
    assert_eq!(seen.into_inner(w)?, [0u64; 0]);
    assert!(counted_four);
    Ok(())
}

fn one_field_is_skipped_in_each_direction(w: &Worker) -> Outcome {
    #[derive(Debug, Serialize, Deserialize)]
    #[expect(dead_code)]
    struct Pair(#[serde(skip_serializing)] u64, #[serde(skip_deserializing)] u64);
    #[derive(Debug, Serialize, Deserialize)]
    enum Either {
        Tuple(#[serde(skip_serializing)] String, #[serde(skip_deserializing)] String),
        Named {
            #[serde(skip_serializing)]
            a: u8,
            b: u8,
            #[serde(skip_deserializing)]
            c: u8,
        },
        Writes(#[serde(skip_deserializing)] u8),
        Reads(#[serde(skip_serializing)] u8),
    }
    #[derive(Debug, Serialize, Deserialize)]
    #[expect(dead_code)]
    struct Uneven<T>(#[serde(skip_serializing)] u8, #[serde(skip_deserializing)] T);
    assert_refused(w, CROSSED);
    // The second half makes up for the bytes that the first leaves unread.
    #[derive(Debug, Serialize, Deserialize)]
    #[expect(dead_code)]
    struct Back(#[serde(skip_serializing)] u64, #[serde(skip_deserializing)] u8);
    assert_refused(w, (Uneven(0, 7u64), Back(0, 0)));
    assert_refused(w, (Uneven(0, String::new()), Back(0, 0)));
    // A harmless value first, so that a verdict that is kept for the type would show.
    w.call(far(w), |_, _: Pair| (), Pair(0, 0)).wait()?;
    assert_refused(w, Pair(0, 5));
    assert_refused(w, Either::Tuple(String::new(), "five".to_owned()));
    assert_refused(w, Either::Named { a: 0, b: 5, c: 0 });
    assert_refused(w, (Either::Writes(0), Either::Reads(0)));
    Ok(())
}

fn a_skip_hides_behind_renames_and_aliases(w: &Worker) -> Outcome {
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(rename(serialize = "Out", deserialize = "In"), rename_all(serialize = "UPPERCASE"))]
    #[expect(dead_code)]
    struct Renamed {
        #[serde(skip_serializing, alias = "old")]
        cache: u64,
        #[serde(skip_deserializing)]
        total: u64,
    }
    #[derive(Debug, Serialize, Deserialize)]
    #[expect(dead_code)]
    enum Aliased {
        #[serde(skip)]
        Local,
        #[serde(alias = "Hold")]
        Keep,
        Delete,
    }
    assert_refused(w, vec![Box::new(Renamed { cache: 0, total: 5 })]);
    assert_refused(w, Aliased::Keep);
    Ok(())
}

fn an_unnamed_field_is_left_out(w: &Worker) -> Outcome {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Sparse(#[serde(default, skip_serializing_if = "is_zero")] u64, #[serde(default)] u64);

    // The two short values would be read as one whole one.
    let seen = w.state(Vec::new())?;
    for value in [Sparse(1, 2), Sparse(0, 3), Sparse(0, 4), Sparse(5, 6)] {
        seen.send(w, far(w), |_, seen, value: Sparse| seen.push(value), value);
    }
    assert_error(w.wait_until(|| false), ErrorKind::Codec, &["Sparse"]);
    assert_eq!(seen.into_inner(w)?, [Sparse(1, 2), Sparse(5, 6)]);
    Ok(())
}

fn two_choices_of_fields_give_the_same_bytes(w: &Worker) -> Outcome {
    #[derive(Debug, Serialize, Deserialize)]
    struct Slots(
        #[serde(skip_serializing_if = "is_zero")] u64,
        #[serde(skip_serializing_if = "is_zero")] u64,
        #[serde(skip_deserializing)] u64,
    );
    w.call(far(w), |_, _: Slots| (), Slots(5, 0, 0)).wait()?;
    assert_refused(w, Slots(0, 5, 0));
    assert_refused(w, vec![Slots(0, 5, 0)]);
    assert_refused(w, vec![Box::new(Slots(0, 5, 0))]);
    Ok(())
}

fn the_changed_value_is_one_that_is_left_out(w: &Worker) -> Outcome {
    #[derive(Debug, Serialize, Deserialize)]
    struct Wrapper {
        #[serde(skip_serializing_if = "has_no_total")]
        inner: Crossed,
    }
    fn has_no_total(inner: &Crossed) -> bool {
        inner.total == 0
    }
    assert_refused(w, Wrapper { inner: CROSSED });
    Ok(())
}
