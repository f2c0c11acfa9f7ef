//! Writers and readers that panic, die or stop while they hold something.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rankwire::ErrorKind;
use rankwire::queue::Queue;

use crate::common::{Outcome, assert_error};
use crate::damage::{CURRENT_OFFSET, LOCK_OFFSET, SERIALS_OFFSET, file_of, peek, poke};
use crate::layout::{MAX_HANDLES, with_parity};
use crate::peer::Peer;
use crate::{LONG, SHORT, assert_all_room_is_free, eventually, next_text, numbered, queue_of};

#[test]
fn a_writer_that_panics_abandons_its_slot() {
    let queue = queue_of(1000, 1);
    let mut writer = Peer::attached_to(&queue);
    // Several laps with no reader.
    (0..3).for_each(|_| writer.does("panic"));
    writer.does("send after");
    assert_eq!((next_text(&queue).as_str(), queue.lost()), ("after", 0));
    assert_all_room_is_free(&queue, 1);
}

#[test]
fn a_waiting_reader_skips_the_slot_of_a_killed_writer() -> Outcome {
    let queue = queue_of(1000, 4);
    let (mut writer, mut reader) = (Peer::attached_to(&queue), Peer::attached_to(&queue));
    writer.does("reserve half written");
    // A child that has all its descriptors must not make it look alive.
    writer.does("fork");
    queue.send_timeout(b"after", LONG)?;
    reader.waits_in("receive");
    writer.kill();
    assert_eq!((reader.answer().as_str(), queue.lost()), ("after", 1));
    assert_all_room_is_free(&queue, 4);
    Ok(())
}

#[test]
fn a_waiting_writer_gets_the_slot_of_a_killed_reader_or_writer() {
    for commands in [&["send taken", "hold"][..], &["reserve half written"]] {
        let queue = queue_of(1000, 1);
        let (mut victim, mut writer) = (Peer::attached_to(&queue), Peer::attached_to(&queue));
        commands.iter().for_each(|command| drop(victim.ask(command)));
        writer.waits_in("send after");
        victim.kill();
        assert_eq!([writer.answer(), next_text(&queue)], ["ok", "after"]);
        assert_eq!(queue.lost(), 1);
    }
}

#[test]
fn calls_that_do_not_wait_notice_a_death_too() -> Outcome {
    let queue = queue_of(1000, 2);
    let mut victim = Peer::attached_to(&queue);
    victim.does("send taken");
    assert_eq!(victim.ask("hold"), "taken");
    victim.does("reserve half written");
    assert!(queue.try_reserve(0)?.is_none() && queue.try_receive()?.is_none());
    drop(victim);
    eventually(|| queue.try_send(b"after").unwrap().then_some(()));
    assert_eq!(*eventually(|| queue.try_receive().unwrap()), *b"after");
    assert_eq!(queue.lost(), 2);
    Ok(())
}

#[test]
fn a_closed_queue_ends_though_a_writer_died() -> Outcome {
    let queue = queue_of(1000, 2);
    Peer::attached_to(&queue).does("reserve half written");
    queue.close()?;
    assert_error(queue.receive_timeout(LONG), ErrorKind::Closed, &[]);
    Ok(())
}

#[test]
fn a_forgotten_guard_ends_with_its_handle() -> Outcome {
    let queue = queue_of(1000, 1);
    let other = Queue::attach(queue.token())?;
    std::mem::forget(other.reserve(10)?);
    assert_error(queue.reserve_timeout(0, SHORT), ErrorKind::Timeout, &[]);
    drop(other);
    assert_all_room_is_free(&queue, 1);
    Ok(())
}

/// A signal cannot be aimed at one instruction, so the file is edited to look as if it had been.
#[test]
fn a_writer_stops_and_dies_inside_the_lock() -> Outcome {
    let queue = queue_of(1000, 4);
    let (file, mut writer) = (file_of(&queue), Peer::attached_to(&queue));
    let current = peek(&file, CURRENT_OFFSET);
    writer.does("reserve all but the last step");
    poke(&file, CURRENT_OFFSET, current);
    poke(&file, LOCK_OFFSET, with_parity(peek(&file, SERIALS_OFFSET) - 1));
    assert_error(queue.send_timeout(b"", SHORT), ErrorKind::Timeout, &["stopped"]);
    assert!(!queue.try_send(b"")?);

    writer.kill();
    queue.send_timeout(b"after", LONG)?;
    assert_eq!((next_text(&queue).as_str(), queue.lost()), ("after", 1));
    assert_all_room_is_free(&queue, 4);
    Ok(())
}

#[test]
fn an_owner_number_is_reused_only_once_it_is_free() -> Outcome {
    let queue = queue_of(1000, 4);
    let file = file_of(&queue);
    let room = queue.reserve(0)?;
    Peer::attached_to(&queue).does("reserve half written");
    poke(&file, LOCK_OFFSET, with_parity(1));

    // The next numbers are the creator's, which is taken, and the dead writer's.
    poke(&file, SERIALS_OFFSET, MAX_HANDLES.into());
    let namesake = Queue::attach(queue.token())?;
    assert_eq!((peek(&file, SERIALS_OFFSET), queue.lost()), (u64::from(MAX_HANDLES) + 2, 1));
    namesake.send_timeout(b"after", LONG)?;
    room.commit();
    assert_eq!([next_text(&namesake), next_text(&namesake)], ["", "after"]);
    Ok(())
}

#[test]
fn kills_at_random_moments_harm_nobody_else() -> Outcome {
    const KILLS: u64 = 90;
    let mut random = fastrand::Rng::with_seed(1);
    let (queue, mut survivor) = (queue_of(4000, 16), numbered::Churn::new(KILLS));
    for round in 0..KILLS / 3 {
        let mut victims = [(); 3].map(|()| Peer::attached_to(&queue));
        for (victim, id) in victims.iter_mut().zip(3 * round..) {
            victim.does(&format!("churn {id}"));
        }
        for mut victim in victims {
            (0..random.u32(..300)).try_for_each(|_| survivor.step(&queue))?;
            std::thread::sleep(Duration::from_micros(random.u64(..500)));
            victim.kill();
            assert_eq!(victim.wait().signal(), Some(libc::SIGKILL), "it had failed by itself");
        }
        // An empty message marks the end of what they left.
        eventually(|| survivor.step(&queue).and_then(|()| queue.try_reserve(0)).unwrap()).commit();
        while let message = queue.receive_timeout(LONG)?
            && !message.is_empty()
        {
            survivor.order.check(&message);
        }
        assert_all_room_is_free(&queue, 16);
    }
    println!("{} of {KILLS} died holding a slot", queue.lost());
    assert!((1..=KILLS).contains(&queue.lost()));
    Ok(())
}
