//! The state of the made-up GPUs: their memory, and streams whose work ends late.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::c_void;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use crate::capture::Capture;
use crate::codes::{Code, ILLEGAL_ADDRESS};

/// No host can map an address from here on, so reading a device pointer is a crash.
pub const FIRST_DEVICE_ADDRESS: usize = 1 << 62;
const LATENESS: Duration = Duration::from_micros(200);

pub enum Kind {
    Device(usize, Vec<u8>),
    Pinned,
    Registered,
}

pub struct Range {
    pub len: usize,
    pub kind: Kind,
}

/// A stream, and how many operations it must have finished.
pub type Point = (usize, u64);

#[derive(Clone, Copy)]
pub enum Operation {
    Copy {
        to: usize,
        from: usize,
        len: usize,
    },
    Fill {
        to: usize,
        byte: u8,
        len: usize,
    },
    AddOne {
        to: usize,
        words: usize,
    },
    /// A kernel that was given memory which is not its GPU's.
    Fault,
    Wait(Point),
    Call(extern "C" fn(*mut c_void), usize),
}

pub struct Stream {
    pub gpu: usize,
    /// The first is the one that runs.
    pub queue: VecDeque<Operation>,
    pub finished: u64,
    pub is_destroyed: bool,
    pub capture: Option<Capture>,
}

/// What an event has last recorded.
#[derive(Clone, Copy)]
pub enum Record {
    Nothing,
    At(Point),
    /// A point in this stream's capture.
    Captured(usize),
}

pub struct Machine {
    pub is_initialised: bool,
    pub ranges: BTreeMap<usize, Range>,
    pub next_address: usize,
    pub streams: Vec<Stream>,
    /// Each with its GPU, and what it has recorded.
    pub events: BTreeMap<usize, (usize, Record)>,
    pub next_event: usize,
    pub graphs: Vec<Vec<Operation>>,
    /// The number of references to each GPU's primary context.
    pub contexts: BTreeMap<usize, usize>,
    /// Each GPU with another whose memory it may reach.
    pub peers: BTreeSet<(usize, usize)>,
    /// By function: how many calls of it succeed first, and its error then.
    pub failures: BTreeMap<String, (usize, Code)>,
    /// The error that all further work gives.
    pub sticky: Option<Code>,
    pub is_paused: bool,
    pub pinned_bytes_copied: usize,
    pub device_bytes_copied: usize,
    pub blocking_calls: usize,
}

static MACHINE: Mutex<Machine> = Mutex::new(Machine {
    is_initialised: false,
    ranges: BTreeMap::new(),
    next_address: FIRST_DEVICE_ADDRESS,
    streams: Vec::new(),
    events: BTreeMap::new(),
    next_event: 1,
    graphs: Vec::new(),
    contexts: BTreeMap::new(),
    peers: BTreeSet::new(),
    failures: BTreeMap::new(),
    sticky: None,
    is_paused: false,
    pinned_bytes_copied: 0,
    device_bytes_copied: 0,
    blocking_calls: 0,
});
pub static CHANGED: Condvar = Condvar::new();

pub type Locked = MutexGuard<'static, Machine>;

pub fn machine() -> Locked {
    MACHINE.lock().unwrap()
}

pub fn wait_for(machine: Locked, point: Point) -> Result<Locked, Code> {
    let is_pending =
        |machine: &mut Machine| machine.sticky.is_none() && !machine.has_reached(point);
    let machine = CHANGED.wait_while(machine, is_pending).unwrap();
    machine.sticky.map_or(Ok(machine), Err)
}

/// Waits for the work that is queued on one GPU, or on all.
pub fn wait_for_all(machine: Locked, gpu: Option<usize>) -> Result<Locked, Code> {
    let is_there = |&stream: &usize| gpu.is_none_or(|gpu| machine.streams[stream].gpu == gpu);
    let ends =
        Vec::from_iter((0..machine.streams.len()).filter(is_there).map(|it| machine.end_of(it)));
    ends.into_iter().try_fold(machine, wait_for)
}

/// Begins a call that synchronises implicitly: one that allocates, frees, pins or maps memory.
pub fn block(mut machine: Locked, gpu: Option<usize>) -> Result<Locked, Code> {
    machine.check_unsafe_call()?;
    machine.blocking_calls += 1;
    wait_for_all(machine, gpu)
}

/// For what a real driver would not notice, and a program would pay for later.
pub fn violation(what: &str) -> ! {
    eprintln!("the stand-in CUDA driver: {what}");
    std::process::abort()
}

