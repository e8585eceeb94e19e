//! What [`crate::typed`] needs to know of a buffer and its pool.

pub(crate) use super::in_flight::Access;
use super::{Buffer, Pool, Stream};
use crate::backing::{Backing, BackingError, Driver};
use crate::error::Result;
use crate::sync::Arc;
use crate::timeline::Timeline;

impl<B: Backing> Pool<B> {
    pub(crate) fn alignment(&self) -> usize {
        self.owner.shared.policy.layout.alignment
    }
}

impl<B: Backing> Stream<B> {
    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline<B>> {
        &self.link.lane.timeline
    }
}

impl<B: Backing> Buffer<B> {
    #[inline]
    pub(crate) fn pool_driver(&self) -> &Driver<B> {
        &self.home.shared.driver
    }

    #[inline]
    pub(crate) fn own_timeline(&self) -> &Arc<Timeline<B>> {
        &self.home.lane.timeline
    }

    /// Those that were given to [`use_on`](Self::use_on).
    pub(crate) fn other_timelines(&self) -> Vec<Arc<Timeline<B>>> {
        self.extra(|extras| Some(extras.other_streams.clone())).unwrap_or_default()
    }

    /// Whether the calling thread may queue work on `stream` for this buffer's pool.
    pub(crate) fn check_stream(&self, stream: &Stream<B>) -> Result<()> {
        stream.link.check_usable(&self.home.shared)
    }

    /// A handle for the stream with the backing's `id`, if the pool holds that stream.
    pub(crate) fn known_stream(&self, id: u64) -> Option<Stream<B>> {
        let shared = &self.home.shared;
        let lane = shared.lanes.lock().find(id)?;
        Some(Stream::new(lane, Arc::clone(shared)))
    }

    pub(crate) fn is_any_scope_open(&self) -> bool {
        self.pool_driver().has_detour() && !self.home.shared.scopes.lock().is_empty()
    }

    /// Whether `stream` is in a capture that has a scope.
    pub(crate) fn is_in_scope(&self, stream: &Timeline<B>) -> Result<bool, BackingError> {
        Ok(self.home.shared.capture_on(stream)?.is_some())
    }

    /// Whether `stream` has joined such a capture, which began on another.
    pub(crate) fn is_side_stream(&self, stream: &Timeline<B>) -> Result<bool, BackingError> {
        let capture = self.home.shared.capture_on(stream)?;
        Ok(capture.is_some_and(|capture| capture.scope.origin.serial != stream.serial))
    }

    /// Has the graph that is being captured on the buffer's own stream keep the memory, as a drop
    /// in the capture would. Unlike `use_on`, it lets graphs that share their memory reuse it.
    pub(crate) fn keep_for_own_capture(&self) -> Result<(), BackingError> {
        if let Some(capture) = self.home.shared.capture_on(self.own_timeline())? {
            self.extras().claims.add(&capture.scope.graph);
        }
        Ok(())
    }
}
