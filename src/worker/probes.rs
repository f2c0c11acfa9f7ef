//! The decoders of frames, for property tests and the fuzzer. Everything here is generic or inline,
//! so that no other program compiles it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::cargo::Output;
use super::{Arg, Parcel, View, Worker};
use crate::memory::Buffer;
use crate::protocol::codec::{self, CodecError};
use crate::protocol::frame::{self, Run, StateKey};
use crate::protocol::packet::Envelope;

#[derive(Serialize, Deserialize)]
enum Shapes {
    Text(String, char, bool),
    Nested { rows: Vec<Vec<u16>>, names: BTreeMap<u8, Option<String>> },
}

/// A frame with two calls of each kind that [`decode_all`] knows, but with an empty buffer.
#[inline]
pub fn sample_frame() -> Vec<u8> {
    fn add<A: Arg>(frame: &mut Vec<u8>, handler: usize, arguments: [A; 2]) {
        let run = frame::open_run(frame, handler, StateKey::NONE);
        for argument in arguments {
            let record = (handler % 2 == 1).then(|| frame::open_record(frame));
            argument.encode(&mut Output { bytes: frame, hold: None }).expect("plain data");
            record.inspect(|&record| frame::close_record(frame, record, 0));
        }
        frame::close_run(frame, run, 2);
    }
    let shapes = || {
        let names = [(1, Some("one".to_owned())), (2, None)].into();
        [Shapes::Text("é".to_owned(), 'x', true), Shapes::Nested { rows: vec![vec![1, 2]], names }]
    };
    let mut frame = Vec::new();
    add(&mut frame, 0, [1u64, 2]);
    add(&mut frame, 2, shapes());
    add(&mut frame, 3, shapes());
    add(&mut frame, 5, [vec![1u32, 2], Vec::new()]);
    add(&mut frame, 6, [View(1u8, &[1u128][..]), View(2, &[])]);
    add(&mut frame, 9, [View(1u8, "text"), View(2, "")]);
    add(&mut frame, 10, [1u8, 2].map(|head| Parcel(head, Buffer::<u8>::new(None))));
    frame
}

/// Reads `bytes` as a queue's header, as a network message, and as a frame. Returns how many calls
/// the frame holds. Half a handler's id picks the type, and an odd one has records.
#[inline]
pub fn decode_all(w: &Worker, mut bytes: &[u8]) -> Result<u64, CodecError> {
    crate::queue::layout::exercise(bytes);
    if let Some((envelope, _)) =
        Envelope::split(bytes).filter(|(envelope, _)| envelope.fits(w.shape(), 0))
    {
        assert!(w.shape().locate(envelope.to as usize).1 < w.shape().threads_per_rank());
    }
    let mut calls = 0;
    while !bytes.is_empty() {
        let run = frame::next_run(&mut bytes).ok_or_else(cut_short)?;
        match run.handler / 2 % 6 {
            0 => decode_run::<u64>(w, &run),
            1 => decode_run::<Shapes>(w, &run),
            2 => decode_run::<Vec<u32>>(w, &run),
            3 => decode_run::<View<'_, u8, [u128]>>(w, &run),
            4 => decode_run::<View<'_, u8, str>>(w, &run),
            _ => decode_run::<Parcel<u8, Buffer<u8>>>(w, &run),
        }?;
        calls += u64::from(run.count);
    }
    Ok(calls)
}

#[inline]
fn cut_short() -> CodecError {
    CodecError::new("the frame is cut short")
}

fn decode_run<A: Arg>(w: &Worker, run: &Run<'_>) -> Result<(), CodecError> {
    let mut calls = run.calls;
    for _ in 0..run.count {
        if run.handler % 2 == 1 {
            let (_, mut value) = frame::next_record(&mut calls).ok_or_else(cut_short)?;
            A::decode(&mut value, w.source(), |_, left| codec::expect_end(left))??;
        } else {
            A::decode(&mut calls, w.source(), |_, _| ())?;
        }
    }
    codec::expect_end(calls.len())
}
