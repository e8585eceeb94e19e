//! Fences, as CUDA events: asking about one, and waiting for one.

use smallvec::SmallVec;

use super::events::Event;
use super::queue::CudaQueue;
use crate::backing::Result;
use crate::backing::cuda::driver::{Status, api, status, within};

/// A point in a CUDA stream, or in all the streams that can use a backing's memory.
#[derive(Debug)]
pub struct CudaFence {
    /// One event for each context that it covers.
    events: SmallVec<[Event; 1]>,
    /// Whether it had passed as soon as it was recorded.
    passed: bool,
}

/// Whether an event has passed, from the status of its query.
pub(super) fn query_result(query: Status) -> Result<bool> {
    if query.code == status::NOT_READY { Ok(false) } else { query.check().map(|()| true) }
}

impl CudaFence {
    /// A fence that passes when all these recorded events have.
    pub(crate) fn of(events: impl IntoIterator<Item = Event>) -> Self {
        Self { events: events.into_iter().collect(), passed: false }
    }

    /// A fence of one recorded event, which is known to have `passed` or not.
    pub(super) fn queried(event: Event, passed: bool) -> Self {
        Self { passed, ..Self::of([event]) }
    }

    pub(crate) fn has_passed(&self) -> Result<bool> {
        if self.passed {
            return Ok(true);
        }
        for event in &self.events {
            // SAFETY: `self` owns the event.
            let query = || query_result(unsafe { api::cuEventQuery(event.handle()) });
            if !within(event.context(), query)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn hold_back(&self, queue: &CudaQueue) -> Result<()> {
        queue.outside_capture(|stream| {
            // SAFETY: `self` owns the event, and the stream is live in the current context.
            let wait = |event: &Event| unsafe { api::cuStreamWaitEvent(stream, event.handle(), 0) };
            self.events.iter().try_for_each(wait)
        })
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.events.iter().try_for_each(|event| {
            // SAFETY: `self` owns the event.
            within(event.context(), || unsafe { api::cuEventSynchronize(event.handle()) })
        })
    }
}
