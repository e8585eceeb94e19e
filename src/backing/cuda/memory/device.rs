//! Device memory, by the plain calls.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice;

use crate::backing::cuda::driver::{api, status, within};
use crate::backing::{BackingError, Result};

/// Allocates device memory. A context must be current, here and for [`free`].
pub(crate) fn allocate(bytes: usize) -> Result<u64> {
    let mut address = 0;
    // SAFETY: `address` is valid for a write.
    unsafe { api::cuMemAlloc_v2(&mut address, bytes) }?;
    Ok(address)
}

/// Frees device memory or managed memory.
///
/// # Safety
///
/// `address` is a live allocation, which nothing uses.
pub(crate) unsafe fn free(address: u64) -> Result<()> {
    // SAFETY: the caller's promise is passed on.
    unsafe { api::cuMemFree_v2(address) }
}

pub(crate) fn free_and_total(context: &CudaContext) -> Result<(usize, usize)> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: both are valid for a write.
    within(context, || unsafe { api::cuMemGetInfo_v2(&mut free, &mut total) })?;
    Ok((free, total))
}

pub(crate) fn has_path(peer: CUdevice, owner: CUdevice) -> Result<bool> {
    let mut possible = 0;
    // SAFETY: `possible` is valid for a write.
    unsafe { api::cuDeviceCanAccessPeer(&mut possible, peer, owner) }?;
    Ok(possible != 0)
}

/// Refuses two devices that have no path between them.
pub(crate) fn check_path(peer: &CudaContext, owner: &CudaContext) -> Result<()> {
    if has_path(peer.cu_device(), owner.cu_device())? {
        return Ok(());
    }
    let (peer, owner) = (peer.ordinal(), owner.ordinal());
    Err(BackingError::Unavailable(format!(
        "device {peer} has no peer access to device {owner}; go through pinned memory"
    )))
}

/// Opens all the plain allocations of `owner` to `peer`. That covers neither pools nor mappings.
pub(crate) fn grant(peer: &CudaContext, owner: &CudaContext) -> Result<()> {
    within(peer, || {
        // SAFETY: the reference keeps the owner alive.
        let enabled = unsafe { api::cuCtxEnablePeerAccess(owner.cu_ctx(), 0) };
        if enabled.code == status::PEER_ACCESS_ALREADY_ENABLED { Ok(()) } else { enabled.check() }
    })
}
