//! Keeping out of the way of graph captures.
//!
//! Most calls are harmless on a thread in relaxed mode. What is not is a call on a stream that is
//! capturing, on the legacy stream while a blocking stream is, and a wait for the whole context.

use std::sync::{PoisonError, RwLock};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUstream, CUstreamCaptureMode};

use super::context::call;
use super::library;
use crate::error::BackingError;

/// The context of each open capture scope, of any pool.
static EXPECTED: RwLock<Vec<usize>> = RwLock::new(Vec::new());

/// Runs `action` in relaxed mode, and then puts the thread's own mode back.
pub(super) fn relaxed<T>(
    action: impl FnOnce() -> Result<T, BackingError>,
) -> Result<T, BackingError> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is valid for a read and a write.
    unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
    let outcome = action();
    // SAFETY: as above. A failure is not reported, since the caller must learn what `action` did.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    outcome
}

/// The capture that `stream` is in. For the legacy stream while a blocking one is capturing, the
/// answer is [`BackingError::Capturing`].
///
/// # Safety
///
/// `stream` is live, and its context is current.
pub(super) unsafe fn id(stream: CUstream) -> Result<Option<u64>, BackingError> {
    let (mut status, mut id) = (0, 0);
    // SAFETY: both are valid for a write, and the caller promises the rest.
    unsafe { library::cuStreamGetCaptureInfo(stream, &mut status, &mut id) }?;
    Ok((status != 0).then_some(id))
}

/// Fails if work on `stream` would go into a capture or break one.
///
/// # Safety
///
/// As for [`id`].
pub(super) unsafe fn refuse(stream: CUstream) -> Result<(), BackingError> {
    // SAFETY: the caller's promise is passed on.
    unsafe { id(stream) }?.map_or(Ok(()), |_| Err(BackingError::Capturing))
}

pub(super) fn expect(context: &CudaContext, expected: bool) {
    let context = context.cu_ctx().addr();
    let mut all = EXPECTED.write().unwrap_or_else(PoisonError::into_inner);
    if expected {
        all.push(context);
    } else if let Some(index) = all.iter().position(|known| *known == context) {
        all.swap_remove(index);
    }
}

/// Runs `action` only if no capture is expected in `context`, and holds new scopes back meanwhile.
/// Unless `patient`, it also gives up rather than wait for a scope that is opening or ending.
pub(super) fn unless_expected<T>(
    context: &CudaContext,
    patient: bool,
    action: impl FnOnce() -> Result<T, BackingError>,
) -> Result<T, BackingError> {
    let all = if patient { EXPECTED.read().ok() } else { EXPECTED.try_read().ok() };
    match all {
        Some(all) if !all.contains(&context.cu_ctx().addr()) => action(),
        _ => Err(BackingError::Capturing),
    }
}
