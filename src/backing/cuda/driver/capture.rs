//! Keeping out of the way of graph captures.
//!
//! Most calls cannot break a capture if their thread is in relaxed capture mode. Three kinds can: a
//! call on a stream that is capturing, a call on the legacy stream while a blocking stream is
//! capturing, and a fence or a wait on the whole context.
//!
//! A query of an event that was recorded in a capture breaks it too. The backing avoids each of
//! these:
//!
//! - On a stream that is capturing, the host waits in place of the stream, and a prefetch is left
//!   out.
//! - It looks at the stream before and after it records an event, so it queries no captured one.
//! - In place of the legacy stream it uses a blocking stream of its own, whose work comes after
//!   that.
//! - It refuses a fence on the context, and waits for the context by freeing a byte of pinned
//!   memory.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUdevice, CUstream, CUstreamCaptureMode};

use super::{api, sight};
use crate::backing::{BackingError, Result};
use crate::sync::lock;

/// The counts of each device, since a context's calls reach its green contexts. All pools share them.
static DEVICES: Mutex<BTreeMap<CUdevice, CaptureCounts>> = Mutex::new(BTreeMap::new());
static CALL_ENDED: Condvar = Condvar::new();

#[derive(Default)]
struct CaptureCounts {
    /// The captures that are running or about to.
    expected: usize,
    /// How often that has risen from none.
    rounds: u64,
    /// The number of calls in progress that would break a capture if one began.
    calls: usize,
}

fn devices() -> MutexGuard<'static, BTreeMap<CUdevice, CaptureCounts>> {
    lock(&DEVICES)
}

/// Runs the pool's own calls in relaxed mode, and then puts the thread's own mode back.
pub(crate) fn relaxed<T>(action: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as i32;
    // SAFETY: `mode` is valid for a read and a write.
    unsafe { api::cuThreadExchangeStreamCaptureMode(&mut mode) }?;
    let outcome = sight::unwatched(action);
    // SAFETY: as above. A failure is not reported, since the caller must learn what `action` did.
    let _ = unsafe { api::cuThreadExchangeStreamCaptureMode(&mut mode) };
    outcome
}

/// Whether `stream` is in a capture. For the legacy stream while a blocking one is capturing, the
/// answer is [`BackingError::Capturing`].
///
/// # Safety
///
/// `stream` is live, and its context is current.
pub(crate) unsafe fn is_on(stream: CUstream) -> Result<bool> {
    let mut status = 0;
    // SAFETY: the output is valid for a write, and the caller promises the rest.
    unsafe { api::cuStreamIsCapturing(stream, &mut status) }?;
    Ok(status != 0)
}

/// Fails if work on `stream` would go into a capture or break one.
///
/// # Safety
///
/// As for [`is_on`].
pub(crate) unsafe fn refuse(stream: CUstream) -> Result<()> {
    // SAFETY: the caller's promise is passed on.
    if unsafe { is_on(stream) }? { Err(BackingError::Capturing) } else { Ok(()) }
}

/// Counts a capture as expected, or as no longer so. The former waits until no call is in progress
/// that would break it.
pub(crate) fn expect(device: CUdevice, is_expected: bool) {
    let mut all = devices();
    let CaptureCounts { expected, rounds, .. } = all.entry(device).or_default();
    *rounds += u64::from(is_expected && *expected == 0);
    *expected = if is_expected { *expected + 1 } else { expected.saturating_sub(1) };
    drop(CALL_ENDED.wait_while(all, |all| is_expected && all[&device].calls > 0));
}

/// Stands in for the id of a capture where that is not safe to ask for. Captures that overlap in
/// time have the same one.
pub(crate) fn round(device: CUdevice) -> u64 {
    devices().entry(device).or_default().rounds
}

/// Runs `action` only if no capture is expected on the device, and holds new ones back meanwhile.
pub(crate) fn unless_expected<T>(
    context: &CudaContext,
    action: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let device = context.cu_device();
    match devices().entry(device).or_default() {
        CaptureCounts { expected: 0, calls, .. } => *calls += 1,
        _ => return Err(BackingError::Capturing),
    }
    let _call = CallGuard(device);
    action()
}

/// Ends one of the calls that are counted for a device.
struct CallGuard(CUdevice);

impl Drop for CallGuard {
    fn drop(&mut self) {
        let mut all = devices();
        let counts = all.entry(self.0).or_default();
        counts.calls -= 1;
        if counts.expected > 0 {
            CALL_ENDED.notify_all();
        }
    }
}
