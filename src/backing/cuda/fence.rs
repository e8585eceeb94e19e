//! Fences, as CUDA events that are used over again.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult};

use super::context::{Held, call, check, within};
use super::stream::CudaQueue;
use crate::error::BackingError;
use crate::sync::Mutex;

#[derive(Clone, Copy, Debug)]
struct Event(CUevent);

// SAFETY: an event is a handle that the driver lets any thread use.
unsafe impl Send for Event {}
// SAFETY: the driver synchronises calls on one event.
unsafe impl Sync for Event {}

/// The events of one context that no fence is using.
#[derive(Debug)]
pub(super) struct Events {
    pub context: Held<CudaContext>,
    spare: Mutex<Vec<Event>>,
}

/// A point in a CUDA stream.
#[derive(Debug)]
pub struct CudaFence {
    event: Event,
    home: Arc<Events>,
}

impl Events {
    pub fn new(context: Held<CudaContext>) -> Arc<Self> {
        Arc::new(Self { context, spare: Mutex::default() })
    }

    pub fn record(self: &Arc<Self>, queue: &CudaQueue) -> Result<CudaFence, BackingError> {
        within(&self.context, || {
            let spare = self.spare.lock().pop();
            let mut event = spare.unwrap_or(Event(ptr::null_mut()));
            if spare.is_none() {
                let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
                // SAFETY: `event.0` is valid for a write.
                unsafe { call!(cuEventCreate(&mut event.0, flags)) }?;
            }
            let fence = CudaFence { event, home: Arc::clone(self) };
            // SAFETY: the fence owns the event, and `queue` keeps the stream alive.
            unsafe { call!(cuEventRecord(event.0, queue.handle())) }?;
            Ok(fence)
        })
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let spare = self.spare.get_mut();
        // SAFETY: each event is ours and no fence has it, since fences keep `self` alive.
        let destroy = |event: Event| unsafe { call!(cuEventDestroy_v2(event.0)) };
        // If this fails the context is lost, and its events with it.
        let _ = within(&self.context, || spare.drain(..).try_for_each(destroy));
    }
}

impl CudaFence {
    pub(super) fn has_passed(&self) -> Result<bool, BackingError> {
        // SAFETY: `self` owns the event.
        within(&self.home.context, || match unsafe { sys::cuEventQuery(self.event.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        })
    }

    pub(super) fn hold_back(&self, queue: &CudaQueue) -> Result<(), BackingError> {
        // SAFETY: `self` owns the event, and `queue` keeps the stream alive.
        let wait = || unsafe { call!(cuStreamWaitEvent(queue.handle(), self.event.0, 0)) };
        within(queue.stream().context(), wait)
    }

    pub(super) fn wait(&self) -> Result<(), BackingError> {
        // SAFETY: `self` owns the event.
        within(&self.home.context, || unsafe { call!(cuEventSynchronize(self.event.0)) })
    }
}

impl Drop for CudaFence {
    /// A stream's wait refers to the event as it was recorded then, so recording it again is safe.
    fn drop(&mut self) {
        self.home.spare.lock().push(self.event);
    }
}
