//! Fences, as CUDA events: asking about one, and waiting for one.

use std::time::Duration;

use smallvec::SmallVec;

use super::events::Event;
use super::queue::CudaQueue;
use crate::backing::cuda::driver::{Status, api, status, within};
use crate::backing::{BackingError, Result, poll_within};

/// Long enough for an idle peer to pass a new fence.
const PEER_GRACE: Duration = Duration::from_millis(1);

/// A point in a CUDA stream, or in all the streams that can use a backing's memory.
#[derive(Debug)]
pub struct CudaFence {
    /// One event for each context that it covers. Those of peers come after the first.
    events: SmallVec<[Event; 1]>,
    /// Whether it had passed as soon as it was recorded.
    passed: bool,
}

/// Whether an event has passed, from the status of its query.
pub(crate) fn query_result(query: Status) -> Result<bool> {
    if query.code == status::NOT_READY { Ok(false) } else { query.check().map(|()| true) }
}

fn have_passed(events: &[Event]) -> Result<bool> {
    for event in events.iter().filter(|event| event.exists()) {
        // SAFETY: the event is live.
        let query = || query_result(unsafe { api::cuEventQuery(event.handle()) });
        if !within(event.context(), query)? {
            return Ok(false);
        }
    }
    Ok(true)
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

    fn events(&self) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(|event| event.exists())
    }

    pub(crate) fn has_passed(&self) -> Result<bool> {
        Ok(self.passed || have_passed(&self.events)?)
    }

    /// It does not wait for a peer that is busy, whose work seldom has to do with this memory. The
    /// memory then stays where it is until the fence is found to have passed.
    pub(crate) fn wait_within(&self, patience: Duration) -> Result<Option<Duration>> {
        let (own, peers) = self.events.split_at(self.events.len().min(1));
        let waited = poll_within(patience, || have_passed(own))?;
        if waited.is_some() && poll_within(PEER_GRACE, || have_passed(peers))?.is_none() {
            return Err(BackingError::Capturing);
        }
        Ok(waited)
    }

    pub(crate) fn hold_back(&self, queue: &CudaQueue) -> Result<()> {
        queue.outside_capture(|stream| {
            // SAFETY: `self` owns the event, and the stream is live in the current context.
            let wait = |event: &Event| unsafe { api::cuStreamWaitEvent(stream, event.handle(), 0) };
            self.events().try_for_each(wait)
        })
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.events().try_for_each(|event| {
            // SAFETY: `self` owns the event.
            within(event.context(), || unsafe { api::cuEventSynchronize(event.handle()) })
        })
    }
}
