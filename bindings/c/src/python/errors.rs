//! How results, errors and panics reach Python.

use std::panic::{self, AssertUnwindSafe};

use pyo3::import_exception;
use pyo3::prelude::*;

use crate::status::{Failure, Outcome, pagepool_status};

import_exception!(pagepool._errors, Error);
import_exception!(pagepool._errors, ConfigError);
import_exception!(pagepool._errors, OutOfMemoryError);
import_exception!(pagepool._errors, PausedError);
import_exception!(pagepool._errors, UnavailableError);

/// Looks the classes up now, since nothing can be imported while the interpreter exits.
pub(super) fn import(py: Python<'_>) {
    py.get_type::<Error>();
    py.get_type::<ConfigError>();
    py.get_type::<OutOfMemoryError>();
    py.get_type::<PausedError>();
    py.get_type::<UnavailableError>();
}

/// Runs the body of a call into the library.
pub(super) fn without_gil<T: Send>(
    py: Python<'_>,
    body: impl FnOnce() -> Outcome<T> + Send,
) -> PyResult<T> {
    let caught = py.detach(|| panic::catch_unwind(AssertUnwindSafe(body)));
    let outcome = caught.unwrap_or_else(|panic| Err(Failure::of_panic(panic)));
    outcome.map_err(|Failure(status, message)| match status {
        pagepool_status::PAGEPOOL_BAD_CONFIG => ConfigError::new_err(message),
        pagepool_status::PAGEPOOL_OUT_OF_MEMORY => OutOfMemoryError::new_err(message),
        pagepool_status::PAGEPOOL_UNAVAILABLE => UnavailableError::new_err(message),
        pagepool_status::PAGEPOOL_PAUSED => PausedError::new_err(message),
        _ => Error::new_err(message),
    })
}
