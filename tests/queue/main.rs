//! The shared-memory queue, between real processes. This file: limits, order and waiting.

mod attaching;
#[path = "../common/mod.rs"]
mod common;
mod damage;
mod deaths;
mod numbered;
mod peer;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use common::{Outcome, assert_error, with_time_limit};
use peer::Peer;
use rankwire::ErrorKind;
use rankwire::internals::parts::queue_layout as layout;
use rankwire::queue::{Queue, QueueConfig};
use rustix::process::Signal;

/// For what must happen.
const LONG: Duration = Duration::from_secs(30);
/// For what must not.
const SHORT: Duration = Duration::from_millis(20);

fn queue_of(bytes: usize, messages: usize) -> Queue {
    Queue::create(QueueConfig::new(bytes).messages(messages)).unwrap()
}

#[track_caller]
fn next_text(queue: &Queue) -> String {
    String::from_utf8(queue.receive_timeout(LONG).unwrap().to_vec()).unwrap()
}

#[track_caller]
fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < LONG, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// All its bytes and all its slots can be had at once, and no more.
#[track_caller]
fn assert_all_room_is_free(queue: &Queue, messages: usize) {
    let lens = (0..messages).map(|nth| if nth == 0 { queue.largest() } else { 0 });
    let rooms: Vec<_> = lens.map(|len| queue.reserve_timeout(len, LONG).unwrap()).collect();
    assert!(queue.try_reserve(0).unwrap().is_none());
    drop(rooms);
}

#[test]
fn an_unrelated_process_attaches_by_the_token() {
    peer::serve_if_asked();
    let (mut creator, mut other) = (Peer::start(), Peer::start());
    let token = creator.ask("create");
    other.does(&format!("attach {token}"));
    other.does("send by copy");
    other.does("reserve in place");
    other.does("commit");
    assert_eq!(creator.ask("receive"), "by copy");
    assert_eq!(creator.ask("receive"), "in place");
}

#[test]
fn an_oversized_message_is_refused_and_the_next_is_not() -> Outcome {
    for config in [QueueConfig::new(1000), QueueConfig::new(5000).largest(1000)] {
        let queue = Queue::create(config)?;
        assert_error(queue.send_timeout(&[0; 1001], LONG), ErrorKind::Usage, &["1001", "1000"]);
        assert_error(queue.try_send(&[0; 1001]), ErrorKind::Usage, &[]);
        assert_error(queue.try_reserve(usize::MAX), ErrorKind::Usage, &[]);
        assert!(queue.try_send(b"small")?);
        assert_eq!(Peer::attached_to(&queue).ask("receive"), "small");
    }
    Ok(())
}

#[test]
fn what_fits_does_not_depend_on_position() -> Outcome {
    let queue = queue_of(1000, 2);
    let mut reader = Peer::attached_to(&queue);
    for len in [400, 700, 1000, 1, 1000, 999, 0, 1000] {
        let message = "x".repeat(len);
        assert!(queue.try_send(message.as_bytes())?, "{len}");
        assert_eq!(reader.ask("receive"), message);
    }
    Ok(())
}

/// Against a model: a message fits exactly if the limits allow it, and none overlaps another.
#[test]
fn random_use_follows_the_limits_exactly() -> Outcome {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (bytes, messages) = (random.usize(1..3000), random.usize(1..12));
        let (largest, align) = (random.usize(1..=bytes), 1 << random.u32(0..=12));
        let config = QueueConfig::new(bytes).messages(messages).largest(largest).align(align);
        let queue = Queue::create(config)?;
        let mut live = VecDeque::new();
        for step in 0..500 {
            let (len, fill) = (random.usize(0..=largest) >> random.u32(0..3), step as u8);
            let used: usize = live.iter().map(|&(len, _, _)| len).sum();
            let fits = live.len() < messages && used + len <= bytes;
            assert_eq!(queue.try_send(&vec![fill; len])?, fits, "seed {seed}");
            if fits {
                live.push_back((len, fill, queue.try_receive()?));
            }
            let nth = random.usize(0..=live.len());
            if let Some((len, fill, held @ Some(_))) = live.get_mut(nth) {
                let message = held.take().unwrap();
                assert!(*message == vec![*fill; *len], "seed {seed}");
                assert!(message.as_ptr().addr().is_multiple_of(align));
            }
            while live.pop_front_if(|(_, _, held)| held.is_none()).is_some() {}
        }
    }
    Ok(())
}

