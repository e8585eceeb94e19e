//! What the driver answers to a call, as a plain number.
//!
//! A newer driver returns codes that cudarc's `CUresult` lacks. Holding one in that enum is
//! undefined behaviour, and formatting it crashes.

use std::ffi::{CStr, c_char};
use std::ptr;

use cudarc::driver::DriverError;

use super::api;
use super::lifetime::Permit;
use crate::backing::{BackingError, Result};

pub const SUCCESS: u32 = 0;
pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_INITIALIZED: u32 = 3;
pub const STUB_LIBRARY: u32 = 34;
pub const NO_DEVICE: u32 = 100;
pub const INVALID_CONTEXT: u32 = 201;
pub const INVALID_HANDLE: u32 = 400;
pub const NOT_READY: u32 = 600;
pub const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
pub const TOO_MANY_PEERS: u32 = 711;
pub const NOT_SUPPORTED: u32 = 801;
pub const CAPTURE_UNSUPPORTED: u32 = 900;
pub const CAPTURE_IMPLICIT: u32 = 906;
pub const CAPTURED_EVENT: u32 = 907;
pub const UNKNOWN: u32 = 999;
/// Our own code, for a call that the driver's library does not have.
pub const NO_SUCH_CALL: u32 = u32::MAX;

/// The errors after which a context fails every call: a driver that has shut down, faults of the
/// hardware, a destroyed context, faults and time-outs of kernels, a client that MPS has ended, and
/// a fault of an external device.
const STICKY: [u32; 17] =
    [4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

/// The outcome of one driver call.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Status {
    pub call: &'static str,
    pub code: u32,
}

impl Status {
    /// The status inside an error of cudarc's safe API. Nothing else may look into such an error.
    pub fn of_cudarc(call: &'static str, error: DriverError) -> Self {
        // SAFETY: the enum is a `u32`. The read is volatile so that the compiler does not assume
        // that the number is one of the enum's.
        Self { call, code: unsafe { (&raw const error.0).cast::<u32>().read_volatile() } }
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.code == SUCCESS { Ok(()) } else { Err(self.error()) }
    }

    /// Like [`check`](Self::check), for a call on a whole context, which any capture there fails.
    pub fn check_capture(self) -> Result<()> {
        if self.code == CAPTURE_UNSUPPORTED { Err(BackingError::Capturing) } else { self.check() }
    }

    #[cold]
    pub fn error(self) -> BackingError {
        match self.code {
            OUT_OF_MEMORY => BackingError::OutOfMemory,
            CAPTURE_IMPLICIT => BackingError::Capturing,
            TOO_MANY_PEERS => BackingError::Unavailable(self.describe()),
            NO_SUCH_CALL => BackingError::Unavailable(format!("the driver lacks {}", self.call)),
            code if STICKY.contains(&code) => BackingError::Lost(self.describe()),
            _ => BackingError::Failed(self.describe()),
        }
    }

    /// The call and its failure, in the driver's words as far as it has any.
    pub fn describe(self) -> String {
        let Self { call, code } = self;
        let ask = |lookup: unsafe fn(u32, *mut *const c_char) -> Self| {
            let (_permit, mut text) = (Permit::new().ok()?, ptr::null());
            // SAFETY: `text` is valid for a write, and on success points to a static C string.
            unsafe {
                let is_known = lookup(code, &mut text).code == SUCCESS && !text.is_null();
                is_known.then(|| CStr::from_ptr(text).to_string_lossy())
            }
        };
        let meaning = ask(api::cuGetErrorString).unwrap_or("unknown error".into());
        match ask(api::cuGetErrorName) {
            Some(name) => format!("{call} failed: {meaning} ({name}, status {code})"),
            None => format!("{call} failed: {meaning} (status {code})"),
        }
    }
}

impl From<Status> for Result<()> {
    #[inline]
    fn from(status: Status) -> Self {
        status.check()
    }
}

/// Converts an error of cudarc's safe API, from the step `call`.
pub(crate) fn failure(call: &'static str, error: DriverError) -> BackingError {
    Status::of_cudarc(call, error).error()
}
