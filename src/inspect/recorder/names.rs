//! The names of recordings. None is ever overwritten, and the plain name goes to the newest, or of
//! several that are being written, to the longest.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

/// Bounds the search for a free name.
const MAX_FILES: usize = 100_000;

/// A new file at `path` that holds `start`. One that is there moves to a numbered name, since it may
/// be the trace of a crash, or another pool's, which goes on writing to it there.
pub(super) fn claim(path: &Path, start: &str) -> io::Result<File> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        let mut pipe = File::options().write(true).open(path)?;
        return pipe.write_all(start.as_bytes()).map(|()| pipe);
    }
    for aside in (1..MAX_FILES).map(|number| numbered(path, number)) {
        if let Some(file) = create_if_free(path, start)? {
            return Ok(file);
        }
        // Made first, so that the move replaces nothing else, whatever other processes do, and so
        // that a full disk shows before anything has moved.
        if create_if_free(&aside, start)?.is_some()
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

/// Gives `file` the name `path` back, if a recording that is now shorter has moved it aside. The
/// two trade names in one step, so neither is lost whatever other processes do meanwhile.
#[cfg(target_os = "linux")]
pub(super) fn reclaim_if_longer(path: &Path, file: &File) -> io::Result<()> {
    use std::ffi::CString;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::MetadataExt;

    let (ours, holder) = (file.metadata()?, fs::metadata(path)?);
    if ours.len() <= holder.len() {
        return Ok(());
    }
    for aside in (1..MAX_FILES).map(|number| numbered(path, number)) {
        let found = fs::metadata(&aside)?;
        if (found.dev(), found.ino()) == (ours.dev(), ours.ino()) {
            let [from, to] = [&*aside, path].map(|name| CString::new(name.as_os_str().as_bytes()));
            let (from, to, here) = (from?, to?, libc::AT_FDCWD);
            // SAFETY: both names are C strings that outlive the call.
            let status = unsafe {
                libc::renameat2(here, from.as_ptr(), here, to.as_ptr(), libc::RENAME_EXCHANGE)
            };
            return if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
        }
    }
    Ok(())
}

/// A file that cannot take `start` is removed again.
fn create_if_free(path: &Path, start: &str) -> io::Result<Option<File>> {
    let mut file = match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
        other => other?,
    };
    file.write_all(start.as_bytes()).inspect_err(|_| _ = fs::remove_file(path))?;
    Ok(Some(file))
}

/// `run.trace` becomes `run.1.trace`.
fn numbered(path: &Path, number: usize) -> PathBuf {
    let ending = path.extension().unwrap_or_default();
    path.with_extension(number.to_string()).with_added_extension(ending)
}
