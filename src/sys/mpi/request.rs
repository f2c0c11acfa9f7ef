//! Non-blocking sends and receives of bytes.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use mpi::ffi;
use mpi::traits::AsRaw;

use super::comm::Comm;

/// When a send is complete.
#[derive(Clone, Copy)]
pub(crate) enum SendMode {
    /// When its bytes may be reused.
    Standard,
    /// When, besides, a receive has matched it.
    Synchronous,
}

/// A send or receive, or none once that is complete.
#[repr(transparent)]
pub(crate) struct Request(ffi::MPI_Request);

// SAFETY: a request is a plain handle, and requests exist only under `MPI_THREAD_MULTIPLE`.
unsafe impl Send for Request {}

/// What a complete receive has brought.
#[derive(Clone, Copy)]
pub(crate) struct Status {
    pub source: u32,
    pub bytes: u32,
}

impl Status {
    #[inline(always)]
    fn read(status: &ffi::MPI_Status) -> Self {
        let mut count = 0;
        // SAFETY: the status is valid.
        unsafe { ffi::MPI_Get_count(status, ffi::RSMPI_UINT8_T, &mut count) };
        Self { source: status.MPI_SOURCE as u32, bytes: count as u32 }
    }
}

fn count(bytes: NonNull<[u8]>) -> c_int {
    bytes.len().try_into().expect("a message is under 2 GiB")
}

impl Comm {
    /// The highest tag that this MPI allows, which is at least 32,767.
    pub fn max_tag(&self) -> u32 {
        let (mut value, mut is_set) = (ptr::null::<c_int>(), 0);
        // SAFETY: MPI writes a pointer to an integer that lasts as long as MPI.
        unsafe {
            let (world, key) = (ffi::RSMPI_COMM_WORLD, ffi::MPI_TAG_UB as c_int);
            ffi::MPI_Comm_get_attr(world, key, (&raw mut value).cast(), &mut is_set);
            value.as_ref().map_or(32767, |&max| max as u32)
        }
    }

    /// Starts a send.
    ///
    /// # Safety
    /// `bytes` stay valid until the request is complete.
    #[inline]
    pub unsafe fn start_send(
        &self,
        to: usize,
        tag: u32,
        bytes: NonNull<[u8]>,
        mode: SendMode,
    ) -> Request {
        let send = match mode {
            SendMode::Standard => ffi::MPI_Isend,
            SendMode::Synchronous => ffi::MPI_Issend,
        };
        let (start, comm, mut request) =
            (bytes.as_ptr().cast(), self.comm().as_raw(), Request::none());
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            send(start, count(bytes), byte, to as c_int, tag as c_int, comm, &mut request.0);
        }
        request
    }

    /// Starts a receive from a rank, or from any.
    ///
    /// # Safety
    /// `into` stays valid, and no reference to it is used, until the request is complete or cancelled.
    #[inline]
    pub unsafe fn start_receive(
        &self,
        from: Option<usize>,
        tag: u32,
        into: NonNull<[u8]>,
    ) -> Request {
        let (start, comm, mut request) =
            (into.as_ptr().cast(), self.comm().as_raw(), Request::none());
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            let from = from.map_or(ffi::RSMPI_ANY_SOURCE, |rank| rank as c_int);
            let byte = ffi::RSMPI_UINT8_T;
            ffi::MPI_Irecv(start, count(into), byte, from, tag as c_int, comm, &mut request.0);
        }
        request
    }
}

impl Request {
    #[inline]
    pub fn none() -> Self {
        // SAFETY: it is a constant.
        Self(unsafe { ffi::RSMPI_REQUEST_NULL })
    }

    /// Lets MPI work, unless the request is complete already. Returns true if it is.
    #[inline(always)]
    pub fn is_complete(&mut self) -> bool {
        let mut is_complete = 0;
        // SAFETY: the request is valid.
        unsafe { ffi::MPI_Test(&mut self.0, &mut is_complete, ffi::RSMPI_STATUS_IGNORE) };
        is_complete != 0
    }

    /// As `is_complete`, with the status of a receive.
    #[inline(always)]
    pub fn test(&mut self) -> Option<Status> {
        let (mut is_complete, mut status) = (0, MaybeUninit::zeroed());
        // SAFETY: the request is valid, and zeros are a valid status.
        unsafe {
            ffi::MPI_Test(&mut self.0, &mut is_complete, status.as_mut_ptr());
            (is_complete != 0).then(|| Status::read(status.assume_init_ref()))
        }
    }

    /// As `test`, for many requests in one call. Returns the index and status of one that has just
    /// completed.
    #[inline]
    pub fn test_any(requests: &mut [Self]) -> Option<(usize, Status)> {
        let (mut index, mut is_complete, mut status) = (0, 0, MaybeUninit::zeroed());
        let (count, first) = (requests.len() as c_int, requests.as_mut_ptr().cast());
        // SAFETY: as for `test`, and a `Request` has the layout of MPI's.
        unsafe {
            ffi::MPI_Testany(count, first, &mut index, &mut is_complete, status.as_mut_ptr());
            let index = usize::try_from(index).ok().filter(|_| is_complete != 0)?;
            Some((index, Status::read(status.assume_init_ref())))
        }
    }

    /// Cancels a receive that is not complete.
    pub fn cancel(&mut self) {
        // SAFETY: the request is active, and a wait after a cancel always returns.
        unsafe {
            ffi::MPI_Cancel(&mut self.0);
            ffi::MPI_Wait(&mut self.0, ffi::RSMPI_STATUS_IGNORE);
        }
    }
}
