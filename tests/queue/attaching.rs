//! Who can attach, to what and when, and what is left afterwards.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;

use rankwire::ErrorKind;
use rankwire::queue::{Queue, QueueConfig};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::common::{Outcome, assert_error, text_of};
use crate::damage::{file_name, file_of};
use crate::layout::{Geometry, Header, Limits, VERSION};
use crate::peer::Peer;
use crate::{LONG, SHORT, eventually, next_text, queue_of};

/// Straight to the terminal: the test harness hides what a passing test prints.
fn skip(what: &str) {
    std::io::stderr().write_all(format!("\nSKIPPED: {what}\n").as_bytes()).unwrap();
}

/// Every descriptor, mapping and file that has the queue's name.
fn traces_of(token: &str) -> Vec<String> {
    let entries = |dir| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut traces = Vec::new();
    for process in entries("/proc".into()) {
        let files = entries(process.join("fd")).flat_map(fs::read_link);
        traces.extend(files.map(|path| path.display().to_string()));
        let maps = fs::read_to_string(process.join("maps")).unwrap_or_default();
        traces.extend(maps.lines().map(str::to_owned));
    }
    let files = entries("/dev/shm".into()).chain(entries(std::env::temp_dir()));
    traces.extend(files.map(|path| path.display().to_string()));
    traces.retain(|trace| trace.contains(file_name(token)));
    traces
}

#[track_caller]
fn assert_gone(token: &str) {
    // A child that another test is starting has our descriptors until it calls `exec`.
    eventually(|| traces_of(token).is_empty().then_some(()));
    assert_error(Queue::attach(token), ErrorKind::Queue, &[token, "ends with its last handle"]);
}

#[test]
fn the_queue_outlives_its_creator_and_nothing_outlives_sigkill() {
    let mut holder = Peer::start();
    let token = holder.ask("create");
    holder.does("send from the creator");
    // Each attaches when only the one before it is left.
    for _ in 0..3 {
        let mut heir = Peer::start();
        heir.does(&format!("attach {token}"));
        holder = heir;
        holder.does("send from an heir");
    }
    assert_eq!(holder.ask("receive"), "from the creator");
    assert_eq!(holder.ask("hold"), "from an heir");
    holder.does("reserve never sent");
    assert!(!traces_of(&token).is_empty());
    holder.kill();
    assert_gone(&token);
}

#[test]
fn the_last_drop_ends_the_queue_and_children_get_no_descriptor() -> Outcome {
    let queue = queue_of(1000, 4);
    let (token, second) = (queue.token().to_owned(), Queue::attach(queue.token())?);
    let listing = text_of(&Command::new("ls").args(["-l", "/proc/self/fd/"]).output()?);
    assert!(listing.contains("pipe:") && !listing.contains("rankwire-queue"), "{listing}");

    drop(queue);
    Peer::attached_to(&second).does("send still there");
    assert_eq!(next_text(&second), "still there");
    drop(second);
    assert_gone(&token);
    Ok(())
}

#[test]
fn another_user_is_refused_and_so_is_root() {
    if !rustix::process::geteuid().is_root() {
        return skip("ANOTHER USER'S ACCESS TO A QUEUE WAS NOT TESTED, because that needs root");
    }
    let (queue, mut nobody) = (queue_of(1000, 4), Peer::start());
    nobody.does("become_nobody");
    let answer = nobody.ask(&format!("attach {}", queue.token()));
    assert!(answer.starts_with("Queue:") && answer.contains("of this user"), "{answer}");
    // Root without CAP_SYS_PTRACE does not even see it.
    let token = nobody.ask("create");
    assert!(token.starts_with("rankwire-queue-"), "{token}");
    assert_error(Queue::attach(&token), ErrorKind::Queue, &["user"]);
}

