//! An unreliable-datagram (UD) queue pair, with its own completion queues and buffers.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem, slice};

use super::device::{Device, Registration, RemoteAccess};
use super::ffi::{self, check_pointer, check_status, thread_safe};
use super::path::{Endpoint, PathAttributes};
use super::queues::{CompletionChannel, CompletionQueue, Sge};
use crate::sys::mapping::Mapping;

thread_safe!(AddressHandle, DatagramQueuePair);

/// The bytes that come before each received datagram, whether or not it has a global routing header.
const GRH_BYTES: usize = 40;

/// The path to one remote datagram queue pair.
pub(crate) struct AddressHandle {
    raw: NonNull<ffi::ibv_ah>,
    queue_pair: u32,
    _device: Arc<Device>,
}

impl AddressHandle {
    /// On RoCE this looks up the peer's Ethernet address, which may block for a second and then fail.
    pub fn new(
        device: &Arc<Device>,
        path: PathAttributes,
        local: Endpoint,
        peer: Endpoint,
    ) -> io::Result<Self> {
        let mut attr = path.address_vector(local, peer);
        // SAFETY: the domain is alive, and `attr` is initialised.
        let raw = check_pointer(unsafe { ffi::ibv_create_ah(device.domain.as_ptr(), &mut attr) })?;
        Ok(Self { raw, queue_pair: peer.queue_pair, _device: device.clone() })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours. A send keeps it until its completion, or its queue pair's end.
        unsafe { ffi::ibv_destroy_ah(self.raw.as_ptr()) };
    }
}

/// A queue pair that exchanges small datagrams with all others that have its Q_Key.
pub(crate) struct DatagramQueuePair {
    raw: NonNull<ffi::ibv_qp>,
    q_key: u32,
    max_bytes: usize,
    receive_depth: usize,
    send_depth: usize,
    /// The address of each send that has not completed, oldest first.
    sending: VecDeque<Arc<AddressHandle>>,
    /// The position of the next send's buffer among those of the sends.
    next_send: usize,
    sent: Arc<CompletionQueue>,
    received: Arc<CompletionQueue>,
    /// A buffer for each receive, and then one for each send.
    buffers: Arc<Mapping>,
    registration: Registration,
}

impl DatagramQueuePair {
    /// Makes a queue pair for datagrams of up to `max_bytes`, and posts its receives. The device drops
    /// a datagram whose sender has other low 31 bits in its `q_key`. `depths` are the entries of the
    /// receive queue and of the send queue, unless the device's limit is lower.
    pub fn new(
        device: &Arc<Device>,
        channel: &Arc<CompletionChannel>,
        path: PathAttributes,
        q_key: u32,
        max_bytes: usize,
        depths: [usize; 2],
    ) -> io::Result<Self> {
        let [receive_depth, send_depth] = depths.map(|depth| depth.min(device.max_send_requests));
        let len = (receive_depth + send_depth) * (GRH_BYTES + max_bytes);
        let buffers = Arc::new(Mapping::private(len)?);
        let registration = device.register(&buffers, 0, len, RemoteAccess::None)?;
        let sent = CompletionQueue::new(channel, send_depth)?;
        let received = CompletionQueue::new(channel, receive_depth)?;
        let mut init = ffi::ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: sent.raw.as_ptr(),
            recv_cq: received.raw.as_ptr(),
            srq: ptr::null_mut(),
            cap: ffi::ibv_qp_cap {
                max_send_wr: send_depth as u32,
                max_recv_wr: receive_depth as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ffi::ibv_qp_type::IBV_QPT_UD,
            sq_sig_all: 1,
        };
        // SAFETY: the domain and the completion queues are alive, and are kept so below.
        let raw = check_pointer(unsafe { ffi::ibv_create_qp(device.domain.as_ptr(), &mut init) })?;
        let this = Self {
            raw,
            // A key with the highest bit is reserved for privileged users.
            q_key: q_key & (u32::MAX >> 1),
            max_bytes,
            receive_depth,
            send_depth,
            sending: VecDeque::new(),
            next_send: 0,
            sent,
            received,
            buffers,
            registration,
        };
        this.activate(path)?;
        (0..receive_depth).try_for_each(|slot| this.post_receive(slot))?;
        Ok(this)
    }

    /// Takes the queue pair through its states to ready-to-send.
    fn activate(&self, path: PathAttributes) -> io::Result<()> {
        use ffi::ibv_qp_attr_mask as Mask;
        use ffi::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};

