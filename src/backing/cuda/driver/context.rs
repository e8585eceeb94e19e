//! Calling the driver in the right context from any thread.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUdevice};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream};
use derive_where::derive_where;

use super::lifetime::Permit;
use super::status::failure;
use super::{api, capture, library, resets};
use crate::backing::Result;

/// The primary context of a device. The calling thread's current context stays as it was.
pub(crate) fn open(ordinal: usize) -> Result<Arc<CudaContext>> {
    library::device(ordinal)?;
    let previous = current()?;
    let context = CudaContext::new(ordinal).map_err(|error| failure("opening the device", error));
    // SAFETY: `previous` is null or was current on this thread a moment ago.
    unsafe { api::cuCtxSetCurrent(previous) }?;
    context
}

pub(crate) fn current() -> Result<CUcontext> {
    let mut context = ptr::null_mut();
    // SAFETY: `context` is valid for a write.
    unsafe { api::cuCtxGetCurrent(&mut context) }?;
    Ok(context)
}

/// The device of the calling thread's current context.
pub(crate) fn current_device() -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: `device` is valid for a write.
    unsafe { api::cuCtxGetDevice(&mut device) }?;
    Ok(device)
}

/// Runs `action` with `context` current and in relaxed capture mode, and then puts the caller's
/// context and mode back.
pub(crate) fn within<T>(context: &CudaContext, action: impl FnOnce() -> Result<T>) -> Result<T> {
    let _permit = Permit::new()?;
    resets::revive(context)?;
    // SAFETY: the reference keeps the context alive.
    unsafe { enter(context.cu_ctx(), action) }
}

/// # Safety
///
/// `context` stays alive throughout.
pub(crate) unsafe fn within_handle<T>(
    context: CUcontext,
    action: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let _permit = Permit::new()?;
    // SAFETY: the caller's promise is passed on.
    unsafe { enter(context, action) }
}

/// # Safety
///
/// As for [`within_handle`], and the caller has a permit.
unsafe fn enter<T>(context: CUcontext, action: impl FnOnce() -> Result<T>) -> Result<T> {
    let action = || capture::relaxed(action);
    if current()? == context {
        return action();
    }
    // SAFETY: the caller promises a live context.
    unsafe { api::cuCtxPushCurrent_v2(context) }?;
    let outcome = action();
    // SAFETY: it pops what was pushed above, into a valid place. A failure is not reported, since
    // the caller must learn what `action` did.
    let _ = unsafe { api::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    outcome
}

/// A reference to a cudarc context, stream or event, whose drop keeps the thread's current context.
/// When the last reference goes, cudarc makes the object's context current and leaves it so, which
/// would disturb a thread that is working on another device.
#[derive(Debug)]
#[derive_where(Clone)]
pub(crate) struct CudarcRef<T> {
    value: ManuallyDrop<Arc<T>>,
    /// The address of the context's handle.
    context: usize,
}

impl CudarcRef<CudaContext> {
    pub fn context(context: Arc<CudaContext>) -> Self {
        Self { context: context.cu_ctx().addr(), value: ManuallyDrop::new(context) }
    }
}

impl CudarcRef<CudaStream> {
    pub fn stream(stream: Arc<CudaStream>) -> Self {
        Self { context: stream.context().cu_ctx().addr(), value: ManuallyDrop::new(stream) }
    }
}

impl CudarcRef<CudaEvent> {
    pub fn event(event: Arc<CudaEvent>) -> Self {
        Self { context: event.context().cu_ctx().addr(), value: ManuallyDrop::new(event) }
    }
}

impl<T> Deref for CudarcRef<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        &self.value
    }
}

impl<T> Drop for CudarcRef<T> {
    fn drop(&mut self) {
        // SAFETY: `value` is not used again.
        let Some(last) = Arc::into_inner(unsafe { ManuallyDrop::take(&mut self.value) }) else {
            return;
        };
        let Ok(_permit) = Permit::new() else { return std::mem::forget(last) };
        let previous = current();
        drop(last);
        if let Some(previous) = previous.ok().filter(|previous| previous.addr() != self.context) {
            // SAFETY: it is null or was current a moment ago, and is not the one just dropped.
            let _ = unsafe { api::cuCtxSetCurrent(previous) };
        }
    }
}
