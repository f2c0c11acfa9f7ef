//! A text file whose lines are shared out among the workers, by the offsets at which they start.

use std::fmt::Display;
use std::io::{self, BufRead, Read};
use std::ops::Range;

use rankwire::{Wire, Worker};

use super::source::Source;
use super::text::{self, BYTE_ORDER_MARK, Text};
use super::{Outcome, agree, share};

/// How far to read past a malformed line, in search of damage that explains it.
const DAMAGE_SEARCH_BYTES: u64 = 256 << 20;

/// A reader that is always at some line, or at the end.
pub struct Lines {
    source: Source,
    text: Text,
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
    /// and the offsets of their share of the rest. Each worker is then at its first line. A pipe or a
    /// gzip file is worker 0's alone, and the others get no reader.
    pub fn split<H: Wire>(
        w: &Worker,
        source: &Source,
        read_header: impl FnOnce(&mut Self) -> Result<H, String>,
    ) -> Outcome<(H, Option<Self>, Range<u64>)> {
        let start = || {
            let mut lines = Self::new(source, text::open(source)?);
            let header = lines.read_line().and_then(|()| read_header(&mut lines));
            let header = header.map_err(|error| lines.cause_of(error))?;
            Ok(((header, lines.offset, lines.text.size), lines))
        };
        let (found, first) = agree(w, (w.id() == 0).then(start).transpose())?.unzip();
        let (header, body, size) = w.broadcast(0, found)?;
        let Some(size) = size else { return Ok((header, first, body..u64::MAX)) };

        let offsets = share(w, body..size);
        let join = || {
            let mut lines = Self::new(source, text::open(source)?);
            if lines.text.size != Some(size) {
                return Err(format!("{source} differs in size between the hosts"));
            }
            lines.seek(offsets.start).map(|()| lines)
        };
        Ok((header, Some(agree(w, first.map_or_else(join, Ok))?), offsets))
    }

    /// The length of a share, for a progress bar.
    pub fn length(offsets: &Range<u64>) -> u64 {
        if offsets.end == u64::MAX { u64::MAX } else { offsets.end - offsets.start }
    }

    fn new(source: &Source, text: Text) -> Self {
        Self {
            source: source.clone(),
            text,
            raw: Vec::new(),
            offset: 0,
            origin: 0,
            passed: 0,
            is_guessing: false,
        }
    }

    /// Goes to the first line that starts at `offset` or later.
    pub fn seek(&mut self, offset: u64) -> Result<(), String> {
        self.offset = offset.saturating_sub(1);
        self.text.bytes = text::open_at(&self.source, self.offset)?;
        if offset > 0 {
            let skipped = self.text.bytes.skip_until(b'\n');
            self.offset += skipped.map_err(|error| self.source.unreadable(&error))? as u64;
        }
        (self.origin, self.passed) = (self.offset, 0);
        self.read_line()
    }

    pub fn can_seek(&self) -> bool {
        self.text.size.is_some()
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

    /// The empty cells at the end of the current line, in a table with tabs.
    pub fn trailing_tabs(&self) -> usize {
        let blanks = &self.raw[self.raw.trim_ascii_end().len()..];
        blanks.iter().filter(|&&byte| byte == b'\t').count()
    }

    /// The current line, unless it starts at `end` or later.
    pub fn before(&self, end: u64) -> Option<&[u8]> {
        self.current().filter(|_| self.offset < end)
    }

    pub fn advance(&mut self) -> Result<(), String> {
        self.offset += self.raw.len() as u64;
        self.passed += 1;
        self.read_line()
    }

    fn read_line(&mut self) -> Result<(), String> {
        self.raw.clear();
        let read = self.text.bytes.read_until(b'\n', &mut self.raw);
        read.map_err(|error| self.source.unreadable(&error))?;
        // Lines that end in a carriage return alone would vanish into a comment or a name.
        if self.current().is_some_and(|line| line.contains(&b'\r')) {
            return Err(self.error("a carriage return lies inside it. Convert it with mac2unix"));
        }
        Ok(())
    }

    /// Names the current line, or at the end the last one. Only now are the lines before this
    /// worker's share counted.
    #[cold]
    pub fn error(&self, what: impl Display) -> String {
        match if self.origin == 0 || self.is_guessing { Ok(0) } else { self.lines_before_origin() }
        {
            Ok(earlier) => {
                let number = earlier + self.passed + u64::from(!self.raw.is_empty());
                format!("{}, line {}: {what}", self.source, number.max(1))
            }
            Err(error) => error,
        }
    }

    fn lines_before_origin(&self) -> Result<u64, String> {
        let (mut start, mut count) = (text::open_at(&self.source, 0)?.take(self.origin), 0);
        while start.skip_until(b'\n').map_err(|error| self.source.unreadable(&error))? > 0 {
            count += 1;
        }
        Ok(count)
    }

    /// What to report for an error that ends the reading. Damaged gzip data gives malformed lines
    /// before its checksum fails, and then the damage is the cause.
    #[cold]
    pub fn cause_of(&mut self, error: String) -> String {
        let limit = if self.text.is_compressed { DAMAGE_SEARCH_BYTES } else { 0 };
        let rest = io::copy(&mut (&mut self.text.bytes).take(limit), &mut io::sink());
        rest.map_or_else(|damage| self.source.unreadable(&damage), |_| error)
    }
}

/// The start of some bytes, fit for a message.
pub fn quote(bytes: &[u8]) -> String {
    const MOST: usize = 60;
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(MOST)]);
    format!("{start:?}{}", if bytes.len() > MOST { "..." } else { "" })
}
