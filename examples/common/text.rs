//! How the examples open text: plain or gzip, from a file or a pipe.

use std::io::{BufRead, BufReader, Seek, SeekFrom};

use super::source::Source;
use super::zlib;

pub const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const BUFFER_BYTES: usize = 64 << 10;
/// Text has no zero among its first bytes. UTF-16 without a byte-order mark does, and so does tar.
const HEAD_BYTES: usize = 512;
/// How other kinds of file start, and the cure for each.
const NOT_TEXT: [(&[u8], &str); 7] = [
    (b"BZh", "is compressed: unpack it with bunzip2"),
    (b"\xfd7zXZ", "is compressed: unpack it with unxz"),
    (b"\x28\xb5\x2f\xfd", "is compressed: unpack it with unzstd"),
    (b"PK\x03\x04", "is a zip archive or a workbook: unpack it, or save it as text"),
    (b"\xff\xfe", "is UTF-16: save it as UTF-8"),
    (b"\xfe\xff", "is UTF-16: save it as UTF-8"),
    (b"version https://git-lfs", "is a Git LFS pointer: run `git lfs pull`"),
];

/// An open text.
pub struct Text {
    pub bytes: Box<dyn BufRead>,
    pub is_compressed: bool,
    /// The length of a plain file, which workers can share with [`open_at`]. Any other text can
    /// only be read from start to end.
    pub size: Option<u64>,
}

/// Opens a text at its start, and refuses what is not text.
pub fn open(source: &Source) -> Result<Text, String> {
    let unreadable = |error| source.unreadable(&error);
    let reader = zlib::Reader::new(source.open()?).map_err(unreadable)?;
    let mut bytes = BufReader::with_capacity(BUFFER_BYTES, reader);
    // zlib fills the buffer even from a pipe.
    let head = bytes.fill_buf().map_err(unreadable)?;
    if let Some((_, cure)) = NOT_TEXT.iter().find(|(start, _)| head.starts_with(start)) {
        return Err(format!("{source} {cure}"));
    }
    if head[..head.len().min(HEAD_BYTES)].contains(&0) {
        let cure = "If it is UTF-16, save it as UTF-8. If it is an archive such as tar, unpack it";
        return Err(format!("{source} has zero bytes, so it is not text. {cure}"));
    }
    let is_compressed = bytes.get_ref().is_compressed();
    let size = source.size().filter(|_| !is_compressed);
    Ok(Text { bytes: Box::new(bytes), is_compressed, size })
}

/// Opens a text that has a [`size`](Text::size), at an offset.
pub fn open_at(source: &Source, offset: u64) -> Result<Box<dyn BufRead>, String> {
    let mut file = source.open()?;
    file.seek(SeekFrom::Start(offset)).map_err(|error| source.unreadable(&error))?;
    Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, file)))
}
