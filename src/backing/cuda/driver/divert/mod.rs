//! Diverts the calls of a function in this process, including those of callers that already have
//! its address.
//!
//! Each function that the driver exports is a short wrapper. It checks that the driver has not shut
//! down, and then calls through a *slot*, a pointer in a table. We make that one instruction read a
//! slot of ours. This is safe while other threads run the wrapper, and it spares the first bytes,
//! which UCX patches. Changing the driver's slot would not do: the driver has code that rewrites it.
//!
//! Any other function gets a jump at its entry. The jump leads to a *stub*, a few instructions of
//! ours, among which are those that the jump displaced.
//!
//! A diverted function has one of these two shapes again, so diversions chain.
//!
//! Both need a free page within reach of the function. UCX cannot patch a function after it has got
//! a jump at its entry.

#[cfg_attr(
    all(
        target_os = "linux",
        target_env = "gnu",
        target_endian = "little",
        target_pointer_width = "64",
        any(target_arch = "x86_64", target_arch = "aarch64")
    ),
    path = "linux/mod.rs"
)]
mod platform;

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// The way to what a function did before it was diverted.
#[derive(Debug, Default)]
pub struct Original {
    /// Read anew for each call, since the driver may rewrite its own slots.
    slot: AtomicPtr<AtomicPtr<c_void>>,
}

impl Original {
    /// One that leads nowhere until [`divert`] is given it.
    pub const fn new() -> Self {
        Self { slot: AtomicPtr::new(ptr::null_mut()) }
    }

    /// What to call, with the function's own signature. Null if nothing has been diverted.
    ///
    /// For a wrapper of the driver's, this lies behind its check for a driver that has shut down.
    #[inline]
    pub fn get(&self) -> *const c_void {
        // SAFETY: A slot is an aligned pointer, in a pinned library or a page that is never unmapped.
        let slot = unsafe { self.slot.load(Ordering::Acquire).as_ref() };
        slot.map_or(ptr::null(), |slot| slot.load(Ordering::Acquire))
    }
}

/// Sends every call of `function` to `to` from now on, and keeps the libraries of both loaded.
///
/// `original` is ready before the first call arrives. An error is a clause for people, and means
/// that the function and `original` are as they were.
///
/// # Safety
///
/// - Both are the entries of compiled C functions with the same signature, and `to` keeps the
///   promises of `function`.
/// - No other patcher, such as UCX, is changing the library's code at this very moment. Other
///   copies of this module may be.
/// - On x86-64, unless `function` is the driver's, no other thread is in its first instructions.
pub unsafe fn divert(
    function: *const c_void,
    to: *const c_void,
    original: &'static Original,
) -> Result<(), String> {
    // SAFETY: The caller makes the same promises.
    unsafe { platform::install(function.expose_provenance(), to.expose_provenance(), original) }
}
