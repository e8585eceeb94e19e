//! Seeing the driver's calls, from whichever library in the process they come.
//!
//! The CUDA runtime and `cuGetProcAddress` both lead to the driver's exported functions. Some of
//! those are diverted to hooks here, which tell the pools and pass the call on. Kernel launches are
//! among them, as a first launch can run out of memory. It works at any time, so it does not matter
//! who loaded the driver first. The pool's own calls bypass the hooks.
//!
//! A library that took the driver's name would have to be loaded first, but `import torch` and
//! `import cupy` load the driver. CUPTI's callbacks allow one subscriber, and would displace
//! profilers.
//!
//! What is public here is for the bindings, and is free to change.

mod addresses;
mod captures;
mod endings;
mod grants;
mod hook;
#[cfg(target_os = "linux")]
mod ipc;
mod notices;
#[cfg(target_os = "linux")]
mod pointers;
mod room;
mod ties;

use std::ffi::CString;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

pub use self::hook::{Call, Hook, Original, install, is_for_hooks};
use super::backing::Inner;
pub use super::driver::library::symbol;
use super::driver::sight::SIGHT;
pub use super::driver::sight::unwatched;
use super::driver::{api, library, lifetime, switch};
use super::{Cuda, CudaQueue};
use crate::backing::{BackingError, Notice, Result};
use crate::sync::lock;

/// With the value `0` or `false`, nothing is diverted.
const SWITCH: &str = "PAGEPOOL_WATCH_DRIVER";

/// Loads the driver, without starting it, and sets the hooks. Only the first call that finds a
/// driver does anything. The error says why the calls cannot be seen.
pub fn start() -> Result<(), &'static str> {
    static HOOKED: OnceLock<Result<(), String>> = OnceLock::new();
    library::find_driver().map_err(|_| "there is no CUDA driver")?;
    let hook_all = || {
        switch::check(SWITCH)?;
        install(essential().chain(room::hooks()).chain(ties::hooks()))?;
        #[cfg(target_os = "linux")]
        install(pointers::hooks().chain(ipc::hooks()))?;
        grants::assume_earlier_ones();
        Ok(())
    };
    HOOKED.get_or_init(hook_all).as_ref().map_err(String::as_str).copied()
}

/// The hooks without which a pool would take wrong things for granted.
fn essential() -> impl Iterator<Item = Hook> {
    captures::hooks().chain(endings::hooks()).chain(grants::hooks())
}

/// Why the driver's calls cannot be seen, if they cannot. The driver must have been started.
pub fn blindness() -> Option<&'static str> {
    let look = || start().map_err(String::from).and_then(|()| check_versions());
    SIGHT.get_or_init(look).as_ref().err().map(String::as_str)
}

/// A later driver may give its callers a version of an essential call that has no hook here.
fn check_versions() -> Result<(), String> {
    let (known, mut version): (Vec<_>, _) = (essential().map(|hook| hook.name).collect(), 0);
    // SAFETY: `version` is valid for a write.
    let _ = unsafe { api::cuDriverGetVersion(&mut version) };
    for name in known.iter().filter(|name| !name.contains('_')) {
        let (text, mut newest) = (CString::new(*name).unwrap_or_default(), ptr::null());
        // SAFETY: the name is a C string, and `newest` is valid for a write.
        let asked = unsafe { api::cuGetProcAddress(text.as_ptr(), &mut newest, version, 0) };
        let is_hooked = || known.iter().any(|known| symbol(known) == Some(newest));
        if asked.is_ok() && !newest.is_null() && !is_hooked() {
            return Err(format!("this driver has a version of {name} that pagepool does not know"));
        }
    }
    Ok(())
}

fn enrolled() -> MutexGuard<'static, Vec<Weak<Inner>>> {
    static BACKINGS: Mutex<Vec<Weak<Inner>>> = Mutex::new(Vec::new());
    lock(&BACKINGS)
}

/// Has a new backing told of what happens from now on, and opens it to the peers of its device.
pub(super) fn enrol(backing: &Cuda) -> Result<(), BackingError> {
    let mut all = enrolled();
    all.retain(|earlier| earlier.strong_count() > 0);
    all.push(Arc::downgrade(&backing.0));
    drop(all);
    grants::apply_to(backing)
}

/// None once the process is exiting.
fn backings() -> Vec<Cuda> {
    if lifetime::check().is_err() {
        return Vec::new();
    }
    enrolled().iter().filter_map(Weak::upgrade).map(Cuda).collect()
}

fn tell(notice: &Notice<'_, CudaQueue>) {
    backings().iter().for_each(|backing| backing.0.listeners.tell(notice));
}
