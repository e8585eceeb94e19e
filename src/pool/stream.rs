//! The handle by which allocations name a stream.

use std::fmt;

use super::home::Homes;
use super::lane::Lane;
use super::shared::Shared;
use crate::backing::Backing;
use crate::error::{Error, Result};
use crate::sync::Arc;

/// A stream as one pool knows it, from [`Pool::stream`](crate::Pool::stream). Clones are cheap.
pub struct Stream<B: Backing> {
    pub(super) link: Arc<Link<B>>,
}

/// What a buffer needs to get home. Buffers count references here, not on the pool, so that threads
/// on their own streams share no counter.
#[repr(align(128))]
pub(super) struct Link<B: Backing> {
    pub lane: Arc<Lane<B>>,
    pub shared: Arc<Shared<B>>,
    pub homes: Homes,
    /// The largest request that may take the fast path: zero if none may.
    pub max_plain_request: usize,
    /// Whether its drops may take the fast path.
    pub has_plain_drops: bool,
}

impl<B: Backing> Link<B> {
    /// Whether the calling thread may queue work on the stream for the pool `shared`.
    pub fn check(&self, shared: &Arc<Shared<B>>) -> Result<()> {
        if !Arc::ptr_eq(shared, &self.shared) {
            return Err(Error::ForeignStream);
        }
        let driver = &shared.driver;
        driver.check()?;
        if self.lane.fence_at_drop {
            self.check_in_service()?;
            driver.call(|| driver.backing.identify(self.lane.timeline.stream()?))?;
        }
        Ok(())
    }

    /// Like [`check`](Self::check), but any stream that is retired fails too.
    pub fn check_usable(&self, shared: &Arc<Shared<B>>) -> Result<()> {
        self.check(shared)?;
        self.check_in_service()
    }

    fn check_in_service(&self) -> Result<()> {
        if self.lane.timeline.is_retired() { Err(Error::RetiredStream) } else { Ok(()) }
    }
}

impl<B: Backing> Stream<B> {
    pub(super) fn new(lane: Arc<Lane<B>>, shared: Arc<Shared<B>>) -> Self {
        let max_plain_request = if lane.fence_at_drop { 0 } else { shared.policy.max_request };
        let has_plain_drops = !lane.fence_at_drop
            && !shared.driver.properties.host_visible
            && shared.policy.max_cached.is_none();
        let homes = Homes::default();
        Self { link: Arc::new(Link { lane, shared, homes, max_plain_request, has_plain_drops }) }
    }

    pub(super) fn queue(&self) -> Result<&B::Stream> {
        Ok(self.link.lane.timeline.stream()?)
    }

    /// Whether the stream is now in a graph capture that has a [scope](crate::Capture) in this pool,
    /// so that the graph would keep what is allocated on it.
    pub fn is_in_scoped_capture(&self) -> Result<bool> {
        let Link { lane, shared, .. } = &*self.link;
        shared.driver.check()?;
        Ok(shared.capture_on(&lane.timeline)?.is_some())
    }

    /// Ends the pool's use of a stream that its owner is about to destroy.
    ///
    /// Only a stream that the pool cannot keep alive needs this, such as one borrowed from another
    /// runtime. Queue no more work on it afterwards. Its buffers stay valid and may be dropped at
    /// any time, but new allocations on it fail. A stream that is capturing cannot be retired.
    pub fn retire(&self) -> Result<()> {
        let Link { lane, shared, .. } = &*self.link;
        shared.driver.check()?;
        lane.timeline.retire(&shared.driver)?;
        // The next allocation then ticks, and finds the stream retired.
        lane.cache.lock().until_tick = 0;
        Ok(())
    }
}

impl<B: Backing> Clone for Stream<B> {
    fn clone(&self) -> Self {
        Self { link: Arc::clone(&self.link) }
    }
}

impl<B: Backing> fmt::Debug for Stream<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.link.lane.serial).finish()
    }
}
