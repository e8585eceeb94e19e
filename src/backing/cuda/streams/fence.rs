//! Fences, as CUDA events that are used over again.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};

use super::own_stream::OwnStream;
use super::queue::CudaQueue;
use crate::backing::cuda::driver::{CudarcRef, Status, api, capture, lifetime, status, within};
use crate::backing::{BackingError, Result};
use crate::sync::Mutex;

#[derive(Clone, Copy, Debug)]
struct EventHandle(CUevent);

// SAFETY: an event is a handle that the driver lets any thread use.
unsafe impl Send for EventHandle {}
// SAFETY: the driver synchronises calls on one event.
unsafe impl Sync for EventHandle {}

/// The events of one context that no fence is using.
#[derive(Debug)]
pub(crate) struct EventPool {
    pub context: CudarcRef<CudaContext>,
    spare: Mutex<Vec<EventHandle>>,
    behind_legacy: OwnStream,
}

/// A point in a CUDA stream.
#[derive(Debug)]
pub struct CudaFence {
    event: EventHandle,
    home: Arc<EventPool>,
    /// Whether it had passed as soon as it was recorded.
    passed: bool,
}

impl EventPool {
    pub fn new(context: CudarcRef<CudaContext>) -> Arc<Self> {
        let behind_legacy = OwnStream::behind_legacy(context.clone());
        Arc::new(Self { context, spare: Mutex::default(), behind_legacy })
    }

    pub fn record(self: &Arc<Self>, queue: &CudaQueue) -> Result<CudaFence> {
        // SAFETY: `queue` and `self` keep their streams alive.
        within(&self.context, || unsafe {
            let record = || self.record_on(queue.handle());
            if !queue.goes_by_legacy() {
                return record();
            }
            // An event on the legacy stream breaks the capture of any blocking stream. So while a
            // capture is expected, record on our own stream that is ordered behind the legacy one.
            let foreign = queue.is_another_threads();
            match capture::unless_expected(&self.context, record) {
                Err(BackingError::Capturing) if !foreign => {
                    self.record_on(self.behind_legacy.handle()?)
                }
                outcome => outcome,
            }
        })
    }

    /// # Safety
    ///
    /// `stream` is live, and of our context, which is current.
    unsafe fn record_on(self: &Arc<Self>, stream: CUstream) -> Result<CudaFence> {
        let spare = self.spare.lock().pop();
        let mut event = spare.unwrap_or(EventHandle(ptr::null_mut()));
        if spare.is_none() {
            let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            // SAFETY: `event.0` is valid for a write.
            unsafe { api::cuEventCreate(&mut event.0, flags) }?;
        }
        let mut fence = CudaFence { event, home: Arc::clone(self), passed: false };
        // Another thread may put the stream into a capture after the first check. The event is no
        // fence then, and querying it would break the capture. So check again. If that capture has
        // already ended, the query's error reveals it.
        // SAFETY: the fence owns the event, and the caller promises the stream.
        fence.passed = unsafe {
            capture::refuse(stream)?;
            api::cuEventRecord(event.0, stream)?;
            capture::refuse(stream)?;
            let query = api::cuEventQuery(event.0);
            match query.code {
                status::INVALID_VALUE | status::CAPTURED_EVENT => Err(BackingError::Capturing),
                _ => query_result(query),
            }
        }?;
        Ok(fence)
    }
}

fn query_result(query: Status) -> Result<bool> {
    if query.code == status::NOT_READY { Ok(false) } else { query.check().map(|()| true) }
}

impl Drop for EventPool {
    fn drop(&mut self) {
        let spare = self.spare.get_mut();
        // SAFETY: each event is ours and no fence has it, since fences keep `self` alive.
        let destroy = |event: EventHandle| unsafe { api::cuEventDestroy_v2(event.0) };
        // If this fails the context is lost, and its events with it.
        let _ = within(&self.context, || spare.drain(..).try_for_each(destroy));
    }
}

impl CudaFence {
    pub(crate) fn has_passed(&self) -> Result<bool> {
        // SAFETY: `self` owns the event.
        let query = || query_result(unsafe { api::cuEventQuery(self.event.0) });
        Ok(self.passed || within(&self.home.context, query)?)
    }

    pub(crate) fn hold_back(&self, queue: &CudaQueue) -> Result<()> {
        // SAFETY: `self` owns the event, and the stream is live in the current context.
        queue.outside_capture(|stream| unsafe { api::cuStreamWaitEvent(stream, self.event.0, 0) })
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: `self` owns the event.
        within(&self.home.context, || unsafe { api::cuEventSynchronize(self.event.0) })
    }
}

impl Drop for CudaFence {
    /// Keeps the event for reuse. That is safe even if a stream still waits for it, since a wait
    /// refers to the event as it was recorded at the time.
    fn drop(&mut self) {
        if !lifetime::is_in_child() {
            self.home.spare.lock().push(self.event);
        }
    }
}
