//! The libraries that `pagepool run` preloads.

use std::env;
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::CliError;

const LIBRARY: &str = "libpagepool_preload.so";
/// Python's build tools give every library this ending.
const LIBRARY_IN_WHEEL: &str = "libpagepool_preload.abi3.so";

/// The value for `LD_PRELOAD`, or `None` without a driver, where ours would stop the program.
pub fn to_preload() -> Result<Option<OsString>, CliError> {
    let ours = find_ours()?;
    let Some(driver) = find_driver() else { return Ok(None) };
    // Ours needs the driver, so a child that changes the search path would no longer start.
    let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let is_on_search_path = env::split_paths(&search_path).any(|at| driver.parent() == Some(&at));
    let driver =
        std::path::absolute(driver).ok().filter(|path| is_on_search_path && can_be_listed(path));

    // The user's own come first, as a sanitiser's must.
    let theirs = env::var_os("LD_PRELOAD").filter(|list| !list.is_empty());
    let all: Vec<_> =
        theirs.into_iter().chain([ours.into()]).chain(driver.map(Into::into)).collect();
    Ok(Some(all.join(OsStr::new(":"))))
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

/// The file in which the loader finds the driver. It does not start the driver.
fn find_driver() -> Option<PathBuf> {
    // SAFETY: the driver's initialisers have no preconditions, and it is never unloaded, so the name
    // that `dladdr` gives stays valid. A `Dl_info` may be all zeros.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        let mut found: libc::Dl_info = std::mem::zeroed();
        if driver.is_null()
            || libc::dladdr(libc::dlsym(driver, c"cuInit".as_ptr()), &mut found) == 0
        {
            return None;
        }
        Some(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}
