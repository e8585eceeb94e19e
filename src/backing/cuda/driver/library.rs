//! Finding the driver's library, and starting the driver.

use std::ffi::c_void;
use std::sync::OnceLock;

use cudarc::driver::sys::CUdevice;
use libloading::Library;

use super::lifetime::{self, Permit};
use super::{api, status};
use crate::backing::{BackingError, Result};

pub(super) fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    let names: &[&str] =
        if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
    // SAFETY: the CUDA driver's initialisers have no preconditions, and it is never unloaded.
    let load = |name: &&str| unsafe { Library::new(*name) }.ok();
    // A failure is not kept, as the program may yet load the driver from a place of its own.
    LIBRARY.get().or_else(|| names.iter().find_map(load).map(|found| LIBRARY.get_or_init(|| found)))
}

/// The address of one of the driver's functions. It loads the driver, and does not start it.
pub fn symbol(name: &str) -> Option<*const c_void> {
    // SAFETY: the symbol is only looked up here.
    Some(*unsafe { library()?.get::<*const c_void>(name) }.ok()?)
}

pub(crate) fn has_symbol(name: &str) -> bool {
    symbol(name).is_some()
}

/// Checks that a usable driver is installed. It must precede any call through cudarc, which has no
/// such check when the application links it against the driver.
pub(crate) fn find_driver() -> Result<()> {
    // The newest call that we or cudarc make without asking first; it came with CUDA 11.
    let why = match library() {
        Some(_) if has_symbol("cuDevicePrimaryCtxRelease_v2") => return Ok(()),
        Some(_) => "is older than CUDA 11",
        None => "is not installed",
    };
    Err(BackingError::Unavailable(format!("no CUDA driver: its library (libcuda) {why}")))
}

/// Starts the driver, and counts its devices. It makes no context.
pub(crate) fn start() -> Result<usize> {
    find_driver()?;
    let _permit = Permit::new()?;
    let mut count = 0;
    // SAFETY: the library is there.
    let started = unsafe { api::cuInit(0) };
    match started.code {
        status::NO_DEVICE => {}
        status::STUB_LIBRARY => {
            let problem = "no CUDA driver: its library (libcuda) is only the toolkit's stub";
            return Err(BackingError::Unavailable(problem.into()));
        }
        _ => {
            started.check()?;
            lifetime::watch();
            // SAFETY: `count` is valid for a write.
            unsafe { api::cuDeviceGetCount(&mut count) }?;
        }
    }
    Ok(count as usize)
}

/// The handle of the device with this ordinal. It starts the driver.
pub(crate) fn device(ordinal: usize) -> Result<CUdevice> {
    let count = start()?;
    if ordinal >= count {
        let problem = format!("no CUDA device {ordinal}: the driver sees {count}");
        return Err(BackingError::Unavailable(problem));
    }
    let mut device = 0;
    // SAFETY: `device` is valid for a write.
    unsafe { api::cuDeviceGet(&mut device, ordinal as i32) }?;
    Ok(device)
}