impl Machine {
    /// The range that holds all these bytes, with its start.
    pub fn find(&mut self, address: usize, len: usize) -> Option<(usize, &mut Range)> {
        let (&start, range) = self.ranges.range_mut(..=address).next_back()?;
        (address + len.max(1) <= start + range.len).then_some((start, range))
    }

    pub fn overlaps(&self, address: usize, len: usize) -> bool {
        let last = self.ranges.range(..address + len).next_back();
        last.is_some_and(|(start, range)| start + range.len > address)
    }

    pub fn gpu_of(&mut self, address: usize, len: usize) -> Option<usize> {
        match self.find(address, len)?.1.kind {
            Kind::Device(gpu, _) => Some(gpu),
            _ => None,
        }
    }

    pub fn used_on(&self, gpu: usize) -> usize {
        let is_there = |range: &&Range| matches!(range.kind, Kind::Device(on, _) if on == gpu);
        self.ranges.values().filter(is_there).map(|range| range.len).sum()
    }

    /// `None` unless a range that `is_right` starts there.
    pub fn release(&mut self, start: usize, is_right: fn(&Kind) -> bool) -> Option<usize> {
        let len = self.ranges.get(&start).filter(|range| is_right(&range.kind))?.len;
        let touches = |operation: &Operation| match *operation {
            Operation::Copy { to, from, .. } => {
                [to, from].iter().any(|at| (start..start + len).contains(at))
            }
            Operation::Fill { to, .. } | Operation::AddOne { to, .. } => {
                (start..start + len).contains(&to)
            }
            Operation::Fault | Operation::Wait(_) | Operation::Call(..) => false,
        };
        if self.streams.iter().flat_map(|stream| &stream.queue).any(touches) {
            violation("memory was freed or unpinned with work pending on it");
        }
        self.ranges.remove(&start).map(|range| range.len)
    }

    pub fn add_stream(&mut self, gpu: usize) -> usize {
        let stream = self.streams.len();
        let (queue, finished, is_destroyed, capture) = Default::default();
        self.streams.push(Stream { gpu, queue, finished, is_destroyed, capture });
        std::thread::spawn(move || work(stream));
        stream
    }

    pub fn queue(&mut self, stream: usize, operation: Operation) {
        match &mut self.streams[stream] {
            Stream { capture: Some(capture), .. } => capture.operations.push(operation),
            Stream { queue, .. } => queue.push_back(operation),
        }
        CHANGED.notify_all();
    }

    pub fn end_of(&self, stream: usize) -> Point {
        (stream, self.streams[stream].finished + self.streams[stream].queue.len() as u64)
    }

    pub fn has_reached(&self, (stream, count): Point) -> bool {
        self.streams[stream].finished >= count
    }

    fn bytes_at(&mut self, address: usize) -> *mut u8 {
        match self.find(address, 1) {
            Some((start, Range { kind: Kind::Device(_, bytes), .. })) => {
                bytes.as_mut_ptr().wrapping_add(address - start)
            }
            _ => address as *mut u8,
        }
    }

    pub fn perform(&mut self, operation: Operation) {
        // SAFETY: the ranges were checked when it was queued, and `release` has kept them since.
        unsafe {
            match operation {
                _ if self.sticky.is_some() => {}
                Operation::Fault => self.sticky = Some(ILLEGAL_ADDRESS),
                Operation::Copy { to, from, len } => {
                    self.bytes_at(to).copy_from(self.bytes_at(from), len)
                }
                Operation::Fill { to, byte, len } => self.bytes_at(to).write_bytes(byte, len),
                Operation::AddOne { to, words } => {
                    let first = self.bytes_at(to).cast::<u32>();
                    for word in (0..words).map(|nth| first.add(nth)) {
                        word.write_unaligned(word.read_unaligned().wrapping_add(1));
                    }
                }
                Operation::Wait(_) | Operation::Call(..) => {}
            }
        }
    }
}

fn work(stream: usize) {
    loop {
        let is_idle = |machine: &mut Machine| match machine.streams[stream].queue.front() {
            None => !machine.streams[stream].is_destroyed,
            Some(&Operation::Wait(point)) => !machine.has_reached(point),
            Some(_) => machine.is_paused,
        };
        let next =
            CHANGED.wait_while(machine(), is_idle).unwrap().streams[stream].queue.front().copied();
        let Some(operation) = next else { return };
        match operation {
            Operation::Call(function, argument) => function(argument as *mut c_void),
            Operation::Wait(_) => {}
            _ => std::thread::sleep(LATENESS),
        }
        let mut machine = machine();
        machine.perform(operation);
        machine.streams[stream].queue.pop_front();
        machine.streams[stream].finished += 1;
        CHANGED.notify_all();
    }
}
