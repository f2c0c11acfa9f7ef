//! GPU pools.

use super::{Bench, Outcome};

pub fn gpu(_: &Bench<'_>, _was_named: bool) -> Outcome {
    Err("not built".into())
}
