//! A file that a long run writes at its end: checked first, and written whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::CliError;

/// Replacing the file behind one of these would lose what is printed to it.
const OWN_OUTPUT: [&str; 2] = ["/dev/stdout", "/dev/stderr"];

/// Which existing files may be replaced, besides empty ones. An input never is.
#[derive(Clone, Copy)]
pub enum Replace {
    Nothing,
    /// Files that start with this text, by which an earlier run's output is known.
    StartingWith(&'static str),
    Anything,
}

pub struct OutputFile {
    given: PathBuf,
    /// The path with symbolic links resolved, so that a write replaces the target and not the link.
    real: PathBuf,
    replace: Replace,
}

impl OutputFile {
    /// Finds out whether a write would work, and leaves nothing behind.
    pub fn check<'a>(
        path: &Path,
        inputs: impl IntoIterator<Item = &'a PathBuf>,
        replace: Replace,
    ) -> Result<Self, CliError> {
        let real = path.canonicalize().unwrap_or_else(|_| path.into());
        let this = Self { given: path.into(), real, replace };
        let is_this = |input: &PathBuf| input.canonicalize().is_ok_and(|input| input == this.real);
        let outcome = if inputs.into_iter().any(is_this) {
            Err(io::Error::other("it is one of the inputs"))
        } else if !this.is_stream() && OWN_OUTPUT.map(PathBuf::from).iter().any(is_this) {
            Err(io::Error::other("the command's own output is redirected there; name another file"))
        } else {
            this.probe()
        };
        outcome.map_err(|error| CliError::input(this.describe(&error)))?;
        Ok(this)
    }

    pub fn write(&self, text: &str) -> Result<(), CliError> {
        let write = || {
            if self.is_stream() {
                return fs::write(&self.real, text);
            }
            // Check again, as a file may have appeared during the run.
            let permissions = self.check_existing()?;
            let mut draft = self.create_draft()?;
            draft.write_all(text.as_bytes())?;
            permissions.map_or(Ok(()), |kept| draft.as_file().set_permissions(kept))?;
            draft.as_file().sync_all()?;
            draft.persist(&self.real)?;
            Ok(())
        };
        write().map_err(|error| CliError::run(self.describe(&error)))
    }

    fn probe(&self) -> io::Result<()> {
        if self.is_stream() {
            return Ok(());
        }
        if self.check_existing()?.is_some() {
            return self.create_draft()?.close();
        }
        // Try the name itself, which may be too long or end in a slash.
        File::create_new(&self.real)?;
        fs::remove_file(&self.real)
    }

    /// Whether the path is a pipe or a device, which is written directly and never renamed over.
    fn is_stream(&self) -> bool {
        self.real.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
    }

    /// The permissions of the file that is there, if there is one and it may be replaced.
    fn check_existing(&self) -> io::Result<Option<fs::Permissions>> {
        let file = match File::options().read(true).write(true).open(&self.real) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        let found = file.metadata()?;
        let may_go = match self.replace {
            Replace::Nothing => false,
            Replace::StartingWith(mark) => {
                let mut start = Vec::new();
                file.take(mark.len() as u64).read_to_end(&mut start)?;
                start == mark.as_bytes()
            }
            Replace::Anything => true,
        };
        if may_go || found.len() == 0 {
            return Ok(Some(found.permissions()));
        }
        Err(io::Error::other("it exists already; choose another name, or add --force"))
    }

    fn create_draft(&self) -> io::Result<NamedTempFile> {
        let folder = self.real.parent().unwrap_or(Path::new("."));
        // Made like any new file, since a temporary one would be for its owner's eyes only.
        tempfile::Builder::new().prefix(".pagepool-").make_in(folder, |path| File::create_new(path))
    }

    fn describe(&self, error: &io::Error) -> String {
        format!("cannot write {}: {error}", self.given.display())
    }
}
