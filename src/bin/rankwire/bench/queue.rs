//! The queue.

use super::{Bench, Outcome};

pub fn queue(_: &Bench<'_>) -> Outcome {
    Err("not built".into())
}
