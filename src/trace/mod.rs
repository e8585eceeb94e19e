//! Allocation traces, and their replay through a pool. Needs the `trace` feature.
//!
//! A trace is text, gzipped or not, with one event a line:
//!
//! | Line | Meaning |
//! |---|---|
//! | `a ID BYTES STREAM` | Allocate |
//! | `u ID STREAM` | The buffer is also used on that stream |
//! | `f ID` | Free |
//! | `s` | End of a step: the device is synchronised, unless a remark follows that it is behind |
//! | `# pagepool: ...` | A remark of a [recording](crate::Config::record) on how it ran |
//! | `# ...` | Comment |
//!
//! PyTorch's memory snapshots and profiler traces and RMM's CSV logs are read too, and are recognised
//! by content. See [`Trace::notes`] for what the reader had to assume or leave out.
//!
//! ```
//! use pagepool::{Config, backing::sim::SimDevice, trace::{Replay, Trace}};
//!
//! let trace = Trace::read("example", "a 1 4096 0\nf 1\na 2 1024 0\ns\n".as_bytes())?;
//! let report = Replay::new(&trace, &Config::default()).on_sim(&SimDevice::default())?;
//! assert_eq!(report.stats.total.live.peak, 4096);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod host_room;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod measure;
mod read;
mod recorded;
mod replay;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use self::recorded::RecordedRun;
pub use self::replay::{Replay, ReplayError, Report};

/// A checked trace: each use and free is of a buffer that is live.
#[derive(Clone, PartialEq, Eq)]
pub struct Trace {
    events: Vec<Event>,
    /// The most buffers that are live at once.
    slots: usize,
    streams: usize,
    step_time: Option<Duration>,
    notes: Vec<String>,
    recorded: RecordedRun,
}

/// One line of a trace. A *slot* is the number of a live buffer, and is reused once that is freed.
/// Slots and streams are numbered from 0, whatever the file called them, so they can index vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Event {
    Allocate {
        slot: u32,
        stream: u16,
        bytes: usize,
    },
    Use {
        slot: u32,
        stream: u16,
    },
    Free {
        slot: u32,
    },
    Step {
        is_synchronised: bool,
    },
    /// The device has finished the work of all steps but the last `behind`.
    Progress {
        behind: u32,
    },
}

impl Trace {
    /// Reads a trace, a PyTorch memory snapshot or profiler trace, or an RMM log from a file. Of
    /// several devices it takes the one with the most allocations.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        Self::open_device(path.as_ref(), None)
    }

    /// Reads the history of one device from a PyTorch memory snapshot or profiler trace, and refuses
    /// other formats.
    pub fn open_snapshot(path: impl AsRef<Path>, device: usize) -> Result<Self, TraceError> {
        Self::open_device(path.as_ref(), Some(device))
    }

    /// Reads what [`open`](Self::open) does, from anywhere. Errors call the trace `name`.
    pub fn read(name: &str, reader: impl Read) -> Result<Self, TraceError> {
        Self::read_device(name, reader, None)
    }

    fn open_device(path: &Path, device: Option<usize>) -> Result<Self, TraceError> {
        let name = path.display().to_string();
        match File::open(path) {
            Ok(file) => Self::read_device(&name, file, device),
            Err(error) => Err(TraceError { name, line: None, problem: error.to_string() }),
        }
    }

    pub(crate) fn read_device(
        name: &str,
        reader: impl Read,
        device: Option<usize>,
    ) -> Result<Self, TraceError> {
        read::any_format(reader, device).map_err(|(line, problem)| TraceError {
            name: name.into(),
            line,
            problem,
        })
    }

    /// What a user should know about the file, a sentence each: the device that was
    /// taken, the buffers that were live before it began, and whatever was left out.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The time of a step in the recorded run, if a comment gives it as `median step 64 ms`, or
    /// PyTorch's file marks its steps.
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
#[error("{name}{}: {problem}", line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct TraceError {
    name: String,
    line: Option<u64>,
    problem: String,
}
