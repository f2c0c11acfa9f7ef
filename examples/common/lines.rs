//! A text file whose lines are shared out among the workers, by the offsets at which they start.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};

use rankwire::{Wire, Worker};

use super::{Outcome, agree, share};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// How other kinds of file start, and the cure for each.
const NOT_TEXT: [(&[u8], &str); 8] = [
    (b"\x1f\x8b", "is compressed: unpack it with gunzip"),
    (b"BZh", "is compressed: unpack it with bunzip2"),
    (b"\xfd7zXZ", "is compressed: unpack it with unxz"),
    (b"\x28\xb5\x2f\xfd", "is compressed: unpack it with unzstd"),
    (b"PK\x03\x04", "is a zip archive or a workbook: unpack it, or save it as text"),
    (b"\xff\xfe", "is UTF-16: save it as UTF-8"),
    (b"\xfe\xff", "is UTF-16: save it as UTF-8"),
    (b"version https://git-lfs", "is a Git LFS pointer: run `git lfs pull`"),
];

/// A reader that is always at some line, or at the end.
pub struct Lines {
    path: PathBuf,
    input: BufReader<File>,
    /// `None` for a pipe.
    size: Option<u64>,
    /// With its line end. It is empty only at the end.
    raw: Vec<u8>,
    offset: u64,
    /// Where the reader last jumped to, and the lines that it has passed since.
    origin: u64,
    passed: u64,
    /// Errors will be discarded, so their lines need no numbers.
    pub is_guessing: bool,
}

impl Lines {
    /// Collective. Worker 0 reads the start of the file with `read_header`, and all get the result
    /// and the offsets of their share of the rest. Each worker is then at its first line. A pipe is
    /// worker 0's alone, and the others get no reader.
    pub fn split<H: Wire>(
        w: &Worker,
        path: &Path,
        read_header: impl FnOnce(&mut Self) -> Result<H, String>,
    ) -> Outcome<(H, Option<Self>, Range<u64>)> {
        let start = || {
            let mut lines = Self::open(path)?;
            lines.check_start()?;
            Ok(((read_header(&mut lines)?, lines.offset, lines.size), lines))
        };
        let (found, first) = agree(w, (w.id() == 0).then(start).transpose())?.unzip();
        let (header, body, size) = w.broadcast(0, found)?;
        let Some(size) = size else { return Ok((header, first, body..u64::MAX)) };

        let offsets = share(w, body..size);
        let join = || {
            let mut lines = Self::open(path)?;
            if lines.size != Some(size) {
                return Err(format!("{} differs in size between the hosts", path.display()));
            }
            lines.seek(offsets.start).map(|()| lines)
        };
        Ok((header, Some(agree(w, first.map_or_else(join, Ok))?), offsets))
    }

    /// The length of a share, for a progress bar.
    pub fn length(offsets: &Range<u64>) -> u64 {
        if offsets.end == u64::MAX { u64::MAX } else { offsets.end - offsets.start }
    }

    fn open(path: &Path) -> Result<Self, String> {
        let file = File::open(path).map_err(|error| unreadable(path, &error))?;
        let metadata = file.metadata().map_err(|error| unreadable(path, &error))?;
        Ok(Self {
            path: path.to_owned(),
            input: BufReader::with_capacity(64 << 10, file),
            size: metadata.is_file().then_some(metadata.len()),
            raw: Vec::new(),
            offset: 0,
            origin: 0,
            passed: 0,
            is_guessing: false,
        })
    }

    fn check_start(&mut self) -> Result<(), String> {
        self.read_line()?;
        match NOT_TEXT.iter().find(|(start, _)| self.raw.starts_with(start)) {
            Some((_, cure)) => Err(format!("{} {cure}", self.path.display())),
            None => self.check_line(),
        }
    }

    /// Goes to the first line that starts at `offset` or later.
    pub fn seek(&mut self, offset: u64) -> Result<(), String> {
        let mut jump = || {
            let before = self.input.seek(io::SeekFrom::Start(offset.saturating_sub(1)))?;
            Ok(before + if offset > 0 { self.input.skip_until(b'\n')? as u64 } else { 0 })
        };
        self.offset = jump().map_err(|error| unreadable(&self.path, &error))?;
        (self.origin, self.passed) = (self.offset, 0);
        self.read_line()?;
        self.check_line()
    }

    pub fn can_seek(&self) -> bool {
        self.size.is_some()
    }

    /// Where the current line starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The current line, without blanks at its ends. Joined files have a byte-order mark anywhere.
    pub fn current(&self) -> Option<&[u8]> {
        let line = self.raw.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.raw);
        (!self.raw.is_empty()).then(|| line.trim_ascii())
    }

    /// Whether the current line starts with an empty cell of a table with tabs.
    pub fn starts_with_tab(&self) -> bool {
        self.raw.starts_with(b"\t")
    }

    /// The current line, unless it starts at `end` or later.
    pub fn before(&self, end: u64) -> Option<&[u8]> {
        self.current().filter(|_| self.offset < end)
    }

    pub fn advance(&mut self) -> Result<(), String> {
        self.offset += self.raw.len() as u64;
        self.passed += 1;
        self.read_line()?;
        self.check_line()
    }

    fn read_line(&mut self) -> Result<(), String> {
        self.raw.clear();
        let read = self.input.read_until(b'\n', &mut self.raw);
        read.map(drop).map_err(|error| unreadable(&self.path, &error))
    }

    /// Lines that end in a carriage return alone would vanish into a comment or a name.
    fn check_line(&self) -> Result<(), String> {
        if self.current().is_some_and(|line| line.contains(&b'\r')) {
            return Err(self.error("a carriage return lies inside it. Convert it with mac2unix"));
        }
        Ok(())
    }

    /// Names the current line, or at the end the last one. Only now are the lines before this
    /// worker's share counted.
    #[cold]
    pub fn error(&self, what: impl Display) -> String {
        let count_lines = || {
            let mut start = BufReader::new(File::open(&self.path)?.take(self.origin));
            let mut count = 0;
            while start.skip_until(b'\n')? > 0 {
                count += 1;
            }
            Ok(count)
        };
        match if self.origin == 0 || self.is_guessing { Ok(0) } else { count_lines() } {
            Ok(earlier) => {
                let number = earlier + self.passed + u64::from(!self.raw.is_empty());
                format!("{}, line {}: {what}", self.path.display(), number.max(1))
            }
            Err(error) => unreadable(&self.path, &error),
        }
    }
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    format!("cannot read {}: {error}", path.display())
}

/// The start of some bytes, fit for a message.
pub fn quote(bytes: &[u8]) -> String {
    const MOST: usize = 60;
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(MOST)]);
    format!("{start:?}{}", if bytes.len() > MOST { "..." } else { "" })
}
