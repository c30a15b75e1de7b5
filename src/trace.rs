//! Writes Chrome's trace format, which Perfetto opens.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// Every write ends with this, and the next overwrites it, so the file is whole in between.
const CLOSING: &[u8] = b"\n]\n";

/// Even a long loop holds no more than this in memory.
const MOST_PENDING_BYTES: usize = 256 << 10;

/// A file's device and inode, which are the same under each of its names.
type Identity = (u64, u64);

/// The files that live sessions write to.
static OPEN: Mutex<Vec<(Identity, Weak<Mutex<Writer>>)>> = Mutex::new(Vec::new());

struct Writer {
    file: File,
    start: Instant,
    /// Where the closing bracket is.
    end: u64,
    pending: Vec<u8>,
    tracks: u32,
    /// Set by the first write that fails, after which events are dropped.
    is_broken: bool,
    unreported: Option<io::Error>,
}

impl Writer {
    fn flush(&mut self) {
        let length = self.pending.len() as u64;
        if length > 0 && !self.is_broken {
            self.pending.extend(CLOSING);
            match self.file.write_all_at(&self.pending, self.end) {
                Ok(()) => self.end += length,
                Err(error) => {
                    // Keeps what came before readable, if the disk allows even that.
                    let _ = self.file.write_all_at(CLOSING, self.end);
                    let _ = self.file.set_len(self.end + CLOSING.len() as u64);
                    self.is_broken = true;
                    self.unreported = Some(error);
                }
            }
        }
        self.pending.clear();
    }
}

/// One session's track in a file.
#[derive(Clone)]
pub struct Trace {
    writer: Arc<Mutex<Writer>>,
    track: u32,
}

impl Trace {
    /// Starts the file afresh, unless a live session is writing to it.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let writer = writer_for(path)?;
            let track = {
                let mut writer = lock(&writer);
                writer.tracks += 1;
                writer.tracks
            };
            let trace = Self { writer, track };
            trace.write("M", "thread_name", None, json!({ "name": format!("session {track}") }));
            trace.flush().map(|()| trace)
        };
        open().with_context(|| format!("cannot write the trace to {path:?}"))
    }

    /// Records a fact.
    pub fn instant(&self, name: &str, args: Value) {
        self.write("i", name, None, args);
    }

    /// Records a stretch of time that ends now.
    pub fn span(&self, name: &str, start: Instant, args: Value) {
        self.write("X", name, Some(start), args);
    }

    /// Adds a point to a graph, with a series for each of the object's numbers.
    pub fn counter(&self, name: &str, series: Value) {
        self.write("C", name, None, series);
    }

    /// Makes the file whole. A failure is reported once, and ends the trace.
    pub fn flush(&self) -> io::Result<()> {
        let mut writer = lock(&self.writer);
        writer.flush();
        writer.unreported.take().map_or(Ok(()), Err)
    }

    fn write(&self, phase: &str, name: &str, since: Option<Instant>, args: Value) {
        let mut writer = lock(&self.writer);
        let micros = |from: Instant, to: Instant| (to - from).as_nanos() as f64 / 1e3;
        let now = Instant::now();
        let mut event = json!({
            "ph": phase,
            "name": name,
            "pid": std::process::id(),
            "tid": self.track,
            "ts": micros(writer.start, since.unwrap_or(now)),
        });
        event["args"] = args;
        if let Some(since) = since {
            event["dur"] = micros(since, now).into();
        }
        let opening = if writer.end == 0 && writer.pending.is_empty() { "[" } else { "," };
        writer.pending.extend(format!("{opening}\n{event}").bytes());
        if writer.pending.len() > MOST_PENDING_BYTES {
            writer.flush();
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn writer_for(path: &Path) -> io::Result<Arc<Mutex<Writer>>> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    let identity = file.metadata().map(|about| (about.dev(), about.ino()))?;
    let mut open = lock(&OPEN);
    open.retain(|(_, writer)| writer.strong_count() > 0);
    if let Some(writer) =
        open.iter().filter(|(other, _)| *other == identity).find_map(|(_, one)| one.upgrade())
    {
        return Ok(writer);
    }
    file.set_len(0)?;
    let start = Instant::now();
    let pending = Vec::new();
    let writer = Writer { file, start, end: 0, pending, tracks: 0, is_broken: false, unreported: None };
    let writer = Arc::new(Mutex::new(writer));
    open.push((identity, Arc::downgrade(&writer)));
    Ok(writer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_any_length_holds_a_bounded_number_of_events() {
        let path = std::env::temp_dir().join(format!("ort-mlx-trace-{}.json", std::process::id()));
        let trace = Trace::open(&path).unwrap();
        for _ in 0..20_000 {
            trace.span("step", Instant::now(), json!({}));
            assert!(lock(&trace.writer).pending.len() <= MOST_PENDING_BYTES);
        }
        trace.flush().unwrap();
        let events: Vec<Value> = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        std::fs::remove_file(path).unwrap();
        assert_eq!(events.len(), 20_001);
    }
}
