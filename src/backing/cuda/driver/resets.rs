//! Resets of primary contexts, which take the context's events and streams but leave its handle.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice;

use super::{api, sight};
use crate::backing::Result;

struct Resets {
    count: AtomicU64,
    /// After a reset the context refuses every call, until somebody retains it again.
    may_be_dormant: AtomicBool,
}

static DEVICES: [Resets; 256] =
    [const { Resets { count: AtomicU64::new(0), may_be_dormant: AtomicBool::new(false) } }; 256];

fn of(context: &CudaContext) -> Option<&'static Resets> {
    DEVICES.get(context.cu_device() as usize).filter(|_| context.is_primary())
}

pub(crate) fn note(device: CUdevice) {
    if let Some(resets) = DEVICES.get(device as usize) {
        resets.may_be_dormant.store(true, Ordering::Release);
        resets.count.fetch_add(1, Ordering::AcqRel);
    }
}

/// What was made in the context at an earlier count is gone, and its work is over.
pub(crate) fn count(context: &CudaContext) -> u64 {
    of(context).map_or(0, |resets| resets.count.load(Ordering::Acquire))
}

pub(crate) fn is_active(device: CUdevice) -> Result<bool> {
    let mut active = 0;
    // SAFETY: both outputs are valid for a write.
    unsafe { api::cuDevicePrimaryCtxGetState(device, &mut 0, &mut active) }?;
    Ok(active != 0)
}

/// The address of the device's primary context. It starts one that is not active.
pub(crate) fn primary(device: CUdevice) -> Result<usize> {
    let mut context = ptr::null_mut();
    // SAFETY: the output is valid for a write, and the release undoes the retain.
    sight::unwatched(|| unsafe {
        api::cuDevicePrimaryCtxRetain(&mut context, device)?;
        api::cuDevicePrimaryCtxRelease_v2(device).map(|()| context.addr())
    })
}

/// Whether the context has been reset and not used since, so that it has no work.
pub(crate) fn is_dormant(context: &CudaContext) -> Result<bool> {
    let resets = of(context).filter(|resets| resets.may_be_dormant.load(Ordering::Acquire));
    let Some(resets) = resets else { return Ok(false) };
    let is_dormant = !is_active(context.cu_device())?;
    resets.may_be_dormant.store(is_dormant, Ordering::Release);
    Ok(is_dormant)
}

/// Makes a dormant context usable again.
pub(crate) fn revive(context: &CudaContext) -> Result<()> {
    if is_dormant(context)? {
        // It retains the context and releases it, which leaves the hold that `context` has.
        primary(context.cu_device())?;
    }
    Ok(())
}
