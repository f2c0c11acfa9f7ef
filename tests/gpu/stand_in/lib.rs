//! A stand-in for `libcuda.so`. It refuses what CUDA's reference forbids, blocks wherever that allows
//! it, and does as late as it may what the reference leaves open.
#![allow(non_snake_case, unsafe_code)]

mod capture;
mod codes;
mod controls;
mod gpus;
mod machine;

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};

use capture::Capture;
use codes::*;
use gpus::{BROKEN, GPU_BYTES, GPUS, Gpu};
use machine::*;

const PAGE: usize = 4096;
/// Smaller handles name the current context's default stream.
const FIRST_STREAM: usize = 16;
const GARBAGE: u8 = 0xcd;
const COMPUTE_MODE: u32 = 20;
const HOST_NUMA_ID: u32 = 134;

thread_local! {
    /// A context's handle is its GPU's ordinal and one.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

unsafe extern "C" {
    fn madvise(start: usize, len: usize, advice: i32) -> i32;
}

fn current() -> Result<usize, u32> {
    CONTEXT.get().checked_sub(1).ok_or(INVALID_CONTEXT)
}

fn known(ordinal: u32) -> Result<&'static Gpu, u32> {
    let gpu = GPUS.get(ordinal as usize).ok_or(INVALID_DEVICE)?;
    require(gpu.word != "lost", UNKNOWN).map(|()| gpu)
}

