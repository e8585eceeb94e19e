//! Keeping out of the way of graph captures.
//!
//! Most calls cannot break a capture if their thread is in relaxed capture mode. Three kinds can: a
//! call on a stream that is capturing, a call on the legacy stream while a blocking stream is
//! capturing, and a wait for the whole context.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUstream, CUstreamCaptureMode};

use super::api;
use crate::backing::{BackingError, Result};

/// The counts of each context, by the address of its handle. All pools share them.
static CONTEXTS: Mutex<BTreeMap<usize, CaptureCounts>> = Mutex::new(BTreeMap::new());
static CALL_ENDED: Condvar = Condvar::new();

#[derive(Default)]
struct CaptureCounts {
    open_scopes: usize,
    /// The number of calls in progress that would break a capture if one began.
    calls: usize,
}

fn contexts() -> MutexGuard<'static, BTreeMap<usize, CaptureCounts>> {
    CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `action` in relaxed mode, and then puts the thread's own mode back.
pub(crate) fn relaxed<T>(action: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as i32;
    // SAFETY: `mode` is valid for a read and a write.
    unsafe { api::cuThreadExchangeStreamCaptureMode(&mut mode) }?;
    let outcome = action();
    // SAFETY: as above. A failure is not reported, since the caller must learn what `action` did.
    let _ = unsafe { api::cuThreadExchangeStreamCaptureMode(&mut mode) };
    outcome
}

/// Whether `stream` is in a capture, and if asked its `id`. For the legacy stream while a blocking
/// one is capturing, the answer is [`BackingError::Capturing`].
///
/// # Safety
///
/// `stream` is live, and its context is current. With `id`, no thread ends the capture meanwhile.
pub(crate) unsafe fn is_on(stream: CUstream, id: Option<&mut u64>) -> Result<bool> {
    let mut status = 0;
    // SAFETY: the outputs are valid for a write, and the caller promises the rest.
    unsafe {
        match id {
            Some(id) => api::cuStreamGetCaptureInfo(stream, &mut status, id)?,
            None => api::cuStreamIsCapturing(stream, &mut status)?,
        }
    }
    Ok(status != 0)
}

/// Fails if work on `stream` would go into a capture or break one.
///
/// # Safety
///
/// As for [`is_on`].
pub(crate) unsafe fn refuse(stream: CUstream) -> Result<()> {
    // SAFETY: the caller's promise is passed on.
    if unsafe { is_on(stream, None) }? { Err(BackingError::Capturing) } else { Ok(()) }
}

/// Counts a capture scope as opened or closed. Opening one waits until no call is in progress that
/// would break its capture.
pub(crate) fn expect(context: &CudaContext, expected: bool) {
    let (context, mut all) = (context.cu_ctx().addr(), contexts());
    let scopes = &mut all.entry(context).or_default().open_scopes;
    *scopes = if expected { *scopes + 1 } else { scopes.saturating_sub(1) };
    drop(CALL_ENDED.wait_while(all, |all| expected && all[&context].calls > 0));
}

/// Runs `action` only if no capture is expected in `context`, and holds new scopes back meanwhile.
pub(crate) fn unless_expected<T>(
    context: &CudaContext,
    action: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let context = context.cu_ctx().addr();
    match contexts().entry(context).or_default() {
        CaptureCounts { open_scopes: 0, calls } => *calls += 1,
        _ => return Err(BackingError::Capturing),
    }
    let _call = CallGuard(context);
    action()
}

/// Ends one of the calls that are counted for a context.
struct CallGuard(usize);

impl Drop for CallGuard {
    fn drop(&mut self) {
        let mut all = contexts();
        let counts = all.entry(self.0).or_default();
        counts.calls -= 1;
        if counts.open_scopes > 0 {
            CALL_ENDED.notify_all();
        }
    }
}
