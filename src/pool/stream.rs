//! The handle by which allocations name a stream.

use std::fmt;

use super::buffer::BufferCount;
use super::{Core, SourceLock};
use crate::backing::Backing;
use crate::cache::SharedCache;
use crate::error::{Error, Result};
use crate::region::RegionState;
use crate::stream::StreamState;
use crate::sync::{Arc, this_thread};
use crate::timeline::{Clock, Timeline};

/// A stream as one pool knows it, from [`Pool::stream`](crate::Pool::stream). Clones are cheap.
///
/// Two are equal if they name the same stream in the same pool, whatever their
/// [regions](Self::in_region).
#[derive_where::derive_where(Clone)]
pub struct Stream<B: Backing> {
    pub(super) inner: Arc<StreamInner<B>>,
}

/// What a buffer needs to give its page back. Buffers keep this alive rather than the core, so that
/// threads on their own streams share no reference count.
#[repr(align(128))]
pub(super) struct StreamInner<B: Backing> {
    pub state: Arc<StreamState<B>>,
    /// The cache of `state`, kept here too so that a hit follows one pointer less.
    pub cache: Arc<SharedCache>,
    /// Likewise the clock of its `users`, for a drop.
    pub clock: Arc<Clock<B>>,
    pub core: Arc<Core<B>>,
    pub buffers: BufferCount,
    /// The largest request that may take the fast path: zero if none may.
    pub max_fast_request: usize,
    pub has_fast_drops: bool,
    /// For a stream that can vanish, the only thread whose requests may take the fast path.
    pub thread: Option<u64>,
    pub region: Arc<RegionState>,
}

impl<B: Backing> Stream<B> {
    pub(super) fn register(core: &Arc<Core<B>>, stream: B::Stream) -> Result<Self> {
        let info = core.driver.call(|| core.driver.backing.identify(&stream))?;
        let (state, is_pruning_due) = core.streams.find_or_add(info, stream);
        if is_pruning_due && let Some(mut lock) = SourceLock::try_new(core) {
            lock.forget_unused_streams();
        }
        Ok(Self::new(state, core))
    }

    pub(super) fn new(state: Arc<StreamState<B>>, core: &Arc<Core<B>>) -> Self {
        Self::with_region(state, core, &core.regions.rest)
    }

    pub(super) fn with_region(
        state: Arc<StreamState<B>>,
        core: &Arc<Core<B>>,
        region: &Arc<RegionState>,
    ) -> Self {
        let is_plain = !state.fence_at_drop && region.is_rest();
        let max_fast_request = if is_plain { core.ceiling.max_request } else { 0 };
        let has_fast_drops =
            is_plain && !core.driver.properties.host_visible && core.max_cached.is_none();
        let (cache, core, buffers) =
            (Arc::clone(&state.cache), Arc::clone(core), Default::default());
        let (clock, thread) = (Arc::clone(&state.users.clock), state.can_vanish.then(this_thread));
        let inner = StreamInner {
            state,
            cache,
            clock,
            core,
            buffers,
            max_fast_request,
            has_fast_drops,
            thread,
            region: Arc::clone(region),
        };
        Self { inner: Arc::new(inner) }
    }

    /// The backing's stream, to queue work on.
    pub fn queue(&self) -> &B::Stream {
        self.timeline().stream().expect("only a backing's stream gets a handle")
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline<B>> {
        &self.inner.state.timeline
    }

    pub(crate) fn can_vanish(&self) -> bool {
        self.inner.state.can_vanish
    }

    /// Whether the calling thread may queue work on the stream for the pool with this core. A
    /// retired stream may pass: an allocation finds that out when it stops for upkeep.
    pub(super) fn check(&self, core: &Core<B>) -> Result<()> {
        if !std::ptr::eq(core, &*self.inner.core) {
            return Err(Error::ForeignStream);
        }
        core.driver.check()?;
        if self.inner.state.can_vanish {
            self.check_not_retired()?;
            core.driver.call(|| core.driver.backing.identify(self.timeline().stream()?))?;
        }
        Ok(())
    }

    /// Like [`check`](Self::check), but any stream that is retired fails too.
    pub(crate) fn check_usable(&self, core: &Core<B>) -> Result<()> {
        self.check(core)?;
        self.check_not_retired()
    }

    fn check_not_retired(&self) -> Result<()> {
        if self.timeline().is_retired() { Err(Error::RetiredStream) } else { Ok(()) }
    }

    /// Whether the stream is now in a graph capture that the pool knows of, so that the graph would
    /// keep what is allocated on it.
    pub fn is_in_scoped_capture(&self) -> Result<bool> {
        let Core { driver, scopes, .. } = &*self.inner.core;
        driver.check()?;
        Ok(scopes.capture_on(driver, self.timeline())?.is_some())
    }

    /// Ends the pool's use of a stream that its owner is about to destroy.
    ///
    /// Only a borrowed stream needs this, and only if the backing gives no
    /// [notice](crate::backing::Notice::StreamEnding) of its end. Queue no more work on it
    /// afterwards. Its buffers stay valid and may be dropped at any time, but new allocations on it
    /// fail. A stream that is capturing cannot be retired.
    pub fn retire(&self) -> Result<()> {
        let StreamInner { state, core, .. } = &*self.inner;
        core.driver.check()?;
        state.timeline.retire(&core.driver)?;
        state.stop_hits();
        Ok(())
    }
}

impl<B: Backing> PartialEq for Stream<B> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner.state, &other.inner.state)
    }
}

impl<B: Backing> Eq for Stream<B> {}

impl<B: Backing> fmt::Debug for Stream<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.timeline().serial).finish()
    }
}
