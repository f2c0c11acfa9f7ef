//! A stand-in for `libcuda.so`, which the tests build with `rustc`. It refuses what CUDA's
//! reference forbids, and does as late as it may what the reference leaves open.
#![allow(non_snake_case, unsafe_code)]

mod machine;

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};

use machine::*;

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const INVALID_CONTEXT: u32 = 201;
const INVALID_HANDLE: u32 = 400;
const NOT_FOUND: u32 = 500;
const NOT_READY: u32 = 600;
const ALREADY_REGISTERED: u32 = 712;
const NOT_REGISTERED: u32 = 713;

const PAGE: usize = 4096;
/// Smaller handles name the current context's default stream.
const FIRST_STREAM: usize = 16;
const GARBAGE: u8 = 0xcd;

thread_local! {
    /// A context's handle is its GPU's ordinal and one.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

unsafe extern "C" {
    fn madvise(start: usize, len: usize, advice: i32) -> i32;
}

fn require(condition: bool, error: u32) -> Result<(), u32> {
    if condition { Ok(()) } else { Err(error) }
}

fn current() -> Result<usize, u32> {
    CONTEXT.get().checked_sub(1).ok_or(INVALID_CONTEXT)
}

fn known(gpu: u32) -> Result<usize, u32> {
    require((gpu as usize) < GPUS, INVALID_DEVICE).map(|()| gpu as usize)
}

/// A stream of the current context.
fn stream_of(machine: &Machine, handle: usize) -> Result<usize, u32> {
    let stream = handle.checked_sub(FIRST_STREAM).unwrap_or(current()?);
    let found = machine.streams.get(stream).filter(|stream| !stream.is_destroyed);
    require(found.ok_or(INVALID_HANDLE)?.gpu == current()?, INVALID_HANDLE).map(|()| stream)
}

fn is_mapped(start: usize, len: usize) -> bool {
    // SAFETY: the default advice changes nothing.
    unsafe { madvise(start / PAGE * PAGE, len + start % PAGE, 0) == 0 }
}

unsafe fn write_text(text: &str, to: *mut u8, room: u32) -> Result<(), u32> {
    require(text.len() < room as usize, INVALID_VALUE)?;
    // SAFETY: it fits.
    unsafe { to.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    Ok(())
}

fn enter(name: &str) -> Result<Locked, u32> {
    let mut machine = machine();
    require(machine.is_initialised || name == "cuInit", NOT_INITIALIZED)?;
    if let Some((function, successes, error)) = machine.failure.take_if(|(it, ..)| it == name) {
        machine.failure = Some((function, successes.checked_sub(1).ok_or(error)?, error));
    }
    Ok(machine)
}

/// Defines the driver's functions. `$m` is the machine, locked.
macro_rules! driver {
    ($m:ident; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_mut, unused_variables, unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            let run = |mut $m: Locked| {
                // SAFETY: the caller's pointers are as CUDA's reference demands.
                unsafe { $body };
                Ok(())
            };
            enter(stringify!($name)).and_then(run).err().unwrap_or(0)
        }
    )*};
}

