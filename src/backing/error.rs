//! How a backing fails, and the failures that the pool works around.

/// For code in which only the backing can fail.
pub(crate) type Result<T, E = BackingError> = std::result::Result<T, E>;

/// Why a call on a [`Backing`](crate::Backing) failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BackingError {
    /// The device has no room. The pool answers this by making some and asking again.
    #[error("the device is out of memory")]
    OutOfMemory,
    /// There is no driver or no such device, or it cannot do what was asked.
    #[error("{0}")]
    Unavailable(String),
    /// The call would have broken a graph capture, and was not made. The pool skips such calls
    /// where it can.
    #[error("that would break a running graph capture; do it before or after the capture")]
    Capturing,
    /// The device cannot be used again by this process, as after a kernel's illegal access. A pool
    /// that meets this error gives it for every later call.
    #[error("the device is lost to this process: {0}")]
    Lost(String),
    /// Any other failure. The text names the call and the cause.
    #[error("{0}")]
    Failed(String),
}

impl BackingError {
    /// The error of every call in a forked child.
    pub(crate) fn forked() -> Self {
        let why = "it was forked after the driver started; start it as a new program instead";
        Self::Lost(why.into())
    }
}

/// Turns the driver's lack of room into `None`, which callers answer by making some.
pub(crate) fn if_room<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(BackingError::OutOfMemory) => Ok(None),
        other => other.map(Some),
    }
}

/// Turns a refusal for the sake of a capture into `None`, which callers answer by doing without.
pub(crate) fn unless_capturing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(BackingError::Capturing) => Ok(None),
        other => other.map(Some),
    }
}

/// Logs a failure in upkeep, which has no caller to tell. The memory stays counted, and the next
/// release tries again. A lost device is not logged, as every later call reports it.
pub(crate) fn log_failure<T>(outcome: Result<T>) {
    match outcome {
        Ok(_) | Err(BackingError::Lost(_)) => {}
        Err(error) => tracing::warn!(%error, "a driver call failed in the pool's upkeep"),
    }
}
