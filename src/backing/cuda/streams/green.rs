//! Green contexts: parts of a device that share the memory of its primary context, but have streams
//! of their own. While one is current, the handles 0 and 1 name its default stream.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUcontext, CUstream};

use crate::backing::cuda::driver::{Permit, api, capture, context, lifetime};
use crate::backing::{BackingError, Result};

/// The bit that sets a green default stream's id apart from handles and from threads' numbers.
const GREEN_BIT: u64 = 1 << 62;

/// A green context that was current once. Its owner may have destroyed it since, so its handle is
/// only ever compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Green {
    handle: usize,
    /// The driver's id, which tells it from a later context with the same handle.
    id: u64,
}

impl Green {
    /// The calling thread's current context, if that is a green context of `primary`.
    #[inline]
    pub fn current_in(primary: &CudaContext) -> Option<Self> {
        // This is on the path of every hit from C, so it takes no permit. The call only reads the
        // thread's own state, which is safe even if an exit begins just now.
        lifetime::check().ok()?;
        let current = context::current().ok()?;
        if current.is_null() || current == primary.cu_ctx() {
            return None;
        }
        Self::examine(current, primary).ok()?
    }

    #[cold]
    fn examine(current: CUcontext, primary: &CudaContext) -> Result<Option<Self>> {
        let _permit = Permit::new()?;
        if context::current_device()? != primary.cu_device() || !primary.is_primary() {
            return Ok(None);
        }
        // SAFETY: a context is current, so the null stream is live.
        match capture::relaxed(|| unsafe { of_stream(ptr::null_mut()) }) {
            Ok(None) | Err(BackingError::Unavailable(_)) => Ok(None),
            // If the driver will not say, count it as green: its stream is not the primary's.
            Ok(Some(_)) | Err(_) => Self::of_current(current).map(Some),
        }
    }

    fn of_current(current: CUcontext) -> Result<Self> {
        let mut id = 0;
        // SAFETY: the context is current, and `id` is valid for a write.
        unsafe { api::cuCtxGetId(current, &mut id) }?;
        Ok(Self { handle: current.addr(), id })
    }

    pub fn is_current(self) -> bool {
        let Ok(_permit) = Permit::new() else { return false };
        context::current().is_ok_and(|current| {
            current.addr() == self.handle && Self::of_current(current) == Ok(self)
        })
    }

    /// The id of its default stream.
    pub fn stream_id(self) -> u64 {
        GREEN_BIT | (((self.id << 48) ^ self.handle as u64) % GREEN_BIT)
    }
}

/// The driver's handle of the green context that `stream` is in, if any.
///
/// # Safety
///
/// `stream` is live.
pub(super) unsafe fn of_stream(stream: CUstream) -> Result<Option<*mut c_void>> {
    let mut green = ptr::null_mut();
    // SAFETY: `green` is valid for a write, and the caller promises the stream.
    unsafe { api::cuStreamGetGreenCtx(stream, &mut green) }?;
    Ok((!green.is_null()).then_some(green))
}
