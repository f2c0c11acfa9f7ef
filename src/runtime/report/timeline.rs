//! The file that `RANKWIRE_TIMELINE` asks for, in the Trace Event format that Perfetto opens.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::error::{Error, ErrorKind, Result};
use crate::lane::Handler;
use crate::log::report;
use crate::metrics::{SpanKind, TimelineEvent};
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
    let name = move |kind: &str, tid: usize, name: &str| {
        let name = quoted(name);
        format!(
            "\n{{\"ph\":\"M\",\"name\":\"{kind}\",\"pid\":{pid},\"tid\":{tid},\"args\":{{\"name\":{name}}}}}"
        )
    };
    let process = name("process_name", 0, &format!("rank {pid} on {}", host_name()));
    let of_thread = move |index: usize| {
        let (id, metrics) = (shape.id(pid, index), &rank.metrics[index]);
        if let dropped @ 1.. = metrics.timeline.dropped.get() {
            report!(warn, "the timeline lacks the last {dropped} events of {}", shape.name(id));
        }
        // Perfetto takes the thread 0 for a CPU's idle task.
        let tid = id + 1;
        let mut events = std::mem::take(&mut *lock(&metrics.timeline.events)).into_iter();
        let next_part = move || {
            let mut part = String::new();
            for event in events.by_ref().take(EVENTS_PER_PART) {
                write_event(&mut part, shape, [pid, tid], start, &event);
            }
            (!part.is_empty()).then_some(part)
        };
        let heading = format!(",{}", name("thread_name", tid, &shape.name(id).to_string()));
        [heading].into_iter().chain(std::iter::from_fn(next_part))
    };
    let first = if pid == 0 { process } else { format!(",{process}") };
    [first].into_iter().chain((0..=shape.workers).flat_map(of_thread))
}

fn write_event(
    out: &mut String,
    shape: Shape,
    [pid, tid]: [usize; 2],
    start: Instant,
    event: &TimelineEvent,
) {
    let (category, name, args) = match event.kind {
        SpanKind::Body => ("body", "body", String::new()),
        SpanKind::Collective(name) => ("collective", name, String::new()),
        SpanKind::Handler { id, caller, calls } => (
            "handler",
            Handler::name(id as usize),
            format!("\"caller\":{caller},\"calls\":{calls}"),
        ),
        SpanKind::FullLane { to } => {
            ("wait", "full lane", format!("\"to\":\"{}\"", shape.name(to as usize)))
        }
        SpanKind::Sleep => ("wait", "sleep", String::new()),
    };
    let [at, lasted] = [event.start - start, event.end - event.start]
        .map(|time| format!("{}.{:03}", time.as_micros(), time.subsec_nanos() % 1000));
    let _ = write!(
        out,
        ",\n{{\"ph\":\"X\",\"cat\":\"{category}\",\"name\":{},\"pid\":{pid},\"tid\":{tid},\"ts\":{at},\"dur\":{lasted},\"args\":{{{args}}}}}",
        quoted(name),
    );
}

/// Makes a JSON string of `text`. A type's name may hold quotes, as `extern "C"` does.
fn quoted(text: &str) -> String {
    let plain = text.replace('\\', "\\\\").replace('"', "\\\"").replace(char::is_control, " ");
    format!("\"{plain}\"")
}
