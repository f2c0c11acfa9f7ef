//! A stream that fails when the stack runs low. `rmp-serde` recurses with no look at the stack, and reads
//! or writes at each level.

use std::io::{self, Read, Write};

use crate::protocol::codec::{TOO_DEEP, stack};

pub(super) struct Guarded<S> {
    pub stream: S,
    floor: usize,
}

impl<S> Guarded<S> {
    #[inline]
    pub fn new(stream: S) -> Self {
        Self { stream, floor: stack::floor() }
    }

    #[inline(always)]
    fn check(&self) -> io::Result<()> {
        let here = 0u8;
        if (&raw const here).addr() < self.floor { Err(too_deep()) } else { Ok(()) }
    }
}

#[cold]
fn too_deep() -> io::Error {
    io::Error::other(format!("{TOO_DEEP} for this thread's stack"))
}

impl<R: Read> Read for Guarded<R> {
    #[inline]
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.check().and_then(|()| self.stream.read(bytes))
    }

    #[inline]
    fn read_exact(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.check().and_then(|()| self.stream.read_exact(bytes))
    }
}

impl<W: Write> Write for Guarded<W> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check().and_then(|()| self.stream.write(bytes))
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.check().and_then(|()| self.stream.write_all(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
