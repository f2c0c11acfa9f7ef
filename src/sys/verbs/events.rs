//! A device's asynchronous events, which it reports outside any completion.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use super::device::Device;
use super::ffi;

/// An asynchronous event that affects connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AsyncEvent {
    /// The queue pair with this number is dead.
    QueuePair(u32),
    /// A completion queue, a receive queue or the whole device is dead.
    Device,
    PortDown(u8),
    PortUp(u8),
    /// The port's addresses or partitions have changed.
    PortChanged(u8),
}

impl Device {
    /// Returns the next event that affects connections, if any, with libibverbs' description of it.
    pub fn next_event(&self) -> Option<(AsyncEvent, String)> {
        loop {
            let mut event = MaybeUninit::<ffi::ibv_async_event>::zeroed();
            // SAFETY: the context is open, and `event` is a valid place.
            if unsafe { ffi::ibv_get_async_event(self.context.as_ptr(), event.as_mut_ptr()) } != 0 {
                return None;
            }
            // SAFETY: the event was just written, and is not acknowledged yet.
            let found = unsafe { read(event.as_ptr()) };
            // SAFETY: the event came from `ibv_get_async_event`, and is acknowledged once.
            unsafe { ffi::ibv_ack_async_event(event.as_mut_ptr()) };
            if found.is_some() {
                return found;
            }
        }
    }
}

/// Decodes an event, if it affects connections.
///
/// # Safety
/// The event is unacknowledged, which keeps what it names alive.
unsafe fn read(event: *const ffi::ibv_async_event) -> Option<(AsyncEvent, String)> {
    use ffi::ibv_event_type::*;

    // SAFETY: the type is read as a number first, since a newer library may have more of them. It
    // says which member of the union is valid, and the library's words for it are static.
    unsafe {
        if (&raw const (*event).event_type).cast::<u32>().read() > IBV_EVENT_WQ_FATAL as u32 {
            return None;
        }
        let (kind, element) = ((&raw const (*event).event_type).read(), &(*event).element);
        let trouble = match kind {
            IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                AsyncEvent::QueuePair((*element.qp).qp_num)
            }
            IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR | IBV_EVENT_DEVICE_FATAL => AsyncEvent::Device,
            IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(element.port_num as u8),
            IBV_EVENT_PORT_ACTIVE => AsyncEvent::PortUp(element.port_num as u8),
            IBV_EVENT_LID_CHANGE | IBV_EVENT_PKEY_CHANGE | IBV_EVENT_GID_CHANGE => {
                AsyncEvent::PortChanged(element.port_num as u8)
            }
            _ => return None,
        };
        Some((
            trouble,
            CStr::from_ptr(ffi::ibv_event_type_str(kind)).to_string_lossy().into_owned(),
        ))
    }
}
