//! What goes wrong gives a clear error, and leaves the lane usable.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use rankwire::{ErrorKind, Reply, State, Worker};
use serde::ser::SerializeTuple;
use serde::{Deserialize, Serialize, Serializer};

use crate::common::suite::far;
use crate::common::{LAYERS, Outcome, assert_error, layered_error};

crate::cases![
    a_serialize_that_fails_panics_or_sends,
    a_value_that_cannot_be_decoded,
    a_stale_or_forged_state,
    a_panic_in_a_call_is_the_callers_error,
    the_error_of_an_async_handler_keeps_its_causes,
    waiting_in_a_handler_or_a_borrow_is_an_error,
    an_id_out_of_range_panics,
];

/// Unwinds without the noise of the panic hook.
pub fn quiet_panic(message: &'static str) -> ! {
    panic::resume_unwind(Box::new(message))
}

fn panic_of<T>(f: impl FnOnce() -> T) -> String {
    let Err(panic) = panic::catch_unwind(AssertUnwindSafe(f)) else { panic!("expected a panic") };
    panic
        .downcast_ref::<&str>()
        .map_or_else(|| panic.downcast_ref::<String>().unwrap().clone(), |text| text.to_string())
}

fn assert_lane_works(w: &Worker) -> Outcome {
    assert_eq!(w.call(far(w), |_, n: u8| n + 1, 1).wait()?, 2);
    Ok(())
}

thread_local! {
    /// What `Awkward::Meddles` does while it is encoded.
    static MEDDLING: RefCell<Option<Box<dyn FnOnce()>>> = const { RefCell::new(None) };
}

#[derive(Deserialize)]
enum Awkward {
    Fails,
    Panics,
    /// What every one is decoded as. The receiver's check serializes it again.
    Arrived,
    Meddles,
}

impl Serialize for Awkward {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Bytes go out first, so that there is something to roll back.
        let mut tuple = serializer.serialize_tuple(1)?;
        tuple.serialize_element(&2u32)?;
        match self {
            Self::Fails => return Err(serde::ser::Error::custom("out of ink")),
            Self::Panics => quiet_panic("ink everywhere"),
            Self::Arrived => {}
            Self::Meddles => MEDDLING.take().expect("the test set it")(),
        }
        tuple.end()
    }
}

fn a_serialize_that_fails_panics_or_sends(w: &Worker) -> Outcome {
    let to = far(w);
    let count = w.state(0)?;
    let increment = |_: &Worker, count: &mut u32, _: Option<Awkward>| *count += 1;
    let send = |value| count.send(w, to, increment, value);

    send(None);
    send(Some(Awkward::Fails));
    send(None);
    assert_error(w.wait_until(|| false), ErrorKind::Codec, &["Awkward", "out of ink"]);
    assert_error(
        w.call(to, |_, _: Awkward| (), Awkward::Fails).wait(),
        ErrorKind::Codec,
        &["out of ink"],
    );
    assert_error(w.call(to, |_, ()| Awkward::Fails, ()).wait(), ErrorKind::Codec, &["out of ink"]);

    assert_eq!(panic_of(|| send(Some(Awkward::Panics))), "ink everywhere");
    assert_eq!(panic_of(|| w.call(to, |_, _: Awkward| (), Awkward::Panics)), "ink everywhere");
    assert_error(
        w.call(to, |_, ()| Awkward::Panics, ()).wait(),
        ErrorKind::Handler,
        &["ink everywhere"],
    );
    send(None);

    let (pending, waited) = (w.call(w.service_of(0), |_, ()| (), ()), Rc::new(RefCell::new(None)));
    let slot = waited.clone();
    MEDDLING.set(Some(Box::new(move || *slot.borrow_mut() = Some(pending.wait()))));
    send(Some(Awkward::Meddles));
    assert_error(waited.take().unwrap(), ErrorKind::Usage, &["Serialize"]);

    struct Sends<'a>(&'a Worker, RefCell<Option<Reply<()>>>);
    let sends = Sends(w, RefCell::new(None));
    // A leaked address stands in for a scoped thread-local, which is how safe code would do this.
    let address = std::ptr::from_ref(&sends).expose_provenance();
    MEDDLING.set(Some(Box::new(move || {
        #[expect(unsafe_code)]
        // SAFETY: `sends` outlives the `send` below, during which this runs.
        let Sends(w, reply) = unsafe { &*std::ptr::with_exposed_provenance::<Sends<'_>>(address) };
        w.send(far(w), |_, ()| unreachable!("it was refused"), ());
        *reply.borrow_mut() = Some(w.call(far(w), |_, ()| (), ()));
        w.flush();
        w.poll();
    })));
    send(Some(Awkward::Meddles));
    assert_error(
        w.wait_until(|| false),
        ErrorKind::Codec,
        &["Serialize implementation cannot make calls"],
    );
    assert_error(
        sends.1.take().unwrap().wait(),
        ErrorKind::Codec,
        &["Serialize implementation cannot make calls"],
    );

    assert_eq!(count.into_inner(w)?, 5);
    assert_lane_works(w)
}