#[test]
fn large_messages_arrive_intact_across_the_wrap() -> Outcome {
    let queue = queue_of(3 << 20, 2);
    let reader = Queue::attach(queue.token())?;
    let bytes: Vec<_> = (0..3 << 20).map(|at| (at % 251) as u8).collect();
    for len in [1 << 20, (3 << 20) - 1, 700_001, 3 << 20] {
        assert!(queue.try_send(&bytes[bytes.len() - len..])?);
        assert!(*reader.receive_timeout(LONG)? == bytes[bytes.len() - len..]);
    }
    Ok(())
}

#[test]
fn of_two_readers_one_gets_the_message_and_one_times_out() -> Outcome {
    let queue = queue_of(1000, 4);
    let mut readers = [Peer::attached_to(&queue), Peer::attached_to(&queue)];
    let mut answers = loop {
        let start = Instant::now();
        readers.iter_mut().for_each(|reader| reader.tell("receive_timeout 1000"));
        queue.send_timeout(b"only", LONG)?;
        let was_in_time = start.elapsed() < Duration::from_secs(1);
        let answers = readers.each_ref().map(Peer::answer);
        if was_in_time {
            break answers;
        }
        queue.try_receive()?;
    };
    answers.sort();
    assert!(answers[0].starts_with("Timeout: waited 1s") && answers[1] == "only", "{answers:?}");
    Ok(())
}

#[test]
fn messages_released_in_reverse_return_all_room() {
    let queue = queue_of(1000, 2);
    let (mut first, mut second) = (Peer::attached_to(&queue), Peer::attached_to(&queue));
    first.does("send ");
    first.does("send other");
    assert_eq!([first.ask("hold"), second.ask("hold")], ["", "other"]);
    second.does("release");
    assert_error(queue.reserve_timeout(0, SHORT), ErrorKind::Timeout, &["oldest message"]);
    first.does("release");
    assert_all_room_is_free(&queue, 2);
}

#[test]
fn a_stalled_writer_keeps_its_place_and_timeouts_hold() {
    for slots in [1, 2] {
        let queue = queue_of(1000, slots);
        let (mut stalled, mut second) = (Peer::attached_to(&queue), Peer::attached_to(&queue));
        stalled.does("reserve first");
        stalled.signal(Signal::STOP);
        second.tell("send second");
        // Long enough to ask several times whether the writer is dead.
        let (start, limit) = (Instant::now(), Duration::from_millis(250));
        assert_error(queue.receive_timeout(limit), ErrorKind::Timeout, &["not committed"]);
        assert!((limit..LONG).contains(&start.elapsed()));
        assert!(queue.try_receive().unwrap().is_none());
        stalled.signal(Signal::CONT);
        stalled.does("commit");
        assert_eq!([next_text(&queue), next_text(&queue)], ["first", "second"]);
        assert_eq!((second.answer().as_str(), queue.lost()), ("ok", 0));
    }
}

#[test]
fn a_full_queue_refuses_times_out_or_waits() -> Outcome {
    for queue in [queue_of(8, 100), queue_of(100, 2)] {
        let mut writer = Peer::attached_to(&queue);
        assert!(queue.try_send(b"aaaa")? && queue.try_send(b"bbbb")? && !queue.try_send(b"c")?);
        assert_error(queue.send_timeout(b"c", SHORT), ErrorKind::Timeout, &["1 bytes", "full"]);
        writer.waits_in("send d");
        assert_eq!([(); 3].map(|()| next_text(&queue)), ["aaaa", "bbbb", "d"]);
        assert_eq!(writer.answer(), "ok");
    }
    Ok(())
}

