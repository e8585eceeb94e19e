//! Which allocations the pools serve, and making room for those that the driver does.

use std::ffi::{c_char, c_void};

use pagepool::Error;

use crate::device::Device;
use crate::driver::{self, Handle, Status, output};
use crate::exports::{per_thread_variants, wrap_calls};
use crate::report::{self, Reason};

/// Serves a request for memory of `pool`, or with `None` of the device's current pool. Otherwise it
/// leaves the request to `by_driver`.
///
/// # Safety
///
/// `address` is null or valid for a write, and the stream is live.
#[inline]
unsafe fn allocate(
    (address, bytes, pool, stream): (*mut u64, usize, Option<Handle>, Handle),
    by_driver: impl Fn() -> Status,
) -> Status {
    if address.is_null() || bytes == 0 {
        return by_driver();
    }
    // SAFETY: the caller's promises are passed on.
    match unsafe { serve(bytes, pool, stream) } {
        Ok(Some(served)) => {
            // SAFETY: the caller promises a place to write to.
            unsafe { address.write(served) };
            Status::SUCCESS
        }
        // Passing this on would get around the `limit` setting.
        Ok(None) => Status::OUT_OF_MEMORY,
        Err(reason) => {
            report::count_passed(reason);
            with_room(by_driver)
        }
    }
}

/// The address, or `None` if memory has run out.
///
/// # Safety
///
/// The stream is live.
#[inline]
unsafe fn serve(bytes: usize, pool: Option<Handle>, stream: Handle) -> Result<Option<u64>, Reason> {
    // SAFETY: the caller promises the stream, and so its context. The output is valid for a write.
    let (device, stream) = unsafe {
        // In a capture the driver makes a node, whose memory belongs to the graph.
        let device = Device::of(driver::context_unless_capturing(stream)?.ok_or(Reason::Capture)?)?;
        let current = || output(|pool| driver::cuDeviceGetMemPool(pool, device.ordinal));
        // A pool that the program made may be exportable, or have a size or a place of its own.
        if pool.map_or_else(current, Ok)? != device.default_pool {
            return Err(Reason::OwnPool);
        }
        (device, device.stream(stream))
    };
    device.begin_step();
    match device.raw.allocate(bytes, stream) {
        Ok(address) => Ok(Some(address)),
        Err(Error::OutOfMemory(why)) => {
            report::count_refused(&why);
            Ok(None)
        }
        // The driver has the right code for a lost device, and may succeed after other failures.
        Err(error) => {
            report::warn_of(&error);
            Err(Reason::Failure)
        }
    }
}

/// Makes a call that takes device memory, and again if idle memory of ours was in its way. The
/// driver does the same with its own pools.
fn with_room(call: impl Fn() -> Status) -> Status {
    let status = call();
    if status != Status::OUT_OF_MEMORY {
        return status;
    }
    // Even a trim that finds nothing may follow one by another thread.
    let trimmed = Device::usable().filter(|device| device.raw.pool().trim().is_ok()).count();
    if trimmed > 0 { call() } else { status }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: Handle) -> Status {
    // SAFETY: the program's promises are passed on.
    unsafe {
        allocate((address, bytes, None, stream), || driver::cuMemAllocAsync(address, bytes, stream))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocFromPoolAsync(
    address: *mut u64,
    bytes: usize,
    pool: Handle,
    stream: Handle,
) -> Status {
    // SAFETY: the program's promises are passed on.
    unsafe {
        let by_driver = || driver::cuMemAllocFromPoolAsync(address, bytes, pool, stream);
        allocate((address, bytes, Some(pool), stream), by_driver)
    }
}

per_thread_variants! {
    cuMemAllocAsync_ptsz = cuMemAllocAsync(address: *mut u64, bytes: usize; stream);
    cuMemAllocFromPoolAsync_ptsz =
        cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: Handle; stream);
    cuGraphLaunch_ptsz = cuGraphLaunch(graph: Handle; stream);
}

wrap_calls! { with_room;
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
    fn cuMemAllocPitch_v2(address: *mut u64, pitch: *mut usize, width: usize, rows: usize, unit: u32);
    fn cuMemCreate(chunk: *mut u64, bytes: usize, properties: *const c_void, flags: u64);
    // These take memory for code, for kernels' stacks, or for a graph's allocations.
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
}
