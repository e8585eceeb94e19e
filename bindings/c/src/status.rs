//! How results, errors and panics reach C.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};
use std::thread::LocalKey;

use pagepool::{BackingError, ConfigError, Error};

/// The outcome of a call. Later versions may add values.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum pagepool_status {
    /// It worked.
    PAGEPOOL_OK = 0,
    /// The request does not fit. The pool is as usable as before.
    PAGEPOOL_OUT_OF_MEMORY = 1,
    /// A null pointer, or a value that is out of range or names nothing.
    PAGEPOOL_INVALID_ARGUMENT = 2,
    /// No live buffer of this pool starts there: it is freed already, or foreign.
    PAGEPOOL_UNKNOWN_POINTER = 3,
    /// A setting is unknown, malformed or impossible.
    PAGEPOOL_BAD_CONFIG = 4,
    /// There is no driver or no such device, or it cannot do what was asked.
    PAGEPOOL_UNAVAILABLE = 5,
    /// A graph capture or its scope is in the way.
    PAGEPOOL_CAPTURING = 6,
    /// This process cannot use the device again, as after a kernel's fault or a fork.
    PAGEPOOL_DEVICE_LOST = 7,
    /// The `debug_memory` setting found a write outside a buffer.
    PAGEPOOL_OVERRUN = 8,
    /// Any other failure of the driver or the system.
    PAGEPOOL_FAILED = 9,
    /// A bug in pagepool.
    PAGEPOOL_INTERNAL = 10,
    /// The region is paused.
    PAGEPOOL_PAUSED = 11,
}

use pagepool_status::*;

#[derive(Debug)]
pub(crate) struct Failure(pub pagepool_status, pub String);

impl Failure {
    pub fn of_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let cause = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Self(PAGEPOOL_INTERNAL, format!("a bug in pagepool: {cause}"))
    }
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) type Text = LocalKey<RefCell<CString>>;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// What went wrong in this thread's last failed call. The text lasts until its next.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as `0.2.0`.
#[unsafe(no_mangle)]
pub extern "C" fn pagepool_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Runs the body of a public function.
#[inline]
pub(crate) fn guarded(body: impl FnOnce() -> Outcome) -> pagepool_status {
    let Failure(status, message) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return PAGEPOOL_OK,
        Ok(Err(failure)) => failure,
        Err(panic) => Failure::of_panic(panic),
    };
    keep(&LAST_ERROR, &message);
    status
}

/// Stores `text` for C to read. A thread that is ending has no place for it, and gets an empty one.
pub(crate) fn keep(place: &'static Text, text: &str) -> *const c_char {
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    let store = |kept: &RefCell<CString>| {
        kept.replace(text);
        kept.borrow().as_ptr()
    };
    place.try_with(store).unwrap_or(c"".as_ptr())
}

pub(crate) fn invalid(problem: impl Into<String>) -> Failure {
    Failure(PAGEPOOL_INVALID_ARGUMENT, problem.into())
}

#[inline]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| invalid(format!("`{name}` is null")))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::OutOfMemory(_)
            | Error::HostFull { .. }
            | Error::Backing(BackingError::OutOfMemory) => PAGEPOOL_OUT_OF_MEMORY,
            Error::Config(_) => PAGEPOOL_BAD_CONFIG,
            Error::RetiredStream => PAGEPOOL_INVALID_ARGUMENT,
            Error::UnknownAddress { .. } => PAGEPOOL_UNKNOWN_POINTER,
            Error::Backing(BackingError::Unavailable(_)) => PAGEPOOL_UNAVAILABLE,
            Error::ScopeOpen | Error::Backing(BackingError::Capturing) => PAGEPOOL_CAPTURING,
            Error::Backing(BackingError::Lost(_)) => PAGEPOOL_DEVICE_LOST,
            Error::Paused { .. } => PAGEPOOL_PAUSED,
            Error::Overrun(_) => PAGEPOOL_OVERRUN,
            _ => PAGEPOOL_FAILED,
        };
        Self(status, error.to_string())
    }
}

impl From<BackingError> for Failure {
    fn from(error: BackingError) -> Self {
        Error::from(error).into()
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Error::from(error).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_error() -> String {
        // SAFETY: the text lasts until this thread's next failure.
        unsafe { std::ffi::CStr::from_ptr(pagepool_last_error()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message_of_its_own_thread() {
        assert_eq!(guarded(|| panic!("a \0 b")), PAGEPOOL_INTERNAL);
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
        assert_eq!(guarded(|| Ok(())), PAGEPOOL_OK);
        assert_eq!(last_error(), "a bug in pagepool: a \\0 b");
    }
}
