//! This library's own calls of the driver, which no hook sees.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::{fmt, mem, ptr};

use pagepool::backing::cuda::watch;
use pagepool::raw::RawStream;

/// A `CUresult`, as a plain number since newer drivers add codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[repr(transparent)]
pub struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    const NOT_FOUND: Self = Self(500);
    pub const UNKNOWN: Self = Self(999);

    pub fn check(self) -> Result<(), Self> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a driver call failed with status {}", self.0)
    }
}

impl std::error::Error for Status {}

/// A context, stream, event or memory pool, which any thread may name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// The pool's name for a stream.
    ///
    /// # Safety
    ///
    /// It is a live stream of the primary context of the pool's device.
    #[inline]
    pub unsafe fn for_pool(self) -> RawStream {
        // SAFETY: the caller promises the context, and a pool that serves sees the stream's end.
        unsafe { RawStream::new(ptr::with_exposed_provenance_mut(self.0)) }
    }
}

/// Declares driver calls. Each has its C function's preconditions.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)+) => {$(
        #[expect(non_snake_case, reason = "it has the driver's name")]
        pub unsafe fn $name($($argument: $type),*) -> Status {
            type Call = unsafe extern "C" fn($($type),*) -> Status;
            static CALL: OnceLock<Option<Call>> = OnceLock::new();
            // SAFETY: that is its signature in `cuda.h`, and the caller's promise is passed on.
            unsafe {
                let typed = |found| mem::transmute::<*const c_void, Call>(found);
                let call = CALL.get_or_init(|| watch::symbol(stringify!($name)).map(typed));
                call.map_or(Status::NOT_FOUND, |call| watch::unwatched(|| call($($argument),*)))
            }
        }
    )+};
}

calls! {
    fn cuCtxGetDevice(device: *mut i32);
    fn cuCtxPopCurrent_v2(context: *mut Handle);
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuDeviceGetCount(count: *mut i32);
    fn cuDeviceGetDefaultMemPool(pool: *mut Handle, device: i32);
    fn cuDeviceGetMemPool(pool: *mut Handle, device: i32);
    fn cuDevicePrimaryCtxGetState(device: i32, flags: *mut u32, active: *mut i32);
    fn cuDevicePrimaryCtxRelease_v2(device: i32);
    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);

    fn cuEventCreate(event: *mut Handle, flags: u32);
    fn cuEventDestroy_v2(event: Handle);
    fn cuEventRecord(event: Handle, stream: Handle);
    fn cuStreamCreate(stream: *mut Handle, flags: u32);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuStreamGetCtx(stream: Handle, context: *mut Handle);
    fn cuStreamIsCapturing(stream: Handle, status: *mut u32);
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);

    fn cuMemPoolGetAccess(flags: *mut u32, pool: Handle, place: *const [i32; 2]);
    fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: *mut c_void);
    fn cuMemPoolTrimTo(pool: Handle, keep: usize);
}

/// What `call` writes to its one output.
pub fn output<T: Default>(call: impl FnOnce(&mut T) -> Status) -> Result<T, Status> {
    let mut value = T::default();
    call(&mut value).check().map(|()| value)
}

/// Runs `action` with `context` current.
///
/// # Safety
///
/// The context is live.
pub unsafe fn within<T>(
    context: Handle,
    action: impl FnOnce() -> Result<T, Status>,
) -> Result<T, Status> {
    // SAFETY: the caller promises the context.
    unsafe { cuCtxPushCurrent_v2(context) }.check()?;
    let outcome = action();
    // SAFETY: it pops what was pushed above. The caller must learn what `action` did in any case.
    let _ = output(|popped| unsafe { cuCtxPopCurrent_v2(popped) });
    outcome
}

/// The context of a stream, or `None` while the stream is in a graph capture.
///
/// # Safety
///
/// The stream is live.
#[inline]
pub unsafe fn context_unless_capturing(stream: Handle) -> Result<Option<Handle>, Status> {
    // SAFETY: the caller promises the stream. Asking whether it is capturing breaks no capture.
    unsafe {
        if output(|status| cuStreamIsCapturing(stream, status))? != 0 {
            return Ok(None);
        }
        output(|context| cuStreamGetCtx(stream, context)).map(Some)
    }
}
