//! A stream-ordered pool of the driver's, for any kind of memory.
//!
//! The pool is our own, so its settings and its access rights affect nobody else. It keeps the
//! default release threshold of zero, since the caching is done above it.

use std::ptr;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUdevice, CUmemoryPool};

use crate::backing::cuda::driver::{
    AccessDesc, CudarcRef, MemLocation, PoolProperties, api, within,
};
use crate::backing::cuda::streams::own_stream::OwnStream;
use crate::backing::cuda::streams::queue::CudaQueue;
use crate::backing::{BackingError, MemoryKind, Result, StreamOrder};

#[derive(Debug)]
pub(crate) struct DriverPool {
    context: CudarcRef<CudaContext>,
    pool: CUmemoryPool,
    /// The stream for `allocate` and `free`, which wait for it so that they take effect at once.
    stream: OwnStream,
}

// SAFETY: the driver lets any thread use the handle.
unsafe impl Send for DriverPool {}
// SAFETY: the driver synchronises calls on one pool.
unsafe impl Sync for DriverPool {}

impl DriverPool {
    pub fn new(
        context: &CudarcRef<CudaContext>,
        kind: MemoryKind,
        place: MemLocation,
    ) -> Result<Self> {
        let (pool, stream) = (ptr::null_mut(), OwnStream::apart(context.clone()));
        let mut this = Self { context: context.clone(), pool, stream };
        let properties = PoolProperties::new(place, kind == MemoryKind::Managed);
        // SAFETY: both pointers are valid.
        within(context, || unsafe { api::cuMemPoolCreate(&mut this.pool, &properties) })?;
        // No device can reach a pool of host memory until it is let in.
        if kind == MemoryKind::Pinned {
            this.grant(context.cu_device())?;
        }
        Ok(this)
    }

    #[cfg(feature = "cli")]
    pub fn handle(&self) -> CUmemoryPool {
        self.pool
    }

    /// Opens all the pool's memory, present and future, to `device`.
    pub fn grant(&self, device: CUdevice) -> Result<()> {
        // SAFETY: the pool is live, and the pointer is to one description.
        within(&self.context, || unsafe {
            api::cuMemPoolSetAccess(self.pool, &AccessDesc::by(device), 1)
        })
    }

    /// Memory that the CPU and any stream may use at once. The pool's context must be current, here
    /// and for [`free`](Self::free).
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let (mut address, stream) = (0, self.stream.handle()?);
        // SAFETY: the handles are live, `address` is valid for a write, and nothing has used the
        // memory that a failure frees.
        unsafe {
            api::cuMemAllocFromPoolAsync(&mut address, bytes, self.pool, stream)?;
            api::cuStreamSynchronize(stream).inspect_err(|_| {
                let _ = api::cuMemFreeAsync(address, stream);
            })?;
        }
        Ok(address)
    }

    /// # Safety
    ///
    /// `address` is a live allocation of ours, which nothing uses.
    pub unsafe fn free(&self, address: u64) -> Result<()> {
        let stream = self.stream.handle()?;
        // SAFETY: the stream is live, and the caller promises the rest.
        unsafe { api::cuMemFreeAsync(address, stream) }?;
        // Waiting makes the driver release the memory. A failed wait is only logged: the memory is
        // freed all the same, and an error would make the caller free it again.
        // SAFETY: the stream is live.
        if let Err(error @ BackingError::Failed(_)) = unsafe { api::cuStreamSynchronize(stream) } {
            tracing::warn!(%error, "the driver's pool may keep some freed memory");
        }
        Ok(())
    }
}

impl StreamOrder<CudaQueue> for DriverPool {
    fn allocate_on(&self, bytes: usize, queue: &CudaQueue) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the handles are live, and `address` is valid for a write.
        queue.outside_capture(|stream| unsafe {
            api::cuMemAllocFromPoolAsync(&mut address, bytes, self.pool, stream)
        })?;
        Ok(address)
    }

    unsafe fn free_on(&self, at: u64, _: usize, queue: &CudaQueue) -> Result<()> {
        // SAFETY: `queue` keeps the stream alive, and the caller promises the rest.
        queue.outside_capture(|stream| unsafe { api::cuMemFreeAsync(at, stream) })
    }

    fn release_freed(&self) -> Result<()> {
        // SAFETY: the pool is live, and a trim takes only memory that is free.
        within(&self.context, || unsafe { api::cuMemPoolTrimTo(self.pool, 0) })
    }
}

impl Drop for DriverPool {
    fn drop(&mut self) {
        if !self.pool.is_null() {
            // If this fails the context is lost, and the pool with it.
            // SAFETY: the pool is ours. The driver keeps it until its last free is done.
            let _ = within(&self.context, || unsafe { api::cuMemPoolDestroy(self.pool) });
        }
    }
}
