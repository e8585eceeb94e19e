//! The file of a recording, which is a valid trace after every write.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::names;

/// The first line is this long, so that it can be rewritten as the step time becomes known.
const HEADER: usize = 40;

/// Errors are text that names the file.
pub(super) struct TraceFile {
    path: PathBuf,
    file: File,
    written: u64,
}

impl TraceFile {
    pub fn create(path: &Path, comments: &str) -> Result<Self, String> {
        // The program may change its folder later, and a link must not be moved aside.
        let absolute = path.canonicalize().or_else(|_| std::path::absolute(path));
        let absolute = absolute.map_err(|error| describe(path, &error))?;
        let start = format!("{:HEADER$}\n{comments}", "#");
        let file = names::claim(&absolute, &start).map_err(|error| describe(path, &error))?;
        Ok(Self { path: absolute, file, written: start.len() as u64 })
    }

    pub fn append(&mut self, lines: &str) -> Result<(), String> {
        if let Err(error) = self.file.write_all(lines.as_bytes()) {
            // Half a line would spoil the rest. If this fails too, the first error is reported.
            let _ = self.file.set_len(self.written);
            return Err(describe(&self.path, &error));
        }
        self.written += lines.len() as u64;
        // If this fails the recording keeps its numbered name, and loses nothing.
        #[cfg(target_os = "linux")]
        let _ = names::reclaim_if_longer(&self.path, &self.file);
        Ok(())
    }

    /// A pipe cannot go back to its header, and does without.
    pub fn set_step_time(&mut self, time: Duration) {
        let comment = format!("# median step {:.3} ms", time.as_secs_f64() * 1e3);
        if self.file.rewind().is_ok() {
            let _ = self.file.write_all(format!("{comment:HEADER$.HEADER$}").as_bytes());
            let _ = self.file.seek(SeekFrom::Start(self.written));
        }
    }
}

fn describe(path: &Path, error: &io::Error) -> String {
    format!("{}: {error}", path.display())
}
