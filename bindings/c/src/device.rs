//! What differs between a GPU and the simulated device.

use std::ffi::c_void;

use pagepool::backing::cuda::{Cuda, CudaQueue};
use pagepool::backing::sim::{SimDevice, SimStream};
use pagepool::{Backing, Buffer};

use crate::status::Outcome;

/// A stream as C names it.
#[derive(Clone, Copy)]
pub(crate) struct RawStream(*mut c_void);

impl RawStream {
    /// # Safety
    ///
    /// It is a stream as the header describes, for the pool that it is used with.
    pub unsafe fn new(handle: *mut c_void) -> Self {
        Self(handle)
    }

    fn number(self) -> u64 {
        self.0.addr() as u64
    }
}

pub(crate) trait Device: Backing<Stream: Clone> + Sized {
    fn queue(&self, stream: RawStream) -> Self::Stream;

    /// Equal for the handles that name the same stream, on this thread and at this moment.
    fn key(&self, stream: RawStream) -> u64;

    /// Whether the handle names another stream on each thread.
    fn is_per_thread(_stream: RawStream) -> bool {
        false
    }

    /// Whether nobody can destroy it.
    fn is_default(_stream: RawStream) -> bool {
        false
    }

    /// C has no way to queue work on the simulated device or to capture it, so these stand in.
    fn simulate_use(_queue: &Self::Stream, _buffer: &Buffer<Self>) -> Outcome {
        Ok(())
    }

    fn simulate_capture(_queue: &Self::Stream, _running: bool) -> Outcome {
        Ok(())
    }
}

impl Device for Cuda {
    fn queue(&self, stream: RawStream) -> CudaQueue {
        // SAFETY: whoever made the `RawStream` promised a stream of this context that outlives the
        // pool's use of it.
        unsafe { self.raw_queue(stream.0) }
    }

    #[inline]
    fn key(&self, stream: RawStream) -> u64 {
        self.raw_stream_key(stream.0)
    }

    fn is_per_thread(stream: RawStream) -> bool {
        stream.number() == 2
    }

    fn is_default(stream: RawStream) -> bool {
        stream.number() <= 2
    }
}

impl Device for SimDevice {
    fn queue(&self, _: RawStream) -> SimStream {
        self.new_stream()
    }

    fn key(&self, stream: RawStream) -> u64 {
        stream.number()
    }

    /// A read, since nothing here could order a write against the caller's other streams.
    fn simulate_use(queue: &SimStream, buffer: &Buffer<Self>) -> Outcome {
        Ok(queue.read(buffer.address(), buffer.len())?)
    }

    fn simulate_capture(queue: &SimStream, running: bool) -> Outcome {
        Ok(if running { queue.begin_capture() } else { queue.end_capture().map(drop) }?)
    }
}
