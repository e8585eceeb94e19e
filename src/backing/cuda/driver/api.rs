//! Every driver call that the crate makes itself, and the structs that they take.
//!
//! cudarc's bindings panic on a missing symbol, offer only the calls and constants of the CUDA
//! version that they were built for, and return an enum that newer drivers outgrow. So each call is
//! looked up here instead, and its status is a plain number.

#![expect(non_snake_case, reason = "the functions have the driver's names")]

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUevent, CUmemoryPool, CUpointer_attribute, CUstream,
};
#[cfg(feature = "trace")]
use cudarc::driver::sys::{CUfunction, CUmodule};

use super::library::library;
use super::status::{NO_SUCH_CALL, Status};
use crate::backing::Result;

/// Declares driver calls that return `$outcome`. Each has its C function's preconditions, and fails
/// if the driver lacks it.
macro_rules! calls {
    ($outcome:ty; $(fn $name:ident($($argument:ident: $type:ty),*);)+) => {$(
        #[allow(clippy::too_many_arguments, reason = "it has the driver's signature")]
        pub(crate) unsafe fn $name($($argument: $type),*) -> $outcome {
            type Call = unsafe extern "system" fn($($type),*) -> u32;
            static CALL: OnceLock<Option<Call>> = OnceLock::new();
            let call = stringify!($name);
            // SAFETY: that is its signature in `cuda.h`, and the library is never unloaded.
            let find = || Some(*unsafe { library()?.get::<Call>(call) }.ok()?);
            // SAFETY: the caller's promise is passed on.
            let code = CALL.get_or_init(find).map(|found| unsafe { found($($argument),*) });
            Status { call, code: code.unwrap_or(NO_SUCH_CALL) }.into()
        }
    )+};
}

// The calls whose callers tell some codes apart.
calls! { Status;
    fn cuInit(flags: u32);
    fn cuGetErrorName(code: u32, text: *mut *const c_char);
    fn cuGetErrorString(code: u32, text: *mut *const c_char);
    fn cuCtxEnablePeerAccess(owner: CUcontext, flags: u32);
    fn cuCtxRecordEvent(context: CUcontext, event: CUevent);
    fn cuCtxSynchronize();
    fn cuEventQuery(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuGreenCtxRecordEvent(green: *mut c_void, event: CUevent);
    fn cuMemCreate(chunk: *mut u64, bytes: usize, kind: *const ChunkProperties, flags: u64);
    fn cuMemGetAllocationGranularity(bytes: *mut usize, kind: *const ChunkProperties, which: u32);
    fn cuPointerGetAttributes(
        count: u32, names: *mut CUpointer_attribute, places: *mut *mut c_void, address: u64
    );
}

calls! { Result<()>;
    fn cuDriverGetVersion(version: *mut i32);
    fn cuGetProcAddress(name: *const c_char, found: *mut *const c_void, version: i32, flags: u64);
    fn cuDeviceCanAccessPeer(possible: *mut i32, device: CUdevice, owner: CUdevice);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: i32);
    fn cuDeviceGetAttribute(value: *mut i32, attribute: i32, device: CUdevice);
    fn cuDeviceGetCount(count: *mut i32);
    fn cuDeviceGetName(text: *mut c_char, room: i32, device: CUdevice);
    fn cuDeviceGetPCIBusId(text: *mut c_char, room: i32, device: CUdevice);
    fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut u32, active: *mut i32);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);

    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxGetDevice(device: *mut CUdevice);
    fn cuCtxGetId(context: CUcontext, id: *mut u64);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);
    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxSetCurrent(context: CUcontext);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut i32);

    fn cuStreamCreate(stream: *mut CUstream, flags: u32);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuFuncGetParamInfo(function: usize, index: usize, offset: *mut usize, bytes: *mut usize);
    fn cuKernelGetParamInfo(kernel: usize, index: usize, offset: *mut usize, bytes: *mut usize);
    fn cuGraphGetNodes(graph: usize, nodes: *mut usize, count: *mut usize);
    fn cuGraphNodeGetType(node: usize, kind: *mut i32);
    fn cuGraphChildGraphNodeGetGraph(node: usize, graph: *mut usize);
    fn cuGraphKernelNodeGetParams_v2(node: usize, found: *mut KernelNode);
    fn cuGraphMemcpyNodeGetParams(node: usize, found: *mut [u64; 32]);
    fn cuGraphMemsetNodeGetParams(node: usize, found: *mut [u64; 32]);
    fn cuStreamGetCaptureInfo(stream: CUstream, status: *mut i32, id: *mut u64);
    fn cuStreamGetCaptureInfo_v2(
        stream: CUstream, status: *mut i32, id: *mut u64, graph: *mut usize, nodes: *mut c_void,
        count: *mut usize
    );
    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    fn cuStreamGetGreenCtx(stream: CUstream, green: *mut *mut c_void);
    fn cuStreamIsCapturing(stream: CUstream, status: *mut i32);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    fn cuEventCreate(event: *mut CUevent, flags: u32);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventSynchronize(event: CUevent);

    fn cuGraphRetainUserObject(graph: usize, object: usize, count: u32, flags: u32);
    fn cuUserObjectCreate(
        object: *mut usize, value: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void),
        count: u32, flags: u32
    );

    fn cuMemAdvise(address: u64, bytes: usize, advice: i32, device: CUdevice);
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
    fn cuMemAllocManaged(address: *mut u64, bytes: usize, flags: u32);
    fn cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: CUstream);
    fn cuMemFree_v2(address: u64);
    fn cuMemFreeHost(pointer: *mut c_void);
    fn cuMemGetAddressRange_v2(start: *mut u64, bytes: *mut usize, address: u64);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: u32);
    fn cuMemHostGetDevicePointer_v2(address: *mut u64, pointer: *mut c_void, flags: u32);
    fn cuMemHostRegister_v2(pointer: *mut c_void, bytes: usize, flags: u32);
    fn cuMemHostUnregister(pointer: *mut c_void);
    fn cuMemPrefetchAsync(address: u64, bytes: usize, device: CUdevice, stream: CUstream);
    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: CUstream);

    fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const PoolProperties);
    fn cuMemPoolDestroy(pool: CUmemoryPool);
    fn cuMemPoolSetAccess(pool: CUmemoryPool, access: *const AccessDesc, count: usize);
    fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize);
    fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: CUmemoryPool, on: CUstream);
    fn cuMemFreeAsync(address: u64, stream: CUstream);

    fn cuMemAddressFree(address: u64, bytes: usize);
    fn cuMemAddressReserve(start: *mut u64, bytes: usize, alignment: usize, near: u64, flags: u64);
    fn cuMemMap(address: u64, bytes: usize, offset: usize, chunk: u64, flags: u64);
    fn cuMemRelease(chunk: u64);
    fn cuMemSetAccess(address: u64, bytes: usize, access: *const AccessDesc, count: usize);
    fn cuMemUnmap(address: u64, bytes: usize);
}

