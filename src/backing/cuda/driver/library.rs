//! The driver's library, and the calls that some drivers or some builds of cudarc lack.
//!
//! cudarc panics on a missing symbol, and offers only the calls and constants of the CUDA version
//! that it was built for. These are looked up here instead, and take plain numbers.

#![expect(non_snake_case, reason = "the functions have the driver's names")]

use std::ffi::c_void;
use std::sync::OnceLock;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdevice, CUmemoryPool, CUresult, CUstream};
use libloading::Library;

use super::context::{call, check, failure};
use super::lifetime::{self, Permit};
use crate::backing::{BackingError, Result};

fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    let names: &[&str] =
        if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
    // SAFETY: the CUDA driver's initialisers have no preconditions, and it is never unloaded.
    let load = |name: &&str| unsafe { Library::new(*name) }.ok();
    LIBRARY.get_or_init(|| names.iter().find_map(load)).as_ref()
}

pub(crate) fn has_symbol(name: &str) -> bool {
    // SAFETY: the symbol is only looked up, never used.
    library().is_some_and(|library| unsafe { library.get::<*const ()>(name) }.is_ok())
}

/// Checks that a usable driver is installed. It must precede any call through cudarc, which has no
/// such check when the application links it against the driver.
pub(crate) fn find_driver() -> Result<()> {
    // The newest call that we or cudarc make without asking first; it came with CUDA 11.
    let why = match library() {
        Some(_) if has_symbol("cuDevicePrimaryCtxRelease_v2") => return Ok(()),
        Some(_) => "is older than CUDA 11",
        None => "is not installed",
    };
    Err(BackingError::Unavailable(format!("no CUDA driver: its library (libcuda) {why}")))
}

/// Starts the driver, and counts its devices. It makes no context.
pub(crate) fn start() -> Result<usize> {
    find_driver()?;
    let _permit = Permit::new()?;
    let mut count = 0;
    // SAFETY: the library is there.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => {}
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            let problem = "no CUDA driver: its library (libcuda) is only the toolkit's stub";
            return Err(BackingError::Unavailable(problem.into()));
        }
        status => {
            check("cuInit", status)?;
            lifetime::watch();
            // SAFETY: `count` is valid for a write.
            unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        }
    }
    Ok(count as usize)
}

/// The handle of the device with this ordinal. It starts the driver.
pub(crate) fn device(ordinal: usize) -> Result<CUdevice> {
    let count = start()?;
    if ordinal >= count {
        let problem = format!("no CUDA device {ordinal}: the driver sees {count}");
        return Err(BackingError::Unavailable(problem));
    }
    result::device::get(ordinal as i32).map_err(|error| failure("cuDeviceGet", error))
}

/// Declares driver calls. Each has its C function's preconditions, and fails if it is missing.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)+) => {$(
        pub(crate) unsafe fn $name($($argument: $type),*) -> Result<()> {
            type Call = unsafe extern "system" fn($($type),*) -> CUresult;
            static CALL: OnceLock<Option<Call>> = OnceLock::new();
            let name = stringify!($name);
            // SAFETY: that is its signature in `cuda.h`, and the library is never unloaded.
            let find = || Some(*unsafe { library()?.get::<Call>(name) }.ok()?);
            let lacking = || BackingError::Unavailable(format!("the driver lacks {name}"));
            let call = CALL.get_or_init(find).ok_or_else(lacking)?;
            // SAFETY: the caller's promise is passed on.
            check(name, unsafe { call($($argument),*) })
        }
    )+};
}

calls! {
    fn cuDeviceGetAttribute(value: *mut i32, attribute: i32, device: CUdevice);
    fn cuMemAdvise(address: u64, bytes: usize, advice: i32, device: CUdevice);
    fn cuMemPrefetchAsync(address: u64, bytes: usize, device: CUdevice, stream: CUstream);
    fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const PoolProperties);
    fn cuMemPoolDestroy(pool: CUmemoryPool);
    fn cuMemPoolSetAccess(pool: CUmemoryPool, access: *const AccessDesc, count: usize);
    fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize);
    fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: CUmemoryPool, on: CUstream);
    fn cuMemFreeAsync(address: u64, stream: CUstream);
    fn cuStreamGetCaptureInfo(stream: CUstream, status: *mut i32, id: *mut u64);
    fn cuStreamIsCapturing(stream: CUstream, status: *mut i32);
    fn cuMemSetAccess(address: u64, bytes: usize, access: *const AccessDesc, count: usize);
}

#[cfg(feature = "cli")]
calls! {
    fn cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: i32, value: *mut u64);
    fn cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: i32, value: *const u64);
}

/// `CUmemLocation`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct MemLocation {
    kind: i32,
    id: i32,
}

impl MemLocation {
    pub const ANYWHERE: Self = Self { kind: 0, id: 0 };
    pub const HOST: Self = Self { kind: 2, id: 0 };

    pub fn device(device: CUdevice) -> Self {
        Self { kind: 1, id: device }
    }

    pub fn numa_node(node: i32) -> Self {
        Self { kind: 3, id: node }
    }
}

/// `CUmemAccessDesc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct AccessDesc {
    place: MemLocation,
    flags: i32,
}

impl AccessDesc {
    /// Read and write access for `device`.
    pub fn by(device: CUdevice) -> Self {
        Self { place: MemLocation::device(device), flags: 3 }
    }
}

/// `CUmemPoolProps`.
#[repr(C)]
pub(crate) struct PoolProperties {
    allocation_type: i32,
    handle_types: i32,
    place: MemLocation,
    windows_security: *mut c_void,
    rest: [u8; 64],
}

impl PoolProperties {
    /// To the driver, all memory that does not move is "pinned": the place tells host from device.
    pub fn new(place: MemLocation, managed: bool) -> Self {
        Self {
            allocation_type: if managed { 2 } else { 1 },
            handle_types: 0,
            place,
            windows_security: std::ptr::null_mut(),
            rest: [0; 64],
        }
    }
}
