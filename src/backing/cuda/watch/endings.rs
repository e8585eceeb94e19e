//! The end of a stream, and the reset of a context.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice;

use super::captures::end_with;
use super::{Hook, backings, tell};
use crate::backing::Notice;
use crate::backing::cuda::CudaQueue;
use crate::backing::cuda::driver::running::{self, Running};
use crate::backing::cuda::driver::{resets, status::SUCCESS};

/// The handles up to this one name default streams, which cannot be destroyed.
const LAST_DEFAULT_STREAM: usize = 2;

pub(super) fn hooks() -> impl Iterator<Item = Hook> {
    crate::driver_hooks! {
        [cuStreamDestroy, cuStreamDestroy_v2]
        (stream: usize) |call| destroy(stream, call.original);

        [cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2]
        (device: CUdevice) |call| reset(device, call.original);
    }
}

fn ends_if_it_succeeds(by_driver: impl Fn() -> u32) -> impl FnOnce() -> (u32, bool) {
    move || {
        let status = by_driver();
        (status, status == SUCCESS)
    }
}

fn destroy(stream: usize, by_driver: impl Fn() -> u32) -> u32 {
    if stream <= LAST_DEFAULT_STREAM {
        return by_driver();
    }
    tell(&Notice::StreamEnding(stream as u64));
    let is_its = |capture: &Running| capture.origin == stream as u64;
    match running::find(is_its) {
        Some(_) => end_with(is_its, Some(stream), ends_if_it_succeeds(by_driver)),
        None => by_driver(),
    }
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
    end_with(|capture| capture.device == device, None, ends_if_it_succeeds(by_driver))
}