driver! { m;
    fn cuInit(flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        require(std::env::var_os("CUDA_VISIBLE_DEVICES").is_none_or(|list| !list.is_empty()), NO_DEVICE)?;
        if !std::mem::replace(&mut m.is_initialised, true) {
            (0..GPUS).for_each(|gpu| _ = m.add_stream(gpu));
        }
    }
    fn cuDeviceGetCount(count: *mut u32) { *count = GPUS as u32 }
    fn cuDeviceGet(device: *mut u32, ordinal: u32) { *device = known(ordinal)? as u32 }
    fn cuDeviceGetName(to: *mut u8, room: u32, gpu: u32) { write_text("rankwire stand-in", to, room)? }
    fn cuDeviceGetPCIBusId(to: *mut u8, room: u32, gpu: u32) {
        write_text(&format!("FFFF:F{}:00.0", known(gpu)?), to, room)?
    }
    fn cuDeviceGetAttribute(value: *mut u32, attribute: u32, gpu: u32) { *value = 0 }
    fn cuDeviceTotalMem_v2(bytes: *mut usize, gpu: u32) { *bytes = GPU_BYTES }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, gpu: u32) { *context = known(gpu)? + 1 }
    fn cuDevicePrimaryCtxRelease_v2(gpu: u32) { known(gpu)? }
    fn cuCtxGetCurrent(context: *mut usize) { *context = CONTEXT.get() }
    fn cuCtxSetCurrent(context: usize) {
        require(context <= GPUS, INVALID_CONTEXT)?;
        CONTEXT.set(context)
    }
    fn cuCtxSynchronize() {
        let gpu = current()?;
        let ours = (0..m.streams.len()).filter(|&stream| m.streams[stream].gpu == gpu);
        let ends: Vec<_> = ours.map(|stream| m.end_of(stream)).collect();
        drop(ends.into_iter().fold(m, wait_for))
    }

    fn cuStreamCreate(stream: *mut usize, flags: u32) { *stream = FIRST_STREAM + m.add_stream(current()?) }
    fn cuStreamDestroy_v2(stream: usize) {
        let stream = stream_of(&m, stream)?;
        m.streams[stream].is_destroyed = true;
        CHANGED.notify_all()
    }
    fn cuStreamSynchronize(stream: usize) {
        let end = m.end_of(stream_of(&m, stream)?);
        drop(wait_for(m, end))
    }
    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        let (stream, (_, point)) = (stream_of(&m, stream)?, *m.events.get(&event).ok_or(INVALID_HANDLE)?);
        point.into_iter().for_each(|point| m.queue(stream, Operation::Wait(point)))
    }
    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(*mut c_void), argument: usize) {
        let stream = stream_of(&m, stream)?;
        m.queue(stream, Operation::Call(function, argument))
    }

    fn cuEventCreate(event: *mut usize, flags: u32) {
        *event = m.next_event;
        m.next_event += 1;
        m.events.insert(*event, (current()?, None))
    }
    fn cuEventDestroy_v2(event: usize) { m.events.remove(&event).ok_or(INVALID_HANDLE)? }
    fn cuEventRecord(event: usize, stream: usize) {
        let end = m.end_of(stream_of(&m, stream)?);
        let (gpu, point) = m.events.get_mut(&event).ok_or(INVALID_HANDLE)?;
        require(*gpu == current()?, INVALID_HANDLE)?;
        *point = Some(end)
    }
    fn cuEventQuery(event: usize) {
        let (_, point) = *m.events.get(&event).ok_or(INVALID_HANDLE)?;
        require(point.is_none_or(|point| m.has_reached(point)), NOT_READY)?
    }
    fn cuEventSynchronize(event: usize) {
        let (_, point) = *m.events.get(&event).ok_or(INVALID_HANDLE)?;
        drop(point.into_iter().fold(m, wait_for))
    }

    fn cuMemAlloc_v2(address: *mut usize, len: usize) {
        let gpu = current()?;
        require(len > 0, INVALID_VALUE)?;
        require(len <= GPU_BYTES - m.used_on(gpu), OUT_OF_MEMORY)?;
        *address = m.next_address;
        m.next_address += (len + 1).next_multiple_of(256);
        m.ranges.insert(*address, Range { len, kind: Kind::Device(gpu, vec![GARBAGE; len]) })
    }
    fn cuMemFree_v2(address: usize) {
        current()?;
        m.release(address, |kind| matches!(kind, Kind::Device(..))).ok_or(INVALID_VALUE)?
    }
    fn cuMemHostAlloc(address: *mut *mut u8, len: usize, flags: u32) {
        current()?;
        if flags != 1 {
            violation("pinned memory must be portable, and not write-combined");
        }
        *address = alloc::alloc(Layout::from_size_align(len, PAGE).or(Err(OUT_OF_MEMORY))?);
        require(!(*address).is_null(), OUT_OF_MEMORY)?;
        (*address).write_bytes(GARBAGE, len);
        m.ranges.insert(*address as usize, Range { len, kind: Kind::Pinned })
    }
    fn cuMemFreeHost(address: usize) {
        current()?;
        let len = m.release(address, |kind| matches!(kind, Kind::Pinned)).ok_or(INVALID_VALUE)?;
        alloc::dealloc(address as *mut u8, Layout::from_size_align(len, PAGE).unwrap())
    }
    fn cuMemHostRegister_v2(address: usize, len: usize, flags: u32) {
        current()?;
        require(len > 0 && is_mapped(address, len), INVALID_VALUE)?;
        let (first, end) = (address / PAGE * PAGE, (address + len).next_multiple_of(PAGE));
        require(!m.overlaps(first, end - first), ALREADY_REGISTERED)?;
        m.ranges.insert(address, Range { len, kind: Kind::Registered })
    }
    fn cuMemHostUnregister(address: usize) {
        current()?;
        let len = m.release(address, |kind| matches!(kind, Kind::Registered)).ok_or(NOT_REGISTERED)?;
        if !is_mapped(address, len) {
            violation("memory was unmapped while it was pinned");
        }
    }
    fn cuPointerGetAttribute(value: *mut u32, attribute: u32, address: usize) {
        m.find(address, 1).ok_or(INVALID_VALUE)?;
        *value = match (attribute, m.gpu_of(address, 1)) {
            (2, gpu) => 1 + u32::from(gpu.is_some()),
            (9, Some(gpu)) => gpu as u32,
            _ => return Err(INVALID_VALUE),
        }
    }

    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) { copy(m, to, from, len, stream)? }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        m.gpu_of(to, len).ok_or(INVALID_VALUE)?;
        copy(m, to, from, len, stream)?
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        m.gpu_of(from, len).ok_or(INVALID_VALUE)?;
        copy(m, to, from, len, stream)?
    }
    fn cuMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) {
        let stream = stream_of(&m, stream)?;
        require(m.gpu_of(to, len) == Some(current()?), INVALID_VALUE)?;
        m.queue(stream, Operation::Fill { to, byte, len })
    }

    // The only kernel is the tests' own: add_one(words, count).
    fn cuModuleLoadData(module: *mut usize, image: *const c_char) { *module = current()? + 1 }
    fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        require(CStr::from_ptr(name) == c"add_one", NOT_FOUND)?;
        *function = module
    }
    fn cuLaunchKernel(
        function: usize, blocks: u32, by: u32, bz: u32, threads: u32, ty: u32, tz: u32, shared: u32,
        stream: usize, arguments: *const *const c_void, extra: usize
    ) {
        let stream = stream_of(&m, stream)?;
        require(function == CONTEXT.get(), INVALID_HANDLE)?;
        let (to, count) = (*(*arguments).cast::<usize>(), *(*arguments.add(1)).cast::<u32>());
        let words = count.min(blocks * threads) as usize;
        if m.gpu_of(to, 4 * words) != Some(current()?) {
            violation("a kernel was given memory that is not its GPU's");
        }
        m.queue(stream, Operation::AddOne { to, words })
    }
}

