//! Seeded damage to a queue's file: an error, or no effect.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use rankwire::queue::Queue;
use rankwire::{ErrorKind, Result};

use crate::common::{assert_error, with_time_limit};
use crate::layout::{
    self, CONTROL_OFFSET, FIRST_TICKET, Geometry, HEADER_BYTES, Header, Limits, Record, SLOT_BYTES,
    SLOTS_OFFSET,
};
use crate::peer::Peer;
use crate::{LONG, numbered, queue_of};

pub const SERIALS_OFFSET: usize = CONTROL_OFFSET + 8;
pub const LOCK_OFFSET: usize = CONTROL_OFFSET + 128;
pub const CURRENT_OFFSET: usize = LOCK_OFFSET + 8;
const HEAD_OFFSET: usize = LOCK_OFFSET + 128;

const BYTES: usize = 2000;
const SLOTS: usize = 4;

pub fn file_name(token: &str) -> &str {
    token.rsplit_once('-').unwrap().0
}

pub fn file_of(queue: &Queue) -> File {
    let name = file_name(queue.token());
    let mut paths = fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
    let path = paths.find(|path| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().contains(name))
    });
    File::options().read(true).write(true).open(path.unwrap()).unwrap()
}

pub fn peek(file: &File, at: usize) -> u64 {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, at as u64).unwrap();
    u64::from_le_bytes(bytes)
}

pub fn poke(file: &File, at: usize, word: u64) {
    file.write_all_at(&word.to_le_bytes(), at as u64).unwrap();
}

/// Mostly values at some edge.
fn awkward(random: &mut Rng) -> u64 {
    match random.u8(..4) {
        0 => random.u64(..) >> random.u32(..64),
        1 => (1u64 << random.u32(..64)).wrapping_add_signed(random.i64(-1..=1)),
        2 => u64::MAX - random.u64(..100),
        _ => random.u64(..3000),
    }
}

/// Every slot holds an unread message.
fn full_queue() -> (Queue, File) {
    let queue = queue_of(BYTES, SLOTS);
    (0..SLOTS as u64).for_each(|nth| assert!(queue.try_send(&numbered::make(0, nth)).unwrap()));
    let file = file_of(&queue);
    (queue, file)
}

/// Reads what [`full_queue`] wrote, and goes round once more. Whatever arrives must be right.
fn use_fully(queue: &Queue) -> Result<()> {
    for nth in 0..2 * SLOTS as u64 {
        assert_eq!(*queue.receive_timeout(LONG)?, numbered::make(0, nth));
        queue.send_timeout(&numbered::make(0, nth + SLOTS as u64), LONG)?;
    }
    Ok(())
}

fn slot_at(ticket: u64) -> usize {
    SLOTS_OFFSET + ticket as usize % SLOTS * SLOT_BYTES
}

#[test]
fn a_damaged_header_is_refused() {
    let mut random = Rng::with_seed(1);
    let (queue, file) = full_queue();
    for case in 0..3000 {
        let at = 8 * random.usize(..HEADER_BYTES / 8);
        let word = peek(&file, at);
        let damaged =
            if case % 2 == 0 { awkward(&mut random) } else { word ^ 1 << (case / 2 % 64) };
        if damaged != word {
            poke(&file, at, damaged);
            assert_error(Queue::attach(queue.token()), ErrorKind::Queue, &[queue.token()]);
            poke(&file, at, word);
        }
    }
    use_fully(&Queue::attach(queue.token()).unwrap()).unwrap();
}

#[test]
fn sizes_with_a_right_checksum_must_still_match_the_file() {
    let mut random = Rng::with_seed(2);
    let (queue, file) = full_queue();
    let (mut start, len) = ([0; HEADER_BYTES], file.metadata().unwrap().len());
    file.read_exact_at(&mut start, 0).unwrap();
    let header = Header::decode(&start, len).unwrap();
    for _ in 0..2000 {
        let mut sizes = [BYTES, SLOTS, BYTES, 64];
        sizes[random.usize(..4)] = awkward(&mut random) as usize;
        let [bytes, messages, largest, align] = sizes;
        let limits = Limits { bytes, messages, largest, align };
        if !Geometry::new(limits).is_ok_and(|geometry| geometry.file_len() as u64 == len) {
            let geometry = Geometry { limits, ..header.geometry };
            file.write_all_at(&Header { geometry, ..header }.encode(), 0).unwrap();
            assert_error(Queue::attach(queue.token()), ErrorKind::Queue, &["damaged"]);
        }
    }
}

