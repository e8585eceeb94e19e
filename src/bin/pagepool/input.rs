//! The options that say how to read a trace, a snapshot or a log.

use std::path::Path;

use clap::Args;
use pagepool::trace::Trace;

use crate::{Failure, text};

#[derive(Args)]
pub struct Input {
    /// The device to take from a PyTorch snapshot [default: the one with the most allocations]
    #[arg(long, value_name = "N")]
    snapshot_device: Option<usize>,
}

impl Input {
    /// Reads the file, and prints the reader's notes on standard error.
    pub fn open(&self, path: &Path) -> Result<Trace, Failure> {
        let trace = match self.snapshot_device {
            Some(device) => Trace::open_snapshot(path, device),
            None => Trace::open(path),
        };
        let trace = trace.map_err(Failure::input)?;
        for note in trace.notes() {
            text::note(format_args!("note: {}: {note}", path.display()));
        }
        Ok(trace)
    }
}
