//! The file that `RANKWIRE_TIMELINE` asks for, in the Trace Event format that Perfetto opens.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::mem;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use crate::error::{Error, ErrorKind, Result};
use crate::lane::Handler;
use crate::log::report;
use crate::metrics::{ProgramSpan, ProgramSpans, SpanKind, SpanThread, TimelineEvent};
use crate::platform::bootstrap::Bootstrap;
use crate::platform::host::host_name;
use crate::protocol::shape::Shape;
use crate::sys::sync::lock;
use crate::worker::Rank;

const EVENTS_PER_PART: usize = 1 << 14;

/// The timeline's file and its path, on rank 0. It is created at start-up, so that a bad path does not
/// cost a whole run.
pub(crate) struct TimelineFile(File, PathBuf);

impl TimelineFile {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self(File::create(path).map_err(|error| cannot_write(path, &error))?, path.to_owned()))
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> Error {
    let message = format!("cannot write RANKWIRE_TIMELINE={}: {error}", path.display());
    Error::new(ErrorKind::Config, message)
}

/// Writes the events of all ranks to rank 0's file. Collective, once the rank's threads have stopped.
pub(crate) fn write(
    bootstrap: &dyn Bootstrap,
    rank: &Rank,
    start: Instant,
    mut output: Option<TimelineFile>,
) -> Result<()> {
    // After an error the parts are still taken, or their senders would wait for ever.
    let mut written = Ok(());
    let mut append = |bytes: &[u8]| {
        if let (Some(TimelineFile(file, path)), Ok(())) = (&mut output, &written) {
            written = file.write_all(bytes).map_err(|error| cannot_write(path, &error));
        }
    };
    append(b"{\"displayTimeUnit\":\"ns\",\"traceEvents\":[");
    bootstrap.stream_to_first(&mut parts(rank, start).map(String::into_bytes), &mut append);
    append(b"\n]}\n");
    written
}

/// This rank's entries as JSON, in parts. Every entry but the job's first begins with a comma.
fn parts(rank: &Rank, start: Instant) -> impl Iterator<Item = String> {
    let (shape, pid) = (rank.local.shape, rank.local.rank);
    let out = Entries { shape, pid, start };
    let process = out.name("process_name", 0, &format!("rank {pid} on {}", host_name()));
    let of_thread = move |index: usize| {
        let (id, metrics) = (shape.id(pid, index), &rank.metrics[index]);
        if let dropped @ 1.. = metrics.timeline.dropped.get() {
            report!(warn, "the timeline lacks the last {dropped} events of {}", shape.name(id));
        }
        let tid = out.tid(&SpanThread::Job(id));
        let events = mem::take(&mut *lock(&metrics.timeline.events));
        let heading = out.name("thread_name", tid, &shape.name(id).to_string());
        [heading].into_iter().chain(in_parts(events, move |event| out.event(tid, &event)))
    };
    let first = if pid == 0 { process[1..].to_owned() } else { process };
    [first]
        .into_iter()
        .chain((0..=shape.workers).flat_map(of_thread))
        .chain(program_parts(rank, out))
}

/// The entries of the program's own spans, and the names of the threads that have only those.
fn program_parts(rank: &Rank, out: Entries) -> impl Iterator<Item = String> {
    let take = |spans: &Arc<ProgramSpans>| mem::take(&mut *lock(&spans.ended));
    let (spans, dropped) = rank.program_spans.as_ref().map(take).unwrap_or_default();
    if dropped > 0 {
        report!(
            warn,
            "the timeline lacks the last {dropped} of the program's spans in rank {}",
            out.pid
        );
    }
    let heading = |thread: &SpanThread| match thread {
        SpanThread::Other(_, name) => Some(out.name("thread_name", out.tid(thread), name)),
        SpanThread::Job(_) => None,
    };
    let threads = BTreeSet::from_iter(spans.iter().map(|span| &span.thread));
    let headings = Vec::from_iter(threads.into_iter().filter_map(heading));
    headings.into_iter().chain(in_parts(spans, move |span| out.program_span(&span)))
}

/// Joins the entries of some events into parts.
fn in_parts<T>(events: Vec<T>, entry: impl Fn(T) -> String) -> impl Iterator<Item = String> {
    let mut entries = events.into_iter().map(entry);
    std::iter::from_fn(move || {
        let part: String = entries.by_ref().take(EVENTS_PER_PART).collect();
        (!part.is_empty()).then_some(part)
    })
}

/// Writes the entries of one rank. Each begins with a comma.
#[derive(Clone, Copy)]
struct Entries {
    shape: Shape,
    pid: usize,
    start: Instant,
}

impl Entries {
    /// A thread's number in the file. Perfetto takes 0 for a CPU's idle task.
    fn tid(self, thread: &SpanThread) -> usize {
        match *thread {
            SpanThread::Job(id) => id + 1,
            SpanThread::Other(id, _) => self.shape.callable() + id,
        }
    }

    fn name(self, kind: &str, tid: usize, name: &str) -> String {
        let (pid, name) = (self.pid, quoted(name));
        format!(
            ",\n{{\"ph\":\"M\",\"name\":\"{kind}\",\"pid\":{pid},\"tid\":{tid},\"args\":{{\"name\":{name}}}}}"
        )
    }

    fn event(self, tid: usize, event: &TimelineEvent) -> String {
        let (category, name, args) = match event.kind {
            SpanKind::Body => ("body", "body", String::new()),
            SpanKind::Collective(name) => ("collective", name, String::new()),
            SpanKind::Handler { id, caller, calls } => (
                "handler",
                Handler::name(id as usize),
                format!("\"caller\":{caller},\"calls\":{calls}"),
            ),
            SpanKind::FullLane { to } => {
                ("wait", "full lane", format!("\"to\":\"{}\"", self.shape.name(to as usize)))
            }
            SpanKind::Sleep => ("wait", "sleep", String::new()),
        };
        self.span(tid, category, name, event.start..event.end, &args)
    }

    fn program_span(self, span: &ProgramSpan) -> String {
        let field = |(name, value): &(&str, String)| format!("{}:{}", quoted(name), quoted(value));
        let args = Vec::from_iter(span.fields.iter().map(field)).join(",");
        self.span(self.tid(&span.thread), "program", span.name, span.start..span.end, &args)
    }

    fn span(
        self,
        tid: usize,
        category: &str,
        name: &str,
        time: Range<Instant>,
        args: &str,
    ) -> String {
        let (pid, name) = (self.pid, quoted(name));
        let [at, lasted] = [time.start - self.start, time.end - time.start]
            .map(|time| format!("{}.{:03}", time.as_micros(), time.subsec_nanos() % 1000));
        format!(
            ",\n{{\"ph\":\"X\",\"cat\":\"{category}\",\"name\":{name},\"pid\":{pid},\"tid\":{tid},\"ts\":{at},\"dur\":{lasted},\"args\":{{{args}}}}}"
        )
    }
}

/// Makes a JSON string of `text`. A type's name may hold quotes, as `extern "C"` does.
fn quoted(text: &str) -> String {
    let plain = text.replace('\\', "\\\\").replace('"', "\\\"").replace(char::is_control, " ");
    format!("\"{plain}\"")
}