fn a_value_that_cannot_be_decoded(w: &Worker) -> Outcome {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Loose {
        Number(u8),
    }

    assert_error(
        w.call(far(w), |_, _: Loose| (), Loose::Number(1)).wait(),
        ErrorKind::Codec,
        &["Loose", "untagged"],
    );
    assert_error(
        w.call(far(w), |_, ()| Loose::Number(1), ()).wait(),
        ErrorKind::Codec,
        &["Loose", "untagged"],
    );
    w.send(far(w), |_, _: Loose| (), Loose::Number(1));
    assert_error(w.barrier(), ErrorKind::Codec, &["one-way calls were dropped", "Loose"]);

    #[derive(Default, Serialize, Deserialize)]
    struct WritesMore(u64, #[serde(skip_deserializing)] u64);
    #[derive(Default, Serialize, Deserialize)]
    struct ReadsMore(
        u64,
        #[serde(skip_serializing)]
        #[expect(dead_code)]
        u64,
    );
    assert_error(
        w.call(far(w), |_, _: WritesMore| -> u8 { unreachable!() }, WritesMore::default()).wait(),
        ErrorKind::Codec,
        &["fewer bytes"],
    );
    assert_error(
        w.call(far(w), |_, ()| WritesMore::default(), ()).wait(),
        ErrorKind::Codec,
        &["fewer bytes"],
    );
    w.send(far(w), |_, _: WritesMore| unreachable!(), WritesMore::default());
    assert_error(w.barrier(), ErrorKind::Codec, &["(1 in a row)", "fewer bytes"]);
    w.send(far(w), |_, _: ReadsMore| unreachable!(), ReadsMore::default());
    assert_error(w.barrier(), ErrorKind::Codec, &["cannot encode", "more bytes"]);
    assert_lane_works(w)
}

fn a_stale_or_forged_state(w: &Worker) -> Outcome {
    fn forge<T>(bits: u64) -> State<T> {
        State::deserialize(serde::de::value::U64Deserializer::<serde::de::value::Error>::new(bits))
            .unwrap()
    }

    let stale = w.state(1u32)?;
    stale.into_inner(w)?;
    let successor = w.state(2u32)?;
    let read = |_: &Worker, value: &mut u32, ()| *value;
    assert_error(
        stale.call(w, far(w), read, ()).wait(),
        ErrorKind::State,
        &["State<u32>", "into_inner"],
    );
    assert!(panic_of(|| stale.with(w, |_| ())).contains("into_inner"));
    stale.send(w, far(w), |_, _, ()| unreachable!("the state is gone"), ());
    assert_error(w.barrier(), ErrorKind::State, &["one-way calls were dropped"]);
    assert_error(stale.into_inner(w), ErrorKind::State, &["into_inner"]);

    let bits = u64::from_str_radix(format!("{successor:?}").split(['x', ')']).nth(1).unwrap(), 16)?;
    assert_eq!(forge::<u32>(bits), successor);
    assert_error(
        forge::<String>(bits).call(w, far(w), |_, text, ()| text.len(), ()).wait(),
        ErrorKind::State,
        &["another type"],
    );
    for bits in [bits + 1, bits + (1 << 16), bits ^ 1 << 60, u64::MAX] {
        assert_error(forge::<u32>(bits).call(w, far(w), read, ()).wait(), ErrorKind::State, &[]);
    }
    assert_error(
        successor.call(w, w.service_of(0), read, ()).wait(),
        ErrorKind::State,
        &["rank_state"],
    );
    assert!(
        panic_of(|| successor.with(w, |_| successor.with(w, |_| ()))).contains("already borrowed")
    );
    assert_eq!(successor.call(w, far(w), read, ()).wait()?, 2);
    Ok(())
}

fn a_panic_in_a_call_is_the_callers_error(w: &Worker) -> Outcome {
    let ran = w.state(0)?;
    let touchy = |_: &Worker, ran: &mut u32, number: u32| {
        *ran += 1;
        if number == 1 { quiet_panic("not that one") } else { number }
    };
    let [before, bad, after] = [0, 1, 2].map(|number| ran.call(w, far(w), touchy, number));
    assert_error(bad.wait(), ErrorKind::Handler, &[&format!("worker {}", far(w)), "not that one"]);
    assert_eq!((before.wait()?, after.wait()?, ran.into_inner(w)?), (0, 2, 3));
    Ok(())
}

fn the_error_of_an_async_handler_keeps_its_causes(w: &Worker) -> Outcome {
    let reply = w.call_async::<(), (), _>(far(w), async |_, ()| Err(layered_error()), ());
    assert_error(reply.wait(), ErrorKind::Handler, &[LAYERS]);
    Ok(())
}

fn waiting_in_a_handler_or_a_borrow_is_an_error(w: &Worker) -> Outcome {
    fn try_every_wait(w: &Worker, place: &str) {
        assert_error(w.call(0, |_, ()| (), ()).wait(), ErrorKind::Usage, &[place]);
        assert_error(w.wait_until(|| true), ErrorKind::Usage, &[place]);
        assert_error(w.block_on(async {}), ErrorKind::Usage, &[place]);
        assert_error(w.barrier(), ErrorKind::Usage, &[place]);
        assert_error(w.all_reduce(0, |a, _| a), ErrorKind::Usage, &[place]);
        assert_error(w.state(0), ErrorKind::Usage, &[place]);
    }

    w.call(far(w), |w, ()| try_every_wait(w, "a handler"), ()).wait()?;
    w.call(w.service_of(0), |w, ()| try_every_wait(w, "a handler"), ()).wait()?;
    w.spawn(async |w| try_every_wait(w, "a task")).wait()?;
    w.state(())?.with(w, |()| try_every_wait(w, "State::with"));
    let foreign_executor = |w: &Worker, ()| {
        assert_error(
            futures::executor::block_on(w.call(0, |_, ()| (), ())),
            ErrorKind::Usage,
            &["a handler"],
        )
    };
    Ok(w.call(far(w), foreign_executor, ()).wait()?)
}

fn an_id_out_of_range_panics(w: &Worker) -> Outcome {
    let beyond = w.size() + w.ranks();
    if w.id() == 0 {
        assert!(
            panic_of(|| w.send(beyond, |_, ()| (), ())).contains(&format!("no worker {beyond}"))
        );
        assert!(panic_of(|| w.call(usize::MAX, |_, ()| (), ())).contains("no worker"));
        assert!(panic_of(|| w.service_of(w.ranks())).contains("no rank"));
        assert!(panic_of(|| w.broadcast(w.size(), Some(1))).contains("no member"));
    }
    assert_lane_works(w)
}
