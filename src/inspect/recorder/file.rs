//! The file of a recording, which is a valid trace after every write.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The first line is this long, so that it can be rewritten as the step time becomes known.
const HEADER: usize = 40;

/// Bounds the search for a free name.
const MAX_FILES: usize = 100_000;

/// Errors are text that names the file.
pub(super) struct TraceFile {
    path: PathBuf,
    file: File,
    written: u64,
}

impl TraceFile {
    pub fn create(path: &Path, title: &str) -> Result<Self, String> {
        let file = claim(path).map_err(|error| describe(path, &error))?;
        let mut new = Self { path: path.into(), file, written: 0 };
        new.append(&format!("{:HEADER$}\n# {title}\n", "#")).map(|()| new)
    }

    pub fn append(&mut self, lines: &str) -> Result<(), String> {
        if let Err(error) = self.file.write_all(lines.as_bytes()) {
            // Half a line would spoil the rest. If this fails too, the first error is reported.
            let _ = self.file.set_len(self.written);
            return Err(describe(&self.path, &error));
        }
        self.written += lines.len() as u64;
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

/// A new file at `path`. One that is there moves to a numbered name, since it may be the trace of a
/// crash, or another pool's, which goes on writing to it there.
fn claim(path: &Path) -> io::Result<File> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return File::options().write(true).open(path);
    }
    for aside in (1..MAX_FILES).map(|number| numbered(path, number)) {
        if let Some(file) = create_if_free(path)? {
            return Ok(file);
        }
        // Made first, so that the move replaces nothing else, whatever other processes do.
        if create_if_free(&aside)?.is_some()
            && let Err(error) = fs::rename(path, &aside)
        {
            fs::remove_file(&aside)?;
            if error.kind() != ErrorKind::NotFound {
                return Err(error);
            }
        }
    }
    Err(io::Error::other("too many earlier recordings lie beside it"))
}

fn create_if_free(path: &Path) -> io::Result<Option<File>> {
    match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
        other => other.map(Some),
    }
}

/// `run.trace` becomes `run.1.trace`.
fn numbered(path: &Path, number: usize) -> PathBuf {
    let ending = path.extension().unwrap_or_default();
    path.with_extension(number.to_string()).with_added_extension(ending)
}

fn describe(path: &Path, error: &io::Error) -> String {
    format!("{}: {error}", path.display())
}