#[cfg(target_os = "linux")]
calls! { Result<()>;
    fn cuCtxGetFlags(flags: *mut u32);
    fn cuCtxSetFlags(flags: u32);
    fn cuDeviceGetUuid(id: *mut [u8; 16], device: CUdevice);
    fn cuDeviceGetUuid_v2(id: *mut [u8; 16], device: CUdevice);
    fn cuIpcOpenEventHandle(event: *mut CUevent, handle: Handle);
    fn cuMemExportToShareableHandle(shared: *mut c_void, chunk: u64, kind: i32, flags: u64);
    fn cuMemImportFromShareableHandle(chunk: *mut u64, shared: usize, kind: i32);
}

#[cfg(feature = "trace")]
calls! { Result<()>;
    fn cuLaunchKernel(
        kernel: CUfunction, blocks_x: u32, blocks_y: u32, blocks_z: u32, threads_x: u32,
        threads_y: u32, threads_z: u32, shared_bytes: u32, stream: CUstream,
        parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
    fn cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize);
    fn cuMemsetD8_v2(address: u64, value: u8, bytes: usize);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleUnload(module: CUmodule);
}

#[cfg(feature = "cli")]
calls! { Result<()>;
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

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub(crate) const POSIX_DESCRIPTOR: i32 = 1;
/// `CU_MEM_HANDLE_TYPE_FABRIC`, for hosts that NVLink joins.
pub(crate) const FABRIC: i32 = 8;

/// `CUipcMemHandle`, `CUipcEventHandle` and `CUmemFabricHandle`.
#[cfg(target_os = "linux")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Handle(pub [u8; 64]);

/// `CUmemAllocationProp`. cudarc's cannot name a host node when it is built for an older CUDA.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct ChunkProperties {
    allocation_type: i32,
    handle_types: i32,
    place: MemLocation,
    windows_metadata: usize,
    compression: u8,
    for_rdma: u8,
    rest: [u8; 6],
}

const _: () =
    assert!(size_of::<ChunkProperties>() == size_of::<cudarc::driver::sys::CUmemAllocationProp>());

impl ChunkProperties {
    /// Memory that does not move from `place`. With `for_rdma` a network card may register it.
    pub fn new(place: MemLocation, for_rdma: bool) -> Self {
        Self {
            allocation_type: 1,
            handle_types: 0,
            place,
            windows_metadata: 0,
            compression: 0,
            for_rdma: for_rdma.into(),
            rest: [0; 6],
        }
    }

    /// The same memory, which other processes can map by handles of these types.
    pub fn exportable(self, handle_types: i32) -> Self {
        Self { handle_types, ..self }
    }

    #[cfg(target_os = "linux")]
    pub fn is_for_fabric(&self) -> bool {
        self.handle_types & FABRIC != 0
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

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct KernelNode {
    pub function: usize,
    shape: [u32; 7],
    pub parameters: *const *const c_void,
    pub extra: *const *const c_void,
    pub kernel: usize,
    context: usize,
}
