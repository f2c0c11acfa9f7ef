//! Values that are nested too deeply for a stack.

use std::{mem, thread};

use rankwire::{Config, ErrorKind, Ref, Result, SelfDescribing, View, Worker};
use serde::{Deserialize, Serialize, Serializer};

use crate::collectives::assert_all_fail;
use crate::common::suite::far;
use crate::common::{Outcome, assert_error, with_time_limit};

crate::cases![too_deep_for_the_sender, too_deep_for_the_receiver, a_list_that_fits];

const MILLION: usize = 1_000_000;

#[derive(Serialize, Deserialize)]
struct Node {
    name: String,
    next: Option<Box<Node>>,
}

fn list(nodes: usize) -> Node {
    let node = |next| Node { name: String::new(), next };
    (1..nodes).fold(node(None), |next, _| node(Some(Box::new(next))))
}

/// Counts the nodes, and frees them with no recursion.
fn length(mut list: Node) -> usize {
    let mut nodes = 1;
    while let Some(next) = list.next.take() {
        (list, nodes) = (*next, nodes + 1);
    }
    nodes
}

#[track_caller]
fn assert_too_deep<T>(result: Result<T>, failed: &str, name: &str) {
    assert_error(result, ErrorKind::Codec, &[failed, name, "nested too deeply"]);
}

fn too_deep_for_the_sender(w: &Worker) -> Outcome {
    #[derive(Serialize, Deserialize)]
    enum Chain {
        End,
        Link(u8, Box<Chain>),
    }
    #[derive(Serialize, Deserialize)]
    #[serde(transparent)]
    struct Nest(Vec<Nest>);

    if w.id() == 0 {
        let (to, kept) = (far(w), list(MILLION));
        assert_too_deep(w.call(to, |_, n| length(n), Ref(&kept)).wait(), "encode", "Node");
        assert_too_deep(w.call(to, |_, n| length(n), kept).wait(), "encode", "Node");
        assert_too_deep(w.call(to, |_, _| (), View(list(MILLION), "")).wait(), "encode", "Node");
        assert_too_deep(w.call(to, |_, ()| list(MILLION), ()).wait(), "encode", "Node");
        let chain = (0..MILLION).fold(Chain::End, |rest, _| Chain::Link(0, Box::new(rest)));
        assert_too_deep(w.call(to, |_, c: Chain| mem::forget(c), chain).wait(), "encode", "Chain");
        let nest = (0..MILLION).fold(Nest(Vec::new()), |inner, _| Nest(vec![inner]));
        assert_too_deep(w.call(to, |_, n: Nest| mem::forget(n), nest).wait(), "encode", "Nest");
    }
    Ok(())
}

/// A list that is written in a loop, so that only its reader recurses.
#[derive(Deserialize)]
#[serde(from = "Node")]
struct Flat(usize);

impl From<Node> for Flat {
    fn from(list: Node) -> Self {
        Self(length(list))
    }
}

impl Serialize for Flat {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeTuple;
        let mut nodes = out.serialize_tuple(self.0)?;
        (1..=self.0).try_for_each(|node| nodes.serialize_element(&("", node < self.0)))?;
        nodes.end()
    }
}

fn too_deep_for_the_receiver(w: &Worker) -> Outcome {
    if w.id() == 0 {
        for to in [far(w), w.service_of(w.ranks() - 1)] {
            assert_eq!(w.call(to, |_, list: Flat| list.0, Flat(100)).wait()?, 100);
            assert_too_deep(w.call(to, |_, _: Flat| (), Flat(MILLION)).wait(), "decode", "Flat");
            assert_too_deep(w.call(to, |_, ()| Flat(MILLION), ()).wait(), "decode", "Flat");
        }
    }
    Ok(())
}

fn a_list_that_fits(w: &Worker) -> Outcome {
    assert_eq!(length(w.call(far(w), |_, list: Node| list, list(300)).wait()?), 300);
    Ok(())
}

/// Dropping such a value would overflow the stack too.
#[test]
fn a_value_that_is_too_deep_fails_every_collective() {
    let config = Config::new().standalone().workers(3).stack_bytes(256 << 10);
    on_a_small_stack(config, |w| assert_all_fail(w, || list(50_000)));
}

/// Some of these lengths just fit, so the recursion of `Drop` must fit as well.
#[test]
fn every_length_is_answered_or_refused_on_a_small_stack() {
    on_a_small_stack(Config::new().standalone().workers(1), |w| {
        let (mut answered, mut refused) = (0, 0);
        for nodes in (1..3000).step_by(7) {
            let kept = list(nodes);
            match w.call(0, |_, list: Node| drop(list), Ref(&kept)).wait() {
                Ok(()) => answered += 1,
                error => {
                    assert_too_deep(error, "cannot", "Node");
                    refused += 1;
                }
            }
            length(kept);
        }
        assert!(answered > 1 && refused > 1, "{answered} answered, {refused} refused");
        Ok(())
    });
}

/// A struct with a flattened field is a map of unknown length, which MessagePack's encoder buffers.
#[test]
fn a_self_describing_value_within_its_limit_of_levels_is_refused_on_a_small_stack() {
    #[derive(Serialize, Deserialize)]
    struct Flattened {
        #[serde(flatten)]
        list: Node,
    }
    on_a_small_stack(Config::new().standalone().workers(1), |w| {
        let plain = w.call(0, |_, _| (), SelfDescribing(list(240))).wait();
        let buffered = w.call(0, |_, _| (), SelfDescribing(Flattened { list: list(240) })).wait();
        assert_too_deep(buffered, "encode", "stack");
        // An optimised encoder has room for it.
        if plain.is_err() {
            assert_too_deep(plain, "cannot", "stack");
        }
        Ok(())
    });
}

fn on_a_small_stack(config: Config, body: fn(&Worker) -> Outcome) {
    with_time_limit(move || {
        let run = move || rankwire::run(config, body);
        thread::Builder::new().stack_size(256 << 10).spawn(run)?.join().unwrap()?;
        Ok(())
    });
}
