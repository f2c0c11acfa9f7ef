//! Feeds any bytes to a host's routers as a message from another host, and through them to its workers.
#![no_main]

use rankwire::internals::WideHost;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut whole = Some(bytes);
    _ = WideHost::exchange(|message| {
        whole.take().into_iter().for_each(|it| it.clone_into(message))
    });

    // The same bytes also damage the sound messages, so that an empty corpus reaches the workers.
    let mut flips = bytes.iter();
    _ = WideHost::exchange(|message| {
        message.iter_mut().zip(&mut flips).for_each(|(byte, flips)| *byte ^= flips);
    });
});
