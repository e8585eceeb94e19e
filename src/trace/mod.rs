//! Allocation traces, and their replay through a pool. Needs the `trace` feature.
//!
//! A trace is text, gzipped or not, with one event a line:
//!
//! | Line | Meaning |
//! |---|---|
//! | `a ID BYTES STREAM` | Allocate |
//! | `u ID STREAM` | The buffer is also used on that stream |
//! | `f ID` | Free |
//! | `s` | End of a step: the device is synchronised |
//! | `# ...` | Comment |
//!
//! ```
//! use pagepool::{Config, backing::sim::SimDevice, trace::{Replay, Trace}};
//!
//! let trace = Trace::read("example", "a 1 4096 0\nf 1\na 2 1024 0\ns\n".as_bytes())?;
//! let report = Replay::new(&trace, &Config::default()).on_sim(&SimDevice::default())?;
//! assert_eq!(report.stats.total.live.peak, 4096);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod lines;
mod parse;
mod replay;
mod report;
mod rig;
mod stopwatch;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

pub use self::replay::{Replay, ReplayError};
pub use self::report::Report;

/// A checked trace: each use and free is of a buffer that is live.
#[derive(Clone, PartialEq, Eq)]
pub struct Trace {
    events: Vec<Event>,
    /// The most buffers that are live at once.
    slots: usize,
    streams: usize,
    step_time: Option<Duration>,
}

/// Slots and streams are numbered densely, whatever the file called them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Event {
    Allocate { slot: u32, stream: u16, bytes: usize },
    Use { slot: u32, stream: u16 },
    Free { slot: u32 },
    Step,
}

impl Trace {
    /// Reads a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        let name = path.as_ref().display().to_string();
        match File::open(path) {
            Ok(file) => Self::read(&name, file),
            Err(error) => Err(TraceError { name, line: None, problem: error.to_string() }),
        }
    }

    /// Reads from anywhere. Errors call the trace `name`.
    pub fn read(name: &str, reader: impl Read) -> Result<Self, TraceError> {
        parse::parse(reader, &parse::LIMITS).map_err(|(line, problem)| TraceError {
            name: name.into(),
            line,
            problem,
        })
    }

    /// The time of a step in the recorded run, if a comment gives it as `median step 64 ms`.
    pub fn step_time(&self) -> Option<Duration> {
        self.step_time
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Trace({} events on {} streams)", self.events.len(), self.streams)
    }
}

/// A trace that cannot be read. It prints as `FILE:LINE: problem`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct TraceError {
    name: String,
    line: Option<u64>,
    problem: String,
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.name, self.problem),
            None => write!(f, "{}: {}", self.name, self.problem),
        }
    }
}
