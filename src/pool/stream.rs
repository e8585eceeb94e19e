//! The handle by which allocations name a stream.

use std::fmt;

use super::buffer::BufferCount;
use super::{Core, SourceLock};
use crate::backing::{Backing, BackingError};
use crate::cache::SharedCache;
use crate::error::{Error, Result};
use crate::stream::StreamState;
use crate::sync::{Arc, this_thread};
use crate::timeline::{Clock, Timeline};

/// A stream as one pool knows it, from [`Pool::stream`](crate::Pool::stream). Clones are cheap.
///
/// Two are equal if they name the same stream in the same pool.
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
}

impl<B: Backing> Stream<B> {
    pub(super) fn register(core: &Arc<Core<B>>, stream: B::Stream) -> Result<Self> {
        let info = core.driver.call(|| core.driver.backing.identify(&stream))?;
        let known = core.streams.find(info.id);
        let unique_id = match known.is_some_and(|known| known.timeline.may_be_destroyed()) {
            true => core.driver.call(|| core.driver.backing.unique_id(&stream))?,
            false => None,
        };
        let (state, is_pruning_due) = core.streams.find_or_add(info, unique_id, stream);
        if is_pruning_due && let Some(mut lock) = SourceLock::try_new(core) {
            lock.forget_unused_streams();
        }
        Ok(Self::new(state, core))
    }

    pub(super) fn new(state: Arc<StreamState<B>>, core: &Arc<Core<B>>) -> Self {
        let max_fast_request = if state.fence_at_drop { 0 } else { core.ceiling.max_request };
        let has_fast_drops = !state.fence_at_drop
            && !core.driver.properties.host_visible
            && core.max_cached.is_none();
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

    /// Whether it has been destroyed, for a caller who has a live stream with its id.
    #[inline]
    pub(crate) fn is_replaced(&self) -> Result<bool> {
        let timeline = self.timeline();
        Ok(timeline.may_be_destroyed()
            && self.unique_id()?.is_some_and(|id| timeline.is_replaced_by(id)))
    }

    /// `None` too for a stream that is retired, and so may be gone.
    fn unique_id(&self) -> Result<Option<u64>> {
        let driver = &self.inner.core.driver;
        let ask = |stream: &_| driver.call(|| driver.backing.unique_id(stream));
        Ok(self.timeline().while_in_service(ask).unwrap_or(Ok(None))?)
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

    /// Whether the stream is now in a graph capture that has a [scope](crate::Capture) in this
    /// pool, so that the graph would keep what is allocated on it.
    pub fn is_in_scoped_capture(&self) -> Result<bool> {
        let Core { driver, scopes, .. } = &*self.inner.core;
        driver.check()?;
        Ok(scopes.capture_on(driver, self.timeline())?.is_some())
    }

    /// Says that the stream's owner may destroy it at any time, with no call of
    /// [`retire`](Self::retire). The pool then touches it only within the calls that name it.
    /// A later stream to which the driver gives the same handle is a new one to
    /// [`Pool::stream`](crate::Pool::stream), and needs this call too.
    ///
    /// It takes [`undeclared_use`](crate::Config::undeclared_use) and a driver of CUDA 12.5 or
    /// later; otherwise the error is [`BackingError::Unavailable`]. Give each capture on such a
    /// stream a [scope](crate::Capture), since the pool cannot look for it. If the stream joins
    /// another's capture, give its older buffers to [`use_on`](crate::Buffer::use_on) there.
    ///
    /// It covers plain buffers. Drop the typed and host buffers that have used the stream before it
    /// is destroyed, and make none of a buffer that has used it.
    pub fn allow_destruction(&self) -> Result<()> {
        let StreamInner { state, core, .. } = &*self.inner;
        core.driver.check()?;
        // Frameworks call this before each use of a stream.
        if state.timeline.may_be_destroyed() {
            return Ok(());
        }
        if core.streams.context_for_all().is_none_or(|context| !context.has_fences) {
            let problem = "only with undeclared_use, and CUDA 12.5 or later, can the pool do \
                without a stream; retire it before it is destroyed";
            return Err(BackingError::Unavailable(problem.into()).into());
        }
        state.timeline.allow_destruction(self.unique_id()?);
        Ok(())
    }

    /// Ends the pool's use of a stream that its owner is about to destroy.
    ///
    /// Only a stream that the pool cannot keep alive needs this, such as one borrowed from another
    /// runtime. Queue no more work on it afterwards. Its buffers stay valid and may be dropped at
    /// any time, but new allocations on it fail. A stream that is capturing cannot be retired.
    pub fn retire(&self) -> Result<()> {
        let StreamInner { state, core, .. } = &*self.inner;
        core.driver.check()?;
        state.timeline.retire(&core.driver)?;
        // The next allocation then stops for upkeep, which finds the stream retired.
        state.cache.lock().until_upkeep = 0;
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
