//! Another process, which does what it is told with a queue, a line at a time.
#![allow(unsafe_code)]

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;
use std::{env, thread};

use rankwire::queue::{Message, Queue, QueueConfig, Reservation};
use rankwire::{ErrorKind, Result};
use rustix::process::{DumpableBehavior, Pid, Signal, Uid};

use crate::{LONG, numbered};

const IS_PEER: &str = "TEST_QUEUE_PEER";
/// The test that calls [`serve_if_asked`].
const ENTRY: &str = "an_unrelated_process_attaches_by_the_token";
const ANSWER: &str = "answer: ";

pub struct Peer {
    child: Child,
    answers: Receiver<String>,
}

impl Peer {
    pub fn start() -> Self {
        Self::start_under(&[])
    }

    pub fn start_under(launcher: &[&str]) -> Self {
        let mut child = Command::new("env")
            .args(launcher)
            .arg(env::current_exe().unwrap())
            .args(["--exact", ENTRY, "--nocapture"])
            .env(IS_PEER, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (sender, answers) = channel();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let mut lines = lines.filter_map(|line| Some(line.split_once(ANSWER)?.1.to_owned()));
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        Self { child, answers }
    }

    pub fn attached_to(queue: &Queue) -> Self {
        let mut peer = Self::start();
        peer.does(&format!("attach {}", queue.token()));
        peer
    }

    pub fn tell(&mut self, command: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        self.answers.recv_timeout(2 * LONG).expect("the other process hung or ended")
    }

    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.tell(command);
        self.answer()
    }

    #[track_caller]
    pub fn does(&mut self, command: &str) {
        assert_eq!(self.ask(command), "ok", "{command}");
    }

    /// Tells it something that must block, and gives it the time to fall asleep.
    #[track_caller]
    pub fn waits_in(&mut self, command: &str) {
        self.tell(command);
        let early = self.answers.recv_timeout(Duration::from_millis(30));
        assert!(early.is_err(), "{command} did not wait: {early:?}");
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// With SIGKILL. It is not reaped yet: a zombie must count as dead.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
        self.wait();
    }
}

pub fn serve_if_asked() {
    if env::var_os(IS_PEER).is_none() {
        return;
    }
    // It must not outlive a test that was itself killed.
    thread::spawn(|| {
        thread::sleep(4 * LONG);
        std::process::exit(1);
    });
    let mut puppet = Puppet::default();
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        let (verb, rest) = line.split_once(' ').unwrap_or((&line, ""));
        match puppet.obey(verb, rest) {
            Ok(answer) => println!("{ANSWER}{}", answer.as_deref().unwrap_or("ok")),
            Err(error) => println!("{ANSWER}{:?}: {error}", error.kind()),
        }
    }
    std::process::exit(0);
}

#[derive(Default)]
struct Puppet {
    queue: Option<&'static Queue>,
    reserved: Option<Reservation<'static>>,
    held: Option<Message<'static>>,
}

impl Puppet {
    fn obey(&mut self, verb: &str, rest: &str) -> Result<Option<String>> {
        let queue = || self.queue.expect("it has a queue");
        let numbers: Vec<u64> = rest.split(' ').filter_map(|word| word.parse().ok()).collect();
        let text = |message: &[u8]| Ok(Some(String::from_utf8_lossy(message).into_owned()));
        match verb {
            "create" => {
                let queue = Box::leak(Box::new(Queue::create(QueueConfig::new(1000))?));
                return text(self.queue.insert(queue).token().as_bytes());
            }
            "attach" => self.queue = Some(Box::leak(Box::new(Queue::attach(rest)?))),
            "send" => queue().send(rest.as_bytes())?,
            "reserve" => {
                let room = queue().reserve(rest.len())?;
                self.reserved.insert(room).copy_from_slice(rest.as_bytes());
            }
            "commit" => self.reserved.take().unwrap().commit(),
            "panic" => {
                let (queue, panic) = (queue(), || std::panic::resume_unwind(Box::new(())));
                let writer = thread::spawn(move || queue.reserve(10).map(|_room| panic()));
                assert!(writer.join().is_err());
            }
            "receive" => return text(&queue().receive()?),
            "receive_timeout" => {
                return text(&queue().receive_timeout(Duration::from_millis(numbers[0]))?);
            }
            "hold" => return text(self.held.insert(queue().receive()?)),
            "release" => self.held = None,
            "close" => queue().close()?,
            "produce" => {
                (0..numbers[1])
                    .try_for_each(|nth| queue().send(&numbered::make(numbers[0], nth)))?;
            }
            "consume" => return consume(queue()).map(Some),
            "churn" => {
                let mut churn = numbered::Churn::new(numbers[0]);
                println!("{ANSWER}ok");
                loop {
                    churn.step(queue())?;
                }
            }
            "echo" => {
                let back = Queue::attach(rest)?;
                loop {
                    back.send(&queue().receive()?)?;
                }
            }
            "be_interrupted" => interrupt_this_thread_often(),
            "fork" => fork_a_sleeper(),
            "become_nobody" => {
                rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
                // As a process that the user had started would be.
                rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
            }
            _ => panic!("no such command: {verb}"),
        }
        Ok(None)
    }
}

/// Until the queue is closed. Tells every message that it got, as a number.
fn consume(queue: &Queue) -> Result<String> {
    let (mut order, mut got) = (numbered::Order::default(), String::new());
    loop {
        match queue.receive() {
            Ok(message) => got += &format!("{} ", order.check(&message)),
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(got),
            Err(error) => return Err(error),
        }
    }
}

fn interrupt_this_thread_often() {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: all-zero bytes are a valid `sigaction`, and the handler does nothing. Without
    // SA_RESTART, a system call that it interrupts fails.
    let target = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as extern "C" fn(i32) as usize;
        assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
        libc::pthread_self()
    };
    thread::spawn(move || {
        loop {
            // SAFETY: that thread runs until the process exits.
            unsafe { libc::pthread_kill(target, libc::SIGUSR1) };
            thread::sleep(Duration::from_millis(1));
        }
    });
}

/// The child keeps all our descriptors, until the test closes our input.
fn fork_a_sleeper() {
    // SAFETY: the child makes only system calls, on a buffer of the stated length.
    unsafe {
        let pid = libc::fork();
        assert!(pid >= 0);
        if pid == 0 {
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
}
