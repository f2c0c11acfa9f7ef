//! Tables.

use super::{Bench, Outcome};

pub fn histogram(_: &Bench<'_>) -> Outcome {
    Err("not built".into())
}

pub fn gather(_: &Bench<'_>) -> Outcome {
    Err("not built".into())
}
