//! zlib's `gzread` as a `Read`. It unpacks gzip, and passes any other input through.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::IntoRawFd;

use libz_rs_sys::{
    Z_BUF_ERROR, Z_DATA_ERROR, Z_ERRNO, Z_OK, gzFile, gzbuffer, gzclose, gzdirect, gzdopen,
    gzerror, gzread,
};

/// How much zlib reads at once. It stops in silence at bytes that start no gzip member, such as a
/// later member's damaged header. That shows only in the input that it has not yet read.
const READ_AHEAD_BYTES: u32 = 1 << 10;

pub struct Reader {
    /// Open until the drop.
    handle: gzFile,
    /// Shares its position with the handle's descriptor.
    file: File,
}

impl Reader {
    pub fn new(file: File) -> io::Result<Self> {
        // SAFETY: the handle gets a descriptor of its own, and the mode is a C string.
        let handle = unsafe { gzdopen(file.try_clone()?.into_raw_fd(), c"rb".as_ptr()) };
        if handle.is_null() {
            return Err(ErrorKind::OutOfMemory.into());
        }
        // SAFETY: the handle is open.
        unsafe { gzbuffer(handle, READ_AHEAD_BYTES) };
        Ok(Self { handle, file })
    }

    pub fn is_compressed(&self) -> bool {
        // SAFETY: the handle is open.
        unsafe { gzdirect(self.handle) == 0 }
    }

    fn last_error(&self) -> io::Result<()> {
        let (os_error, mut code) = (io::Error::last_os_error(), Z_OK);
        // SAFETY: for an open handle it returns a C string, which lasts until the next call.
        let message = unsafe { CStr::from_ptr(gzerror(self.handle, &mut code)) }.to_string_lossy();
        // zlib starts a message with the descriptor's number.
        let why = message.split_once(": ").map_or(&*message, |(_, why)| why);
        match code {
            Z_OK => Ok(()),
            Z_ERRNO => Err(os_error),
            Z_BUF_ERROR | Z_DATA_ERROR => Err(damaged(why)),
            _ => Err(io::Error::other(why)),
        }
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(c_int::MAX as usize) as u32;
        // SAFETY: the handle is open, and the buffer has at least `len` bytes.
        let count = unsafe { gzread(self.handle, buffer.as_mut_ptr().cast(), len) };
        self.last_error()?;
        if count == 0 && len > 0 && self.is_compressed() && self.file.read(&mut [0])? > 0 {
            return Err(damaged("other data follows it"));
        }
        usize::try_from(count).map_err(io::Error::other)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is not used again.
        unsafe { gzclose(self.handle) };
    }
}

fn damaged(why: &str) -> io::Error {
    let message = format!("its gzip data is cut off or damaged ({why}): download or pack it again");
    io::Error::new(ErrorKind::InvalidData, message)
}
