//! What the manifest and the parts have in common: a header, data, a table and a trailer.
//!
//! ```text
//! file    = magic:8 version:u32 data table trailer
//! trailer = table's length:u64 table's crc:u32 crc of those 12 bytes:u32
//! ```
//!
//! The trailer has a checksum of its own, so that no length is used before it has been checked.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::fs::Advice;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::errors::{cannot, damaged, error};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::message_pack;
use crate::units::Size;

const VERSION: u32 = 1;
pub(super) const HEADER_BYTES: u64 = 12;
const TRAILER_BYTES: u64 = 16;
/// The bytes after which a writer has the disk start on them. So the disk works while the next are
/// written, and a save does not fill the page cache.
const WRITEBACK_BYTES: usize = 8 << 20;

/// A kind of file: its first bytes, and its name in messages.
#[derive(Clone, Copy)]
pub(super) struct FileKind([u8; 8], &'static str);

pub(super) const MANIFEST: FileKind = FileKind(*b"RWCKMAN\n", "the manifest");
pub(super) const PART: FileKind = FileKind(*b"RWCKPRT\n", "a part");

/// A file that is being written.
pub(super) struct NewFile {
    file: File,
    path: PathBuf,
    /// The bytes that have been written since the last writeback began.
    fresh_bytes: usize,
}

impl NewFile {
    pub fn create(path: PathBuf, FileKind(magic, _): FileKind) -> Result<Self> {
        let file = File::create_new(&path).map_err(cannot("create", &path))?;
        let mut file = Self { file, path, fresh_bytes: 0 };
        file.write(&[&magic[..], &VERSION.to_le_bytes()].concat())?;
        Ok(file)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(cannot("write", &self.path))?;
        self.fresh_bytes += bytes.len();
        if self.fresh_bytes >= WRITEBACK_BYTES {
            self.fresh_bytes = 0;
            // This starts to write the dirty pages, and drops the clean ones. It is only advice.
            let _ = rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed);
        }
        Ok(())
    }

    /// Writes the table and the trailer, and waits until all is on the disk.
    pub fn finish(mut self, table: &impl Serialize) -> Result<()> {
        let mut bytes = message_pack::to_bytes(table).expect("a table is plain data");
        let (len, crc) = (bytes.len(), crc32fast::hash(&bytes));
        bytes.extend((len as u64).to_le_bytes());
        bytes.extend(crc.to_le_bytes());
        bytes.extend(crc32fast::hash(&bytes[len..]).to_le_bytes());
        self.write(&bytes)?;
        self.file.sync_all().map_err(cannot("sync", &self.path))
    }
}

/// A file whose header and table have been checked.
pub(super) struct SavedFile {
    file: File,
    pub path: PathBuf,
    /// The number of bytes between the header and the table.
    pub data_bytes: u64,
}

impl SavedFile {
    pub fn open<T: DeserializeOwned>(
        path: PathBuf,
        FileKind(magic, what): FileKind,
    ) -> Result<(Self, T)> {
        // Without the flag, a named pipe in the file's place would block for ever.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
        let file = file.map_err(cannot("open", &path))?;
        let len = file.metadata().map_err(cannot("read", &path))?.len();
        let mut file = Self { file, path, data_bytes: 0 };

        let mut header = [0; HEADER_BYTES as usize];
        let present = len.min(HEADER_BYTES) as usize;
        file.read(0, &mut header[..present])?;
        let name = file.path.display();
        if !magic.starts_with(&header[..present.min(magic.len())]) {
            return Err(error(format!(
                "{name} is not {what} of a rankwire checkpoint: it is another file, or its start is damaged."
            )));
        }
        let Some(room) = len.checked_sub(HEADER_BYTES + TRAILER_BYTES) else {
            return Err(damaged(&file.path, format_args!("it has only {len} bytes")));
        };
        let version = u32::from_le_bytes(bytemuck::pod_read_unaligned(&header[8..]));
        if version != VERSION {
            return Err(error(format!(
                "{name} has the format version {version}, and this build reads version {VERSION}. Build \
                 with the release of rankwire that wrote it, or a later one. Otherwise it is damaged."
            )));
        }

        let mut trailer = [0; TRAILER_BYTES as usize];
        file.read(len - TRAILER_BYTES, &mut trailer)?;
        let table_bytes: u64 = bytemuck::pod_read_unaligned(&trailer[..8]);
        let [table_crc, own_crc] = bytemuck::pod_read_unaligned(&trailer[8..]);
        if crc32fast::hash(&trailer[..12]) != own_crc || table_bytes > room {
            return Err(damaged(&file.path, "it is cut off, or its end has been changed"));
        }
        file.data_bytes = room - table_bytes;
        let mut table = Vec::new();
        file.make_room(&mut table, table_bytes)?;
        table.resize(table_bytes as usize, 0);
        file.read_checked(HEADER_BYTES + file.data_bytes, &mut table, table_crc)?;
        let table = message_pack::from_bytes(&table).map_err(|cause| {
            damaged(&file.path, format_args!("its table cannot be read: {cause}"))
        })?;
        Ok((file, table))
    }

    /// Fails unless `bytes` can grow to `len`, which has been read from this file.
    pub fn make_room(&self, bytes: &mut Vec<u8>, len: u64) -> Result<()> {
        bytes.try_reserve_exact((len as usize).saturating_sub(bytes.len())).map_err(|_| {
            let (size, path) = (Size(len as usize), self.path.display());
            Error::new(ErrorKind::Memory, format!("cannot allocate {size} to read {path}"))
        })
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(bytes, offset).map_err(cannot("read", &self.path))
    }

    /// Fills `bytes` from `offset` on, and fails unless they have this checksum.
    pub fn read_checked(&self, offset: u64, bytes: &mut [u8], crc: u32) -> Result<()> {
        self.read(offset, bytes)?;
        if crc32fast::hash(bytes) != crc {
            let why =
                format_args!("the {} bytes from byte {offset} on fail their checksum", bytes.len());
            return Err(damaged(&self.path, why));
        }
        Ok(())
    }
}
