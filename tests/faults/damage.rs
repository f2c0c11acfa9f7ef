//! Damaged frames, routed messages and queue headers give errors, and no allocation of a damaged size.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};
use rankwire::internals::{WideHost, decode_all, sample_frame};
use rankwire::{Config, ErrorKind};

use crate::allocator::LARGEST;
use crate::common::{assert_error, with_time_limit};

#[test]
fn damaged_frames_and_headers_are_errors() {
    let config = ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    // Lengths are the likeliest cause of trouble, so whole words are overwritten too.
    let word =
        prop_oneof![any::<u64>(), 0..64u64, (0..64u32).prop_map(|bit| 1u64 << bit), Just(u64::MAX)];
    let blows = prop::collection::vec((any::<Index>(), word, 1..=8usize), 1..4);
    let damage = (blows, prop::option::of(any::<Index>()));
    rankwire::run(Config::new().standalone(), |w| {
        let (frame, refused) = (sample_frame(), Cell::new(0));
        assert_eq!(decode_all(w, &frame)?, 14);
        TestRunner::new(config.clone()).run(&damage, |(blows, cut)| {
            let mut frame = frame.clone();
            for (place, word, width) in blows {
                let rest = &mut frame[place.index(sample_frame().len())..];
                rest.iter_mut()
                    .zip(&word.to_le_bytes()[..width])
                    .for_each(|(old, new)| *old = *new);
            }
            frame.truncate(cut.map_or(frame.len(), |cut| cut.index(frame.len())));
            LARGEST.set(0);
            refused.update(|count| count + u32::from(decode_all(w, &frame).is_err()));
            prop_assert!(LARGEST.get() <= 64 * frame.len() + 4096, "{} bytes", LARGEST.get());
            Ok(())
        })?;
        assert!(refused.get() > config.cases / 2);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_damaged_routed_message_fails_its_rank_or_runs() {
    with_time_limit(|| {
        assert_eq!(WideHost::exchange(|_| ())?, 12);
        let mut random = fastrand::Rng::with_seed(1);
        let mut damage = |message: &mut Vec<u8>| {
            let at = random.usize(..message.len());
            message[at] ^= 1 << random.u32(..8);
        };
        let errors = Vec::from_iter((0..500).filter_map(|_| WideHost::exchange(&mut damage).err()));
        assert!(errors.len() > 50);
        for error in errors {
            assert!(error.kind() == ErrorKind::Transport && error.to_string().contains("damaged"));
        }
        Ok(())
    });
}

#[test]
fn credit_that_has_a_body_is_damaged() {
    with_time_limit(|| {
        // Its kind, its length and the target's host. The rest of the header is zero.
        let credit = |len: u8| [&[5, 0, len, 0, 2][..], &vec![0; 19 + usize::from(len)]].concat();
        let exchange = |len| WideHost::exchange(|message| *message = credit(len));
        assert_eq!(exchange(0)?, 0);
        assert_error(exchange(8), ErrorKind::Transport, &["damaged message"]);
        Ok(())
    });
}
