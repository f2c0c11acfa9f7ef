//! Feeds any bytes to a worker as a frame, and to the decoders of network messages and queue headers.
#![no_main]

use std::mem::ManuallyDrop;

use rankwire::internals::{decode_all, sample_frame};
use rankwire::{Config, Runtime};

thread_local! {
    /// libFuzzer ends with `exit`, when other thread-local values may be gone already.
    static RUNTIME: ManuallyDrop<Runtime> =
        ManuallyDrop::new(Runtime::init(Config::new().standalone().memory_limit(16 << 20)).unwrap());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The same bytes also damage a sound frame, so that an empty corpus reaches every decoder.
    let mut damaged = sample_frame();
    damaged.iter_mut().zip(bytes).for_each(|(byte, flips)| *byte ^= flips);
    let decode = |w: &_| Ok([decode_all(w, bytes).is_ok(), decode_all(w, &damaged).is_ok()]);
    RUNTIME.with(|runtime| runtime.attach(0, decode)).unwrap();
});