#[test]
fn closing_wakes_everyone_and_loses_nothing() -> Outcome {
    let queue = queue_of(1000, 2);
    let [mut late, mut blocked, mut reader] = [(); 3].map(|()| Peer::attached_to(&queue));
    queue.send_timeout(b"sent", LONG)?;
    late.does("reserve reserved");
    blocked.waits_in("send too late");
    reader.does("close");
    reader.does("close");
    assert!(blocked.answer().starts_with("Closed"));
    assert_error(queue.try_send(b""), ErrorKind::Closed, &[queue.token()]);

    assert_eq!(next_text(&Queue::attach(queue.token())?), "sent");
    reader.waits_in("receive");
    late.does("commit");
    assert_eq!(reader.answer(), "reserved");
    assert_error(queue.try_receive(), ErrorKind::Closed, &[]);

    let empty = queue_of(1000, 2);
    let mut readers = [Peer::attached_to(&empty), Peer::attached_to(&empty)];
    readers.iter_mut().for_each(|reader| reader.waits_in("receive"));
    empty.close()?;
    assert!(readers.iter().all(|reader| reader.answer().starts_with("Closed")));
    Ok(())
}

#[test]
fn signals_neither_end_nor_prolong_a_wait() -> Outcome {
    let queue = queue_of(1000, 1);
    let mut peer = Peer::attached_to(&queue);
    peer.does("be_interrupted");
    let start = Instant::now();
    assert!(peer.ask("receive_timeout 150").starts_with("Timeout"));
    assert!(start.elapsed() >= Duration::from_millis(150));

    peer.waits_in("receive");
    queue.send_timeout(b"one", LONG)?;
    assert_eq!(peer.answer(), "one");
    peer.does("send two");
    peer.waits_in("send three");
    assert_eq!([next_text(&queue), next_text(&queue)], ["two", "three"]);
    Ok(())
}

/// Sleepers also look ten times a second, at which pace this would take a minute.
#[test]
fn sleepers_are_woken() -> Outcome {
    let (there, back) = (queue_of(8, 1), queue_of(8, 1));
    let mut peer = Peer::attached_to(&there);
    peer.tell(&format!("echo {}", back.token()));
    let start = Instant::now();
    for nth in 0..600u64 {
        std::thread::sleep(Duration::from_micros(nth));
        there.send_timeout(&nth.to_le_bytes(), LONG)?;
        assert_eq!(*back.receive_timeout(LONG)?, nth.to_le_bytes());
        assert!(start.elapsed() < LONG);
    }
    Ok(())
}

#[test]
fn many_writers_and_readers_pass_each_message_once_and_in_order() {
    const EACH: u64 = 10_000;
    with_time_limit(|| {
        for queue in [queue_of(numbered::LONGEST, 3), queue_of(1 << 16, 500)] {
            let mut peers = [(); 6].map(|()| Peer::attached_to(&queue));
            let (writers, readers) = peers.split_at_mut(3);
            readers.iter_mut().for_each(|reader| reader.tell("consume"));
            for (id, writer) in writers.iter_mut().enumerate() {
                writer.tell(&format!("produce {id} {EACH}"));
            }
            // Threads that share one handle are told apart too.
            std::thread::scope(|scope| {
                for (id, queue) in [(3, &queue), (4, &queue)] {
                    let send = move |nth| queue.send(&numbered::make(id, nth)).unwrap();
                    scope.spawn(move || (0..EACH).for_each(send));
                }
            });
            writers.iter().for_each(|writer| assert_eq!(writer.answer(), "ok"));
            queue.close()?;

            let answers: String = readers.iter().map(Peer::answer).collect();
            let mut got =
                answers.split_whitespace().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
            got.sort_unstable();
            let sent = (0..5).flat_map(|id| (0..EACH).map(move |nth| numbered::id(id, nth)));
            assert!(got.into_iter().eq(sent) && queue.lost() == 0);
        }
        Ok(())
    });
}
