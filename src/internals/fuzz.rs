//! Feeding any bytes to the engine's receiving side, for property tests and the fuzzer. Everything
//! here is generic or inline, so that no other program compiles it.

use std::cell::Cell;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::call::{
    Arg, Parcel, Reply, Stateless, View, decode_value, handler_for_requests, handler_for_results,
    handler_for_sends,
};
use crate::error::{Error, ErrorKind, Result};
use crate::lane::Encoder;
use crate::memory::Buffer;
use crate::protocol::frame::{self, MAX_HANDLERS, RUN_HEADER_BYTES, StateKey};
use crate::protocol::packet::{Envelope, Flags};
use crate::transport::Sink;
use crate::worker::{DamagedFrames, Worker};

#[derive(Serialize, Deserialize)]
enum Shapes {
    Text(String, char, bool),
    Nested { rows: Vec<Vec<u16>>, names: BTreeMap<u8, Option<String>> },
}

/// The type of every reply.
type Answer = Parcel<u8, Buffer<u8>>;

/// A run's header holds a kind in place of a handler's id. Below `RESULTS`, half the kind picks the
/// type of the argument, and an odd kind wants a reply.
const RESULTS: usize = 12;
const RESULTS_WITH_BLOCKS: usize = 13;
/// Kinds are taken modulo this. The last two name no handler.
const KINDS: usize = 16;
/// The number of replies that the sample frame answers or asks for.
const REPLIES: usize = 10;

/// The number of calls that have reached a handler.
#[derive(Default)]
struct CallsRun(Cell<u64>);

/// A sound frame for [`decode_all`], with 14 calls and 4 results. Its buffers are empty.
#[inline]
pub fn sample_frame() -> Vec<u8> {
    fn add<A: Arg>((frame, token): &mut (Vec<u8>, u32), kind: usize, arguments: [A; 2]) {
        let run = frame::open_run(frame, kind, StateKey::NONE);
        for argument in arguments {
            let record = (kind % 2 == 1 || kind == RESULTS).then(|| frame::open_record(frame));
            argument.encode(&mut Encoder::inline(frame)).expect("plain data");
            if kind == RESULTS_WITH_BLOCKS {
                frame.extend([0; 8]);
            }
            if let Some(record) = record {
                frame::close_record(frame, record, *token);
                *token += 1;
            }
        }
        frame::close_run(frame, run, 2);
    }
    let shapes = || {
        let names = [(1, Some("one".to_owned())), (2, None)].into();
        [Shapes::Text("é".to_owned(), 'x', true), Shapes::Nested { rows: vec![vec![1, 2]], names }]
    };
    let mut sample = Default::default();
    add(&mut sample, 0, [1u64, 2]);
    add(&mut sample, 2, shapes());
    add(&mut sample, 3, shapes());
    add(&mut sample, 5, [vec![1u32, 2], Vec::new()]);
    add(&mut sample, 6, [View(1u8, &[1u128][..]), View(2, &[])]);
    add(&mut sample, 9, [View(1u8, "text"), View(2, "")]);
    for kind in [10, RESULTS, RESULTS_WITH_BLOCKS] {
        add(&mut sample, kind, [answer(), answer()]);
    }
    sample.0
}

/// Reads `bytes` as a queue's header and as a network message, and then has `w` receive them as a
/// frame from itself, with all the replies and errors that this makes. Returns the number of calls
/// that ran, or the first error.
///
/// `w` must make no other calls. A damaged frame does not end its job.
#[inline]
pub fn decode_all(w: &Worker, bytes: &[u8]) -> Result<u64> {
    crate::queue::layout::exercise(bytes);
    check_envelope(w, bytes);

    let (DamagedFrames(damaged), CallsRun(calls)) =
        (w.run_extensions().get_or_default(), w.run_extensions().get_or_default());
    let replies = [(); REPLIES].map(|()| {
        let reply = Reply::new(w.replies(), Some(w.id()), decode_value::<Answer>);
        reply.entry.expect_answer();
        reply
    });
    let frame = with_handler_ids(bytes);
    // A frame of odd length comes in two pieces, and so goes through reassembly.
    let (first, last) = frame.split_at(frame.len() % 2 * frame.len() / 2);
    w.flags().start_work();
    if !first.is_empty() {
        w.take(w.id(), Flags::MORE, first);
    }
    w.take(w.id(), Flags::default(), last);
    w.flush();
    while w.serve_arrived() {}

    let broken = |what: &str| Error::new(ErrorKind::Codec, what);
    let mut outcome = w.take_deferred();
    for reply in replies {
        if !reply.is_ready() {
            w.replies().fail(reply.entry.token, broken("a call was lost"));
        }
        outcome = outcome.and(reply.wait().map(drop));
    }
    match (damaged.take(), calls.take()) {
        (0, calls) => outcome.map(|()| calls),
        _ => Err(broken("the frame is damaged")),
    }
}

/// Checks that an envelope that is let in names threads that exist, since they index tables.
#[inline]
fn check_envelope(w: &Worker, message: &[u8]) {
    let shape = w.shape();
    if let Some((envelope, _)) = Envelope::split(message).filter(|(it, _)| it.fits(shape, w.rank()))
    {
        assert!(shape.locate(envelope.from as usize).0 < shape.ranks);
        assert!(
            (0..shape.threads_per_rank())
                .any(|index| shape.id(w.rank(), index) == envelope.to as usize)
        );
    }
}

/// Replaces the kind in each whole run with a handler's id. Any other handler of the program would
/// rightly trust its arguments.
#[inline]
fn with_handler_ids(bytes: &[u8]) -> Vec<u8> {
    let (mut frame, mut rest) = (bytes.to_vec(), bytes);
    while let Some(run) = frame::next_run(&mut rest) {
        let kind = run.handler % KINDS;
        let id = match kind / 2 {
            _ if kind == RESULTS => handler_for_results::<()>().id(),
            _ if kind == RESULTS_WITH_BLOCKS => handler_for_results::<Answer>().id(),
            0 => handler_id::<u64>(kind),
            1 => handler_id::<Shapes>(kind),
            2 => handler_id::<Vec<u32>>(kind),
            3 => handler_id::<View<'static, u8, [u128]>>(kind),
            4 => handler_id::<View<'static, u8, str>>(kind),
            5 => handler_id::<Answer>(kind),
            _ => MAX_HANDLERS - 1,
        };
        let header = bytes.len() - rest.len() - run.calls.len() - RUN_HEADER_BYTES;
        frame[header..][..8].copy_from_slice(&frame::key(id, run.state).to_le_bytes());
    }
    frame
}

/// The id of a handler that takes an `A` and counts the call.
fn handler_id<A: Arg + 'static>(kind: usize) -> usize {
    fn count<A: Arg>(w: &Worker, _: &mut (), _: A::Received<'_>) {
        w.run_extensions().get_or_default::<CallsRun>().0.update(|calls| calls + 1);
    }
    fn count_and_answer<A: Arg>(w: &Worker, data: &mut (), a: A::Received<'_>) -> Result<Answer> {
        count::<A>(w, data, a);
        Ok(answer())
    }
    if kind % 2 == 1 {
        handler_for_requests::<Stateless, A, Answer, _, false>(count_and_answer::<A>).id()
    } else {
        handler_for_sends::<Stateless, A, _>(count::<A>).id()
    }
}

#[inline]
fn answer() -> Answer {
    Parcel(1, Buffer::new(None))
}