/// The point that a wait or a query for this event is about.
fn point_of(machine: &mut Machine, event: usize) -> Result<Option<Point>, u32> {
    machine.check_unsafe_call()?;
    match machine.events.get(&event).ok_or(INVALID_HANDLE)?.1 {
        Record::Nothing => Ok(None),
        Record::At(point) => Ok(Some(point)),
        Record::Captured(stream) => {
            let _ = machine.check_captures(|it, _| it == stream);
            Err(CAPTURED_EVENT)
        }
    }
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
    BROKEN.map_or(Ok(()), Err)?;
    let mut machine = machine();
    require(machine.is_initialised || name == "cuInit", NOT_INITIALIZED)?;
    match machine.failures.remove(name) {
        Some((0, error)) if is_sticky(error) => {
            machine.sticky = Some(error);
            CHANGED.notify_all();
        }
        Some((0, error)) => return Err(error),
        Some((successes, error)) => {
            _ = machine.failures.insert(name.to_owned(), (successes - 1, error))
        }
        None => {}
    }
    let needs_no_gpu =
        ["cuDeviceGet", "cuDeviceTotal", "cuCtxGetCurrent", "cuCtxSetCurrent", "cuThread"];
    let sticky = machine.sticky.filter(|_| !needs_no_gpu.iter().any(|it| name.starts_with(it)));
    sticky.map_or(Ok(machine), Err)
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
        require(!GPUS.is_empty(), NO_DEVICE)?;
        if !std::mem::replace(&mut m.is_initialised, true) {
            (0..GPUS.len()).for_each(|gpu| _ = m.add_stream(gpu));
        }
    }
    fn cuDeviceGetCount(count: *mut u32) { *count = GPUS.len() as u32 }
    fn cuDeviceGet(device: *mut u32, ordinal: u32) { *device = known(ordinal).map(|_| ordinal)? }
    fn cuDeviceGetName(to: *mut u8, room: u32, gpu: u32) { write_text("rankwire stand-in", to, room)? }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], gpu: u32) { *uuid = [known(gpu)?.number; 16] }
    fn cuDeviceGetPCIBusId(to: *mut u8, room: u32, gpu: u32) {
        write_text(&format!("FFFF:F{gpu}:00.0"), to, room)?
    }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, gpu: u32) {
        *value = match (attribute, &*known(gpu)?.word) {
            (COMPUTE_MODE, "prohibited") => 2,
            (COMPUTE_MODE, "busy") => 3,
            (HOST_NUMA_ID, word) => word.parse().unwrap_or(-1),
            _ => 0,
        }
    }
    fn cuDeviceTotalMem_v2(bytes: *mut usize, gpu: u32) { *bytes = GPU_BYTES }
    fn cuDeviceCanAccessPeer(can: *mut u32, gpu: u32, peer: u32) { *can = u32::from(gpu != peer) }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, gpu: u32) {
        require(!["prohibited", "busy"].contains(&&*known(gpu)?.word), DEVICE_UNAVAILABLE)?;
        *m.contexts.entry(gpu as usize).or_default() += 1;
        *context = gpu as usize + 1
    }
    fn cuDevicePrimaryCtxRelease_v2(gpu: u32) {
        let references = m.contexts.entry(gpu as usize).or_default();
        *references = references.checked_sub(1).ok_or(INVALID_CONTEXT)?
    }
    fn cuDevicePrimaryCtxGetState(gpu: u32, flags: *mut u32, is_active: *mut u32) {
        (*flags, *is_active) = (0, m.contexts.get(&(gpu as usize)).is_some_and(|&it| it > 0).into())
    }
    fn cuCtxGetCurrent(context: *mut usize) { *context = CONTEXT.get() }
    fn cuCtxSetCurrent(context: usize) {
        require(context <= GPUS.len(), INVALID_CONTEXT)?;
        CONTEXT.set(context)
    }
    fn cuCtxSynchronize() {
        m.check_captures(|_, _| true)?;
        drop(wait_for_all(m, Some(current()?))?)
    }
    fn cuCtxEnablePeerAccess(peer: usize, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        require((1..=GPUS.len()).contains(&peer) && peer != CONTEXT.get(), INVALID_CONTEXT)?;
        require(block(m, None)?.peers.insert((current()?, peer - 1)), PEER_ACCESS_ALREADY_ENABLED)?
    }

    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) {
        require(*mode <= capture::RELAXED, INVALID_VALUE)?;
        *mode = capture::MODE.replace(*mode)
    }
    fn cuStreamBeginCapture_v2(handle: usize, mode: u32) {
        require(handle >= FIRST_STREAM, STREAM_CAPTURE_UNSUPPORTED)?;
        let stream = stream_of(&m, handle)?;
        require(m.streams[stream].capture.is_none(), ILLEGAL_STATE)?;
        m.streams[stream].capture = Some(Capture::new(mode))
    }
    fn cuStreamIsCapturing(stream: usize, status: *mut u32) {
        let capture = &m.streams[stream_of(&m, stream)?].capture;
        *status = capture.as_ref().map_or(0, |capture| 1 + u32::from(capture.is_invalidated))
    }
    fn cuStreamEndCapture(stream: usize, graph: *mut usize) {
        let stream = stream_of(&m, stream)?;
        let capture = m.streams[stream].capture.take().ok_or(ILLEGAL_STATE)?;
        require(!capture.is_invalidated, STREAM_CAPTURE_INVALIDATED)?;
        m.graphs.push(capture.operations);
        *graph = m.graphs.len()
    }
    fn cuGraphGetNodes(graph: usize, nodes: usize, count: *mut usize) { *count = m.graphs[graph - 1].len() }
    fn cuGraphDestroy(graph: usize) { m.graphs[graph - 1].clear() }

    fn cuStreamCreate(stream: *mut usize, flags: u32) { *stream = FIRST_STREAM + m.add_stream(current()?) }
    fn cuStreamDestroy_v2(stream: usize) {
        let stream = stream_of(&m, stream)?;
        m.streams[stream].is_destroyed = true;
        CHANGED.notify_all()
    }
    fn cuStreamSynchronize(stream: usize) {
        let stream = stream_of(&m, stream)?;
        m.check_captures(|it, capture| it == stream || capture.forbids_unsafe_calls())?;
        let end = m.end_of(stream);
        drop(wait_for(m, end)?)
    }
    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        let stream = stream_of(&m, stream)?;
        match m.events.get(&event).ok_or(INVALID_HANDLE)?.1 {
            Record::At(point) => {
                m.check_captures(|it, _| it == stream).or(Err(STREAM_CAPTURE_ISOLATION))?;
                m.queue(stream, Operation::Wait(point))
            }
            Record::Captured(its) if its != stream => violation("a capture would spread to another stream"),
            Record::Nothing | Record::Captured(_) => {}
        }
    }
    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(*mut c_void), argument: usize) {
        let stream = stream_of(&m, stream)?;
        m.queue(stream, Operation::Call(function, argument))
    }

    fn cuEventCreate(event: *mut usize, flags: u32) {
        *event = m.next_event;
        m.next_event += 1;
        m.events.insert(*event, (current()?, Record::Nothing))
    }
    fn cuEventDestroy_v2(event: usize) { m.events.remove(&event).ok_or(INVALID_HANDLE)? }
    fn cuEventRecord(event: usize, stream: usize) {
        let stream = stream_of(&m, stream)?;
        let is_captured = m.streams[stream].capture.is_some();
        let record = if is_captured { Record::Captured(stream) } else { Record::At(m.end_of(stream)) };
        let (gpu, recorded) = m.events.get_mut(&event).ok_or(INVALID_HANDLE)?;
        require(*gpu == current()?, INVALID_HANDLE)?;
        *recorded = record
    }
    fn cuEventQuery(event: usize) {
        require(point_of(&mut m, event)?.is_none_or(|point| m.has_reached(point)), NOT_READY)?
    }
    fn cuEventSynchronize(event: usize) {
        drop(point_of(&mut m, event)?.into_iter().try_fold(m, wait_for)?)
    }

    fn cuMemAlloc_v2(address: *mut usize, len: usize) {
        let gpu = current()?;
        require(len > 0, INVALID_VALUE)?;
        let mut m = block(m, Some(gpu))?;
        require(len <= GPU_BYTES - m.used_on(gpu), OUT_OF_MEMORY)?;
        *address = m.next_address;
        m.next_address += (len + 1).next_multiple_of(256);
        m.ranges.insert(*address, Range { len, kind: Kind::Device(gpu, vec![GARBAGE; len]) })
    }
    fn cuMemFree_v2(address: usize) {
        let gpu = current()?;
        m.check_unsafe_call()?;
        m.release(address, |kind| matches!(kind, Kind::Device(..))).ok_or(INVALID_VALUE)?;
        drop(block(m, Some(gpu))?)
    }
    fn cuMemHostAlloc(address: *mut *mut u8, len: usize, flags: u32) {
        current()?;
        if flags != 1 {
            violation("pinned memory must be portable, and not write-combined");
        }
        let mut m = block(m, None)?;
        *address = alloc::alloc(Layout::from_size_align(len, PAGE).or(Err(OUT_OF_MEMORY))?);
        require(!(*address).is_null(), OUT_OF_MEMORY)?;
        (*address).write_bytes(GARBAGE, len);
        m.ranges.insert(*address as usize, Range { len, kind: Kind::Pinned })
    }
    fn cuMemFreeHost(address: usize) {
        current()?;
        m.check_unsafe_call()?;
        let len = m.release(address, |kind| matches!(kind, Kind::Pinned)).ok_or(INVALID_VALUE)?;
        alloc::dealloc(address as *mut u8, Layout::from_size_align(len, PAGE).unwrap());
        drop(block(m, None)?)
    }
    fn cuMemHostRegister_v2(address: usize, len: usize, flags: u32) {
        current()?;
        require(len > 0 && is_mapped(address, len), INVALID_VALUE)?;
        let mut m = block(m, None)?;
        let (first, end) = (address / PAGE * PAGE, (address + len).next_multiple_of(PAGE));
        require(!m.overlaps(first, end - first), HOST_MEMORY_ALREADY_REGISTERED)?;
        m.ranges.insert(address, Range { len, kind: Kind::Registered })
    }
    fn cuMemHostUnregister(address: usize) {
        current()?;
        m.check_unsafe_call()?;
        let len = m.release(address, |kind| matches!(kind, Kind::Registered));
        if !is_mapped(address, len.ok_or(HOST_MEMORY_NOT_REGISTERED)?) {
            violation("memory was unmapped while it was pinned");
        }
        drop(block(m, None)?)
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
    fn cuModuleLoadData(module: *mut usize, image: *const c_char) {
        drop(block(m, Some(current()?))?);
        *module = current()? + 1
    }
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
        let is_legal = m.gpu_of(to, 4 * words) == Some(current()?);
        m.queue(stream, if is_legal { Operation::AddOne { to, words } } else { Operation::Fault })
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
        wait_for(m, end)?.perform(Operation::Copy { to, from, len });
        return Ok(());
    }
    // Without peer access, the driver takes a copy between two GPUs through pinned memory of its own.
    match m.gpu_of(to, len).zip(m.gpu_of(from, len)) {
        Some((a, b)) if a == b || m.peers.contains(&(a, b)) => m.device_bytes_copied += len,
        Some(_) => m.pinned_bytes_copied += 2 * len,
        None => m.pinned_bytes_copied += len,
    }
    m.queue(stream, Operation::Copy { to, from, len });
    Ok(())
}

/// Answers a question about an error code, which needs no `cuInit`.
fn describe(error: u32, text: Option<&'static CStr>, to: &mut *const c_char) -> u32 {
    if *BROKEN == Some(STUB_LIBRARY) {
        return STUB_LIBRARY;
    }
    *to = name_of(error).and(text).map_or(std::ptr::null(), CStr::as_ptr);
    if to.is_null() { INVALID_VALUE } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: u32, to: &mut *const c_char) -> u32 {
    describe(error, name_of(error), to)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: u32, to: &mut *const c_char) -> u32 {
    let text = if error == OUT_OF_MEMORY { c"out of memory" } else { c"the stand-in refuses" };
    describe(error, Some(text), to)
}
