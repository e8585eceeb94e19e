//! CUDA streams, including the legacy and the per-thread default stream, whose handles name a
//! different stream in each context or thread.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

use crate::backing::cuda::driver::{CudarcRef, capture, within};
use crate::backing::{Result, StreamInfo};
use crate::sync::this_thread;

const LEGACY: usize = 0x1;
const PER_THREAD: usize = 0x2;

/// A CUDA stream for [`Pool::stream`](crate::Pool::stream), made from cudarc's with `into()`.
///
/// The per-thread default stream stands for that of the thread that converts it, so each thread
/// needs a handle of its own; an allocation through another thread's is an error.
#[derive(Clone, Debug)]
pub struct CudaQueue {
    stream: CudarcRef<CudaStream>,
    /// The thread whose default stream this is, if it is one.
    thread: Option<u64>,
}

impl From<Arc<CudaStream>> for CudaQueue {
    fn from(stream: Arc<CudaStream>) -> Self {
        let thread = (stream.cu_stream().addr() == PER_THREAD).then(this_thread);
        Self { stream: CudarcRef::stream(stream), thread }
    }
}

impl From<&Arc<CudaStream>> for CudaQueue {
    fn from(stream: &Arc<CudaStream>) -> Self {
        Arc::clone(stream).into()
    }
}

impl CudaQueue {
    /// The stream that it was made from.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The stream's identity. Its handle serves as the id: the driver cannot reuse that while we
    /// hold the stream, and asking the driver for an id would break a running capture. Default
    /// streams have the same handles in every context, so their ids include the `context` number.
    pub(crate) fn info(&self, context: usize) -> StreamInfo {
        match (self.thread, self.stream.cu_stream().addr()) {
            (Some(thread), _) => {
                StreamInfo { id: thread + ((context as u64) << 48), fence_at_drop: true }
            }
            // An odd id cannot collide with a real handle, which is an aligned pointer.
            (None, 0 | LEGACY) => StreamInfo::new((LEGACY + 2 * context) as u64),
            (None, handle) => StreamInfo::new(handle as u64),
        }
    }

    /// A handle for fences and waits that is valid on the calling thread.
    ///
    /// No handle names another thread's default stream. The legacy stream is ordered with all of
    /// those, both ways, so it can stand in.
    pub(crate) fn handle(&self) -> CUstream {
        if self.is_another_threads() {
            std::ptr::without_provenance_mut(LEGACY)
        } else {
            self.stream.cu_stream()
        }
    }

    /// Whether [`handle`](Self::handle) is the legacy stream, in its own right or standing in.
    pub(crate) fn goes_by_legacy(&self) -> bool {
        matches!(self.handle().addr(), 0 | LEGACY)
    }

    pub(crate) fn is_capturing(&self, id: Option<&mut u64>) -> Result<bool> {
        if self.goes_by_legacy() && !self.is_another_threads() {
            return Ok(false);
        }
        // SAFETY: `self` keeps the stream alive, and `Backing::capture_id` rules out a racing end.
        within(self.stream.context(), || unsafe { capture::is_on(self.handle(), id) })
    }

    /// Calls `queue_work` with the handle and in its context, unless that would touch a capture. It
    /// is for the stream's own user, who does not begin a capture at the same moment.
    pub(crate) fn outside_capture<T>(
        &self,
        queue_work: impl FnOnce(CUstream) -> Result<T>,
    ) -> Result<T> {
        let (context, stream) = (self.stream.context(), self.handle());
        // SAFETY: `self` keeps the stream alive.
        let checked = || unsafe { capture::refuse(stream) }.and_then(|()| queue_work(stream));
        within(context, || {
            if self.goes_by_legacy() {
                capture::unless_expected(context, checked)
            } else {
                checked()
            }
        })
    }

    pub(crate) fn is_another_threads(&self) -> bool {
        self.thread.is_some_and(|thread| thread != this_thread())
    }
}
