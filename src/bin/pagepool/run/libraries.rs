//! The library that `pagepool run` preloads.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::CliError;

const LIBRARY: &str = "libpagepool_preload.so";
/// Python's build tools give every library this ending.
const LIBRARY_IN_WHEEL: &str = "libpagepool_preload.abi3.so";

/// The value for `LD_PRELOAD`. The user's own libraries come first, as a sanitiser's must.
pub fn to_preload() -> Result<OsString, CliError> {
    let theirs = env::var_os("LD_PRELOAD").filter(|list| !list.is_empty());
    let all: Vec<_> = theirs.into_iter().chain([find_ours()?.into()]).collect();
    Ok(all.join(OsStr::new(":")))
}

/// `LD_PRELOAD` has no way to quote its separators, or the `$` of its own variables.
fn can_be_listed(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte))
}

/// It is beside the command after `cargo build` or `pip install`, and in `../lib` after `./install`.
fn find_ours() -> Result<PathBuf, CliError> {
    let command = env::current_exe()
        .map_err(|error| CliError::run(format!("cannot find the command's own file: {error}")))?;
    let folder = command.parent().unwrap_or(&command);
    let places = [
        folder.join(LIBRARY),
        folder.with_file_name("lib").join(LIBRARY),
        folder.join(LIBRARY_IN_WHEEL),
    ];
    let Some(found) = places.iter().find(|path| path.is_file()) else {
        return Err(CliError::run(format!(
            "`pagepool run` needs {}, which `cargo install` leaves out. Run `./install` in a \
             checkout of pagepool, or `cargo build --release -p pagepool-preload` and copy it there",
            places[1].display()
        )));
    };
    if !can_be_listed(found) {
        return Err(CliError::run(format!(
            "cannot preload {}, as its path has a space, a colon or a $; install it elsewhere \
             with `./install FOLDER`",
            found.display()
        )));
    }
    Ok(found.clone())
}
