//! The driver's own calls, behind those that this library exports.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use std::{fmt, ptr};

/// A `CUresult`, as a plain number since newer drivers add codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[repr(transparent)]
pub struct Status(u32);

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
pub struct Handle(usize);

impl Handle {
    pub const PER_THREAD: Self = Self(2);

    /// The stream that a `_ptsz` call means: for those, null is the thread's default stream.
    pub fn or_per_thread(self) -> Self {
        if self.0 == 0 { Self::PER_THREAD } else { self }
    }

    pub fn pointer(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// The function of this name in the libraries that come after this one.
///
/// # Safety
///
/// `F` is that function's type.
unsafe fn next<F>(name: &CStr) -> Option<F> {
    // SAFETY: `name` is a C string.
    let found = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
    // SAFETY: the caller promises the type, and the driver is never unloaded.
    (!found.is_null()).then(|| unsafe { std::mem::transmute_copy(&found) })
}

/// Declares driver calls. Each has its C function's preconditions.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)+) => {$(
        #[allow(clippy::too_many_arguments, reason = "they are the driver's")]
        pub unsafe fn $name($($argument: $type),*) -> Status {
            static CALL: OnceLock<Option<unsafe extern "C" fn($($type),*) -> Status>> =
                OnceLock::new();
            let name = concat!(stringify!($name), "\0").as_bytes();
            // SAFETY: that is its signature in `cuda.h`, and the caller's promise is passed on.
            unsafe {
                let call = CALL.get_or_init(|| next(CStr::from_bytes_with_nul(name).ok()?));
                call.map_or(Status::NOT_FOUND, |call| call($($argument),*))
            }
        }
    )+};
}

calls! {
    fn cuCtxGetDevice(device: *mut i32);
    fn cuCtxPopCurrent_v2(context: *mut Handle);
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuCtxSynchronize();
    fn cuDeviceGetCount(count: *mut i32);
    fn cuDeviceGetDefaultMemPool(pool: *mut Handle, device: i32);
    fn cuDeviceGetMemPool(pool: *mut Handle, device: i32);
    fn cuDevicePrimaryCtxGetState(device: i32, flags: *mut u32, active: *mut i32);
    fn cuDevicePrimaryCtxRelease_v2(device: i32);
    fn cuDevicePrimaryCtxReset_v2(device: i32);
    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);

    fn cuEventCreate(event: *mut Handle, flags: u32);
    fn cuEventDestroy_v2(event: Handle);
    fn cuEventRecord(event: Handle, stream: Handle);
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32);
    fn cuStreamBeginCaptureToGraph(
        stream: Handle, graph: Handle, after: *const c_void, edges: *const c_void, count: usize,
        mode: u32
    );
    fn cuStreamBeginRecaptureToGraph(
        stream: Handle, mode: u32, graph: Handle, callback: *const c_void, data: *const c_void
    );
    fn cuStreamCreate(stream: *mut Handle, flags: u32);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    fn cuStreamGetCtx(stream: Handle, context: *mut Handle);
    fn cuStreamIsCapturing(stream: Handle, status: *mut u32);
    fn cuStreamSynchronize(stream: Handle);
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);

    fn cuGraphInstantiateWithFlags(runnable: *mut Handle, graph: Handle, flags: u64);
    fn cuGraphLaunch(graph: Handle, stream: Handle);
    fn cuGraphUpload(graph: Handle, stream: Handle);
    fn cuLaunchKernel(
        kernel: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared: u32, stream: Handle, values: *const c_void, extra: *const c_void
    );
    fn cuModuleGetFunction(kernel: *mut Handle, module: Handle, name: *const c_char);
    fn cuModuleLoad(module: *mut Handle, path: *const c_char);
    fn cuModuleLoadData(module: *mut Handle, image: *const c_void);

    fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: Handle);
    fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: Handle, stream: Handle);
    fn cuMemAllocPitch_v2(address: *mut u64, pitch: *mut usize, width: usize, rows: usize, unit: u32);
    fn cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: Handle);
    fn cuMemCreate(chunk: *mut u64, bytes: usize, properties: *const c_void, flags: u64);
    fn cuMemFree_v2(address: u64);
    fn cuMemFreeAsync(address: u64, stream: Handle);
    fn cuMemGetAddressRange_v2(start: *mut u64, bytes: *mut usize, address: u64);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);

    fn cuMemPoolGetAccess(flags: *mut u32, pool: Handle, place: *const [i32; 2]);
    fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: *mut c_void);
    fn cuMemPoolSetAccess(pool: Handle, access: *const c_void, count: usize);
    fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: *const c_void);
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
