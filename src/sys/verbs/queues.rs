//! Completion queues, shared receive queues and reliable-connected queue pairs.

use std::ffi::CStr;
use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::device::Device;
use super::ffi::{self, check_pointer, check_status, thread_safe};
use super::path::{Endpoint, PathAttributes};

thread_safe!(CompletionChannel, CompletionQueue, SharedReceiveQueue, QueuePair);

/// A scatter/gather entry: the registered bytes that a work request names.
#[derive(Clone, Copy)]
pub(crate) struct Sge {
    pub start: *const u8,
    pub len: usize,
    pub key: u32,
}

impl Sge {
    pub(super) fn entry(self) -> ffi::ibv_sge {
        assert!(self.len > 0, "some devices read a length of zero as 2 GiB");
        let length = self.len.try_into().expect("a work request is under 4 GiB");
        ffi::ibv_sge { addr: self.start as u64, length, lkey: self.key }
    }
}

/// A completion channel. It becomes readable when an armed completion queue gets an entry.
pub(crate) struct CompletionChannel {
    raw: NonNull<ffi::ibv_comp_channel>,
    /// The interrupt vector of its completion queues.
    vector: i32,
    device: Arc<Device>,
}

impl CompletionChannel {
    /// Makes the `nth` channel of the host. Channels take the device's interrupt vectors in turn.
    pub fn new(device: &Arc<Device>, nth: usize) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open, and this field never changes.
        let vectors = unsafe { (*device.context.as_ptr()).num_comp_vectors };
        // SAFETY: the context is open.
        let raw = check_pointer(unsafe { ffi::ibv_create_comp_channel(device.context.as_ptr()) })?;
        let channel = Self { raw, vector: nth as i32 % vectors.max(1), device: device.clone() };
        rustix::io::ioctl_fionbio(&channel, true)?;
        Ok(Arc::new(channel))
    }

    /// Takes and acknowledges the pending events. A queue with an unacknowledged event cannot be
    /// destroyed.
    pub fn acknowledge_events(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is open, and an event's queue lives until the event is acknowledged.
        unsafe {
            while ffi::ibv_get_cq_event(self.raw.as_ptr(), &mut queue, &mut context) == 0 {
                ffi::ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: the channel's completion queues held it, so none is left.
        unsafe { ffi::ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

pub(crate) struct CompletionQueue {
    pub(super) raw: NonNull<ffi::ibv_cq>,
    _channel: Arc<CompletionChannel>,
}

/// A finished work request.
pub(crate) struct Completion {
    pub id: u64,
    pub queue_pair: u32,
    /// The number of bytes received, which is 0 for other requests, or the device's description of
    /// the failure.
    pub outcome: Result<usize, String>,
}

impl CompletionQueue {
    pub fn new(channel: &Arc<CompletionChannel>, entries: usize) -> io::Result<Arc<Self>> {
        let (context, events) = (channel.device.context.as_ptr(), channel.raw.as_ptr());
        // SAFETY: the context and the channel are open.
        let raw = check_pointer(unsafe {
            ffi::ibv_create_cq(context, entries as i32, ptr::null_mut(), events, channel.vector)
        })?;
        Ok(Arc::new(Self { raw, _channel: channel.clone() }))
    }

    /// Asks for one event at the next completion. Entries that are already there raise none.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check_status(unsafe { ffi::ibv_req_notify_cq(self.raw.as_ptr(), 0) })
    }

    /// Passes a batch of completions to `each`, in order, and returns how many there were.
    pub fn poll(&self, mut each: impl FnMut(Completion)) -> io::Result<usize> {
        let mut entries = [const { MaybeUninit::<ffi::ibv_wc>::uninit() }; 16];
        // SAFETY: the queue is alive, and there is room for as many entries as stated.
        let count = unsafe { ffi::ibv_poll_cq(self.raw.as_ptr(), 16, entries.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(|_| io::Error::other("ibv_poll_cq failed"))?;
        for entry in &entries[..count] {
            let entry = entry.as_ptr();
            // SAFETY: the device wrote these fields; the length only on success. The status
            // string is static.
            each(unsafe {
                let outcome = match (*entry).status {
                    ffi::ibv_wc_status::IBV_WC_SUCCESS
                        if (*entry).opcode & ffi::ibv_wc_opcode::IBV_WC_RECV == 0 =>
                    {
                        Ok(0)
                    }
                    ffi::ibv_wc_status::IBV_WC_SUCCESS => Ok((*entry).byte_len as usize),
                    status => Err(CStr::from_ptr(ffi::ibv_wc_status_str(status))
                        .to_string_lossy()
                        .into_owned()),
                };
                Completion { id: (*entry).wr_id, queue_pair: (*entry).qp_num, outcome }
            });
        }
        Ok(count)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: no queue pair is left, since each held this queue, and every event that was taken
        // was acknowledged.
        unsafe { ffi::ibv_destroy_cq(self.raw.as_ptr()) };
    }
}

pub(crate) struct SharedReceiveQueue {
    raw: NonNull<ffi::ibv_srq>,
    device: Arc<Device>,
}

impl SharedReceiveQueue {
    /// The most receives that one call posts.
    pub const MAX_CHAIN: usize = 32;

    pub fn new(device: &Arc<Device>, depth: usize) -> io::Result<Arc<Self>> {
        let attr = ffi::ibv_srq_attr { max_wr: depth as u32, max_sge: 1, srq_limit: 0 };
        let mut init = ffi::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain is alive.
        let raw = check_pointer(unsafe { ffi::ibv_create_srq(device.domain.as_ptr(), &mut init) })?;
        Ok(Arc::new(Self { raw, device: device.clone() }))
    }

    /// Posts up to [`Self::MAX_CHAIN`] receives with one call, each with its id.
    ///
    /// # Safety
    /// The device owns each buffer until the completion with its id is polled, or all the queue
    /// pairs that use this queue are destroyed.
    pub unsafe fn post(
        &self,
        receives: impl DoubleEndedIterator<Item = (u64, Sge)>,
    ) -> io::Result<()> {
        let mut entries = [const { MaybeUninit::uninit() }; Self::MAX_CHAIN];
        let mut requests = [const { MaybeUninit::uninit() }; Self::MAX_CHAIN];
        let mut places = entries.iter_mut().zip(&mut requests);
        let mut next: *mut ffi::ibv_recv_wr = ptr::null_mut();
        for (wr_id, buffer) in receives.rev() {
            let (entry, request) = places.next().expect("the chain is short enough");
            let sg_list: *mut _ = entry.write(buffer.entry());
            next = request.write(ffi::ibv_recv_wr { wr_id, next, sg_list, num_sge: 1 });
        }
        if next.is_null() {
            return Ok(());
        }
        // SAFETY: the queue is alive, and the requests are copied before the call returns.
        check_status(unsafe {
            ffi::ibv_post_srq_recv(self.raw.as_ptr(), next, &mut ptr::null_mut())
        })
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: no queue pair is left, since each held this queue.
        unsafe { ffi::ibv_destroy_srq(self.raw.as_ptr()) };
    }
}

/// An entry of a send queue.
pub(crate) enum WorkRequest<'a> {
    /// Sends two pieces that are copied into the request, so they need no registration.
    SendInline([&'a [u8]; 2]),
    Send(Sge),
    /// An RDMA read into the span, from a remote address with its key.
    Read(Sge, u64, u32),
    Write(Sge, u64, u32),
}

pub(crate) struct QueuePair {
    raw: NonNull<ffi::ibv_qp>,
    pub inline_bytes: usize,
    completions: Arc<CompletionQueue>,
    _receives: Arc<SharedReceiveQueue>,
}

impl QueuePair {
    /// The first packet sequence number. It is just below the 24-bit wrap, so that every connection
    /// crosses that.
    const FIRST_SEQUENCE_NUMBER: u32 = 0xff_ff00;
    /// The code for a pause of 0.64 ms when the receiver is not ready (RNR), because it has no
    /// buffer.
    const MIN_RNR_TIMER: u8 = 12;
    const RNR_RETRY_FOR_EVER: u8 = 7;

    pub fn new(
        completions: &Arc<CompletionQueue>,
        receives: &Arc<SharedReceiveQueue>,
        depth: usize,
    ) -> io::Result<Self> {
        let create = |max_inline_data| {
            let mut init = ffi::ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: completions.raw.as_ptr(),
                recv_cq: completions.raw.as_ptr(),
                srq: receives.raw.as_ptr(),
                cap: ffi::ibv_qp_cap {
                    max_send_wr: depth as u32,
                    max_recv_wr: 0,
                    max_send_sge: 2,
                    max_recv_sge: 0,
                    max_inline_data,
                },
                qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the domain and the queues are alive, and are kept so below.
            let raw = check_pointer(unsafe {
                ffi::ibv_create_qp(receives.device.domain.as_ptr(), &mut init)
            })?;
            let (completions, _receives) = (completions.clone(), receives.clone());
            let inline_bytes = init.cap.max_inline_data as usize;
            io::Result::Ok(Self { raw, inline_bytes, completions, _receives })
        };
        // A device's inline limit cannot be queried, only tried.
        create(220).or_else(|_| create(96)).or_else(|_| create(64)).or_else(|_| create(0))
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    pub fn completion_queue(&self) -> &Arc<CompletionQueue> {
        &self.completions
    }

    /// Takes the queue pair through its states to ready-to-send.
    pub fn connect(&self, path: PathAttributes, local: Endpoint, peer: Endpoint) -> io::Result<()> {
        use ffi::ibv_qp_attr_mask as Mask;
        use ffi::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};

        // SAFETY: all-zero bytes are a valid `ibv_qp_attr`.
        let mut attr: ffi::ibv_qp_attr = unsafe { mem::zeroed() };
        (attr.port_num, attr.pkey_index) = (path.port, path.pkey_index);
        attr.qp_access_flags = (ffi::ibv_access_flags::IBV_ACCESS_REMOTE_READ
            | ffi::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)
            .0;
        // An `enum ibv_mtu` is 1 for 256 bytes, and counts the doublings.
        attr.path_mtu = (local.mtu.min(peer.mtu) / 128).ilog2();
        attr.dest_qp_num = peer.queue_pair;
        attr.rq_psn = Self::FIRST_SEQUENCE_NUMBER;
        attr.sq_psn = Self::FIRST_SEQUENCE_NUMBER;
        attr.max_dest_rd_atomic = local.max_reads.min(peer.max_reads);
        attr.max_rd_atomic = attr.max_dest_rd_atomic;
        attr.min_rnr_timer = Self::MIN_RNR_TIMER;
        attr.rnr_retry = Self::RNR_RETRY_FOR_EVER;
        attr.timeout = path.ack_timeout;
        attr.retry_cnt = path.retries;
        attr.ah_attr = path.address_vector(local, peer);

        // Each mask is the set that ibv_modify_qp(3) requires for that step.
        let init = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let send = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_TIMEOUT;
        for (state, mask) in [(IBV_QPS_INIT, init), (IBV_QPS_RTR, receive), (IBV_QPS_RTS, send)] {
            attr.qp_state = state;
            let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
            // On RoCE a step looks up the peer's Ethernet address, and times out if a packet is lost.
            for attempt in 0.. {
                // SAFETY: the queue pair is alive, and `attr` is initialised.
                let status = unsafe { ffi::ibv_modify_qp(self.raw.as_ptr(), &mut attr, mask) };
                match check_status(status) {
                    Ok(()) => break,
                    Err(error)
                        if error.kind() == io::ErrorKind::TimedOut && attempt < path.retries => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// Posts a work request to the send queue.
    ///
    /// # Safety
    /// The device owns a request's span until a completion of this or a later request is polled, or
    /// the queue pair is destroyed.
    pub unsafe fn post(&self, id: u64, work: WorkRequest<'_>, signalled: bool) -> io::Result<()> {
        // SAFETY: all-zero bytes are a valid `ibv_send_wr`.
        let mut request: ffi::ibv_send_wr = unsafe { mem::zeroed() };
        let mut entries = [ffi::ibv_sge { addr: 0, length: 0, lkey: 0 }; 2];
        request.opcode = match work {
            WorkRequest::SendInline(_) | WorkRequest::Send(_) => ffi::ibv_wr_opcode::IBV_WR_SEND,
            WorkRequest::Read(..) => ffi::ibv_wr_opcode::IBV_WR_RDMA_READ,
            WorkRequest::Write(..) => ffi::ibv_wr_opcode::IBV_WR_RDMA_WRITE,
        };
        match work {
            WorkRequest::SendInline(pieces) => {
                request.send_flags = ffi::ibv_send_flags::IBV_SEND_INLINE.0;
                for piece in pieces.into_iter().filter(|piece| !piece.is_empty()) {
                    entries[request.num_sge as usize] =
                        Sge { start: piece.as_ptr(), len: piece.len(), key: 0 }.entry();
                    request.num_sge += 1;
                }
            }
            WorkRequest::Send(span) => (entries[0], request.num_sge) = (span.entry(), 1),
            WorkRequest::Read(span, remote_addr, rkey)
            | WorkRequest::Write(span, remote_addr, rkey) => {
                (entries[0], request.num_sge) = (span.entry(), 1);
                request.wr.rdma = ffi::rdma_t { remote_addr, rkey };
            }
        }
        if signalled {
            request.send_flags |= ffi::ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        request.wr_id = id;
        request.sg_list = entries.as_mut_ptr();
        // SAFETY: the queue pair is alive, and the request is copied before the call returns.
        check_status(unsafe {
            ffi::ibv_post_send(self.raw.as_ptr(), &mut request, &mut ptr::null_mut())
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue pair is ours, and is not used again.
        unsafe { ffi::ibv_destroy_qp(self.raw.as_ptr()) };
    }
}
