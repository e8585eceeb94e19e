//! Recording fences in one context: on one of its streams, or on all of them.

use std::ptr;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CU_MEMHOSTALLOC_PORTABLE, CUstream};

use super::events::{Event, EventPool};
use super::fence::{CudaFence, query_result};
use super::green;
use super::own_stream::OwnStream;
use super::queue::CudaQueue;
use crate::backing::cuda::driver::{CudarcRef, api, capture, running, status, within};
use crate::backing::{BackingError, Result};

/// Makes the fences of one context. An event can be recorded only in the context that made it.
#[derive(Debug)]
pub(crate) struct Recorder {
    pub context: CudarcRef<CudaContext>,
    events: EventPool,
    behind_legacy: OwnStream,
}

impl Recorder {
    pub fn new(context: CudarcRef<CudaContext>) -> Self {
        let behind_legacy = OwnStream::behind_legacy(context.clone());
        Self { events: EventPool::new(&context), context, behind_legacy }
    }

    pub fn is_of(&self, context: &CudaContext) -> bool {
        self.context.cu_ctx() == context.cu_ctx()
    }

    /// A fence on a stream of this context.
    pub fn record(&self, queue: &CudaQueue) -> Result<CudaFence> {
        if queue.is_green() {
            // The event is made in the primary context, so that it outlives the green one.
            let event = within(&self.context, || self.events.take())?;
            // SAFETY: the stream's context is current.
            let record = || unsafe { self.record_on(queue.handle(), event) };
            return queue.within(|| capture::unless_expected(&self.context, record));
        }
        // SAFETY: `queue` and `self` keep their streams alive.
        within(&self.context, || unsafe {
            let record = || self.record_on(queue.handle(), self.events.take()?);
            if !queue.goes_by_legacy() {
                return record();
            }
            // An event on the legacy stream breaks the capture of any blocking stream. So while a
            // capture is expected, record on our own stream that is ordered behind the legacy one.
            let foreign = queue.is_another_threads();
            match capture::unless_expected(&self.context, record) {
                Err(BackingError::Capturing) if !foreign => {
                    self.record_on(self.behind_legacy.handle()?, self.events.take()?)
                }
                outcome => outcome,
            }
        })
    }

    /// # Safety
    ///
    /// `stream` is live. It is of our context or of a green context in it, and one of those is
    /// current.
    unsafe fn record_on(&self, stream: CUstream, event: Event) -> Result<CudaFence> {
        // Another thread may put the stream into a capture after the first check. The event is no
        // fence then, and querying it would break the capture. So check again. If that capture has
        // already ended, the query's error reveals it.
        // SAFETY: we own the event, and the caller promises the stream.
        let query = running::steadily(|| unsafe {
            capture::refuse(stream)?;
            self.put_behind(stream, &event)?;
            capture::refuse(stream).map(|()| api::cuEventQuery(event.handle()))
        })?;
        if matches!(query.code, status::INVALID_VALUE | status::CAPTURED_EVENT) {
            return Err(BackingError::Capturing);
        }
        Ok(CudaFence::queried(event, query_result(query)?))
    }

    /// Records `event` behind the work of `stream`.
    ///
    /// A driver may refuse an event of the primary context on a green context's stream. It does
    /// promise to take one for the green context as a whole, which covers the stream.
    ///
    /// # Safety
    ///
    /// As for [`record_on`](Self::record_on).
    unsafe fn put_behind(&self, stream: CUstream, event: &Event) -> Result<()> {
        // SAFETY: the event is live, and the caller promises the stream, and so its green context.
        unsafe {
            let recorded = api::cuEventRecord(event.handle(), stream);
            if matches!(recorded.code, status::INVALID_CONTEXT | status::INVALID_HANDLE)
                && let Ok(Some(green)) = green::of_stream(stream)
            {
                let record = || api::cuGreenCtxRecordEvent(green, event.handle());
                return capture::unless_expected(&self.context, || record().check_capture());
            }
            recorded.check()
        }
    }

    /// An event behind all the work of the context, with that of its green contexts.
    pub fn record_all(&self) -> Result<Event> {
        self.on_all_streams(|| {
            let event = self.events.take()?;
            // SAFETY: the context is live, and the event is one of its own.
            unsafe { api::cuCtxRecordEvent(self.context.cu_ctx(), event.handle()) }
                .check_capture()?;
            Ok(event)
        })
    }

    /// Blocks until the work that [`record_all`](Self::record_all) would cover is done. A capture
    /// cannot begin meanwhile, so where there is a context fence, a wait for that is better.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments, and the context is current.
        self.on_all_streams(|| unsafe { api::cuCtxSynchronize() }.check_capture())
    }

    /// Blocks until the same work is done, by a free. That breaks no capture, but it holds up the
    /// launches of other threads too. It is of pinned memory, as the device may be full.
    pub fn wait_by_free(&self) -> Result<()> {
        let mut byte = ptr::null_mut();
        // SAFETY: the output is valid for a write, and nothing uses the memory.
        within(&self.context, || unsafe {
            api::cuMemHostAlloc(&mut byte, 1, CU_MEMHOSTALLOC_PORTABLE)?;
            api::cuMemFreeHost(byte)
        })
    }

    /// Makes a call that would break any capture in the context, unless there is a sign of one.
    fn on_all_streams<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let checked = || {
            // The legacy stream shows the capture of any blocking stream, even an unseen one.
            // SAFETY: the context is current, and always has that stream.
            unsafe { capture::refuse(ptr::null_mut()) }?;
            call()
        };
        within(&self.context, || capture::unless_expected(&self.context, checked))
    }
}
