//! Every way for a value to travel, other than a plain call or a collective, checks it too.

use rankwire::containers::{Array, Layout, Map};
use rankwire::{Buffer, ErrorKind, Parcel, Ref, Result, Targets, View, Worker};

use crate::common::suite::far;
use crate::common::{Outcome, assert_error};
use crate::refused::{CROSSED, Crossed, Order};

crate::cases![replies, borrowed_arguments, parcels, async_calls, calls_to_many, containers];

const KEEP: Order = Order::Keep(5);

#[track_caller]
fn assert_refused<T>(result: Result<T>) {
    assert_error(result, ErrorKind::Codec, &["Order", "another variant"]);
}

fn replies(w: &Worker) -> Outcome {
    assert_refused(w.call(far(w), |_, ()| KEEP, ()).wait());
    assert_error(w.call(far(w), |_, ()| CROSSED, ()).wait(), ErrorKind::Codec, &["Crossed"]);
    Ok(())
}

fn borrowed_arguments(w: &Worker) -> Outcome {
    assert_refused(w.call(far(w), |_, _: Order| (), Ref(&KEEP)).wait());
    assert_refused(w.call(far(w), |_, _| (), View(KEEP, &[1u64, 2][..])).wait());
    Ok(())
}

fn parcels(w: &Worker) -> Outcome {
    let parcel = Parcel(KEEP, w.buffer_from(&[1u8])?);
    assert_refused(w.call(far(w), |_, _: Parcel<Order, Buffer<u8>>| (), parcel).wait());
    let make = |w: &Worker, ()| Parcel(w.buffer_from(&[1u8]).unwrap(), KEEP);
    assert_refused(w.call(far(w), make, ()).wait());
    Ok(())
}

fn async_calls(w: &Worker) -> Outcome {
    assert_refused(w.call_async(far(w), async |_, _: Order| Ok(()), KEEP).wait());
    assert_refused(w.call_async(far(w), async |_, ()| Ok(KEEP), ()).wait());
    assert_refused(w.call_helper(w.ranks() - 1, |_: Order| (), KEEP).wait());
    Ok(())
}

fn calls_to_many(w: &Worker) -> Outcome {
    assert_refused(w.call_all(Targets::Workers, |_, _: Order| (), KEEP).wait());
    assert_refused(w.call_all(Targets::Workers, |_, ()| KEEP, ()).wait());
    let ran = w.state(false)?;
    ran.send_all(w, Targets::Workers, |_, ran, _: Order| *ran = true, KEEP);
    assert_refused(w.barrier());
    assert!(!ran.into_inner(w)?);
    Ok(())
}

fn containers(w: &Worker) -> Outcome {
    let map = Map::<Order, u8>::new(w)?;
    map.insert(w, KEEP, 1);
    assert_refused(w.barrier());
    assert_eq!(map.len(w)?, 0);

    let array = Array::<Crossed>::new(w, w.size(), Layout::Block, |_| CROSSED)?;
    assert_error(array.get(w, far(w)).wait(), ErrorKind::Codec, &["Crossed"]);
    assert_error(array.get_many(w, [far(w)]), ErrorKind::Codec, &["Crossed"]);
    array.set(w, far(w), CROSSED);
    assert_error(w.barrier(), ErrorKind::Codec, &["Crossed"]);
    Ok(())
}