fn copy(mut m: Locked, to: usize, from: usize, len: usize, stream: usize) -> Result<(), u32> {
    let stream = stream_of(&m, stream)?;
    let mut is_pageable = false;
    for address in [to, from] {
        if m.find(address, len).is_none() {
            // Host memory is pinned wholly, or not at all.
            require(address < FIRST_DEVICE_ADDRESS && !m.overlaps(address, len), INVALID_VALUE)?;
            is_pageable = true;
        }
    }
    if is_pageable {
        let end = m.end_of(stream);
        wait_for(m, end).perform(Operation::Copy { to, from, len });
    } else {
        m.pinned_bytes_copied += len;
        m.queue(stream, Operation::Copy { to, from, len });
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: u32, text: &mut *const c_char) -> u32 {
    *text =
        if error == OUT_OF_MEMORY { c"out of memory" } else { c"the stand-in refuses" }.as_ptr();
    0
}

/// Makes one call of `function` fail, after so many more have succeeded.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_fail(function: *const c_char, successes: usize, error: u32) {
    // SAFETY: it is a C string.
    let function = unsafe { CStr::from_ptr(function) }.to_string_lossy().into_owned();
    machine().failure = Some((function, successes, error));
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_pause(is_paused: bool) {
    machine().is_paused = is_paused;
    CHANGED.notify_all();
}

/// In the order of the tests' `Counts`.
#[unsafe(no_mangle)]
extern "C" fn stand_in_count(counts: &mut [usize; 4]) {
    let m = machine();
    let queued = m.streams.iter().flat_map(|stream| &stream.queue);
    let copies = queued.filter(|operation| matches!(operation, Operation::Copy { .. })).count();
    *counts = [m.ranges.len(), m.events.len(), copies, m.pinned_bytes_copied];
}
