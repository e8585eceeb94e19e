//! Another try for any library's call that finds no memory, once the pools have given up theirs.

use std::cell::Cell;

use cudarc::driver::sys::CUdevice;

use super::{Hook, backings};
use crate::backing::Notice;
use crate::backing::cuda::driver::status::OUT_OF_MEMORY;
use crate::backing::cuda::driver::{Permit, context};

pub(super) fn hooks() -> impl Iterator<Item = Hook> {
    // Each has changed nothing when it fails so. They are grouped by their number of parameters,
    // all of which are passed as whole words.
    crate::driver_hooks! {
        [cuDevicePrimaryCtxRetain] (context: usize, device: CUdevice) |call| match call.pass() {
            OUT_OF_MEMORY => try_again(&call.original, Some(device)),
            status => status,
        };

        [cuFuncLoad] (a: usize) |call| with_room(call.original);

        [
            cuArray3DCreate_v2, cuArrayCreate_v2, cuCtxSetLimit,
            cuGraphLaunch, cuGraphLaunch_ptsz, cuGraphUpload, cuGraphUpload_ptsz,
            cuKernelGetFunction, cuLibraryGetModule, cuMemAlloc_v2, cuMemAllocHost_v2, cuModuleLoad,
            cuModuleLoadData, cuModuleLoadFatBinary, cuStreamCreate
        ]
        (a: usize, b: usize) |call| with_room(call.original);

        [
            cuCtxCreate_v2, cuGraphInstantiateWithFlags, cuGraphInstantiateWithParams,
            cuGraphInstantiateWithParams_ptsz, cuMemAllocAsync, cuMemAllocAsync_ptsz,
            cuMemAllocManaged, cuMemHostAlloc, cuMipmappedArrayCreate, cuModuleGetFunction,
            cuStreamCreateWithPriority
        ]
        (a: usize, b: usize, c: usize) |call| with_room(call.original);

        [
            cuCtxCreate_v4, cuGreenCtxCreate, cuGreenCtxStreamCreate, cuLaunchKernelEx,
            cuLaunchKernelEx_ptsz, cuLibraryGetGlobal, cuMemAllocFromPoolAsync,
            cuMemAllocFromPoolAsync_ptsz, cuMemCreate, cuMemSetAccess, cuModuleGetGlobal_v2
        ]
        (a: usize, b: usize, c: usize, d: usize) |call| with_room(call.original);

        [cuCtxCreate_v3, cuGraphInstantiate_v2, cuMemAllocPitch_v2, cuModuleLoadDataEx]
        (a: usize, b: usize, c: usize, d: usize, e: usize) |call| with_room(call.original);

        [cuLibraryLoadData, cuLibraryLoadFromFile]
        (a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize, h: usize)
        |call| with_room(call.original);

        // A kernel's first launch loads its code, and may enlarge the threads' stacks.
        [cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz]
        (
            a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize, h: usize,
            i: usize, j: usize
        )
        |call| with_room(call.original);

        [cuLaunchKernel, cuLaunchKernel_ptsz]
        (
            a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize, h: usize,
            i: usize, j: usize, k: usize
        )
        |call| with_room(call.original);
    }
}

#[inline(always)]
fn with_room(call: impl Fn() -> u32) -> u32 {
    match call() {
        OUT_OF_MEMORY => try_again(&call, current_device()),
        status => status,
    }
}

#[cold]
fn current_device() -> Option<CUdevice> {
    let _permit = Permit::new().ok()?;
    context::current_device().ok()
}

/// Goes through the pools until the call finds room: first those of the call's device, then the
/// others of this process, and then the neighbours'.
#[cold]
fn try_again(call: &dyn Fn() -> u32, device: Option<CUdevice>) -> u32 {
    let mut all = backings();
    all.sort_by_key(|backing| Some(backing.context().cu_device()) != device);
    let status = Cell::new(OUT_OF_MEMORY);
    // The call may make others that have hooks, and the pool's lock is held meanwhile.
    let retry = || status.set(super::unwatched(call));
    for listener in all.iter().flat_map(|backing| backing.0.listeners.all()) {
        if status.get() == OUT_OF_MEMORY {
            listener.hear(&Notice::NoRoom(&retry));
        }
    }
    #[cfg(target_os = "linux")]
    if let Some(device) = device.filter(|_| status.get() == OUT_OF_MEMORY) {
        crate::backing::cuda::processes::neighbours::ask(device, &|| {
            retry();
            status.get() != OUT_OF_MEMORY
        });
    }
    status.get()
}
