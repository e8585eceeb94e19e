//! Finding the driver, and calling it in the right context from any thread.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUcontext, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError};

use crate::error::BackingError;

/// The result of the driver call `name`.
pub(super) fn check(name: &str, status: CUresult) -> Result<(), BackingError> {
    status.result().map_err(|error| failure(name, error))
}

pub(crate) fn failure(name: &str, error: DriverError) -> BackingError {
    if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        return BackingError::OutOfMemory;
    }
    let meaning = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
    BackingError::Failed(format!("{name} failed: {meaning} ({:?})", error.0))
}

/// Calls a function of [`sys`], and names it in the error. It needs an `unsafe` block.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::backing::cuda::context::check(stringify!($name), cudarc::driver::sys::$name($($argument),*))
    };
}
pub(super) use call;

/// cudarc panics without the library or one of its calls, and has no probe of its own when an
/// application links it.
fn find_driver() -> Result<(), &'static str> {
    static LIBRARY: OnceLock<Option<libloading::Library>> = OnceLock::new();
    let names: &[&str] =
        if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
    // SAFETY: the CUDA driver's initialisers have no preconditions, and it is never unloaded.
    let load = |name: &&str| unsafe { libloading::Library::new(*name) }.ok();
    let library = LIBRARY.get_or_init(|| names.iter().find_map(load)).as_ref();
    let library = library.ok_or("is not installed")?;
    // The newest call that we or cudarc make without asking first; it came with CUDA 11.
    // SAFETY: the symbol is only looked up, never used.
    let newest = unsafe { library.get::<*const ()>("cuDevicePrimaryCtxRelease_v2") };
    newest.map(drop).map_err(|_| "is older than CUDA 11")
}

/// The primary context of a device. The calling thread's current context stays as it was.
pub(super) fn open(ordinal: usize) -> Result<Arc<CudaContext>, BackingError> {
    let unavailable = |why: String| Err(BackingError::Unavailable(why));
    if let Err(why) = find_driver() {
        return unavailable(format!("no CUDA driver: its library (libcuda) {why}"));
    }
    let mut count = 0;
    // SAFETY: the library is there.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => {}
        status => {
            check("cuInit", status)?;
            // SAFETY: `count` is valid for a write.
            unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        }
    }
    if ordinal >= count as usize {
        return unavailable(format!("no CUDA device {ordinal}: the driver sees {count}"));
    }
    let previous = current()?;
    let context = CudaContext::new(ordinal).map_err(|error| failure("opening the device", error));
    // SAFETY: `previous` is null or was current on this thread a moment ago.
    unsafe { call!(cuCtxSetCurrent(previous)) }?;
    context
}

fn current() -> Result<CUcontext, BackingError> {
    let mut context = ptr::null_mut();
    // SAFETY: `context` is valid for a write.
    unsafe { call!(cuCtxGetCurrent(&mut context)) }?;
    Ok(context)
}

/// Runs `action` with `context` current, and then puts the caller's back.
pub(super) fn within<T>(
    context: &CudaContext,
    action: impl FnOnce() -> Result<T, BackingError>,
) -> Result<T, BackingError> {
    if current()? == context.cu_ctx() {
        return action();
    }
    // SAFETY: the reference keeps the context alive.
    unsafe { call!(cuCtxPushCurrent_v2(context.cu_ctx())) }?;
    let outcome = action();
    // SAFETY: it pops what was pushed above, into a valid place. A failure is not reported, since
    // the caller must learn what `action` did.
    unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    outcome
}

/// A reference to a cudarc context or stream. cudarc leaves their context current on whichever
/// thread drops the last reference, which for ours could be one at work on another device.
#[derive(Debug)]
pub(super) struct Held<T> {
    value: ManuallyDrop<Arc<T>>,
    /// The address of the context's handle.
    context: usize,
}

impl Held<CudaContext> {
    pub fn context(context: Arc<CudaContext>) -> Self {
        Self { context: context.cu_ctx().addr(), value: ManuallyDrop::new(context) }
    }
}

impl Held<CudaStream> {
    pub fn stream(stream: Arc<CudaStream>) -> Self {
        Self { context: stream.context().cu_ctx().addr(), value: ManuallyDrop::new(stream) }
    }
}

impl<T> Clone for Held<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), context: self.context }
    }
}

impl<T> Deref for Held<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        &self.value
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        // SAFETY: `value` is not used again.
        let Some(last) = Arc::into_inner(unsafe { ManuallyDrop::take(&mut self.value) }) else {
            return;
        };
        let previous = current();
        drop(last);
        if let Some(previous) = previous.ok().filter(|previous| previous.addr() != self.context) {
            // SAFETY: it is null or was current a moment ago, and is not the one that may have
            // gone.
            unsafe { sys::cuCtxSetCurrent(previous) };
        }
    }
}