#[test]
fn any_damaged_byte_of_a_slot_or_of_the_head_is_an_error() {
    let mut random = Rng::with_seed(3);
    for at in (SLOTS_OFFSET..SLOTS_OFFSET + SLOTS * SLOT_BYTES).chain(HEAD_OFFSET..HEAD_OFFSET + 8)
    {
        for attach_anew in [false, true] {
            let (queue, file) = full_queue();
            poke(&file, at, peek(&file, at) ^ random.u64(1..256));
            let user = if attach_anew { Queue::attach(queue.token()) } else { Ok(queue.clone()) };
            assert_error(user.and_then(|user| use_fully(&user)), ErrorKind::Queue, &["damaged"]);
        }
    }
}

#[test]
fn a_record_with_a_right_checksum_must_still_lie_inside() {
    let mut random = Rng::with_seed(4);
    for _ in 0..300 {
        let (queue, file) = full_queue();
        let outside = (awkward(&mut random) as usize).max(2 * BYTES);
        let records = [Record { offset: outside, len: 1 }, Record { offset: 0, len: outside }];
        for (nth, word) in records[random.usize(..2)].encode(FIRST_TICKET).into_iter().enumerate() {
            poke(&file, slot_at(FIRST_TICKET) + 8 + 8 * nth, word);
        }
        assert_error(queue.receive_timeout(LONG), ErrorKind::Queue, &["a slot's record"]);
    }
}

#[test]
fn stray_words_give_an_error_or_do_no_harm() {
    with_time_limit(|| {
        let mut errors = 0;
        for seed in 0..2000 {
            let mut random = Rng::with_seed(seed);
            let (queue, file) = full_queue();
            let mut place =
                || 8 * random.usize(CONTROL_OFFSET / 8..(SLOTS_OFFSET + SLOTS * SLOT_BYTES) / 8);
            let places: Vec<_> = (0..1 + seed % 8).map(|_| (place(), place())).collect();
            for (at, from) in places {
                // A word from elsewhere has a right check byte.
                poke(
                    &file,
                    at,
                    if random.bool() { awkward(&mut random) } else { peek(&file, from) },
                );
            }
            if let Err(error) = use_fully(&queue) {
                assert_eq!(error.kind(), ErrorKind::Queue, "seed {seed}: {error}");
                errors += 1;
            }
        }
        assert!((500..1900).contains(&errors), "{errors}");
        Ok(())
    });
}

#[test]
fn damage_that_one_process_finds_ends_the_waits_of_the_others() {
    let (queue, file) = full_queue();
    let mut writer = Peer::attached_to(&queue);
    writer.waits_in("send no room");
    poke(&file, slot_at(FIRST_TICKET) + 16, u64::MAX);
    assert_error(queue.receive_timeout(LONG), ErrorKind::Queue, &["a slot's record"]);
    assert!(writer.answer().starts_with("Queue:") && queue.try_receive().is_err());
    assert_error(Queue::attach(queue.token()), ErrorKind::Queue, &["damaged"]);
}

#[test]
fn the_decoders_take_any_bytes() {
    let mut random = Rng::with_seed(5);
    for case in 0..30_000 {
        let mut words: Vec<_> = (0..10).map(|_| awkward(&mut random)).collect();
        if case % 2 == 0 {
            let (bytes, oldest) = (random.u64(1..5000), random.u64(..1 << 56));
            let likely = [bytes, 8, bytes, 8, 8 * random.u64(..700), random.u64(..=bytes), oldest];
            let likely = likely.into_iter().chain([oldest + random.u64(..10)]);
            let replaced = words.iter_mut().zip(likely).filter(|_| random.u8(..8) > 0);
            replaced.for_each(|(word, likely)| *word = likely);
        }
        let bytes: Vec<_> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        layout::exercise(&bytes[..if case % 5 == 0 { random.usize(..80) } else { 80 }]);
    }
}
