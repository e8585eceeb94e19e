//! The allocator behind `cudaMallocAsync`, for comparisons. It is set to keep freed memory, as
//! programs that care for speed set it.

use super::driver_pool::DriverPool;
use crate::backing::cuda::driver::{CudarcRef, api, within};
use crate::backing::cuda::{Cuda, CudaOptions, CudaQueue};
use crate::backing::{BackingError, Result};

/// Values of `CUmemPool_attribute`. Both attributes are 64-bit numbers.
const RELEASE_THRESHOLD: i32 = 4;
const RESERVED_MEM_CURRENT: i32 = 5;

/// A pool like the default one behind `cuMemAllocAsync`, but new, so that it starts empty and its
/// memory goes with it. Its calls are bare, to be timed without our checks.
pub(crate) struct MallocAsyncPool(DriverPool);

impl MallocAsyncPool {
    /// Runs `job` with a new pool, and with the device's context current.
    pub fn with<T>(device: &Cuda, job: impl FnOnce(&Self) -> T) -> Result<T> {
        let options = CudaOptions::device().stream_ordered(true);
        let choice = options.choose(device.device_info().ordinal)?;
        let lacking = || BackingError::Unavailable(choice.reasons.join("; "));
        let place = choice.pool_place.ok_or_else(lacking)?;
        let context = CudarcRef::context(device.context().clone());
        let pool = Self(DriverPool::new(&context, choice.kind, place)?);
        within(&context, || {
            // SAFETY: the pool is live, and the value has the attribute's type.
            unsafe { api::cuMemPoolSetAttribute(pool.0.handle(), RELEASE_THRESHOLD, &u64::MAX) }?;
            Ok(job(&pool))
        })
    }

    pub fn allocate(&self, bytes: usize, queue: &CudaQueue) -> Result<u64> {
        let (mut address, pool) = (0, self.0.handle());
        // SAFETY: the handles are live, and `address` is valid for a write.
        unsafe { api::cuMemAllocFromPoolAsync(&mut address, bytes, pool, queue.handle()) }?;
        Ok(address)
    }

    /// # Safety
    ///
    /// `address` is a live allocation of this pool's, and `queue` is behind all work on it.
    pub unsafe fn free(&self, address: u64, queue: &CudaQueue) -> Result<()> {
        // SAFETY: `queue` keeps the stream alive, and the caller promises the rest.
        unsafe { api::cuMemFreeAsync(address, queue.handle()) }
    }

    /// The bytes that the pool has reserved, as the driver counts them.
    pub fn reserved_bytes(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: the pool is live, and `bytes` has the attribute's type.
        unsafe { api::cuMemPoolGetAttribute(self.0.handle(), RESERVED_MEM_CURRENT, &mut bytes) }?;
        Ok(bytes as usize)
    }
}
