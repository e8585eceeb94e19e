//! Stream handles, and what they mean on a GPU and on the simulated device.

use std::ffi::c_void;
use std::ptr;

use crate::backing::Backing;
use crate::backing::cuda::{Cuda, CudaQueue};
use crate::backing::sim::{SimDevice, SimStream};

/// A `CUstream` or `cudaStream_t`. On the simulated device each value names a stream of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(usize);

impl RawStream {
    /// The default stream of the context.
    pub const LEGACY: Self = Self(0);
    /// The default stream of whichever thread makes the call.
    pub const PER_THREAD: Self = Self(2);

    /// # Safety
    ///
    /// For each pool on a GPU that it is given to, `handle` is a default stream, or a stream of the
    /// pool's context or of a green context in it. This value is not used once that is destroyed.
    /// Where the pool [cannot see](crate::backing::cuda::System::blindness) the stream's end, the
    /// stream outlives the pool or is [retired](super::RawPool::retire).
    #[inline]
    pub unsafe fn new(handle: *mut c_void) -> Self {
        Self(handle.expose_provenance())
    }

    #[inline]
    fn handle(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// The backings that take a [`RawStream`]: [`Cuda`] and [`SimDevice`].
pub trait RawBacking: Sealed {}

impl RawBacking for Cuda {}
impl RawBacking for SimDevice {}

pub trait Sealed: Backing {
    fn queue(&self, stream: RawStream) -> Self::Stream;

    /// Equal for the handles that name the same stream, on this thread and at this moment.
    fn key(&self, stream: RawStream) -> u64;

    /// Whether nobody can destroy it.
    fn is_default(stream: RawStream) -> bool;
}

impl Sealed for Cuda {
    fn queue(&self, stream: RawStream) -> CudaQueue {
        // SAFETY: whoever made the `RawStream` promised a stream of this context that outlives the
        // pool's use of it.
        unsafe { self.raw_queue(stream.handle()) }
    }

    #[inline]
    fn key(&self, stream: RawStream) -> u64 {
        self.raw_stream_key(stream.handle())
    }

    fn is_default(stream: RawStream) -> bool {
        stream.0 <= RawStream::PER_THREAD.0
    }
}

impl Sealed for SimDevice {
    fn queue(&self, _: RawStream) -> SimStream {
        self.new_stream()
    }

    fn key(&self, stream: RawStream) -> u64 {
        stream.0 as u64
    }

    fn is_default(_: RawStream) -> bool {
        false
    }
}