        // SAFETY: all-zero bytes are a valid `ibv_qp_attr`.
        let mut attr: ffi::ibv_qp_attr = unsafe { mem::zeroed() };
        (attr.port_num, attr.pkey_index, attr.qkey) = (path.port, path.pkey_index, self.q_key);
        // Each mask is the set that ibv_modify_qp(3) requires for that step.
        for (state, mask) in [
            (IBV_QPS_INIT, Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY),
            (IBV_QPS_RTR, Mask::IBV_QP_STATE),
            (IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN),
        ] {
            attr.qp_state = state;
            let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
            // SAFETY: the queue pair is alive, and `attr` is initialised.
            check_status(unsafe { ffi::ibv_modify_qp(self.raw.as_ptr(), &mut attr, mask) })?;
        }
        Ok(())
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    /// Asks for one event on the channel at the next datagram. Those that have come raise none.
    pub fn arm(&self) -> io::Result<()> {
        self.received.arm()
    }

    /// The first `len` bytes of the buffer `slot`.
    fn span(&self, slot: usize, len: usize) -> Sge {
        let size = GRH_BYTES + self.max_bytes;
        assert!(len <= size);
        let start = self.buffers.at(slot * size, size).as_ptr();
        Sge { start, len, key: self.registration.local_key() }
    }

    /// Posts the receive of a `slot` that has none posted.
    fn post_receive(&self, slot: usize) -> io::Result<()> {
        let sg_list = &mut self.span(slot, GRH_BYTES + self.max_bytes).entry();
        let mut request =
            ffi::ibv_recv_wr { wr_id: slot as u64, next: ptr::null_mut(), sg_list, num_sge: 1 };
        // SAFETY: the queue pair is alive, and the request is copied before the call returns. The
        // buffer is read only after its completion, and is freed after the queue pair.
        check_status(unsafe {
            ffi::ibv_post_recv(self.raw.as_ptr(), &mut request, &mut ptr::null_mut())
        })
    }

    /// Passes a batch of the datagrams that have come to `each`, and returns how many there were.
    pub fn receive(&mut self, mut each: impl FnMut(&[u8])) -> io::Result<usize> {
        let mut completions = Vec::new();
        let count = self.received.poll(|completion| completions.push(completion))?;
        for completion in completions {
            let (slot, len) =
                (completion.id as usize, completion.outcome.map_err(io::Error::other)?);
            let Sge { start, len, .. } = self.span(slot, len);
            // SAFETY: the bytes are mapped and initialised, and the device has given them back.
            let bytes = unsafe { slice::from_raw_parts(start, len) };
            each(bytes.get(GRH_BYTES..).unwrap_or_default());
            self.post_receive(slot)?;
        }
        Ok(count)
    }

    /// Sends a datagram. If the send queue is full, it is lost, as any datagram may be.
    pub fn send(&mut self, to: Arc<AddressHandle>, bytes: &[u8]) -> io::Result<()> {
        assert!(bytes.len() <= self.max_bytes);
        self.complete_sends()?;
        if self.sending.len() == self.send_depth {
            return Ok(());
        }
        let span = self.span(self.receive_depth + self.next_send, bytes.len());
        // SAFETY: the span is as long as `bytes`. Sends take their buffers in turn and complete in
        // order, so the last send from this one has completed.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), span.start.cast_mut(), bytes.len()) };

        let mut entry = span.entry();
        // SAFETY: all-zero bytes are a valid `ibv_send_wr`.
        let mut request: ffi::ibv_send_wr = unsafe { mem::zeroed() };
        request.opcode = ffi::ibv_wr_opcode::IBV_WR_SEND;
        (request.sg_list, request.num_sge) = (&raw mut entry, 1);
        request.wr.ud =
            ffi::ud_t { ah: to.raw.as_ptr(), remote_qpn: to.queue_pair, remote_qkey: self.q_key };
        // SAFETY: the queue pair is alive, and the request is copied before the call returns. The
        // address and the buffer are kept until its completion.
        check_status(unsafe {
            ffi::ibv_post_send(self.raw.as_ptr(), &mut request, &mut ptr::null_mut())
        })?;
        self.sending.push_back(to);
        self.next_send = (self.next_send + 1) % self.send_depth;
        Ok(())
    }

    /// Frees the addresses and buffers of the sends that have completed.
    fn complete_sends(&mut self) -> io::Result<()> {
        let mut failure = None;
        let mut complete = |outcome: Result<usize, String>| {
            self.sending.pop_front();
            failure = failure.take().or(outcome.err());
        };
        while self.sent.poll(|completion| complete(completion.outcome))? > 0 {}
        failure.map_or(Ok(()), |status| Err(io::Error::other(status)))
    }
}

impl Drop for DatagramQueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue pair is ours, and is not used again. Its fields are dropped after it.
        unsafe { ffi::ibv_destroy_qp(self.raw.as_ptr()) };
    }
}
