//! A `tracing` subscriber, as a program might have, that keeps its lines.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tracing::Level;
use tracing_subscriber::fmt::format::FmtSpan;

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    /// Keeps what `work`, and the runtime's threads, log from `level` up.
    pub fn during<T>(&self, level: Level, work: impl FnOnce() -> T) -> T {
        let (log, format) =
            (self.clone(), tracing_subscriber::fmt().with_ansi(false).with_max_level(level));
        let subscriber = format.with_span_events(FmtSpan::CLOSE).with_writer(move || log.clone());
        tracing::subscriber::with_default(subscriber.finish(), work)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }

    /// Ends a job that is stuck on purpose.
    pub fn exit_once_it_has(&self, lines: &[&str]) {
        while !lines.iter().all(|line| self.text().contains(line)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        println!("the report is whole");
        std::process::exit(1);
    }
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(bytes)?;
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What `work` returns, and what it logs.
pub fn logged<T>(level: Level, work: impl FnOnce() -> T) -> (T, String) {
    let log = Log::default();
    (log.during(level, work), log.text())
}
