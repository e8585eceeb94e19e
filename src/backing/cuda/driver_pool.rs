//! A stream-ordered pool of the driver's, for any kind of memory.
//!
//! The pool is our own, so its settings and its access rights affect nobody else. It keeps the
//! default release threshold of zero, since the caching is done above it.

use std::ptr;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUdevice, CUmemoryPool, CUstream, CUstream_flags};

use super::context::{Held, call, within};
use super::library::{self, Access, Place, PoolProperties};
use super::stream::CudaQueue;
use crate::backing::{MemoryKind, StreamOrder};
use crate::error::BackingError;

#[derive(Debug)]
pub(super) struct DriverPool {
    context: Held<CudaContext>,
    pool: CUmemoryPool,
    /// For the calls that take effect at once. It has no other work, so waiting for it is quick.
    stream: CUstream,
}

// SAFETY: the driver lets any thread use either handle.
unsafe impl Send for DriverPool {}
// SAFETY: the driver synchronises calls on one pool or stream.
unsafe impl Sync for DriverPool {}

impl DriverPool {
    pub fn new(
        context: &Held<CudaContext>,
        kind: MemoryKind,
        place: Place,
    ) -> Result<Self, BackingError> {
        let (pool, stream) = (ptr::null_mut(), ptr::null_mut());
        let mut this = Self { context: context.clone(), pool, stream };
        let properties = PoolProperties::new(place, kind == MemoryKind::Managed);
        let apart = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: all the pointers are valid.
        within(context, || unsafe {
            library::cuMemPoolCreate(&mut this.pool, &properties)?;
            call!(cuStreamCreate(&mut this.stream, apart))
        })?;
        // No device can reach a pool of host memory until it is let in.
        if kind == MemoryKind::Pinned {
            this.grant(context.cu_device())?;
        }
        Ok(this)
    }

    /// Opens all the pool's memory, present and future, to `device`.
    pub fn grant(&self, device: CUdevice) -> Result<(), BackingError> {
        // SAFETY: the pool is live, and the pointer is to one description.
        within(&self.context, || unsafe {
            library::cuMemPoolSetAccess(self.pool, &Access::by(device), 1)
        })
    }

    /// Memory that the CPU and any stream may use at once. The pool's context must be current, here
    /// and for [`free`](Self::free).
    pub fn allocate(&self, bytes: usize) -> Result<u64, BackingError> {
        let mut address = 0;
        // SAFETY: the handles are live, `address` is valid for a write, and nothing has used the
        // memory that a failure frees.
        unsafe {
            library::cuMemAllocFromPoolAsync(&mut address, bytes, self.pool, self.stream)?;
            call!(cuStreamSynchronize(self.stream)).inspect_err(|_| {
                let _ = library::cuMemFreeAsync(address, self.stream);
            })?;
        }
        Ok(address)
    }

    /// # Safety
    ///
    /// `address` is a live allocation of ours, which nothing uses.
    pub unsafe fn free(&self, address: u64) -> Result<(), BackingError> {
        // SAFETY: the stream is live, and the caller promises the rest.
        unsafe { library::cuMemFreeAsync(address, self.stream) }?;
        // The wait has the driver release the memory. It is freed even if that fails, and an error
        // would have the caller free it again.
        // SAFETY: the stream is live.
        if let Err(error) = unsafe { call!(cuStreamSynchronize(self.stream)) } {
            tracing::warn!(%error, "the driver's pool may keep some freed memory");
        }
        Ok(())
    }
}

impl StreamOrder<CudaQueue> for DriverPool {
    fn allocate_on(&self, bytes: usize, queue: &CudaQueue) -> Result<u64, BackingError> {
        let mut address = 0;
        // SAFETY: the handles are live, and `address` is valid for a write.
        within(queue.stream().context(), || unsafe {
            library::cuMemAllocFromPoolAsync(&mut address, bytes, self.pool, queue.handle())
        })?;
        Ok(address)
    }

    unsafe fn free_on(&self, at: u64, _: usize, queue: &CudaQueue) -> Result<(), BackingError> {
        // SAFETY: `queue` keeps the stream alive, and the caller promises the rest.
        within(queue.stream().context(), || unsafe { library::cuMemFreeAsync(at, queue.handle()) })
    }

    fn release_freed(&self) -> Result<(), BackingError> {
        // SAFETY: the pool is live, and a trim takes only memory that is free.
        within(&self.context, || unsafe { library::cuMemPoolTrimTo(self.pool, 0) })
    }
}

impl Drop for DriverPool {
    fn drop(&mut self) {
        // If these fail the context is lost, and both with it.
        // SAFETY: each handle is null or ours. The driver keeps a pool until its last free is done.
        let _ = within(&self.context, || unsafe {
            if !self.stream.is_null() {
                call!(cuStreamDestroy_v2(self.stream))?;
            }
            if self.pool.is_null() { Ok(()) } else { library::cuMemPoolDestroy(self.pool) }
        });
    }
}
