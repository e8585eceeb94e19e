//! The end of a stream, and the reset or the end of a context.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice;

use super::captures::end_with;
use super::{Hook, backings, tell, ties};
use crate::backing::Notice;
use crate::backing::cuda::CudaQueue;
use crate::backing::cuda::driver::running::{self, Running};
use crate::backing::cuda::driver::{resets, status::SUCCESS};
use crate::backing::cuda::streams::queue::PER_THREAD;

pub(super) fn hooks() -> impl Iterator<Item = Hook> {
    crate::driver_hooks! {
        [cuStreamDestroy, cuStreamDestroy_v2]
        (stream: usize) |call| destroy(stream, call.original);

        [cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2]
        (device: CUdevice) |call| reset(device, call.original);

        [cuCtxDestroy, cuCtxDestroy_v2] (context: usize)
        |call| end_context(context, call.original);
    }
}

/// Makes a call that ends the chosen captures if it succeeds.
fn end_any(
    is_it: impl Fn(&Running) -> bool,
    stream: Option<usize>,
    by_driver: impl Fn() -> u32,
) -> u32 {
    if running::find(&is_it).is_none() {
        return by_driver();
    }
    end_with(is_it, stream, || {
        let status = by_driver();
        (status, status == SUCCESS)
    })
}

/// Makes a call that takes a context's captures, graphs and opened handles with it.
fn end_context(context: usize, by_driver: impl Fn() -> u32) -> u32 {
    let is_it = |capture: &Running| capture.context == context;
    let status = end_any(is_it, None, by_driver);
    if status == SUCCESS {
        ties::release(is_it);
        #[cfg(target_os = "linux")]
        super::ipc::close_all_of(context);
    }
    status
}

fn destroy(stream: usize, by_driver: impl Fn() -> u32) -> u32 {
    // Default streams cannot be destroyed.
    if stream <= PER_THREAD {
        return by_driver();
    }
    tell(&Notice::StreamEnding(stream as u64));
    end_any(|capture| capture.origin == stream as u64, Some(stream), by_driver)
}

fn reset(device: CUdevice, by_driver: impl Fn() -> u32) -> u32 {
    // The driver has its own answer for a device that there is not, or before it has started.
    if resets::is_active(device) != Ok(true) {
        return by_driver();
    }
    let is_reset = |context: &CudaContext| context.is_primary() && context.cu_device() == device;
    let ends = |queue: &CudaQueue| queue.is_created() && is_reset(queue.stream().context());
    for backing in backings() {
        backing
            .0
            .listeners
            .tell(&Notice::Reset { ends: &ends, is_own: is_reset(backing.context()) });
    }
    let by_driver = || {
        let status = by_driver();
        if status == SUCCESS {
            resets::note(device);
        }
        status
    };
    end_context(resets::primary(device).unwrap_or(0), by_driver)
}