#[test]
fn process_ids_of_another_namespace_do_not_matter() -> Outcome {
    let unshare = ["unshare", "--pid", "--kill-child", "--mount-proc"];
    if !Command::new("env").args(unshare).arg("true").output()?.status.success() {
        skip("A QUEUE ACROSS PID NAMESPACES WAS NOT TESTED, because unshare is not allowed");
        return Ok(());
    }
    let mut inside = Peer::start_under(&unshare);
    let token = inside.ask("create");
    assert!(token.ends_with("-1"), "{token}");
    let queue = Queue::attach(&token)?;

    // It cannot see this process, yet knows that it is alive.
    let room = queue.reserve(0)?;
    assert!(inside.ask("receive_timeout 20").starts_with("Timeout"));
    room.commit();
    assert_eq!(inside.ask("receive"), "");

    inside.does("reserve never sent");
    queue.send_timeout(b"after", LONG)?;
    assert_error(queue.receive_timeout(SHORT), ErrorKind::Timeout, &[]);
    inside.kill();
    assert_eq!(next_text(&queue), "after");
    Ok(())
}

#[test]
fn what_is_not_a_queue_is_refused() -> Outcome {
    for token in ["", "/dev/null", "rankwire-queue-", "rankwire-queue-12-1", "rankwire-queue-é-é"]
    {
        assert_error(Queue::attach(token), ErrorKind::Queue, &["not a queue's token"]);
    }
    let id = fastrand::u128(..);
    let token = format!("rankwire-queue-{id:032x}-{}", std::process::id());
    assert_error(Queue::attach(&token), ErrorKind::Queue, &["no process"]);

    let file = File::from(memfd_create(file_name(&token), MemfdFlags::CLOEXEC)?);
    assert_error(Queue::attach(&token), ErrorKind::Queue, &["it is not a queue"]);
    file.write_all_at(&[7; 5000], 0)?;
    assert_error(Queue::attach(&token), ErrorKind::Queue, &["it is not a queue"]);

    let geometry = Geometry::new(Limits { bytes: 1000, messages: 4, largest: 1000, align: 8 })?;
    file.write_all_at(&Header { id, geometry }.encode(), 0)?;
    assert_error(Queue::attach(&token), ErrorKind::Queue, &["the file's length"]);
    // Right in all but that it could shrink under a mapping.
    file.set_len(geometry.file_len() as u64)?;
    assert_error(Queue::attach(&token), ErrorKind::Queue, &["it is not a queue"]);
    Ok(())
}

#[test]
fn an_unknown_version_is_refused() -> Outcome {
    let queue = queue_of(1000, 4);
    let file = file_of(&queue);
    assert!(file.set_len(0).is_err());
    file.write_all_at(&77u64.to_le_bytes(), 8)?;
    let words = ["version 77", &format!("only version {VERSION}"), "same release"];
    assert_error(Queue::attach(queue.token()), ErrorKind::Queue, &words);
    Ok(())
}

#[test]
fn zero_and_overflowing_sizes_are_refused() {
    let config = || QueueConfig::new(1000);
    let refused = |config, word| assert_error(Queue::create(config), ErrorKind::Config, &[word]);
    for bad in [0, 1 << 41, usize::MAX / 2 + 1, usize::MAX - 63, usize::MAX] {
        refused(QueueConfig::new(bad), "`bytes`");
        refused(config().messages(bad), "`messages`");
        refused(config().largest(bad), "`largest`");
        refused(config().align(bad), "`align`");
    }
    refused(config().largest(1001), "from 1 to 1000");
    refused(config().align(24), "power of two");
    if (rustix::system::sysinfo().totalram + rustix::system::sysinfo().totalswap) < 1 << 40 {
        refused(QueueConfig::new(1 << 40), "this host has");
    }
}

#[test]
fn a_low_resource_limit_is_named() {
    let answer = Peer::start_under(&["prlimit", "--fsize=1000000"]).ask("create");
    assert!(answer.starts_with("Queue:") && answer.contains("ulimit -f"), "{answer}");
}
